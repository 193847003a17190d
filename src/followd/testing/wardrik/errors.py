"""How Wardrik says no."""

from followd.testing.simulation.encoding import encode

_TYPES = {
    400: "invalid_request",
    401: "unauthorized",
    403: "forbidden",
    404: "not_found",
    409: "conflict",
    501: "not_supported",
    503: "unavailable",
}


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def error_body(status: int, message: str) -> bytes:
    return encode({"error": {"type": _TYPES.get(status, "internal"), "message": message}})
