-- The writes of ingest, one round trip each.
--
-- These tables swing between empty and huge faster than their statistics follow, so the hot
-- functions are pinned to index look-ups: by their settings, by LATERAL, and by joining on
-- `key = ANY (ARRAY[...])` or on `ctid` alone, which leaves the planner no other way.

CREATE TYPE @fn.notice AS (
    address text, head bigint, moved_at timestamptz, live boolean,
    exact boolean,  -- `head` is the log's true end, not a lower bound
    must_reread boolean
);

-- A log belongs to one installation for good, so a token that announces another's is that one's.
CREATE FUNCTION @fn.refuse_anothers_log(_address text, _owner text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RAISE exclusion_violation USING MESSAGE = 'the log is another installation''s',
        DETAIL = _address, HINT = _owner;
END $$;

-- Raises heads, given one notice a log. Returns those of the logs that now need a request.
CREATE FUNCTION @fn.note_heads(_source text, _installation text, _notices @fn.notice[])
RETURNS SETOF @schema.logs LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan
SET jit = off AS $$
BEGIN
    RETURN QUERY
    WITH noted AS MATERIALIZED (
        SELECT n.address, n.head, coalesce(n.moved_at, now()) AS moved_at, n.live, l.key,
               -- A notice below `stored` is usually just late. But it suggests a rewind if it gives
               -- the log's true end, or tells of a move later than every stored Event.
               l.stored > 0 AND (n.must_reread OR n.head < l.stored AND (n.exact OR coalesce(
                   greatest(l.newest, l.stored_at) + '2s' <= ALL (ARRAY[n.moved_at, now()]),
                   false)))
               -- A muted log is not read again just because the source still hides its head.
               AND NOT (n.head = 0 AND l.trouble IS NULL AND l.troubled_since IS NOT NULL)
                   AS must_reread,
               -- A forbidden log whose head is shown again need not wait for its next retry.
               n.must_reread AND n.head > 0 AND l.trouble LIKE '%(HTTP 403):%' AS allowed_again
        FROM unnest(_notices) n LEFT JOIN LATERAL (
            SELECT * FROM @schema.logs  -- Backwards, as in current_rows.sql.
            WHERE address BETWEEN n.address AND n.address AND state <> 'rewound'
            ORDER BY address DESC LIMIT 1
        ) l ON true
        WHERE CASE WHEN l.source = _source AND l.installation NOT IN (_installation, '')
                   THEN @fn.refuse_anothers_log(l.address, l.installation) ELSE true END),
    added AS (
        INSERT INTO @schema.logs (log_id, source, installation, address, head, live, moved_at)
        SELECT address, _source, _installation, address, head, live, moved_at
        FROM noted WHERE key IS NULL
        RETURNING *),
    raised AS (
        UPDATE @schema.logs l SET
            head = greatest(l.head, n.head),
            must_reread = l.must_reread OR n.must_reread,
            retry_at = CASE WHEN n.allowed_again THEN now() ELSE l.retry_at END,
            live = n.live OR l.live AND l.pending,
            moved_at = CASE WHEN l.pending THEN l.moved_at ELSE n.moved_at END,
            behind_since = CASE WHEN l.head > l.stored AND (l.live OR NOT n.live)
                THEN l.behind_since ELSE now() END
        FROM noted n
        WHERE l.key = ANY (ARRAY[n.key]) AND l.state = 'open'
          AND (n.head > l.head OR n.must_reread OR n.allowed_again
               OR n.live AND l.pending AND NOT l.live)
        RETURNING l.*)
    SELECT * FROM (TABLE added UNION ALL TABLE raised) l
    WHERE l.pending AND coalesce(l.retry_at <= now(), true);
END $$;

CREATE TYPE @fn.new_page AS (
    log bigint, after bigint, upto bigint, events integer, last_id text,
    oldest timestamptz, newest timestamptz, types text[], live boolean,
    asks boolean,  -- it opens an Interaction
    ends_run boolean,
    lost bigint,  -- how many Events at its start the source no longer has
    more boolean,  -- the source has further Events, which no notice has told of
    size integer  -- of its body
);

-- Appends pages and queues them for the handlers that want them. A log's pages are refused unless
-- the first starts exactly where the log ends. The bodies come joined, apart from the pages, which
-- spares Postgres several copies of each.
CREATE FUNCTION @fn.store_pages(
    _pages @fn.new_page[], _bodies bytea, _replica text, _notify_tokens text,
    OUT grown bigint[],  -- the logs that took their pages
    OUT to_check bigint[],  -- those whose open Interactions are to be read
    OUT woken integer[]  -- the handlers that got work
) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan
SET jit = off AS $$
DECLARE
    places tid[];
    any_timed boolean;
    behind_parked tid[];
BEGIN
    PERFORM pg_advisory_xact_lock_shared(hashtext('@schema.'), 0);
    places := @fn.lock_logs(ARRAY(SELECT DISTINCT log FROM unnest(_pages) ORDER BY log));
    WITH given AS MATERIALIZED (
        SELECT p.*, sum(size) OVER (ORDER BY ordinality) - size + 1 AS start,
               max(newest) OVER (PARTITION BY log ORDER BY upto
                   ROWS UNBOUNDED PRECEDING EXCLUDE CURRENT ROW) AS earlier
        FROM unnest(_pages) WITH ORDINALITY p),
    was AS MATERIALIZED (
        SELECT ctid, key, state, stored, newest FROM @schema.logs WHERE ctid = ANY (places)),
    moved AS (
        UPDATE @schema.logs l SET
            stored = p.upto, head = greatest(l.head, p.upto), last_id = p.last_id,
            newest = greatest(l.newest, p.newest), stored_at = now(), must_reread = p.more,
            behind_since = CASE WHEN l.live THEN now() ELSE l.behind_since END,
            check_due = l.check_due OR l.asking OR p.asks,
            trouble = NULL, troubled_since = NULL, retry_at = NULL, accepted = false
        FROM (SELECT log, min(after) AS after, max(upto) AS upto, max(newest) AS newest,
                     bool_or(asks) AS asks, bool_or(more) AS more,
                     (array_agg(last_id ORDER BY upto DESC))[1] AS last_id
              FROM given GROUP BY log) p
        JOIN was ON was.key = p.log AND was.stored = p.after AND was.state = 'open'
        WHERE l.ctid = was.ctid
        RETURNING l.key, l.source, l.check_due, was.newest AS was_newest),
    taken AS MATERIALIZED (
        SELECT p.*, m.source, greatest(m.was_newest, p.earlier) AS newest_before,
               greatest(m.was_newest, p.earlier, p.newest) AS newest_after
        FROM given p JOIN moved m ON m.key = p.log),
    appended AS (
        INSERT INTO @schema.pages
            (log, upto, after, oldest, newest_before, newest, events, types, body)
        SELECT log, upto, after, oldest, newest_before, newest_after, events, types,
               substring(_bodies FROM start::integer FOR size)
        FROM taken),
    new_types AS (
        INSERT INTO @schema.event_types
        SELECT name FROM (SELECT DISTINCT unnest(types) AS name FROM taken) seen
        WHERE (SELECT true FROM @schema.event_types t WHERE t.name = seen.name LIMIT 1) IS NULL),
    losses AS (
        INSERT INTO @schema.omissions (log, kind, after, upto, reason)
        SELECT log, 'loss', after, after + lost, 'the source dropped them unread'
        FROM taken WHERE lost > 0 AND after > 0),
    active AS MATERIALIZED (SELECT * FROM @schema.handlers WHERE state <> 'dropped'),
    wanted AS (
        SELECT p.log, h.key AS handler, h.timings IS NOT NULL AS timed, min(p.after) AS after, max(p.upto) AS upto,
               bool_or(p.live) AS live
        FROM taken p
        JOIN active h ON p.newest_after >= h.start_at AND p.source = ANY (h.sources)
            AND (h.patterns = '{%}' OR @fn.matches(p.types, h.patterns))
        GROUP BY p.log, h.key, timed),
    -- A log's last row is lengthened, so that a handler that stands still has a row or two for
    -- each log. A change of lane starts the second. A row that dispatch has locked is left alone.
    owed AS MATERIALIZED (
        SELECT o.*, c.position, c.retry_at, last.ctid AS last_row
        FROM wanted o
        LEFT JOIN LATERAL @fn.current_cursor(o.log, o.handler) c ON true
        LEFT JOIN LATERAL (
            SELECT w.ctid FROM @schema.work w
            WHERE w.ctid = (SELECT ctid FROM @schema.work
                            WHERE log = o.log AND handler = o.handler AND upto > c.position
                            ORDER BY upto DESC LIMIT 1)
              AND (w.live = o.live OR w.after > @fn.passed(o.handler, o.log))
            FOR UPDATE SKIP LOCKED) last ON true),
    -- Not ON CONFLICT, which would wait for a transaction that is moving the cursor.
    new_cursors AS (
        INSERT INTO @schema.cursors (log, handler)
        SELECT log, handler FROM owed WHERE position IS NULL),
    -- A postponed row becomes due, since an upstream may be passing it by while it is locked here.
    -- A parked one keeps its `due`, and is dealt with below.
    lengthened AS (
        UPDATE @schema.work w SET
            upto = o.upto, live = w.live OR o.live,
            due = CASE WHEN w.live OR NOT o.live OR w.look_at IS NOT NULL
                       THEN least(w.due, greatest(o.retry_at, clock_timestamp()))
                       ELSE clock_timestamp() END
        FROM owed o WHERE w.ctid = o.last_row
        RETURNING w.log, w.handler, w.ctid AS place, w.look_at IS NOT NULL AS parked, o.timed),
    queued AS (
        INSERT INTO @schema.work (log, upto, after, handler, live)
        SELECT log, upto, after, handler, live FROM owed
        WHERE (log, handler) NOT IN (SELECT log, handler FROM lengthened)
        RETURNING handler)
    SELECT ARRAY(SELECT key FROM moved), ARRAY(SELECT key FROM moved WHERE check_due),
           ARRAY(TABLE queued UNION SELECT handler FROM lengthened WHERE NOT parked),
           ARRAY(SELECT place FROM lengthened WHERE parked AND NOT timed),
           EXISTS (SELECT FROM active WHERE timings IS NOT NULL)
    INTO grown, to_check, woken, behind_parked, any_timed;
    IF any_timed THEN
        woken := ARRAY(SELECT DISTINCT unnest(
            woken || @fn.unpark(behind_parked) || @fn.unpark_grown(grown, ARRAY(
                SELECT log FROM unnest(_pages) WHERE ends_run))));
    END IF;

    PERFORM @fn.notify('@schema.logs', _notify_tokens);
    IF woken <> '{}' AND EXISTS (SELECT FROM @schema.replicas WHERE id <> _replica) THEN
        PERFORM @fn.notify('@schema.work', _replica || ' ' || array_to_string(woken, ' '));
    END IF;
END $$;
