-- Where each queue begins.
--
-- Finished work stays in the index `work_due` for as long as any snapshot is open. So each replica
-- remembers a floor for each handler and lane: a time before which no row is due, or ever will be.
-- Every walk of the index starts there. For that to hold, whoever writes `due` must write no time
-- earlier than a clock_timestamp() that the same statement has read. Parked work, whose
-- `due` is '-infinity', is in no queue.

CREATE FUNCTION @fn.queue_name(_handler integer, _live boolean) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT _handler::text || CASE WHEN _live THEN ' live' ELSE ' backfill' END
$$;

-- The floor of one queue. `_floors` is what `raise_floors` returned, and holds only in its own epoch.
CREATE FUNCTION @fn.floor_of(_floors jsonb, _epoch text, _handler integer, _live boolean)
RETURNS timestamptz LANGUAGE sql STABLE AS $$
    SELECT coalesce(
        CASE WHEN _floors ->> 'epoch' = _epoch
             THEN (_floors ->> @fn.queue_name(_handler, _live))::timestamptz END,
        '-infinity')
$$;

-- A time before which no row of work that is still to be committed can be due.
CREATE FUNCTION @fn.settled_until() RETURNS timestamptz LANGUAGE sql AS $$
    -- A statement locks its table before it reads the clock. Another role's start may be hidden.
    SELECT least(now(), min(coalesce(
               (SELECT a.xact_start FROM pg_stat_get_activity(l.pid) a WHERE a.pid = l.pid),
               '-infinity')))
           - interval '2s'  -- covers a step of the clock that is too small to be noticed
    FROM pg_locks l
    WHERE l.relation = '@schema.work'::regclass AND l.mode = 'RowExclusiveLock'
      AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
$$;

-- Raises the floors, and says which of the named handlers have work that is due.
CREATE FUNCTION @fn.raise_floors(_floors jsonb, _names text[], OUT floors jsonb, OUT due jsonb)
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    epoch text := @fn.epoch();
    -- Read in a statement of its own, so that the walk below sees all that was committed by then.
    settled timestamptz := @fn.settled_until();
BEGIN
    SELECT jsonb_build_object('epoch', epoch) || coalesce(jsonb_object_agg(
               @fn.queue_name(h.key, lane), greatest(old, least(first.due, settled))), '{}'),
           coalesce(jsonb_object_agg(h.name, h.key) FILTER (
               WHERE first.due <= clock_timestamp() AND h.state = 'active' AND h.name = ANY (_names)
           ), '{}')
    INTO floors, due
    FROM @schema.handlers h
    CROSS JOIN unnest('{t,f}'::boolean[]) lane
    CROSS JOIN @fn.floor_of(_floors, epoch, h.key, lane) old
    LEFT JOIN LATERAL (
        SELECT w.due FROM @schema.work w
        WHERE w.handler = h.key AND w.live = lane AND w.due >= old
          AND w.due > '-infinity'  -- lets the partial index serve
        ORDER BY w.due LIMIT 1) first ON true;
END $$;

-- What each handler is owed in each lane, and since when. Work that is only waiting is left out.
-- NULL for `_installation` means all of them.
CREATE FUNCTION @fn.backlogs(_floors jsonb, _installation text)
RETURNS TABLE (
    handler integer, live boolean, logs bigint, events numeric, lag_seconds float8,
    installations_behind bigint  -- those with live work that has waited for over a minute
) LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET jit = off AS $$
DECLARE
    epoch text := @fn.epoch();
    overdue timestamptz := now() - interval '1min';
BEGIN
    RETURN QUERY
    WITH late AS MATERIALIZED (
        SELECT w.handler, w.live, w.log, w.after, w.upto, greatest(w.since, w.waits_until) AS since
        FROM @fn.overdue_work() w)
    SELECT h.key, lane, owed.logs, owed.events, greatest(date_part('epoch', now() - owed.since), 0),
           CASE
        WHEN NOT lane OR owed.since >= overdue OR h.state <> 'active' THEN 0
        WHEN _installation IS NOT NULL THEN 1
        WHEN NOT EXISTS (SELECT FROM @schema.installations WHERE name <> 'default') THEN 1
        ELSE (SELECT count(DISTINCT l.installation)
              FROM (SELECT w.log FROM @schema.work w
                    WHERE w.handler = h.key AND w.live AND w.due > '-infinity' AND w.since < overdue
                      AND w.due >= @fn.floor_of(_floors, epoch, h.key, true)
                    UNION ALL
                    SELECT w.log FROM late w WHERE w.handler = h.key AND w.live AND w.since < overdue
              ) w, LATERAL @fn.current_log(w.log) l) END
    FROM @schema.handlers h, unnest('{t,f}'::boolean[]) lane, LATERAL (
        SELECT count(DISTINCT w.log) AS logs, sum(w.upto - w.after) AS events, min(w.since) AS since
        FROM ((SELECT w.log, w.after, w.upto, w.since FROM @schema.work w
               WHERE w.handler = h.key AND w.live = lane AND w.due > '-infinity'
                 AND w.due >= @fn.floor_of(_floors, epoch, h.key, lane)
               ORDER BY w.due)  -- The order leaves the planner no other index.
              UNION ALL
              SELECT w.log, w.after, w.upto, w.since FROM late w
              WHERE w.handler = h.key AND w.live = lane) w
        WHERE _installation IS NULL
           OR _installation = (SELECT l.installation FROM @fn.current_log(w.log) l)) owed
    WHERE owed.logs > 0;
END $$;
