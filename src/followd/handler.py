"""What a user declares about a handler."""

import inspect
import math
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Literal, TypedDict

from followd.errors import FollowdError
from followd.event_filter import EventFilter, is_glob

Kind = Literal["handler", "batch_handler", "listener"]
Start = Literal["beginning", "now"] | datetime

SOURCES = ("wamp", "wardrik")
BUILTIN_PREFIX = "followd."
RUNS_HANDLER = f"{BUILTIN_PREFIX}runs"
_LONGEST_WAIT = timedelta(days=3653)
_NAME = re.compile(r"\w[\w.:/@ -]{0,99}")
_PARAMETERS = {
    "handler": ("event", "tx"),
    "batch_handler": ("events", "tx"),
    "listener": ("event",),
}


class Options(TypedDict, total=False):
    """The keyword arguments of `handler`, `batch_handler` and `listener`."""

    types: str | Sequence[str] | None
    source: str | None
    start: Start
    after: str | None
    version: int
    timeout: float
    concurrency: int
    max_events: int
    delay: timedelta | None
    quiet_for: timedelta | None


@dataclass
class Handler:
    """A user's function with its options, checked."""

    name: str
    kind: Kind
    function: Callable[..., Awaitable[object]]
    types: str | Sequence[str] | None = None
    source: str | None = None
    start: Start = "beginning"
    after: str | None = None
    version: int = 0
    timeout: float = 30.0
    concurrency: int = 8
    max_events: int = 5000
    delay: timedelta | None = None
    quiet_for: timedelta | None = None
    waits: bool = True
    """False in `deliver`, where every Event's wait counts as over."""
    shares: bool = False
    """The user has set no `concurrency`, so it shares the replica's connections."""
    filter: EventFilter = field(init=False)

    def __post_init__(self) -> None:
        types = "*" if self.types is None else self.types
        types = [types] if isinstance(types, str) else types
        globs = list(types) if isinstance(types, Iterable) else []
        self._check(globs)
        self.filter = EventFilter(self.source, tuple(sorted(set(globs))))

    @property
    def timing(self) -> dict[str, float]:
        """`delay` and `quiet_for` in seconds, where they are set."""
        options = {"delay": self.delay, "quiet_for": self.quiet_for}
        return {name: span.total_seconds() for name, span in options.items() if span}

    def _check(self, globs: list[str]) -> None:
        if not isinstance(self.name, str) or not _NAME.fullmatch(self.name):
            raise FollowdError(
                f"a {self.kind} needs a name of up to 100 letters, digits and punctuation, "
                f'as in @app.{self.kind}("billing"); got {self.name!r}'
            )
        parameters = _PARAMETERS[self.kind]
        aware = isinstance(self.start, datetime) and self.start.tzinfo is not None
        rules = {
            f"it must be `async def` and take ({', '.join(parameters)})": is_async_of(
                self.function, len(parameters)
            ),
            '`types` must be a glob or a list of globs, as in ["*.run.failed", "*.run.crashed"]': (
                globs and all(map(is_glob, globs))
            ),
            f"`source` must be one of {', '.join(SOURCES)}": self.source in (None, *SOURCES),
            '`start` must be "beginning", "now" or a datetime with a time zone': (
                aware or self.start in ("beginning", "now")
            ),
            "`after` must be another handler's name": (
                isinstance(self.after, str | None) and self.after not in ("", self.name)
            ),
            "`version` must be a whole number from 0 up": _is_count(self.version, 0),
            "`timeout` must be a positive number of seconds": (
                isinstance(self.timeout, int | float) and 0 < self.timeout < math.inf
            ),
            "`concurrency` must be a whole number from 1 up": _is_count(self.concurrency, 1),
            "`max_events` must be a whole number from 1 up": _is_count(self.max_events, 1),
            "`delay` must be a timedelta from 0 to ten years, as in timedelta(hours=1)": (
                _is_wait(self.delay)
            ),
            "`quiet_for` must be a timedelta over 0 and up to ten years, as in "
            "timedelta(minutes=10)": _is_wait(self.quiet_for) and self.quiet_for != timedelta(0),
        }
        for rule, kept in rules.items():
            if not kept:
                raise FollowdError(f"{self.kind} {self.name!r}: {rule}")


def is_async_of(function: Callable[..., object], arguments: int) -> bool:
    """Whether `function` is asynchronous and can be called with that many arguments."""
    try:
        inspect.signature(function).bind(*range(arguments))
    except TypeError:
        return False
    forms = (function, inspect.unwrap(function), type(function).__call__)
    return any(map(inspect.iscoroutinefunction, forms))


def _is_wait(value: object) -> bool:
    return value is None or (
        isinstance(value, timedelta) and timedelta(0) <= value <= _LONGEST_WAIT
    )


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, int) and least <= value < 2**31
