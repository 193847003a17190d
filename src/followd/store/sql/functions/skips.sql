-- Running skipped Events out of order. store/skips.py calls these.
--
-- A skip is a row of `omissions`. `retry_asked_at` is set from the request until a try has ended.
-- Until the skip is settled, `latest_try` holds the JSON of a `skip_try`.

CREATE TYPE @fn.skip_try AS (
    outcome text,  -- NULL until it has ended
    error text, traceback text,
    replica text, token text, held_until timestamptz,  -- written before the call
    calls integer,  -- since the request
    deaths integer,  -- how often a process has ended in this Event's call
    most_deaths integer  -- at this many the request is given up
);

CREATE FUNCTION @fn.latest_try(_skip @schema.omissions) RETURNS @fn.skip_try
LANGUAGE sql STABLE AS $$
    SELECT jsonb_populate_record(NULL::@fn.skip_try, _skip.latest_try)
$$;

-- Whether the handler has passed the Event. If not, it was reset since, and the Event may yet come
-- in order.
CREATE FUNCTION @fn.is_passed(_skip @schema.omissions, _handler integer) RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT coalesce((SELECT position FROM @fn.current_cursor(_skip.log, _handler)), 0) >= _skip.upto
$$;

-- Ends the request for one Event, and leaves its skip open.
CREATE FUNCTION @fn.end_try(_name text, _log bigint, _sequence bigint, _try jsonb)
RETURNS void LANGUAGE sql AS $$
    UPDATE @schema.omissions SET retry_asked_at = NULL, latest_try = _try
    WHERE log = _log AND handler = _name AND upto = _sequence AND retry_asked_at IS NOT NULL
$$;

-- Claims a log as `claim` does, for the first of its skips that are asked for. Returns that Event
-- as a page of one, or nothing. Its `epoch` is a token for this try and its `position` is -1, so
-- nothing that is written about the call can take effect on the log's cursor.
CREATE FUNCTION @fn.claim_skip(
    _replica text, _name text, _version integer, _filter jsonb, _upstream text, _kind text,
    _hold interval, _log bigint
) RETURNS SETOF @fn.claimed_page LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    upstreams integer[] := CASE WHEN _upstream IS NOT NULL THEN @fn.with_upstreams(_upstream) END;
    handler_key integer;
    place tid;
    skip record;
    result @fn.claimed_page;
BEGIN
    IF _upstream IS NOT NULL AND upstreams IS NULL
       OR NOT @fn.may_work(_name, _version, _filter, upstreams) THEN RETURN; END IF;
    SELECT key, generation INTO handler_key, result.generation
    FROM @schema.handlers WHERE name = _name AND state = 'active';
    SELECT c.ctid INTO place FROM @schema.cursors c
    WHERE c.log = _log AND c.handler = handler_key
      AND (c.holder IS NULL OR c.holder = _replica OR NOT @fn.is_held(c.holder, c.held_until))
    FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN RETURN; END IF;

    -- This follows the lock, and so the commit of whoever last ran a skip of this log.
    SELECT o.upto, t.replica, t.held_until, t.most_deaths,
           t.deaths + ((t.replica <> _replica) IS TRUE)::integer AS deaths
    INTO skip FROM @schema.omissions o, @fn.latest_try(o) t
    WHERE o.log = _log AND o.handler = _name AND o.retry_asked_at IS NOT NULL
    ORDER BY t.replica IS NULL, t.deaths, o.upto LIMIT 1;
    IF NOT FOUND OR skip.replica <> _replica AND @fn.is_held(skip.replica, skip.held_until)
       OR upstreams IS NOT NULL AND @fn.all_passed(upstreams, _log) < skip.upto THEN RETURN; END IF;

    IF skip.deaths >= skip.most_deaths THEN
        PERFORM @fn.end_try(
            _name, _log, skip.upto, jsonb_build_object('outcome', 'died', 'deaths', skip.deaths));
        -- The others may be as deadly, and there may be thousands.
        UPDATE @schema.omissions o SET retry_asked_at = NULL, latest_try = jsonb_build_object(
            'outcome', 'withdrawn', 'deaths', (@fn.latest_try(o)).deaths)
        WHERE ctid = ANY (ARRAY(
            SELECT s.ctid FROM @schema.omissions s, @fn.latest_try(s) t
            WHERE s.kind = 'skip' AND s.handler = _name AND s.retry_asked_at IS NOT NULL
              AND NOT @fn.is_held(t.replica, t.held_until)
            FOR UPDATE OF s SKIP LOCKED));
        RETURN;
    END IF;

    SELECT l.key, l.source, l.installation, l.log_id, (
        SELECT convert_to('[' || element::text || ']', 'UTF8')
        FROM (SELECT body FROM @schema.pages
              WHERE log = _log AND upto >= skip.upto ORDER BY upto LIMIT 1) p,
             json_array_elements(convert_from(p.body, 'UTF8')::json) element
        WHERE (element ->> 's')::bigint = skip.upto)
    INTO result.log, result.source, result.installation, result.log_id, result.body
    FROM @fn.current_log(_log) l;
    SELECT gen_random_uuid(), -1, skip.upto - 1, skip.upto, skip.deaths, pg_backend_pid(),
           false, true, true, 0, 0
    INTO result.epoch, result.position, result.after, result.upto, result.deaths, result.backend,
         result.live, result.slow, result.alone, result.attempts, result.age;
    IF _kind = 'listener' THEN
        PERFORM @fn.hold_cursor(place, _replica, clock_timestamp() + _hold, upstreams);
    END IF;
    RETURN NEXT result;
END $$;

-- Settles the skip that this try noted. With `_must`, it raises if that is no longer open. 0.1 could
-- record several skips of one Event, and they are settled together.
CREATE FUNCTION @fn.settle_skip(_log bigint, _sequence bigint, _token text, _must boolean)
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    UPDATE @schema.omissions o
    SET settled_at = now(), settled_by = 'retry', retry_asked_at = NULL, latest_try = NULL
    WHERE o.log = _log AND o.upto = _sequence AND (@fn.latest_try(o)).token = _token;
    IF _must AND NOT FOUND THEN
        RAISE serialization_failure USING MESSAGE = 'the skip was settled by someone else';
    END IF;
END $$;
