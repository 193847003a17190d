"""What the console's request handlers share, and reading their parameters."""

import re
from collections.abc import Collection, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

from aiohttp import web

from followd.admin.monitor import Monitor
from followd.admin.standing import StandingDatabase
from followd.postgres.database import Database

READ_TIMEOUT = 10.0


@dataclass(frozen=True)
class Console:
    database: StandingDatabase
    monitor: Monitor
    token: str = field(repr=False)
    read_only: bool
    on_loopback: bool


CONSOLE = web.AppKey("console", Console)


def reading(request: web.Request) -> AbstractAsyncContextManager[Database]:
    return request.app[CONSOLE].database.use(READ_TIMEOUT)


class Parameters:
    """A query or a form. A value that makes no sense is answered with 400."""

    def __init__(self, values: Mapping[str, object]) -> None:
        self._values = values

    def text(self, name: str) -> str:
        value = self._values.get(name, "")
        if not isinstance(value, str) or re.search("[\0\ud800-\udfff]", value):
            raise _wrong(name, "must be plain text")
        return value

    def required(self, name: str) -> str:
        if not (value := self.text(name)):
            raise _wrong(name, "is missing")
        return value

    def choice(self, name: str, choices: Collection[str]) -> str:
        if (value := self.text(name)) and value not in choices:
            raise _wrong(name, f"must be one of: {', '.join(choices)}")
        return value

    def number(self, name: str) -> int | None:
        return self.required_number(name) if self.text(name) else None

    def required_number(self, name: str) -> int:
        value = self.required(name)
        if not re.fullmatch("[0-9]{1,19}", value) or not 0 < int(value) < 2**63:
            raise _wrong(name, "must be a whole number from 1 up")
        return int(value)

    def page(self) -> int:
        return min(self.number("page") or 1, 10**9)

    def time(self, name: str) -> datetime:
        with suppress(ValueError, OverflowError):
            if (value := datetime.fromisoformat(self.required(name))).tzinfo:
                return value.astimezone(UTC)
        raise _wrong(name, "must be a time with its zone, such as 2027-01-31T12:00:00Z")


def _wrong(name: str, rule: str) -> web.HTTPBadRequest:
    return web.HTTPBadRequest(text=f"The parameter “{name}” {rule}.")
