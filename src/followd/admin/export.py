"""Reading out stored Events in bulk."""

from collections.abc import AsyncIterator, Sequence
from datetime import datetime
from typing import NamedTuple

import asyncpg

from followd.event import Event, unpack
from followd.event_filter import EventFilter
from followd.postgres.database import Database, DatabaseUnavailable

_LOGS_PER_STEP = 500
_BYTES_PER_STEP = 2**20

_IN_SCOPE = """
($1::text IS NULL OR l.installation = $1) AND ($2::text[] IS NULL OR l.log_id = ANY ($2))
"""
_NEXT_LOGS = f"""
SELECT key, stored, source, log_id, installation FROM @schema.logs l
WHERE {_IN_SCOPE} AND (newest < $3) IS NOT TRUE AND key > $4 AND key <= $5 ORDER BY key LIMIT $6
"""
_PRUNED = f"""
SELECT count(*), max(p.newest) FROM @schema.pruned p JOIN @schema.logs l ON l.key = p.log
WHERE {_IN_SCOPE} AND (p.newest < $3) IS NOT TRUE
"""
# A live log is behind for a moment with every Event, which is no reason to warn.
_UNFETCHED = f"""
SELECT count(*), sum(head - stored)::bigint FROM @schema.logs l
WHERE pending AND head > stored AND {_IN_SCOPE} AND (newest >= $3) IS NOT TRUE
  AND (trouble IS NOT NULL OR NOT live OR behind_since < now() - interval '5s')
"""


class Selection(NamedTuple):
    """The Events with since <= time < until. None stands for no condition."""

    since: datetime | None
    until: datetime | None
    types: EventFilter
    log_ids: Sequence[str] | None
    installation: str | None

    def select(self, events: list[Event]) -> list[Event]:
        if since := self.since:
            events = [event for event in events if event.time >= since]
        if until := self.until:
            events = [event for event in events if event.time < until]
        return self.types.select(events)


class Pruned(NamedTuple):
    logs: int
    newest: datetime


class Unfetched(NamedTuple):
    logs: int
    events: int


async def stored_events(database: Database, wanted: Selection) -> AsyncIterator[list[Event]]:
    """Log by log in the order in which they became known, and each in sequence.

    No transaction is open between two steps. It ends however fast the store grows, because it
    leaves out the logs that appear meanwhile, and fixes each log's end before it reads that log.
    """
    scope = (wanted.installation, wanted.log_ids, wanted.since)
    after, last = 0, await database.value("SELECT max(key) FROM @schema.logs")
    while logs := await _fetch(database, _NEXT_LOGS, *scope, after, last, _LOGS_PER_STEP):
        async for events in _events_of(database, logs, wanted):
            yield events
        after = logs[-1]["key"]


async def unfetched(database: Database, wanted: Selection) -> Unfetched | None:
    """The known Events that may match and are not stored. Ask before the export begins."""
    ((logs, events),) = await _fetch(
        database, _UNFETCHED, wanted.installation, wanted.log_ids, wanted.until
    )
    return Unfetched(logs, events) if logs else None


async def pruned(database: Database, wanted: Selection) -> Pruned | None:
    """What retention has deleted that may have matched. Ask last, to cover the export's time."""
    ((logs, newest),) = await _fetch(
        database, _PRUNED, wanted.installation, wanted.log_ids, wanted.since
    )
    return Pruned(logs, newest) if logs else None


async def _events_of(
    database: Database, logs: list[asyncpg.Record], wanted: Selection
) -> AsyncIterator[list[Event]]:
    after = 0
    while logs:
        rows = await _fetch(
            database,
            "SELECT place, upto, body FROM @fn.export_pages($1, $2, $3, $4, $5, $6, $7)",
            [log["key"] for log in logs],
            [log["stored"] for log in logs],
            after,
            wanted.since,
            wanted.until,
            wanted.types.like_patterns,
            _BYTES_PER_STEP,
        )
        events, unread = [], []
        for place, upto, body in rows:
            if body is None:
                unread, after = logs[place - 1 :], upto
            else:
                _, _, source, log_id, installation = logs[place - 1]
                events += unpack(source, log_id, body, installation)
        yield wanted.select(events)
        logs = unread


async def _fetch(database: Database, sql: str, *args: object) -> list[asyncpg.Record]:
    """Asks twice, because the connection may have been closed while a slow reader kept it idle."""
    try:
        return await database.fetch(sql, *args)
    except DatabaseUnavailable:
        return await database.fetch(sql, *args)
