"""How long to wait before trying again."""

import random
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

LONGEST_RETRY_AFTER = 300.0


def backoff(failures: int, *, first: float, cap: float) -> float:
    """A wait that doubles with each failure up to `cap`, less up to half for jitter."""
    return min(cap, first * 2.0 ** min(failures - 1, 32)) * random.uniform(0.5, 1)


def retry_after(header: str | None) -> float | None:
    """The seconds that a `Retry-After` header asks for, capped; None if it makes no sense."""
    if header is None:
        return None
    try:
        if header.strip().replace(".", "", 1).isdecimal():
            seconds = float(header)
        else:
            seconds = (parsedate_to_datetime(header) - datetime.now(UTC)).total_seconds()
    except (ValueError, TypeError, OverflowError):
        return None
    return min(seconds, LONGEST_RETRY_AFTER) if seconds > 0 else None
