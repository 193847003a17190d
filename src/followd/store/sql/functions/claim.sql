-- The claim: which Events a handler gets next. store/claims.py calls it, and
-- postgres/placeholders.py expands the prefixes of its tables and functions.

CREATE TYPE @fn.claimed_page AS (
    log bigint, source text, installation text, log_id text,
    epoch text, generation integer,  -- a later write to the cursor is refused if either has changed
    backend integer,  -- the pid to end if a call has to be given up
    other_filters jsonb[],  -- those of other deployments of this handler; see deployments.sql
    position bigint,  -- the cursor, to compare when it is set
    after bigint, upto bigint,  -- the range to handle
    live boolean, slow boolean, attempts integer,
    alone boolean,  -- only this log's next Event is to be handled, and the claim ends with it
    slow_call float8,  -- set while the handler is known to make slow calls: their seconds
    noted boolean, suspected boolean,  -- after a replica's death; see dispatch/suspicion.py
    fatal bigint, deaths integer,  -- the Event in whose call a process died, and how often
    blocked_at text,  -- that call's stack, if it blocked the event loop
    start_at timestamptz,  -- the handler's `start`, if this page may hold Events from before it
    age float8,  -- seconds since the page was stored
    body bytea,  -- NULL for a range in which no page is wanted, and for a large or cached page
    unread integer,  -- the size of such a page, which the caller reads once it has memory for it
    stored_at timestamptz,  -- set for a cached page, which the caller finds by this and its end
    page_end bigint
);

-- A group locks the rows of several Events in no set order, and so can deadlock with the user's
-- other programs. Postgres ends whichever has waited for deadlock_timeout, so the group waits less.
CREATE FUNCTION @fn.give_way_in_deadlocks() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('lock_timeout', ceil(1000 * extract(epoch FROM least(
        current_setting('deadlock_timeout')::interval / 4,
        nullif(current_setting('lock_timeout')::interval, '0'))))::text, true);
END $$;

-- Whether this deployment of a handler may work now. If so, it may until the transaction ends.
CREATE FUNCTION @fn.may_work(_name text, _version integer, _filter jsonb, _upstreams integer[])
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    -- A pause, a replay or a migration takes this lock exclusively, to stop new claims.
    PERFORM FROM (SELECT key FROM @schema.handlers WHERE name = _name LIMIT 1) h
    WHERE pg_try_advisory_xact_lock_shared(hashtext('@schema.'), h.key);
    IF NOT FOUND OR @fn.outranked(_name, _version, _filter) THEN RETURN false; END IF;
    IF _upstreams IS NULL THEN RETURN true; END IF;
    -- This handler may read what any of them wrote, so none may be reset during its call.
    RETURN (SELECT bool_and(pg_try_advisory_xact_lock_shared(hashtext('@schema.effects'), key))
            FROM unnest(_upstreams) key);
END $$;

-- Fills in what is suspected of a log whose cursor the caller has locked. Returns NULL if another
-- replica may have just died of it: that death must be counted before anyone tries again.
CREATE FUNCTION @fn.with_suspicion(
    _claim @fn.claimed_page, _handler integer, _replica text, _version integer
) RETURNS @fn.claimed_page LANGUAGE plpgsql AS $$
DECLARE
    suspect @schema.suspects;
BEGIN
    SELECT * INTO suspect FROM @schema.suspects WHERE handler = _handler AND log = _claim.log;
    IF suspect.replica <> _replica AND @fn.is_held(suspect.replica, suspect.held_until) THEN
        RETURN NULL;
    END IF;
    _claim.noted := true;
    _claim.suspected := suspect.suspect_upto > _claim.position;
    _claim.fatal := suspect.fatal;
    -- A newer version of the handler gets a try before the Event is convicted.
    _claim.deaths := CASE WHEN suspect.version < _version THEN least(suspect.deaths, 1)
                          ELSE suspect.deaths END;
    _claim.blocked_at := suspect.blocked_at;
    RETURN _claim;
END $$;

-- Makes a listener's claim outlast this transaction. A replay of any upstream waits for its call.
CREATE FUNCTION @fn.hold_cursor(_place tid, _replica text, _until timestamptz, _upstreams integer[])
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE @schema.cursors SET holder = _replica, held_until = _until, held_after = _upstreams
    WHERE ctid = _place;
    -- A hold that a crash forgets costs only a repeated call.
    PERFORM set_config('synchronous_commit', 'off', true);
END $$;

