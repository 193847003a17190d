"""How far behind everything is. Reading it takes time by what is pending, not what is stored."""

from datetime import datetime

import msgspec

from followd.postgres.database import Database
from followd.store.lookout import floors_of


class Backlog(msgspec.Struct):
    logs: int = 0
    events: int = 0
    lag_seconds: float = 0


class IngestReport(msgspec.Struct):
    """The state of ingest over a source's installations. Each replica reports its part."""

    connected: bool = False
    error: str | None = None
    """Why it cannot be followed, if it has just one installation."""
    shortcomings: list[str] = []
    """What following may miss although it goes on, each with its remedy."""
    sweeping: bool = False
    """The sweep is unfinished, so more may be pending than the store knows."""
    budget: float | None = None
    burst: float | None = None
    streams: int = 0
    stream_limit: int = 0
    backfill_logs_per_second: float = 0
    backfill_events_per_second: float = 0
    reading_list: bool = False
    """Its installations are not known yet."""
    list_problems: list[str] = []
    list_saved: bool = False
    """Its list has no problem and is in `listings`, so a name that is not there has left it."""


class InstallationCounts(msgspec.Struct):
    """How many are in each state. `installation_states` in leases.sql says what each means."""

    following: int = 0
    reconnecting: int = 0
    behind: int = 0
    stalled: int = 0

    @property
    def listed(self) -> int:
        return self.following + self.reconnecting + self.behind + self.stalled


class SourceSummary(msgspec.Struct):
    name: str
    leader: str | None
    """The host of one replica that ingests it, of `leaders` in all."""
    leaders: int
    report: IngestReport | None
    """None if no replica has this source."""
    installations: InstallationCounts
    swept_at: datetime | None
    set_aside: int
    lost_events: int
    last_loss_at: datetime | None
    live: Backlog
    backfill: Backlog


class HandlerSummary(msgspec.Struct):
    name: str
    kind: str
    state: str
    after: str | None
    replicas: int
    failing: int
    installations_behind: int
    live: Backlog
    backfill: Backlog


class ReplicaSummary(msgspec.Struct):
    id: str
    host: str
    blocked_by: str | None = None
    """The handler and line, while user code blocks its event loop."""
    faults: list[str] = []
    """Why it cannot work, although its heartbeat goes on."""


class Summary(msgspec.Struct):
    replicas: list[ReplicaSummary]
    sources: list[SourceSummary]
    handlers: list[HandlerSummary]

    def is_held(self, name: str | None) -> bool:
        """Whether lag is expected: the handler, or one it runs after, is paused or backfilling."""
        unseen = {handler.name: handler for handler in self.handlers}
        while name and (handler := unseen.pop(name, None)):
            if handler.state == "paused" or handler.backfill.logs:
                return True
            name = handler.after
        return False


_SUMMARY = """
WITH replicas AS MATERIALIZED (SELECT * FROM @fn.live_replicas()),
pending AS MATERIALIZED (
    SELECT source, live, head, stored, trouble, behind_since FROM @fn.followed_pending_logs()),
states AS MATERIALIZED (SELECT * FROM @fn.installation_states()),
listed AS (
    SELECT s.source, min(leader) AS leader, count(DISTINCT leader) AS leaders,
           bool_and(connected) AS connected, bool_or(sweeping AND state <> 'stalled') AS sweeping,
           CASE WHEN count(*) = 1 THEN min(error) END AS error,
           CASE WHEN every(i.swept_at IS NOT NULL) THEN min(i.swept_at) END AS swept_at
    FROM states s LEFT JOIN @schema.installations i USING (source, name) GROUP BY s.source),
reports AS (
    SELECT key AS source, coalesce(bool_and(l.connected), false) AS connected,
           min(l.error) AS error,
           bool_or(coalesce(l.sweeping, false) OR reading_list) AS sweeping,
           min(budget) AS budget, min(burst) AS burst,
           sum(streams) AS streams, sum(stream_limit) AS stream_limit,
           sum(backfill_logs_per_second) AS backfill_logs_per_second,
           sum(backfill_events_per_second) AS backfill_events_per_second,
           bool_and(reading_list) AS reading_list,
           (array_agg(list_problems ORDER BY jsonb_array_length(list_problems) DESC))[1]
               AS list_problems,
           (array_agg(shortcomings ORDER BY jsonb_array_length(shortcomings) DESC))[1]
               AS shortcomings
    FROM replicas, jsonb_each(report) LEFT JOIN listed l ON l.source = key,
    jsonb_to_record(value) AS (
        budget float8, burst float8, streams integer, stream_limit integer, reading_list boolean,
        backfill_logs_per_second float8, backfill_events_per_second float8,
        list_problems jsonb, shortcomings jsonb)
    GROUP BY key),
unstored AS (
    SELECT source, live, count(*) AS logs, sum(head - stored) AS events,
           greatest(date_part('epoch', now() - min(behind_since)), 0) AS lag_seconds
    FROM pending WHERE head > stored AND trouble IS NULL GROUP BY source, live),
unhandled AS (SELECT * FROM @fn.backlogs($1, NULL)),
sources AS (
    SELECT s.name, i.leader, coalesce(i.leaders, 0) AS leaders, i.swept_at, losses.*,
           (SELECT to_json(r) FROM reports r WHERE source = s.name) AS report,
           (SELECT coalesce(json_object_agg(state, count), '{}') FROM (
                SELECT state, count(*) FROM states WHERE source = s.name GROUP BY state) counts)
               AS installations,
           (SELECT count(*) FROM pending WHERE source = s.name AND trouble IS NOT NULL)
               AS set_aside,
           coalesce((SELECT to_json(u) FROM unstored u WHERE source = s.name AND live), '{}')
               AS live,
           coalesce((SELECT to_json(u) FROM unstored u WHERE source = s.name AND NOT live), '{}')
               AS backfill
    FROM @schema.sources s LEFT JOIN listed i ON i.source = s.name, LATERAL (
        SELECT coalesce(sum(o.upto - o.after), 0) AS lost_events, max(o.at) AS last_loss_at
        FROM @schema.omissions o JOIN @schema.logs l ON l.key = o.log
        WHERE o.kind = 'loss' AND l.source = s.name) losses
    ORDER BY s.name),
handlers AS (
    SELECT h.name, h.kind, h.state, h.upstream AS after,
           (SELECT count(*) FROM replicas WHERE versions ? h.name) AS replicas,
           (SELECT count(*) FROM @schema.cursors
            WHERE handler = h.key AND retry_at IS NOT NULL) AS failing,
           coalesce((SELECT installations_behind FROM unhandled WHERE handler = h.key AND live), 0)
               AS installations_behind,
           coalesce((SELECT to_json(u) FROM unhandled u WHERE handler = h.key AND live), '{}')
               AS live,
           coalesce((SELECT to_json(u) FROM unhandled u WHERE handler = h.key AND NOT live), '{}')
               AS backfill
    FROM @schema.handlers h WHERE h.state <> 'dropped' ORDER BY h.name)
SELECT json_build_object(
    'replicas', ARRAY(
        SELECT json_build_object(
            'id', id, 'host', host, 'blocked_by', blocked_by, 'faults', coalesce(faults, '{}'))
        FROM replicas),
    'sources', ARRAY(SELECT to_json(s) FROM sources s),
    'handlers', ARRAY(SELECT to_json(h) FROM handlers h))
"""


async def read_summary(database: Database) -> Summary:
    async with database.transaction() as tx:
        summary = await tx.value(_SUMMARY, floors_of(database.tag))
        return msgspec.json.decode(summary, type=Summary)
