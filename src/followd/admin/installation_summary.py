"""The summary as it is for one installation."""

import msgspec

from followd.admin.names import concerning
from followd.postgres.database import Database
from followd.store.lookout import floors_of
from followd.store.summary import Summary, read_summary

# This applies the rules of `read_summary` to one installation's logs. A test compares the two on a
# store that has no other.
_OF_ONE = """
WITH states AS MATERIALIZED (SELECT * FROM @fn.installation_states() WHERE name = $1),
own AS MATERIALIZED (
    SELECT key, source FROM @schema.logs WHERE installation = $1),
pending AS (SELECT * FROM @fn.followed_pending_logs() WHERE installation = $1),
unstored AS (
    SELECT source, live, count(*) AS logs, sum(head - stored) AS events,
           greatest(date_part('epoch', now() - min(behind_since)), 0) AS lag_seconds
    FROM pending WHERE head > stored AND trouble IS NULL GROUP BY source, live),
unhandled AS (SELECT * FROM @fn.backlogs($2, $1)),
-- A replica reports totals, which are this installation's only if it leads no other.
alone AS (
    SELECT l.source, r.report -> l.source AS report
    FROM @schema.leases l JOIN @fn.live_replicas() r ON r.id = l.leader
    WHERE l.installation = $1 AND NOT EXISTS (
        SELECT FROM @schema.leases
        WHERE leader = l.leader AND source = l.source AND installation <> $1)),
sources AS (
    SELECT source AS name, s.leader, (s.leader IS NOT NULL)::integer AS leaders, i.swept_at,
           losses.*,
           CASE WHEN s.state IS NULL THEN '{}' ELSE json_build_object(s.state, 1) END
               AS installations,
           coalesce(alone.report, '{}') || jsonb_build_object(
               'connected', coalesce(s.connected, false), 'error', s.error,
               'sweeping', coalesce(s.sweeping AND s.state <> 'stalled', false)) AS report,
           (SELECT count(*) FROM pending p WHERE p.source = known.source AND trouble IS NOT NULL)
               AS set_aside,
           coalesce((SELECT to_json(u) FROM unstored u WHERE u.source = known.source AND live),
                    '{}') AS live,
           coalesce((SELECT to_json(u) FROM unstored u WHERE u.source = known.source AND NOT live),
                    '{}') AS backfill
    FROM (SELECT source FROM states UNION SELECT source FROM own
          UNION SELECT source FROM @schema.installations WHERE name = $1) known
    LEFT JOIN states s USING (source) LEFT JOIN alone USING (source)
    LEFT JOIN (SELECT source, swept_at FROM @schema.installations WHERE name = $1) i USING (source),
    LATERAL (
        SELECT coalesce(sum(o.upto - o.after), 0) AS lost_events, max(o.at) AS last_loss_at
        FROM @schema.omissions o JOIN own ON own.key = o.log
        WHERE o.kind = 'loss' AND own.source = known.source) losses),
handlers AS (
    SELECT h.name,
           (SELECT count(*) FROM @schema.cursors c JOIN own ON own.key = c.log
            WHERE c.handler = h.key AND c.retry_at IS NOT NULL) AS failing,
           coalesce((SELECT to_json(u) FROM unhandled u WHERE handler = h.key AND live), '{}')
               AS live,
           coalesce((SELECT to_json(u) FROM unhandled u WHERE handler = h.key AND NOT live), '{}')
               AS backfill,
           coalesce((SELECT installations_behind FROM unhandled WHERE handler = h.key AND live), 0)
               AS installations_behind
    FROM @schema.handlers h)
SELECT json_build_object(
    'sources', (SELECT coalesce(json_object_agg(name, s), '{}') FROM sources s),
    'handlers', (SELECT coalesce(json_object_agg(name, h), '{}') FROM handlers h))
"""


async def read_summary_of(database: Database, installation: str | None) -> Summary:
    """None stands for all. The replicas and the handlers' states bear on every name, and stay."""
    summary = await read_summary(database)
    if installation is None:
        return summary
    async with database.transaction() as tx:
        own = msgspec.json.decode(await tx.value(_OF_ONE, installation, floors_of(database.tag)))
    whole = msgspec.to_builtins(summary)
    sources = []
    for source in whole["sources"]:
        if part := own["sources"].get(source["name"]):
            report = source["report"] and part["report"] | {
                "reading_list": source["report"]["reading_list"],
                "list_problems": concerning(installation, source["report"]["list_problems"]),
            }
            sources.append(source | part | {"report": report})
    handlers = [each | own["handlers"].get(each["name"], {}) for each in whole["handlers"]]
    return msgspec.convert(whole | {"sources": sources, "handlers": handlers}, Summary)
