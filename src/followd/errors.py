"""Exceptions that cross followd's public surface, and unwrapping a group of errors."""

import math


class FollowdError(Exception):
    """Something the user can mend. The message names cause and remedy, and holds no secret."""


class Skip(Exception):
    """Raise from a handler to pass over this Event, on record. The call's writes roll back."""

    reason = "skipped by the handler"

    def __init__(self, reason: str = reason) -> None:
        super().__init__(reason)
        self.reason = str(reason)


class RetryAfter(Exception):
    """Raise from a handler to get this Event again after `seconds`. Its log waits meanwhile."""

    seconds = 1.0

    def __init__(self, seconds: float) -> None:
        if not 0 <= seconds < math.inf:
            raise ValueError(f"RetryAfter takes a number of seconds from 0 up, not {seconds!r}")
        super().__init__(f"the handler asked to wait {seconds:g} s")
        self.seconds = float(seconds)


def first_error(error: BaseException) -> BaseException:
    """The error without the wrapping that each task group gives it."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
