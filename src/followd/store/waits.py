"""Work that waits for its handler's `delay` or `quiet_for`. See `sql/functions/waits.sql`."""

import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from followd.handler import Handler
from followd.postgres.database import Database, Queries
from followd.store.claims import ClaimedPage

_ROWS_A_STEP = 5000


class PageTimes(NamedTuple):
    """A row of `page_times`. `sql/functions/known.sql` explains the fields."""

    stored_at: datetime | None
    next_time: datetime | None
    next_stored_at: datetime | None
    missing_next: bool
    known_until: datetime
    heard_until: datetime | None
    """Only this proves a silence: the times of a log's own Events need not rise."""
    ended: bool
    gone: bool
    at: datetime


class Known(NamedTuple):
    """A moment up to which every move of an installation's logs has been told."""

    monotonic: float
    dated: float
    """The same moment by the source's clock, in seconds since 1970."""


class Unparked(NamedTuple):
    handlers: list[int]
    finished: bool


async def page_times(
    queries: Database | Queries, handler: Handler, pages: Sequence[ClaimedPage]
) -> list[PageTimes]:
    rows = await queries.fetch(
        "SELECT * FROM @fn.page_times($1, $2, $3)",
        [page.log for page in pages],
        [page.upto for page in pages],
        bool(handler.quiet_for),
    )
    return [PageTimes(*row) for row in rows]


async def follow_timings(database: Database) -> tuple[bool, bool]:
    """Returns whether any work is or may be parked, and whether all timings are up to date."""
    async with database.transaction(timeout=None) as tx:
        ((timed, finished),) = await tx.fetch("SELECT * FROM @fn.follow_timings()")
    return timed, finished


async def unpark_known(
    database: Database, epoch: str, known: Mapping[tuple[str, str], Known]
) -> Unparked:
    """`known` is by source and installation. It holds only in the `epoch` in which it was saved."""
    # Begun first, so that the server's `now()` is no later than the moment of the ages.
    async with database.transaction() as tx:
        now = time.monotonic()
        return await _unpark(
            tx,
            database.tag,
            "unpark_known($1, $2, $3, $4, $5, $6, $7)",
            epoch,
            [source for source, _ in known],
            [name for _, name in known],
            [now - each.monotonic for each in known.values()],
            [datetime.fromtimestamp(each.dated, UTC) for each in known.values()],
            _ROWS_A_STEP,
        )


async def unpark_unfollowed(database: Database) -> Unparked:
    return await _unpark(database, database.tag, "unpark_unfollowed($2)", _ROWS_A_STEP)


async def _unpark(queries: Database | Queries, replica: str, call: str, *args: object) -> Unparked:
    ((woken, finished, _),) = await queries.fetch(
        f"""
        SELECT woken, finished, (
            SELECT @fn.notify('@schema.work', $1 || ' ' || array_to_string(woken, ' '))
            WHERE woken <> '{{}}')
        FROM @fn.{call}
        """,
        replica,
        *args,
    )
    return Unparked(woken, finished)
