-- Work that waits for its handler's `delay` or `quiet_for`. store/waits.py calls these.
--
-- dispatch/timing.py alone decides whether an Event is ready, from what known.sql tells it. If it
-- is not, the log's rows of work are parked: their `due` is '-infinity', which takes them out of
-- the queue. Unparking only asks for another decision, so it is never wrong to do it early.

-- The installation that parked work waits to hear from, as `work.waits_in` names it.
CREATE FUNCTION @fn.waits_in(_source text, _installation text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT _source || ' ' || _installation
$$;

-- Parks each log whose cursor is still at its position. `_awaits` says what its Event needs:
--   'clock'    only that `_until` comes;
--   'source'   that its log is known up to `_until`;
--   'silence'  that too, and that no other Event has come by then;
--   'return'   a silence, which is never overdue, since the log's installation is gone.
CREATE FUNCTION @fn.park(
    _name text, _epoch text, _generation integer, _replica text, _timing jsonb,
    _logs bigint[], _positions bigint[], _until timestamptz[], _awaits text[]
) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off
SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    one record;
    handler_key integer := (SELECT key FROM @schema.handlers WHERE name = _name);
    silent bigint[] := '{}';
BEGIN
    -- If a crash forgets this, the work is only decided again.
    PERFORM set_config('synchronous_commit', 'off', true);
    -- Nothing is parked by a timing that `follow_timings` would not miss once it is gone.
    UPDATE @schema.handlers SET timings = array_append(timings, _timing)
    WHERE name = _name AND (_timing = ANY (timings)) IS NOT TRUE;
    FOR one IN
        SELECT given.*, l.source, l.installation
        FROM unnest(_logs, _positions, _until, _awaits) given (log, position, until, awaits),
             LATERAL @fn.current_log(given.log) l
    LOOP
        CONTINUE WHEN
            @fn.reclaim(_name, _epoch, _generation, one.log, one.position, NULL, false) IS NULL;
        UPDATE @schema.cursors SET holder = NULL
        WHERE log = one.log AND handler = handler_key AND holder = _replica;
        UPDATE @schema.work SET
            due = '-infinity', look_at = one.until,
            live = live OR one.until > now(),  -- What has yet to fall due is no backfill.
            waits_until = CASE WHEN one.awaits <> 'return' THEN one.until END,
            waits_in = CASE WHEN one.awaits = 'clock' THEN ''
                            ELSE @fn.waits_in(one.source, one.installation) END
        WHERE log = one.log AND handler = handler_key AND upto > one.position;
        IF one.awaits IN ('silence', 'return') THEN silent := silent || one.log; END IF;
    END LOOP;

    -- A silence is awaited only after a log's last Event. If another has been stored since the claim,
    -- or is being stored, `unpark_grown` came too early to find this work. Any later page waits for
    -- these locks, which come last so that the wait is brief.
    PERFORM @fn.unpark(ARRAY(
        SELECT w.place FROM unnest(silent) log
        LEFT JOIN LATERAL (  -- Backwards, as in current_rows.sql.
            SELECT stored FROM @schema.logs WHERE key BETWEEN log AND log
            ORDER BY key DESC LIMIT 1 FOR SHARE SKIP LOCKED) l ON true
        CROSS JOIN LATERAL (SELECT place FROM @fn.work_in(log, handler_key) OFFSET 0) w
        WHERE l.stored IS NULL OR l.stored > @fn.passed(handler_key, log) + 1));
END $$;

-- Parks a log's work beside that of an upstream which is parked before it. Returns whether it did.
-- An upstream that awaits a return may wait for good, so work behind that stays in the queue, as lag.
CREATE FUNCTION @fn.park_behind(_handler integer, _upstreams integer[], _log bigint)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    ahead @schema.work;
BEGIN
    -- As in `pin_upstream`, the lock makes the upstream's next `advance` see what is parked here.
    SELECT * INTO ahead FROM @schema.work WHERE waits_until IS NOT NULL AND ctid = ANY (ARRAY(
        SELECT w.place FROM unnest(_upstreams) upstream, @fn.work_in(_log, upstream) w
        WHERE w.after <= @fn.passed(_handler, _log) AND w.due = '-infinity'))
    LIMIT 1 FOR KEY SHARE SKIP LOCKED;
    IF NOT FOUND THEN RETURN false; END IF;
    UPDATE @schema.work SET due = '-infinity', live = live OR ahead.live,
        waits_in = ahead.waits_in, waits_until = ahead.waits_until, look_at = ahead.look_at
    WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM @schema.work
        WHERE ctid = ANY (ARRAY(SELECT w.place FROM @fn.work_in(_log, _handler) w))
        FOR UPDATE SKIP LOCKED));
    RETURN FOUND;
END $$;

