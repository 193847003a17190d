"""`followd wait`: waiting until a handler has caught up, and saying why it will not."""

import asyncio
import time
from collections.abc import Callable

from followd.admin.installation_summary import read_summary_of
from followd.admin.names import require_installation
from followd.admin.wording import counted
from followd.errors import FollowdError
from followd.postgres.database import Database
from followd.store import registry
from followd.store.summary import HandlerSummary, Summary
from followd.text import printable

_POLL = 0.1
_OBSTACLE_POLL = 2.0
_EMPTY_SWEEP = 2.0
"""How long to wait for the sweep of a source with no logs, whose end may never be announced."""

_SWEEPING = """
SELECT true FROM @fn.live_replicas(), jsonb_each(report)
WHERE key = ANY ($1) AND value -> 'reading_list' = 'true'
UNION ALL
SELECT true FROM @fn.listed() l
LEFT JOIN @schema.installations i ON i.source = l.source AND i.name = l.installation
WHERE l.source = ANY ($1) AND l.sweeping AND i.swept_at IS NULL
  AND l.installation = coalesce($3, l.installation)
  AND ($2 OR EXISTS (SELECT FROM @schema.logs WHERE source = i.source AND installation = i.name))
LIMIT 1
"""
_PENDING_HEADS = """
SELECT address, head FROM @fn.followed_pending_logs()
WHERE source = ANY ($1) AND installation = coalesce($2, installation)
"""
# A head falls when its log is rewound or muted. Events that a log has been set aside before are
# still missing, but nothing is known to be missing from a log whose reread has been given up.
_STILL_UNSTORED = """
SELECT address, awaited.head
FROM unnest($1::text[], $2::bigint[]) awaited (address, head)
JOIN @fn.followed_pending_logs() l USING (address)
WHERE l.stored < least(awaited.head, l.head)
   OR l.must_reread AND (l.trouble IS NULL OR l.retry_at <= now())
"""
_HAS_WORK = """
SELECT true FROM (
    SELECT log FROM @schema.work WHERE handler = $1 AND due > '-infinity' AND since <= $2
    UNION ALL
    SELECT log FROM @fn.overdue_work() WHERE handler = $1 AND greatest(since, waits_until) <= $2) w
WHERE $3::text IS NULL OR (SELECT installation FROM @fn.current_log(w.log)) = $3
LIMIT 1
"""
_STALLED = """
SELECT s.source, s.name, s.error FROM @fn.installation_states() s
LEFT JOIN @schema.installations i USING (source, name)
WHERE s.state = 'stalled' AND s.name = coalesce($3, s.name) AND s.source = ANY ($2) AND (
    s.sweeping AND i.swept_at IS NULL
    OR EXISTS (SELECT FROM @schema.logs
               WHERE pending AND source = s.source AND installation = s.name)
    OR EXISTS (SELECT FROM @schema.work WHERE handler = $1 AND waits_until <= now()
                                          AND waits_in = @fn.waits_in(s.source, s.name)))
ORDER BY s.source, s.name
"""
_SET_ASIDE = """
SELECT count(*), bool_or(overdue) FROM (
    SELECT head > stored AS unfetched,
           key IN (SELECT log FROM @fn.overdue_work() WHERE handler = $1) AS overdue
    FROM @fn.followed_pending_logs()
    WHERE trouble IS NOT NULL AND source = ANY ($2) AND installation = coalesce($3, installation)) l
WHERE unfetched OR overdue
"""
_LEFT_UNFETCHED = """
SELECT sum(head - stored)::bigint FROM @schema.logs
WHERE pending AND head > stored AND installation = $2
  AND source = ANY ($1) AND source IN (SELECT name FROM @schema.sources)
  AND key NOT IN (SELECT key FROM @fn.followed_pending_logs())
"""