-- The first page past `_after` and before `_bound` that may hold an Event which is wanted.
CREATE FUNCTION @fn.next_page(
    _log bigint, _after bigint, _bound bigint, _patterns text[], _start_at timestamptz
) RETURNS SETOF @schema.pages LANGUAGE sql STABLE AS $$
    SELECT * FROM (
        SELECT * FROM @schema.pages p
        WHERE p.log = _log AND p.upto > _after
          AND (p.after >= _bound  -- only stops the scan there
               OR p.newest >= _start_at AND @fn.matches(p.types, _patterns))
        ORDER BY p.upto LIMIT 1) first
    WHERE first.after < _bound
$$;

-- Locks cursors with work due, and returns the pages that follow them, each log's in order.
-- A slow log is only ever claimed alone, and so is a failing one unless `_mix_failing`. One row of
-- NULLs means that it has postponed many blocked logs, and must be called again to reach any work
-- behind them. A listener's logs do not form one group, so `_events` is for each of them.
--
-- The queue swings between empty and huge faster than its statistics follow, so the settings force
-- a walk of the index `work_due`, planned once.
CREATE FUNCTION @fn.claim(
    _replica text, _name text, _version integer, _filter jsonb, _upstream text, _kind text,
    _hold interval,  -- how long a listener's claim lasts
    _lanes boolean[],  -- in order of preference; true is live
    _events integer, _noted_events integer, _bytes integer, _logs integer,  -- the most to take
    _spare_events integer,  -- how many more to read of a log, since `quiet_for` passes most over
    _large integer,  -- a page of more bytes is left unread
    _cached timestamptz[],  -- and so is one that was stored at any of these times
    _take_slow boolean, _mix_failing boolean, _except bigint[], _only bigint[],
    _floors jsonb  -- see floors.sql
) RETURNS SETOF @fn.claimed_page LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    started timestamptz := clock_timestamp();
    events_asked CONSTANT integer := _events;
    most_stuck CONSTANT integer := 200;
    upstreams integer[] := CASE WHEN _upstream IS NOT NULL THEN @fn.with_upstreams(_upstream) END;
    h @schema.handlers;
    noted_until timestamptz;  -- work queued by then may have killed a replica, so it needs a note
    common @fn.claimed_page;  -- the fields that are the same for every log
    result @fn.claimed_page;
    candidates refcursor;
    candidate bigint;
    place tid;  -- of the candidate's cursor
    next_try timestamptz;
    bound bigint;  -- how far the candidate may be handled
    page record;
    logs_taken integer := 0;
    events_taken bigint := 0;
    passed_over integer := 0;  -- since the last log that was taken
    stuck bigint[] := '{}';  -- logs that wait for an upstream or for their next try
    has_suspects boolean;