-- Makes rows of work due, and returns the handler of each. Their lag counts from the end of their
-- wait. It passes over a row that is being written, but not over one that a follower has pinned.
CREATE FUNCTION @fn.unpark(_places tid[]) RETURNS integer[] LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    handlers integer[];
BEGIN
    IF _places = '{}' THEN RETURN '{}'; END IF;
    WITH unparked AS (
        UPDATE @schema.work SET
            due = clock_timestamp(), waits_in = NULL, waits_until = NULL, look_at = NULL,
            since = CASE WHEN look_at IS NULL THEN since
                         ELSE greatest(since, least(waits_until, now())) END
        WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM @schema.work WHERE ctid = ANY (_places) FOR NO KEY UPDATE SKIP LOCKED))
        RETURNING handler)
    SELECT ARRAY(TABLE unparked) INTO handlers;
    RETURN handlers;
END $$;

-- Unparks what these logs' new pages may have decided. An Event that ends a silence is as a rule
-- left until that silence was to be over, so that a busy log is not claimed for each one. But
-- somebody may be waiting for the handler to pass it: one that runs after it, or `wait_for_run`.
CREATE FUNCTION @fn.unpark_grown(_logs bigint[], _with_run_ended bigint[]) RETURNS integer[]
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off
SET plan_cache_mode = force_generic_plan SET jit = off AS $$
BEGIN
    RETURN @fn.unpark(ARRAY(
        WITH timed AS MATERIALIZED (
            SELECT h.key, to_jsonb(h.timings) @? '$[*].quiet_for' AS quiet,
                   EXISTS (SELECT FROM @schema.handlers f
                           WHERE f.upstream = h.name AND f.state <> 'dropped') AS followed
            FROM @schema.handlers h WHERE h.timings IS NOT NULL)
        SELECT w.place FROM timed, unnest(_logs) grown, LATERAL (
            SELECT w.ctid AS place FROM @schema.work w
            WHERE w.ctid = ANY (ARRAY(SELECT place FROM @fn.work_in(grown, timed.key)))
              AND w.look_at IS NOT NULL AND (
                  timed.quiet AND (timed.followed OR grown = ANY (_with_run_ended))
                  OR coalesce(w.waits_until, '-infinity') <= now() AND (
                      SELECT l.head = l.stored OR l.newest >= w.waits_until
                      FROM @fn.current_log(grown) l))
            OFFSET 0) w));
END $$;

-- Unparks the work of a log that has been found whole, if its wait is over.
CREATE FUNCTION @fn.unpark_overdue(_log bigint) RETURNS integer[] LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN @fn.unpark(ARRAY(SELECT ctid FROM @schema.work WHERE log = _log AND waits_until <= now()));
END $$;

-- Takes what a leader knows of its installations: every move of a log has been saved, up to `_ages`
-- seconds ago, which was `_times` by the source's clock. It unparks up to `_most` rows that waited
-- for that, and writes nothing for an installation that has none. Returns the handlers to wake.
CREATE FUNCTION @fn.unpark_known(
    _replica text, _epoch text, _sources text[], _names text[], _ages float8[], _times timestamptz[],
    _most integer, OUT woken integer[], OUT finished boolean
) LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off
SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    one record;
    ready tid[];
    behind tid[];
BEGIN
    woken := '{}';
    finished := true;
    IF _epoch <> @fn.epoch() THEN RETURN; END IF;
    FOR one IN
        SELECT heard.* FROM (
            -- Whichever clock is behind counts, so that neither can bring an alarm early. A heartbeat
            -- first makes up for any step of Postgres's, so that is trusted only up to the last one.
            SELECT source, name, least(time, r.beat_at, now() - make_interval(secs => age)) AS until
            FROM unnest(_sources, _names, _ages, _times) given (source, name, age, time),
                 @fn.current_replicas() r WHERE r.id = _replica) heard,
        LATERAL (
            SELECT FROM @schema.work
            WHERE waits_in = @fn.waits_in(heard.source, heard.name) AND look_at <= heard.until
            ORDER BY look_at LIMIT 1) w
    LOOP
        UPDATE @schema.installations SET known_until = one.until WHERE ctid = (
            SELECT ctid FROM @schema.installations WHERE source = one.source AND name = one.name
            FOR UPDATE SKIP LOCKED);
        CONTINUE WHEN NOT FOUND;
        SELECT coalesce(array_agg(place) FILTER (WHERE known), '{}'),
               coalesce(array_agg(place) FILTER (WHERE NOT known), '{}')
        INTO ready, behind
        FROM (SELECT w.ctid AS place, (
                  SELECT @fn.log_known_until(l, one.until) >= coalesce(w.waits_until, w.look_at)
                         OR @fn.has_ended(l)
                  FROM @fn.current_log(w.log) l) AS known
              FROM @schema.work w
              WHERE w.waits_in = @fn.waits_in(one.source, one.name) AND w.look_at <= one.until
              ORDER BY w.look_at LIMIT _most) parked;
        woken := woken || @fn.unpark(ready);
        -- A log that is behind or set aside is looked at ever less often. A new page unparks it.
        UPDATE @schema.work SET
            look_at = one.until + least(greatest((one.until - greatest(waits_until, since)) / 4, '1s'),
                                        '5min')
        WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM @schema.work WHERE ctid = ANY (behind) FOR UPDATE SKIP LOCKED));
        _most := _most - cardinality(ready) - cardinality(behind);
        finished := _most > 0;
        EXIT WHEN NOT finished;
    END LOOP;
    woken := ARRAY(SELECT DISTINCT unnest(woken));
