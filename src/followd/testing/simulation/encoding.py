"""JSON, times and replies as the simulators write them."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime

from aiohttp import web

# ASCII output lets tests send NUL and lone surrogates, as a JavaScript server would.
_encoder = json.JSONEncoder(separators=(",", ":"), ensure_ascii=True)


def encode(value: object) -> bytes:
    return _encoder.encode(value).encode()


def timestamp(moment: datetime, precision: str = "auto") -> str:
    return moment.astimezone(UTC).isoformat(timespec=precision).replace("+00:00", "Z")


def json_response(
    body: bytes | str, status: int = 200, headers: Mapping[str, str] | None = None
) -> web.Response:
    all_headers = {"Content-Type": "application/json", **(headers or {})}
    return web.Response(body=body, status=status, headers=all_headers)
