"""What ingest needs of a source, and what a source may tell it."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, NoReturn, Protocol

from followd.errors import FollowdError
from followd.event import Notice, Record

RUN_ENDINGS = ("completed", "failed", "cancelled", "crashed", "deadline_exceeded")
"""Every value of `Event.outcome`. An Event of the type `SOURCE.run.ENDING` ends its Run."""


class SourceError(FollowdError):
    """A request that gave no usable answer."""

    result = "unavailable"
    """Its label in the metrics."""

    def __init__(
        self, message: str, status: int | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after
        self.is_server_error = (status or 0) >= 500


class Unavailable(SourceError):
    """The source as a whole is down or busy, or rejects the credential."""


class Outage(Unavailable):
    """It may well pass by itself, as during a release of the source."""


class NotTaken(Outage):
    """The source cannot have acted on the request, so even a decision may be sent again."""


class Silent(Outage):
    """The request was sent, and no reply came in time."""


class Buffered(Unavailable):
    """A stream's bytes do not come as they are sent."""

    def __init__(self, symptom: str) -> None:
        super().__init__(
            f"{symptom}, as when a proxy buffers it; turn off buffering and compression for "
            "text/event-stream there (in nginx: `proxy_buffering off`)"
        )


class Refused(SourceError):
    """The source answered, and refused this one thing."""

    result = "refused"

    @property
    def gone(self) -> bool:
        return self.status in (403, 404, 410)


class Unreadable(SourceError):
    """The reply cannot be parsed. Asking for less may help."""

    result = "unreadable"


class TooLarge(Unreadable):
    pass


class Page(NamedTuple):
    records: Sequence[Record]
    more: bool = False
    flaw: str | None = None
    """Why the Event after `records` cannot be stored, if one cannot."""


class InterruptChange(NamedTuple):
    """What an Event does to the open interrupts of its Run."""

    closes: dict[str, Any]
    """Those that have these fields are closed first, so `{}` closes them all."""
    opens: list[Any]


class Rate(NamedTuple):
    per_second: float
    burst: float


class Quota(NamedTuple):
    """What a reply said of the rate limit."""

    rate: Rate | None
    remaining: int | None


class Feed(Protocol):
    """Where a source tells which logs have moved. None of its plain methods waits."""

    @property
    def watermark(self) -> str | None:
        """The last watermark that was marked, or else the one that an earlier leader saved."""

    @property
    def sweep_due(self) -> bool: ...

    async def addresses(self) -> list[str]:
        """Every log that is known so far."""

    def announce(self, notice: Notice) -> None: ...

    def mark(self, watermark: str) -> None:
        """Resuming from here will tell of every move that has not been announced yet."""

    def sweeping(self, *, paused: bool) -> None:
        """A sweep is under way until `swept`. If `paused`, it may have announced every log."""

    def swept(self) -> None:
        """The head of every log has now been announced."""

    def heard(self, monotonic: float, dated: float) -> None:
        """Every move up to this moment has been announced. `dated` is by the source's clock."""

    def malformed(self) -> None:
        """A notice could not be read, so a sweep is due."""

    def falls_short(self, shortcomings: list[str]) -> None:
        """All that following may miss now. Each text says what, and the remedy."""

    def connected(self) -> None: ...

    def disconnected(self, error: SourceError | None) -> None: ...


class Stream(Protocol):
    """One log's Events as they happen. Iteration ends when the connection does."""

    def __aiter__(self) -> AsyncIterator[Page]: ...

    @property
    def reopen_after(self) -> float:
        """Once it has ended: the seconds to let pass before opening it again."""


class Tokens(Protocol):
    """Where requests get their bearer token."""

    name: str
    """Where the user sets it."""

    async def token(self, *, fresh: bool) -> str:
        """Unless `fresh`, it may be some seconds old."""

    def forget(self) -> None:
        """The source has refused it."""


class Source(Protocol):
    """A service with logs. An `address` names one of them."""

    name: str
    installation: str
    """The name of the installation that `credential` is meant to be of."""
    origin: str
    credential: Tokens
    page_size: int
    rate: Rate | None
    """Its documented limit on requests."""
    on_quota: Callable[[Quota], None]
    renumbers: bool
    """A log that starts over is normal here, and needs no operator's consent."""
    hides_logs: bool
    """A log that a sweep leaves out may only be forbidden or forgotten."""
    unique_addresses: bool
    """No two installations have a log at the same address."""
    landmarks: Sequence[str]
    """The addresses at which every installation has a log."""
    interaction_type: str | None
    """The type of Event after which `interactions` is to be read, if there is such a list."""

    @property
    def stream(self) -> Callable[[str, int], AbstractAsyncContextManager[Stream]] | None:
        """Opens a log's own stream after a sequence, where that saves requests."""

    def using(self, credential: Tokens) -> "Source":
        """The same source, over the same connections, with other tokens.

        Its `on_quota` starts as this one's, and from then on each is set without the other.
        """

    def patient(self, on_wait: Callable[[str], None] = ...) -> "Source":
        """A copy whose requests ride out an `Outage`, and tell `on_wait` when one begins.

        A source that is patient already is returned as it is.
        """

    def deployment_of(self, record: Record) -> str | None:
        """The name that an Event gives its installation, if it gives any."""

    async def watch(self, feed: Feed) -> NoReturn:
        """Tell the feed of every move, through any failure."""

    async def reopen_unanswered_stream(self) -> None:
        """If `watch` was cancelled while a stream was opening, raise unless that one can open."""

    async def page(self, address: str, after: int, limit: int) -> Page: ...

    async def interactions(self, address: str) -> dict[str, bytes] | None:
        """The JSON of each open Interaction by id; None where Events alone tell."""

    async def decide(self, address: str, interaction_id: str, decision: str) -> str:
        """Send a decision, given as JSON, and return the reply."""

    async def run_state(self, address: str, run_id: str) -> "RunState | None":
        """What the source knows of a Run that may have no Event yet."""

    async def close(self) -> None: ...


class RunState(NamedTuple):
    record: Any
    error_code: str | None
