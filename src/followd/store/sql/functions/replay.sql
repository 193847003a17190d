-- Putting a handler back in some of its logs. store/replays.py calls these.

-- The sequence after which a log's Events come again, or NULL if it has none that would. That is
-- just before its first Event at or after both the handler's `_start` and `_since`.
CREATE FUNCTION @fn.restart_point(_log bigint, _start timestamptz, _since timestamptz)
RETURNS bigint LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan
SET jit = off AS $$
DECLARE
    earliest timestamptz := greatest(_start, _since);
    passed_over bigint;
    page record;
BEGIN
    IF earliest = '-infinity' THEN RETURN 0; END IF;
    -- `newest` never falls along a log, so this goes back only over the pages that come again.
    -- A page with a misdated Event counts for `start` from when it was stored.
    SELECT p.upto INTO passed_over FROM @schema.pages p
    WHERE p.log = _log AND (
        p.newest < earliest OR p.stored_at < _start AND @fn.is_misdated(p.newest, p.stored_at))
    ORDER BY p.upto DESC LIMIT 1;
    SELECT p.after, p.newest_before, p.oldest, p.body INTO page FROM @schema.pages p
    WHERE p.log = _log AND p.upto > coalesce(passed_over, 0) ORDER BY p.upto LIMIT 1;
    IF NOT FOUND OR greatest(page.newest_before, page.oldest) >= earliest THEN
        RETURN page.after;
    END IF;
    RETURN (SELECT min(r.s) - 1
            FROM json_to_recordset(convert_from(page.body, 'UTF8')::json) r (s bigint, at timestamptz)
            WHERE r.at >= earliest);
END $$;

-- A log has no cursor for a handler that none of its pages was ever queued for. One at 0 passes
-- over nothing, even if a failover has given the key to another log. The caller holds the queue's lock.
CREATE FUNCTION @fn.add_cursors(_handler integer, _logs bigint[])
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    -- Not ON CONFLICT, which would keep ingest waiting for a transaction that is moving a cursor.
    INSERT INTO @schema.cursors (log, handler)
    SELECT given.log, _handler FROM unnest(_logs) given (log)
    LEFT JOIN LATERAL @fn.current_cursor(given.log, _handler) c ON true WHERE c.place IS NULL;
END $$;

-- Makes a handler owed all that follows these sequences, each of which it has reached. The caller
-- holds the handler's lock. Once `add_cursors` has committed, ingest may go on beside this.
CREATE FUNCTION @fn.move_back(_handler integer, _logs bigint[], _afters bigint[])
RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off
SET enable_mergejoin = off SET jit = off AS $$
BEGIN
    -- Every other writer locks a cursor first too, so this cannot deadlock. A cursor stands behind
    -- pages that were never queued.
    INSERT INTO @schema.cursors AS c (log, handler, position)
    SELECT log, _handler, after FROM unnest(_logs, _afters) back (log, after)
    ON CONFLICT (log, handler) DO UPDATE SET
        position = least(c.position, excluded.position), attempts = 0, slow = false, holder = NULL,
        failed_sequence = NULL, error = NULL, failing_since = NULL, retry_at = NULL,
        left_for = NULL, traceback = NULL;

    -- Work that was live stays so, and keeps its age. The past goes before it, as backfill.
    -- A row that ingest lengthens meanwhile ends past the `stored` that this statement sees.
    WITH back AS (SELECT * FROM unnest(_logs, _afters) back (log, after)),
    gone AS (
        DELETE FROM @schema.work w USING back WHERE w.log = back.log AND w.handler = _handler
        RETURNING w.log, w.after, w.upto, w.live,
                  -- Work that was out of the queue has not been lagging.
                  CASE WHEN w.due > '-infinity' THEN w.since ELSE now() END AS since),
    owed AS MATERIALIZED (
        SELECT log, min(after) AS after, min(after) FILTER (WHERE live) AS live_after,
               min(since) AS since, min(since) FILTER (WHERE live) AS live_since, max(upto) AS upto
        FROM (TABLE gone UNION ALL SELECT log, after, NULL, false, now() FROM back) ranges
        GROUP BY log)
    INSERT INTO @schema.work (log, handler, after, upto, live, since)
    SELECT o.log, _handler, lane.after, lane.upto, lane.live, lane.since
    FROM owed o, @fn.current_log(o.log) l, LATERAL (VALUES
        (o.after, coalesce(o.live_after, greatest(l.stored, o.upto)), false, o.since),
        (o.live_after, greatest(l.stored, o.upto), true, o.live_since)) lane (after, upto, live, since)
    WHERE lane.after < lane.upto;

    -- An Event that has ended a process stays known, so that it does not do so afresh.
    DELETE FROM @schema.suspects s USING unnest(_logs) back (log)
    WHERE s.handler = _handler AND s.log = back.log AND s.deaths = 0;

    UPDATE @schema.omissions o
    SET settled_at = now(), settled_by = 'replay', retry_asked_at = NULL, latest_try = NULL
    FROM unnest(_logs, _afters) back (log, after)
    WHERE o.log = back.log AND o.upto > back.after AND o.settled_at IS NULL
      AND o.handler = (SELECT name FROM @schema.handlers WHERE key = _handler);
END $$;
