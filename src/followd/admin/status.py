"""Reading what `followd status` shows: the summary, and the logs behind it. health.py judges it."""

from datetime import datetime

import msgspec

from followd.admin.installation_summary import read_summary_of
from followd.installation import DEFAULT
from followd.postgres.database import Database
from followd.store.summary import SourceSummary, Summary

SHOWN = 20


class Totals(msgspec.Struct):
    logs: int = 0
    stored_events: int = 0


class Failure(msgspec.Struct):
    handler: str
    log_id: str
    sequence: int
    attempts: int
    error: str
    since: datetime
    retry_at: datetime
    installation: str = DEFAULT


class SetAside(msgspec.Struct):
    log_id: str
    source: str
    stored: int
    head: int
    reason: str
    since: datetime
    accepted: bool
    installation: str = DEFAULT


class Omission(msgspec.Struct):
    kind: str
    log_id: str
    handler: str | None
    first: int
    last: int
    reason: str
    at: datetime
    settled_by: str | None = None
    """For a skip that was made up for: `retry` or `replay`."""
    installation: str = DEFAULT


class Acceptance(msgspec.Struct):
    source: str
    installation: str
    origin: str
    at: datetime


class Installation(msgspec.Struct):
    source: str
    name: str
    leader: str | None
    state: str
    unproven: bool
    error: str | None
    since: datetime
    lag_seconds: float
    alike: int = 1
    """How many are in this state for the same reason, this one included."""


class Refusal(msgspec.Struct):
    """A replica whose token for an installation is not that installation's."""

    host: str
    source: str
    installation: str
    error: str


class Unlisted(msgspec.Struct):
    """The installations that are stored but have left the list."""

    installations: int = 0
    unfetched_events: int = 0


class Status(Summary):
    installations: list[Installation]
    """The first few that are stalled or behind, or the one that was asked about."""
    refusals: list[Refusal]
    """The first few, of those installations that another replica follows."""
    unlisted: dict[str, Unlisted]
    totals: dict[str, Totals]
    failures: list[Failure]
    """The oldest few of each handler."""
    set_aside: list[SetAside]
    omissions: list[Omission]
    """The newest few of each kind."""
    acceptances: list[Acceptance]
    backfill_seconds_left: dict[str, float | None]
    installation: str | None = None
    """The one that all this is about, if it is not about all of them."""


_DETAILS = """
WITH states AS MATERIALIZED (SELECT * FROM @fn.installation_states()),
installations AS (
    -- A common reason crowds out no rare one. Errors are compared as in `without_name`.
    SELECT *, count(*) OVER same_reason AS alike FROM states
    WHERE coalesce(name = $2, state IN ('stalled', 'behind'))
    WINDOW same_reason AS (PARTITION BY source, state, replace(error, ' ' || name, ' '))
    ORDER BY state DESC, row_number() OVER (same_reason ORDER BY lag_seconds DESC, since, name),
             alike DESC, since, name
    LIMIT $1),
refusals AS (
    SELECT r.host, l.source, l.installation, l.error
    FROM @fn.live_replicas() r JOIN @schema.listings l ON l.replica = r.id
    JOIN states s ON s.source = l.source AND s.name = l.installation
    WHERE l.unproven AND NOT s.unproven AND coalesce(s.name = $2, true) ORDER BY 1, 2, 3 LIMIT $1),
unlisted AS (
    SELECT source, count(*) AS installations, sum((
        SELECT coalesce(sum(head - stored), 0) FROM @schema.logs
        WHERE pending AND source = i.source AND installation = i.name)) AS unfetched_events
    FROM @schema.installations i
    WHERE source IN (SELECT source FROM states)
      AND (source, name) NOT IN (SELECT source, name FROM states) AND coalesce(name = $2, true)
      AND EXISTS (SELECT FROM @schema.logs WHERE source = i.source AND installation = i.name)
    GROUP BY source),
totals AS (
    SELECT source, count(*) FILTER (WHERE head > 0) AS logs,
           sum(greatest(stored - base, 0)) AS stored_events
    FROM @schema.logs WHERE state <> 'erased' AND ($2 IS NULL OR installation = $2)
    GROUP BY source),
failures AS (
    SELECT h.name AS handler, l.log_id, c.failed_sequence AS sequence, c.attempts, c.error,
           c.failing_since AS since, c.retry_at, l.installation
    FROM @schema.handlers h, LATERAL (
        SELECT * FROM @schema.cursors WHERE handler = h.key AND retry_at IS NOT NULL
          AND ($2 IS NULL OR log IN (SELECT key FROM @schema.logs WHERE installation = $2))
        ORDER BY failing_since LIMIT $1) c
    JOIN @schema.logs l ON l.key = c.log ORDER BY h.name, since),
set_aside AS (
    SELECT log_id, source, stored, head, trouble AS reason, troubled_since AS since, accepted,
           installation
    FROM @fn.followed_pending_logs()
    WHERE trouble IS NOT NULL AND coalesce(installation = $2, true)
    ORDER BY troubled_since LIMIT $1),
omissions AS (
    SELECT o.kind, l.log_id, o.handler, o.after + 1 AS first, o.upto AS last, o.reason, o.at,
           o.settled_by, l.installation
    FROM unnest('{skip,gap,loss,rewind}'::text[]) wanted, LATERAL (
        SELECT * FROM @schema.omissions WHERE kind = wanted
          AND ($2 IS NULL OR log IN (SELECT key FROM @schema.logs WHERE installation = $2))
        ORDER BY at DESC LIMIT $1) o
    JOIN @schema.logs l ON l.key = o.log ORDER BY o.at DESC),
acceptances AS (
    SELECT source, installation, origin, at FROM @schema.acceptances
    WHERE coalesce(installation = $2, true) ORDER BY at DESC LIMIT $1)
SELECT json_build_object(
    'installations', ARRAY(SELECT to_json(i) FROM installations i),
    'refusals', ARRAY(SELECT to_json(r) FROM refusals r),
    'unlisted', (SELECT coalesce(json_object_agg(source, u), '{}') FROM unlisted u),
    'totals', (SELECT coalesce(json_object_agg(source, t), '{}') FROM totals t),
    'failures', ARRAY(SELECT to_json(f) FROM failures f),
    'set_aside', ARRAY(SELECT to_json(s) FROM set_aside s),
    'acceptances', ARRAY(SELECT to_json(a) FROM acceptances a),
    'omissions', ARRAY(SELECT to_json(o) FROM omissions o))
"""


async def read_status(
    database: Database, shown: int = SHOWN, *, installation: str | None = None
) -> Status:
    summary = await read_summary_of(database, installation)
    async with database.transaction() as tx:
        details = msgspec.json.decode(await tx.value(_DETAILS, shown, installation))
    left = {source.name: _seconds_left(source) for source in summary.sources}
    fields = {**msgspec.to_builtins(summary), **details, "backfill_seconds_left": left}
    return msgspec.convert(fields | {"installation": installation}, Status)


def _seconds_left(source: SourceSummary) -> float | None:
    """Estimated both by logs and by Events, since either can be the bottleneck. The longer wins."""
    if not source.backfill.logs:
        return 0
    if not source.report:
        return None
    estimates = [
        left / rate
        for left, rate in (
            (source.backfill.logs, source.report.backfill_logs_per_second),
            (source.backfill.events, source.report.backfill_events_per_second),
        )
        if rate
    ]
    return max(estimates, default=None)