async def until_caught_up(
    database: Database,
    name: str,
    timeout: float | None,
    *,
    installation: str | None = None,
    on_obstacle: Callable[[str], None] | None = None,
) -> None:
    """Return once the handler has passed every Event that followd knows of now, and that is due.

    `on_obstacle` is told each new reason why that will not happen unless somebody acts.
    """
    await require_installation(database, installation)
    passing = asyncio.create_task(_until_passed(database, name, installation))
    told = None
    try:
        async with asyncio.timeout(timeout):
            while on_obstacle and not passing.done():
                if (why := await obstacle(database, name, installation)) and why != told:
                    on_obstacle(told := why)
                await asyncio.wait([passing], timeout=_OBSTACLE_POLL)
            await passing
    except TimeoutError:
        why = await obstacle(database, name, installation) or "`followd status` shows how far it is"
        raise FollowdError(f"{name} has not caught up in {timeout:g} s; {why}") from None
    finally:
        passing.cancel()
        await asyncio.wait([passing])


async def _until_passed(database: Database, name: str, installation: str | None) -> None:
    handler = await registry.find_undropped(database, name)
    await _until_swept(database, handler["sources"], installation)
    await _until_stored(database, handler["sources"], installation)
    # A replay queues the same Events as new work, and raises the generation.
    generation = None
    while generation != handler["generation"]:
        generation, now = handler["generation"], await database.value("SELECT now()")
        while await database.value(_HAS_WORK, handler["key"], now, installation):
            await asyncio.sleep(_POLL)
        handler = await registry.find_undropped(database, name)  # Dropping empties the queue too.
    # An installation that has left the list holds up no wait, but is not called caught up by name.
    if installation and (
        left := await database.value(_LEFT_UNFETCHED, handler["sources"], installation)
    ):
        raise FollowdError(
            f"{name} cannot catch up: {installation} left the list before followd had fetched "
            f"{counted(left, 'Event')} of it; list it again"
        )


async def _until_swept(database: Database, sources: list[str], installation: str | None) -> None:
    patient_until = time.monotonic() + _EMPTY_SWEEP
    while await database.value(_SWEEPING, sources, time.monotonic() < patient_until, installation):
        await asyncio.sleep(_POLL)


async def _until_stored(database: Database, sources: list[str], installation: str | None) -> None:
    awaited = await database.fetch(_PENDING_HEADS, sources, installation)
    while awaited:
        began = time.monotonic()
        if awaited := await database.fetch(_STILL_UNSTORED, *zip(*awaited, strict=True)):
            await asyncio.sleep(_POLL + 4 * (time.monotonic() - began))


async def obstacle(database: Database, name: str, installation: str | None = None) -> str | None:
    """Why the handler will not catch up unless somebody acts, if that is so."""
    summary = await read_summary_of(database, installation)
    if why := _handlers_obstacle(summary, name):
        return why
    if not (row := (await registry.read_all(database)).get(name)):
        return None
    scope = row["key"], row["sources"], installation
    if stalled := await database.fetch(_STALLED, *scope):
        source, first, error = stalled[0]
        why = (
            f"the {source} installation {first} is stalled ({printable(error or 'not connected')})"
        )
        return f"{why}, and {len(stalled) - 1:,} more" if len(stalled) > 1 else why
    ((set_aside, overdue),) = await database.fetch(_SET_ASIDE, *scope)
    if set_aside:
        kind = "overdue" if overdue else "unfetched"
        return f"it has {kind} Events in {counted(set_aside, 'log')} that followd has set aside"
    if not summary.replicas and await database.fetch(_PENDING_HEADS, row["sources"], installation):
        return "no replica is running"
    return None


def _handlers_obstacle(summary: Summary, name: str) -> str | None:
    """What stops the handler itself, or the nearest of those that it runs after."""
    owed = {each.name for each in summary.handlers if each.live.logs or each.backfill.logs}
    handlers = {each.name: each for each in summary.handlers}
    handler = handlers.pop(name) if name in owed else None
    while handler:
        if handler.name in owed and (state := _stopped(handler)):
            upstream = "" if handler.name == name else f"runs after {handler.name}, which "
            return f"it {upstream}{state}"
        handler = handlers.pop(handler.after or "", None)
    return None


def _stopped(handler: HandlerSummary) -> str | None:
    if handler.state == "paused":
        return "is paused"
    if not handler.replicas:
        return "is on no running replica"
    return f"is failing in {counted(handler.failing, 'log')}" if handler.failing else None
