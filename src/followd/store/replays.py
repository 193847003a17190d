"""Where a replay restarts each log, and putting cursors back. See `sql/functions/replay.sql`."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from followd.handler import Handler
from followd.postgres import locks
from followd.postgres.database import Database, Queries
from followd.store import registry

_CURSORS_A_STEP = 2000


class Part(NamedTuple):
    """What a partial replay is narrowed to. Each condition that is set must hold."""

    log_ids: Sequence[str] | None = None
    installation: str | None = None
    since: datetime | None = None


class Restart(NamedTuple):
    log: int
    log_id: str
    after: int
    stored: int


# The queue says how far a handler has come. Its cursor stays behind pages that it did not want.
_RESTARTS = """
WITH candidates AS MATERIALIZED (
    SELECT l.key, l.log_id, l.stored FROM @schema.logs l
    WHERE l.state <> 'erased' AND l.stored > 0 AND ($2 OR l.source = ANY ($3))
      AND ($5::text[] IS NULL OR l.log_id = ANY ($5)) AND ($6::text IS NULL OR l.installation = $6)
      AND ($7::timestamptz IS NULL OR l.newest >= $7))
SELECT key, log_id, coalesce(after, stored), stored
FROM candidates, @fn.restart_point(key, coalesce($4::timestamptz, '-infinity'), $7) after
WHERE $2 OR after < stored AND after <= coalesce(@fn.passed($1, key), stored)
ORDER BY key
"""


async def find_restarts(
    queries: Database | Queries, handler: Handler, part: Part | None
) -> list[Restart]:
    """With no `part`, every log. Refuses if any of the Events to come again has been pruned."""
    row = await registry.find(queries, handler.name)
    # A partial replay keeps the `start` that is stored, and a whole one takes it from the code.
    if part:
        start = row["start_at"]
        await registry.require_unpruned(
            queries,
            handler.name,
            max(filter(None, (start, part.since)), default=None),
            part.log_ids,
            part.installation,
            remedy="pass a --since later than {}",
        )
    else:
        start = registry.start_of(handler, row["registered_at"])
        await registry.require_unpruned(queries, handler.name, start)
    arguments = (row["key"], part is None, row["sources"], start, *(part or Part()))
    return [Restart(*each) for each in await queries.fetch(_RESTARTS, *arguments)]


async def add_cursors(database: Database, key: int, restarts: Sequence[Restart]) -> None:
    """Give the handler a cursor in each of these logs, so that `move_back` need not stop ingest.

    Ingest adds a missing cursor itself, and would fail on one that a replay has yet to commit.
    So they are added in short transactions of their own. A cursor alone makes nothing owed.
    """
    for first in range(0, len(restarts), _CURSORS_A_STEP):
        logs = [each.log for each in restarts[first : first + _CURSORS_A_STEP]]
        async with database.transaction(timeout=None) as tx:
            await tx.fetch(locks.STOP_QUEUEING)
            await tx.fetch("SELECT @fn.add_cursors($1, $2)", key, logs)


async def move_back(tx: Queries, key: int, restarts: Sequence[Restart]) -> None:
    """Restart these logs, and refuse whatever an earlier claim of one may still write.

    A cursor can return to the position that such a claim saw, so comparing positions is not enough.
    A new generation refuses every earlier claim. In other logs that only repeats calls that rolled
    back, except for a listener. So a listener keeps its generation, and just these logs lose their
    holder: a replica does not claim a log again while it has a call in that log to record.
    """
    await tx.fetch(
        "SELECT @fn.move_back($1, $2, $3)",
        key,
        [each.log for each in restarts],
        [each.after for each in restarts],
    )
    await tx.fetch(
        "UPDATE @schema.handlers SET generation = generation + 1"
        " WHERE key = $1 AND kind <> 'listener'",
        key,
    )


async def settle_all_skips(tx: Queries, name: str) -> None:
    """For a whole replay, once its `start` is stored. It covers no skip from before that."""
    await tx.fetch(
        """
        UPDATE @schema.omissions o
        SET settled_at = now(), settled_by = 'replay', retry_asked_at = NULL, latest_try = NULL
        FROM @schema.handlers h
        WHERE h.name = $1 AND o.kind = 'skip' AND o.handler = $1 AND o.settled_at IS NULL
          AND o.upto > @fn.restart_point(o.log, h.start_at, NULL)
        """,
        name,
    )