END $$;

-- Each value of `work.waits_in`, at the cost of one look-up for each.
CREATE FUNCTION @fn.awaited() RETURNS SETOF text LANGUAGE plpgsql STABLE ROWS 10
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN QUERY
    WITH RECURSIVE step (name) AS (
        SELECT min(waits_in) FROM @schema.work WHERE look_at IS NOT NULL
        UNION ALL
        SELECT (SELECT min(waits_in) FROM @schema.work WHERE look_at IS NOT NULL AND waits_in > name)
        FROM step WHERE name IS NOT NULL)
    SELECT name FROM step WHERE name IS NOT NULL;
END $$;

-- Unparks up to `_most` rows that no leader will speak for: those whose time has come and whose
-- installation is gone or that need only the clock, and those under a name that has been changed.
CREATE FUNCTION @fn.unpark_unfollowed(_most integer, OUT woken integer[], OUT finished boolean)
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off
SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    replicas text[] := ARRAY(SELECT id FROM @fn.current_replicas());
    sure text[] := @fn.surely_listed_sources();
    gone text;
    places tid[] := '{}';
BEGIN
    FOR gone IN
        SELECT name FROM @fn.awaited() name
        WHERE @fn.is_gone(split_part(name, ' ', 1), substr(name, strpos(name, ' ') + 1), replicas, sure)
    LOOP
        IF gone <> '' AND gone <> (
            SELECT @fn.waits_in(l.source, l.installation) FROM @fn.current_log((
                SELECT log FROM @schema.work WHERE waits_in = gone AND look_at IS NOT NULL
                ORDER BY look_at LIMIT 1)) l)
        THEN
            places := places || ARRAY(
                SELECT ctid FROM @schema.work WHERE waits_in = gone AND look_at IS NOT NULL
                ORDER BY look_at LIMIT _most - cardinality(places));
        ELSE
            places := places || ARRAY(
                SELECT ctid FROM @schema.work WHERE waits_in = gone AND waits_until <= now()
                ORDER BY waits_until LIMIT _most - cardinality(places));
        END IF;
    END LOOP;
    woken := ARRAY(SELECT DISTINCT unnest(@fn.unpark(places)));
    finished := cardinality(places) < _most OR woken = '{}';
END $$;

-- Keeps `handlers.timings` to what the replicas run. Work was parked by the old ones, so a change
-- unparks all of it. `timed` says whether any work is or may be parked; `finished`, that no timing
-- is stale.
CREATE FUNCTION @fn.follow_timings(OUT timed boolean, OUT finished boolean)
LANGUAGE plpgsql SET jit = off AS $$
DECLARE
    one record;
    places tid[];
BEGIN
    finished := true;
    FOR one IN
        SELECT h.key, h.name, h.timings AS was, deployed.timings FROM @schema.handlers h, LATERAL (
            SELECT array_agg(DISTINCT r.versions -> h.name -> 'timing')
                       FILTER (WHERE r.versions -> h.name ? 'timing') AS timings
            FROM @fn.current_replicas() r WHERE r.versions ? h.name HAVING count(*) > 0) deployed
        WHERE h.timings IS DISTINCT FROM deployed.timings
    LOOP
        IF NOT pg_try_advisory_xact_lock(hashtext('@schema.timings'), 0) THEN
            finished := false;
            EXIT;
        END IF;
        places := ARRAY(
            SELECT ctid FROM @schema.work
            WHERE look_at IS NOT NULL AND handler = ANY (one.key || @fn.downstream(one.name)));
        IF cardinality(@fn.unpark(places)) = cardinality(places) THEN
            UPDATE @schema.handlers SET timings = one.timings WHERE ctid = (
                SELECT ctid FROM @schema.handlers WHERE key = one.key FOR UPDATE SKIP LOCKED);
            finished := finished AND FOUND;
        ELSE
            finished := false;
        END IF;
    END LOOP;
    timed := EXISTS (SELECT FROM @schema.handlers WHERE timings IS NOT NULL AND state <> 'dropped')
        OR EXISTS (SELECT FROM @fn.awaited());
END $$;

-- The parked work whose wait is over. It is lag, like the work in the queue.
CREATE FUNCTION @fn.overdue_work() RETURNS SETOF @schema.work LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN QUERY
    SELECT w.* FROM @fn.awaited() name, LATERAL (
        SELECT * FROM @schema.work WHERE waits_in = name AND waits_until <= now()
        ORDER BY waits_until) w;
END $$;
