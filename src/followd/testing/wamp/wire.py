"""The bytes that the Cloud sends."""

from datetime import UTC, datetime
from typing import Any

from followd.testing.simulation.encoding import encode, json_response, timestamp

KEEP_ALIVE = b": keep-alive\n\n"


def envelope(
    id: str, type: str, time: str, sequence: Any, session_id: str, run_id: str | None, data: Any
) -> dict[str, Any]:
    subject = {"sessionId": session_id}
    if run_id is not None:
        subject["runId"] = run_id
    return {
        "id": id,
        "type": type,
        "createdAt": time,
        "sequence": sequence,
        "subject": subject,
        "data": data,
    }


def notice(session_id: str, sequence: int, appended_at: float) -> bytes:
    return encode(
        {
            "type": "wamp.session.events_appended",
            "timestamp": timestamp(datetime.fromtimestamp(appended_at, UTC), "milliseconds"),
            "data": {"sessionId": session_id, "lastEventSequence": sequence},
        }
    )


def message(id: int, data: bytes) -> bytes:
    return b"id: %d\ndata: %b\n\n" % (id, data)


def retry(milliseconds: int) -> bytes:
    return b"retry: %d\n\n" % milliseconds


def page(key: str, events: list[bytes], has_more: bool) -> bytes:
    """Invented: the guide names `hasMore`, but not the key of the array."""
    return b'{%b:[%b],"hasMore":%b}' % (encode(key), b",".join(events), encode(has_more))


def error_body(code: str) -> bytes:
    """Invented: the shape, and every code but two that the guide names.

    Those are `installation_principal_required` and `service_unavailable`.
    """
    return encode({"error": {"code": code, "message": code.replace("_", " ")}})


class Refusal(Exception):
    """Raised while serving a request to answer it with a JSON error."""

    def __init__(self, status: int, code: str, retry_after: int | None = None) -> None:
        super().__init__(code)
        headers = {} if retry_after is None else {"Retry-After": str(retry_after)}
        self.response = json_response(error_body(code), status, headers)
