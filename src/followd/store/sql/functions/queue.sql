-- Each handler's queue of work, and how `after` orders one handler behind another.

-- Whether any of the types matches any of the LIKE patterns.
CREATE FUNCTION @fn.matches(types text[], patterns text[]) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    one text;
BEGIN
    FOREACH one IN ARRAY types LOOP
        IF one LIKE ANY (patterns) THEN RETURN true; END IF;
    END LOOP;
    RETURN false;
END $$;

-- The sequence up to which a handler is owed nothing of a log; NULL if it is owed nothing at all.
CREATE FUNCTION @fn.passed(_handler integer, _log bigint) RETURNS bigint
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN (SELECT w.after FROM @fn.work_in(_log, _handler) w ORDER BY w.upto LIMIT 1);
END $$;

-- The least of `passed` over several handlers.
CREATE FUNCTION @fn.all_passed(_handlers integer[], _log bigint) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
DECLARE
    one integer;
    lowest bigint;
BEGIN
    FOREACH one IN ARRAY _handlers LOOP
        lowest := least(lowest, @fn.passed(one, _log));
    END LOOP;
    RETURN lowest;
END $$;

-- The keys of this handler, of the one that it runs after, and so on. NULL if it is dropped.
CREATE FUNCTION @fn.with_upstreams(_name text) RETURNS integer[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        WITH RECURSIVE chain AS (
            SELECT h.key, h.upstream FROM @schema.handlers h
            WHERE h.name = _name AND h.state <> 'dropped'
            UNION
            SELECT h.key, h.upstream FROM chain JOIN @schema.handlers h ON h.name = chain.upstream)
        SELECT array_agg(key) FROM chain);
END $$;

-- The keys of the handlers that run after this one, directly or through others. NULL if none does.
CREATE FUNCTION @fn.downstream(_name text) RETURNS integer[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        WITH RECURSIVE chain AS (
            SELECT h.key, h.name FROM @schema.handlers h WHERE h.upstream = _name
            UNION
            SELECT h.key, h.name FROM chain JOIN @schema.handlers h ON h.upstream = chain.name)
        SELECT array_agg(key) FROM chain);
END $$;

-- Whether one of the upstreams has yet to pass this sequence, and is not committing just now.
-- Its row stays locked, so its next `advance` sees whatever this transaction goes on to postpone.
CREATE FUNCTION @fn.pin_upstream(_upstreams integer[], _log bigint, _sequence bigint)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM @schema.work WHERE ctid = ANY (ARRAY(
        SELECT w.place FROM unnest(_upstreams) upstream, @fn.work_in(_log, upstream) w
        WHERE w.after <= _sequence))
    LIMIT 1 FOR KEY SHARE SKIP LOCKED;
    RETURN FOUND;
END $$;

-- Takes work that cannot be done yet off the head of the queue: until its cursor's next try, or
-- for a share of the time that it has waited for its upstream, whose progress makes it due again.
-- Returns whether it postponed any.
CREATE FUNCTION @fn.set_back(
    _handler integer, _upstreams integer[], _logs bigint[], _older_than interval
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    one bigint;
    places tid[];
    next_try timestamptz;
    postponed boolean := false;
    -- Once a deploy has taken `after` away, an old replica must not park what the new ones may run.
    upstream_waits boolean := EXISTS (
        SELECT FROM @schema.handlers WHERE key = ANY (_upstreams)
          AND CASE WHEN timings IS NOT NULL THEN _handler = ANY (@fn.downstream(name)) END);
BEGIN
    FOREACH one IN ARRAY _logs LOOP
        IF upstream_waits AND @fn.park_behind(_handler, _upstreams, one) THEN
            postponed := true;
            CONTINUE;
        END IF;
        places := ARRAY(
            SELECT ctid FROM @schema.work
            WHERE ctid = ANY (ARRAY(
                    SELECT w.place FROM @fn.work_in(one, _handler) w
                    WHERE w.due <= clock_timestamp() AND w.due > '-infinity'))
              AND since <= clock_timestamp() - _older_than
            FOR UPDATE SKIP LOCKED);
        CONTINUE WHEN places = '{}';
        SELECT c.retry_at INTO next_try FROM @fn.current_cursor(one, _handler) c
        WHERE c.retry_at > now();
        CONTINUE WHEN next_try IS NULL
            AND NOT @fn.pin_upstream(_upstreams, one, @fn.passed(_handler, one));
        UPDATE @schema.work SET due = greatest(clock_timestamp(), coalesce(
            next_try, now() + least(greatest((now() - since) / 4, '1s'), '5min')))
        WHERE ctid = ANY (places);
        postponed := true;
    END LOOP;
    RETURN postponed;
END $$;

-- Replaces a log's rows of work that end past `_position` by what is left past it, at the back of
-- the queue. The caller holds the cursor's lock.
CREATE FUNCTION @fn.requeue(_handler integer, _log bigint, _position bigint, _due timestamptz)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    rest @schema.work[];
BEGIN
    WITH gone AS (
        DELETE FROM @schema.work w WHERE log = _log AND handler = _handler AND upto > _position
        RETURNING w)
    SELECT array_agg(w) INTO rest FROM gone;
    IF rest IS NULL THEN RETURN; END IF;
    -- One row a lane. Their ranges must not overlap: `passed` reads only the first.
    INSERT INTO @schema.work (log, upto, after, since, due, handler, live)
    SELECT _log, upto, coalesce(lag(upto) OVER (ORDER BY upto), min(after) OVER ()),
           greatest(since, (
               -- A page from before the clock stepped back would seem newer than it is.
               SELECT CASE WHEN p.stored_at <= clock_timestamp() THEN p.stored_at END
               FROM @schema.pages p
               WHERE lanes.begun AND p.log = _log AND p.upto > lanes.after ORDER BY p.upto LIMIT 1)),
           greatest(_due, clock_timestamp()), _handler, live
    FROM (SELECT live, max(upto) AS upto, greatest(min(after), _position) AS after,
                 min(after) < _position AS begun,
                 min(greatest(since, CASE WHEN look_at IS NOT NULL THEN least(waits_until, now()) END))
                     AS since
          FROM unnest(rest) GROUP BY live) lanes;
END $$;

-- Whether a time is so far past the moment of storing that the Event's date must be wrong.
CREATE FUNCTION @fn.is_misdated(_time timestamptz, _stored_at timestamptz) RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT coalesce(_time > _stored_at + interval '24 hours', false)
$$;
