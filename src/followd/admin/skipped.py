"""`retry --skipped`: asking the replicas to run skipped Events, and learning what came of it."""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

from followd.admin.failures import narrow_to
from followd.admin.wording import command_line, counted
from followd.dispatch.suspicion import LoopBlocked, ProcessDied
from followd.postgres import locks
from followd.postgres.database import Database
from followd.store import registry
from followd.store.skips import WAKE_KEY
from followd.store.suspects import DEATHS_TO_CONVICT

_POLL = 0.1
_FIRST_TO_SETTLE = 12
"""The migration from which replays settle skips."""

OUTCOMES = {
    "done": "done",
    "replayed": "covered by a replay",
    "skipped": "skipped again",
    "failed": "failed",
    "died": "given up, because the process ended during the call",
    "withdrawn": "not run, because another call ended the process",
    "pruned": "not run, because FOLLOWD_RETENTION has pruned the Event",
    "unwanted": "not run, because the handler's `types` or `source` leave the Event out",
    "ahead": "not run, because the handler was reset or dropped, and has not passed the Event",
    "waiting": "still to be run",
}


class Retried(NamedTuple):
    log_id: str
    sequence: int
    outcome: str
    """A key of `OUTCOMES`."""
    error: str | None
    traceback: str | None


class Report(NamedTuple):
    events: list[Retried]
    obstacle: str | None = None
    """Why some are still to be run. They stay asked for."""


_OPEN = """
o.kind = 'skip' AND o.handler = $1 AND o.settled_at IS NULL AND ($2::bigint IS NULL OR o.log = $2)
AND ($3::text IS NULL OR o.log IN (SELECT key FROM @schema.logs WHERE installation = $3))
"""
# Nothing says when 0.1 replayed a handler, only that its generation has risen.
_DOUBTFUL = f"""
SELECT count(DISTINCT (o.log, o.upto)) FROM @schema.omissions o
JOIN @schema.handlers h ON h.name = o.handler AND h.generation > 0
WHERE {_OPEN} AND o.at < (
    SELECT min(applied_at) FROM @schema.migrations WHERE version >= {_FIRST_TO_SETTLE})
"""
# An Event that has ended a process before gets one call for each request.
_ASK = f"""
WITH open AS (
    SELECT o.log, o.upto, bool_or(o.retry_asked_at IS NOT NULL) AS is_asked,
           max(greatest(t.deaths, (o.reason ~ $5)::integer)) AS deaths, min(CASE
               WHEN o.upto <= (SELECT upto FROM @schema.pruned WHERE log = o.log) THEN 'pruned'
               WHEN NOT @fn.is_passed(o, $4) THEN 'ahead' END) AS outcome
    FROM @schema.omissions o, @fn.latest_try(o) t WHERE {_OPEN} GROUP BY o.log, o.upto),
asked AS (
    UPDATE @schema.omissions o SET
        retry_asked_at = CASE WHEN outcome IS NULL THEN now() END,
        latest_try = jsonb_build_object(
            'outcome', outcome, 'deaths', deaths,
            'most_deaths', greatest(deaths + 1, {DEATHS_TO_CONVICT}))
    FROM open WHERE o.log = open.log AND o.upto = open.upto AND NOT is_asked
      AND o.handler = $1 AND o.settled_at IS NULL AND o.retry_asked_at IS NULL)
SELECT array_agg(log), array_agg(upto) FROM open
"""
_PROGRESS = f"""
SELECT h.state, h.upstream, left_over.*,
       EXISTS (SELECT FROM @fn.live_replicas() WHERE versions ? h.name) AS is_run
FROM @schema.handlers h, @fn.with_upstreams(h.upstream) upstreams, LATERAL (
    SELECT count(*) AS asked, every(
        CASE WHEN upstreams IS NOT NULL THEN @fn.all_passed(upstreams, o.log) < o.upto END IS TRUE
    ) AS blocked
    FROM @schema.omissions o WHERE {_OPEN} AND o.retry_asked_at IS NOT NULL) left_over
WHERE h.name = $1
"""
# A replay may have settled the skip, and then skipped the Event anew. The settled row is the one.
_OUTCOMES = """
SELECT l.log_id, wanted.upto, last.* FROM unnest($2::bigint[], $3::bigint[]) wanted (log, upto)
JOIN @schema.logs l ON l.key = wanted.log, LATERAL (
    SELECT CASE WHEN o.settled_at IS NULL THEN coalesce(t.outcome, 'waiting')
                WHEN o.settled_by = 'retry' THEN 'done' ELSE 'replayed' END, t.error, t.traceback
    FROM @schema.omissions o, @fn.latest_try(o) t
    WHERE o.log = wanted.log AND o.handler = $1 AND o.upto = wanted.upto
    ORDER BY o.settled_at IS NULL AND o.latest_try IS NULL, o.at DESC LIMIT 1) last
ORDER BY 1, 2
"""


async def retry_skipped(
    database: Database,
    name: str,
    log_id: str | None = None,
    *,
    installation: str | None = None,
    insist: Callable[[str], None],
) -> Report:
    """Returns once each open skip has had its try, or the rest cannot have theirs for now.

    `insist` is given a risk that the operator has to accept, and raises if they do not.
    """
    key = (await registry.find_undropped(database, name))["key"]
    which = (name, await narrow_to(database, log_id, installation), installation)
    if doubtful := await database.value(_DOUBTFUL, *which):
        insist(
            f"followd 0.1 recorded {counted(doubtful, 'skip')} of these, and may have replayed "
            f"{name} since. It did not note what a replay made up for, so effects could double"
        )
    fatal = f"^by .*: ({ProcessDied.__name__}|{LoopBlocked.__name__}): "
    async with database.transaction(timeout=None) as tx:
        await tx.fetch(locks.KEEP_HANDLER, key)
        ((logs, sequences),) = await tx.fetch(_ASK, *which, key, fatal)
        await tx.fetch("SELECT @fn.notify('@schema.work', $1)", f"{database.tag} {WAKE_KEY}")
    if not logs:
        return Report([])
    obstacle = await _until_tried(database, *which)
    async with database.transaction(timeout=None) as tx:
        rows = await tx.fetch(_OUTCOMES, name, logs, sequences)
    return Report([Retried(*row) for row in rows], obstacle)


async def _until_tried(
    database: Database, name: str, log: int | None, installation: str | None
) -> str | None:
    while True:
        began = time.monotonic()
        ((state, upstream, asked, blocked, is_run),) = await database.fetch(
            _PROGRESS, name, log, installation
        )
        if not asked:
            return None
        if state == "paused":
            return f"{name} is paused; they run after `{command_line('resume', name)}`"
        if not is_run:
            return f"no running replica has {name}; they run once one starts"
        if blocked:
            return f"{name} runs after {upstream}; they run once that has passed them again"
        await asyncio.sleep(_POLL + 4 * (time.monotonic() - began))
