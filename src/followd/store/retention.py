"""Pruning old Events that every handler has passed."""

from datetime import timedelta

from followd.postgres import locks
from followd.postgres.database import Database

_LOGS_PER_STEP = 500
_PAGES_PER_LOG = 200


async def prune(database: Database, retention: timedelta) -> int:
    """Go through all logs in short transactions. Returns how many Events were deleted."""
    total = after = 0
    while True:
        async with database.transaction() as tx:
            await tx.script(f"SET LOCAL enable_seqscan = off; {locks.KEEP_QUEUES}")
            if not await tx.value(locks.TRY_TO_PRUNE):
                return total  # Another replica is pruning.
            ((last, events, unfinished),) = await tx.fetch(
                _STEP, after, _LOGS_PER_STEP, _PAGES_PER_LOG, retention
            )
        if last is None:
            return total
        total += events
        after = last if unfinished is None else unfinished - 1


# A page counts as no older than those before it, so that only the start of a log is ever deleted.
_STEP = """
WITH step AS (
    SELECT key, stored FROM @schema.logs WHERE key > $1 ORDER BY key LIMIT $2),
aged AS MATERIALIZED (
    SELECT * FROM step WHERE now() - $4::interval > (
        SELECT least(newest, stored_at) FROM @schema.pages
        WHERE log = step.key ORDER BY upto LIMIT 1)),
expired AS (
    SELECT step.key AS log, oldest.upto FROM aged step, LATERAL (
        SELECT upto, max(least(newest, stored_at)) OVER (ORDER BY upto) AS time FROM @schema.pages
        WHERE log = step.key AND upto <= coalesce(
            (SELECT min(after) FROM @schema.work WHERE log = step.key), step.stored)
        ORDER BY upto LIMIT $3) oldest
    WHERE oldest.time < now() - $4::interval),
gone AS (
    DELETE FROM @schema.pages p USING expired WHERE p.log = expired.log AND p.upto = expired.upto
    RETURNING p.log, p.upto, p.newest, p.stored_at, p.events),
by_log AS (
    SELECT log, max(upto) AS upto, max(newest) AS newest, max(stored_at) AS stored_at,
           count(*) AS pages
    FROM gone GROUP BY log),
marked AS (
    INSERT INTO @schema.pruned (log, upto, newest, last_stored_at)
    SELECT log, upto, newest, stored_at FROM by_log
    ON CONFLICT (log) DO UPDATE SET
        upto = excluded.upto, newest = excluded.newest, last_stored_at = excluded.last_stored_at)
SELECT (SELECT max(key) FROM step), (SELECT coalesce(sum(events), 0) FROM gone),
       (SELECT min(log) FROM by_log WHERE pages = $3)
"""