BEGIN
    IF _upstream IS NOT NULL AND upstreams IS NULL  -- It was dropped.
       OR NOT @fn.may_work(_name, _version, _filter, upstreams) THEN RETURN; END IF;
    SELECT * INTO h FROM @schema.handlers WHERE name = _name AND state = 'active';
    IF NOT FOUND THEN RETURN; END IF;
    noted_until := CASE WHEN _kind <> 'listener' THEN @fn.noted_until(_replica) END;
    common.epoch := @fn.epoch();
    common.generation := h.generation;
    common.backend := pg_backend_pid();
    common.other_filters := @fn.other_filters(_name, _version, _filter);
    common.slow_call := CASE WHEN h.slow_until > started THEN h.slow_call END;

    FOREACH common.live IN ARRAY _lanes LOOP
        IF _only IS NULL THEN
            OPEN candidates FOR SELECT w.log FROM @schema.work w
            WHERE w.handler = h.key AND w.live = common.live
              AND w.due BETWEEN @fn.floor_of(_floors, common.epoch, h.key, common.live) AND started
              AND w.due > '-infinity'  -- lets the partial index serve
            ORDER BY w.due;
        ELSE
            OPEN candidates FOR SELECT unnest(_only);
        END IF;
        WHILE _events > 0 AND _bytes > 0 AND logs_taken < _logs AND cardinality(stuck) < most_stuck
        LOOP
            -- 1. Find the next log that is not blocked.
            FETCH candidates INTO candidate;
            EXIT WHEN NOT FOUND;
            CONTINUE WHEN candidate = ANY (_except) OR candidate = ANY (stuck);
            -- With something in hand, do not search a long queue of failing logs for more.
            passed_over := passed_over + 1;
            EXIT WHEN logs_taken > 0 AND passed_over > most_stuck;
            SELECT c.place, c.retry_at INTO place, next_try
            FROM @fn.current_cursor(candidate, h.key) c;
            IF next_try > started OR upstreams IS NOT NULL
               AND @fn.all_passed(upstreams, candidate) <= @fn.passed(h.key, candidate)
            THEN
                stuck := stuck || candidate;
                CONTINUE;
            END IF;

            -- 2. Lock its cursor, unless someone else has it or must have it.
            result := common;
            SELECT c.log, c.position, c.slow, c.attempts, c.ctid
            INTO result.log, result.position, result.slow, result.attempts, place
            FROM @schema.cursors c
            WHERE c.ctid = place
              AND coalesce(c.retry_at <= started, true) AND (_take_slow OR NOT c.slow)
              AND (logs_taken = 0 OR (c.attempts = 0 OR _mix_failing) AND NOT c.slow)
              -- It stands before an Event that only another deployment wants.
              AND (c.left_for = ANY (common.other_filters)) IS NOT TRUE
              AND (c.holder IS NULL OR c.holder = _replica OR NOT @fn.is_held(c.holder, c.held_until))
            FOR UPDATE SKIP LOCKED;
            CONTINUE WHEN NOT FOUND;

            -- 3. Read what it is owed. This follows the lock, and so the commit of its last holder.
            -- `result.upto` starts at the range's beginning: each page goes on from the last's end.
            SELECT l.source, l.installation, l.log_id, w.after, w.since <= noted_until,
                   CASE WHEN upstreams IS NULL THEN l.stored
                        ELSE least(l.stored, @fn.all_passed(upstreams, candidate)) END,
                   EXISTS (SELECT FROM @schema.suspects WHERE handler = h.key AND log = candidate)
            INTO result.source, result.installation, result.log_id, result.upto, result.noted,
                 bound, has_suspects
            FROM @fn.current_log(candidate) l, (
                SELECT after, since FROM @schema.work
                WHERE log = candidate AND handler = h.key AND upto > result.position
                ORDER BY upto LIMIT 1) w;
            CONTINUE WHEN NOT FOUND OR bound <= result.upto;
            IF has_suspects THEN
                result := @fn.with_suspicion(result, h.key, _replica, _version);
                CONTINUE WHEN result.log IS NULL;
            END IF;

            -- 4. Take it, and return its pages while the group has room.
            logs_taken := logs_taken + 1;
            passed_over := 0;
            _except := _except || candidate;
            result.alone := result.slow OR result.attempts > 0 AND NOT _mix_failing
                OR _kind = 'listener' AND result.noted IS TRUE
                OR _kind = 'handler' AND result.slow_call IS NOT NULL;
            IF result.alone THEN _events := 1; END IF;
            IF result.noted THEN _events := least(_events, _noted_events - events_taken); END IF;
            IF _kind = 'listener' THEN
                PERFORM @fn.hold_cursor(place, _replica, started + _hold, upstreams);
            END IF;
            LOOP
                result.after := result.upto;
                SELECT p.upto, p.events, p.newest_before, p.stored_at, p.body INTO page
                FROM @fn.next_page(candidate, result.after, bound, h.patterns, h.start_at) p;
                result.upto := least(page.upto, bound);
                result.stored_at := CASE WHEN page.stored_at = ANY (_cached) THEN page.stored_at END;
                result.page_end := page.upto;
                result.unread := CASE WHEN octet_length(page.body) > _large
                                        OR result.stored_at IS NOT NULL
                                      THEN octet_length(page.body) END;
                result.body := CASE WHEN result.unread IS NULL THEN page.body END;
                IF FOUND THEN
                    result.start_at := CASE WHEN page.newest_before < h.start_at THEN h.start_at END;
                    result.age := greatest(date_part('epoch', started - page.stored_at), 0);
                    events_taken := events_taken + least(page.events, result.upto - result.after);
                    _events := _events - least(page.events, result.upto - result.after);
                    _bytes := _bytes - octet_length(page.body);
                END IF;
                RETURN NEXT result;
                EXIT WHEN result.upto = bound OR _events + _spare_events <= 0 OR _bytes <= 0;
            END LOOP;
            _events := CASE WHEN result.alone THEN 0 WHEN _kind = 'listener' THEN events_asked
                            ELSE _events END;
        END LOOP;
        CLOSE candidates;
        IF _kind <> 'listener' AND events_asked > 1 AND events_taken > 1 AND result.alone IS NOT TRUE
        THEN
            PERFORM @fn.give_way_in_deadlocks();
        END IF;
        IF logs_taken > 0 THEN RETURN; END IF;
    END LOOP;

    -- Postpone the blocked logs, so that the next claim need not walk past them. Only with nothing
    -- claimed, so that their rows are not locked for the length of a call.
    IF cardinality(stuck) >= most_stuck THEN
        IF @fn.set_back(h.key, upstreams, stuck, '0') THEN RETURN NEXT NULL; END IF;
    ELSIF stuck <> '{}' THEN
        -- Work from the last 2 s stays due, since its upstream is most likely about to commit.
        PERFORM @fn.set_back(h.key, upstreams, stuck, '2s');
    END IF;
END $$;
