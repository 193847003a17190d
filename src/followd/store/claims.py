"""Claiming work for a handler. The query itself is `sql/functions/claim.sql`."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta
from itertools import takewhile
from typing import NamedTuple

import msgspec

from followd.event import Event, events_of, unpack
from followd.handler import Handler
from followd.postgres.database import Database, Queries
from followd.store.lookout import floors_of
from followd.store.page_cache import CachedPage, Write

GROUP_BYTES = 2 * 1024 * 1024
GROUP_LOGS = 500
LARGE_PAGE = 2**20
"""A claim leaves a larger page in Postgres, to be read once there is memory for it."""
NOTED_EVENTS = 500
"""The most in a group after a replica's death, since one more would have each called singly."""
_SPARE_EVENTS = 100


class ClaimedPage(NamedTuple):
    log: int
    source: str
    installation: str
    log_id: str
    epoch: str
    generation: int
    backend: int
    other_filters: list[str] | None
    position: int
    after: int
    upto: int
    live: bool
    slow: bool
    attempts: int
    alone: bool
    slow_call: float | None
    noted: bool | None
    suspected: bool | None
    fatal: int | None
    deaths: int | None
    blocked_at: str | None
    start_at: datetime | None
    age: float
    body: bytes | None
    unread: int | None = None
    """The size of a large page. Until `read_large` has fetched it, its `body` is None."""
    stored_at: datetime | None = None
    page_end: int = 0
    cached: CachedPage | None = None
    """If set, it stands in for `body`."""

    @property
    def size(self) -> int:
        """The bytes of its page. It is 0 for a range in which no page is wanted."""
        return self.cached.size if self.cached else len(self.body or b"")

    def events(self) -> list[Event]:
        """All those of its page, which may reach beyond the claimed range."""
        if self.cached:
            return events_of(self.source, self.log_id, self.cached.records, self.installation)
        return unpack(self.source, self.log_id, self.body, self.installation) if self.body else []


class Scope(NamedTuple):
    """What a claim may take."""

    events: int
    live_first: bool = True
    take_slow: bool = False
    excluding: Collection[int] = ()
    only: Sequence[int] | None = None
    """These logs, in this order, instead of those at the head of the queue."""
    logs: int = GROUP_LOGS
    mix_failing: bool = False
    """Whether a failing log may be claimed with others."""


def hold_for(handler: Handler) -> timedelta:
    """How long a claimed call may take to end. `timeout` leaves out time lost to other calls."""
    return timedelta(seconds=handler.timeout, minutes=1)


def deployment(handler: Handler) -> tuple[str, int, str, str | None]:
    """The arguments by which SQL decides whether this replica's handler may work."""
    wanted = msgspec.json.encode(handler.filter).decode()
    return handler.name, handler.version, wanted, handler.after


async def claim(
    queries: Database | Queries,
    replica: str,
    handler: Handler,
    scope: Scope,
    cached: Mapping[datetime, Write] | None = None,
) -> list[ClaimedPage] | None:
    """The next pages of the logs that it could lock. None means: nothing yet, but ask again."""
    cached = dict(cached or {})  # The cache may drop a write while the query runs.
    rows = await queries.fetch(
        "SELECT * FROM @fn.claim($1, $2, $3, $4, $5, $6, $7, $8, $9, $10,"
        " $11, $12, $13, $14, $15, $16, $17, $18, $19, $20)",
        replica,
        *deployment(handler),
        handler.kind,
        hold_for(handler),
        [scope.live_first, not scope.live_first],
        scope.events,
        NOTED_EVENTS,
        # A listener's pages are in use side by side, so it takes at most one that is large.
        LARGE_PAGE if handler.kind == "listener" else GROUP_BYTES,
        scope.logs,
        _SPARE_EVENTS if handler.quiet_for else 0,
        LARGE_PAGE,
        list(cached),
        scope.take_slow,
        scope.mix_failing,
        list(scope.excluding),
        scope.only,
        floors_of(replica),
    )
    if rows and rows[0]["log"] is None:
        return None
    return [_from_cache(ClaimedPage(*row), cached) for row in rows]


def _from_cache(page: ClaimedPage, cached: Mapping[datetime, Write]) -> ClaimedPage:
    """A page that is not found is read as a large page is.

    Another replica may have stored it at the same time, or a handler may have changed how its
    connection decodes times.
    """
    found = page.stored_at and cached.get(page.stored_at, {}).get((page.log, page.page_end))
    return page._replace(unread=None, cached=found) if found else page


def before_large(pages: Sequence[ClaimedPage]) -> list[ClaimedPage]:
    return list(takewhile(lambda page: not page.unread, pages))


async def read_large(
    queries: Database | Queries, pages: Sequence[ClaimedPage]
) -> list[ClaimedPage]:
    """The pages with their bodies, up to any that has been erased since the claim."""
    whole = []
    for page in pages:
        if not page.unread:
            whole.append(page)
        elif body := await queries.value(
            "SELECT (SELECT body WHERE after < $2) FROM @schema.pages"
            " WHERE log = $1 AND upto >= $2 ORDER BY upto LIMIT 1",
            page.log,
            page.upto,
        ):
            whole.append(page._replace(body=body))
        else:
            break
    return whole
