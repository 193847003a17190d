-- The writes of ingest, one round trip each.
--
-- These tables swing between empty and huge faster than their statistics follow, so the hot
-- functions are pinned to index look-ups.

CREATE TYPE followd.notice AS (
    address text, head bigint, moved_at timestamptz, live boolean,
    exact boolean,  -- `head` is the log's true end, not a lower bound
    doubt boolean
);

-- Raises heads, and returns those of the logs that now need a request.
CREATE FUNCTION followd.note_heads(_source text, _notices followd.notice[])
RETURNS SETOF followd.logs LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan
SET jit = off AS $$
DECLARE
    n followd.notice;
    l followd.logs;
    doubt boolean;
BEGIN
    FOREACH n IN ARRAY _notices LOOP
        SELECT * INTO l FROM followd.logs WHERE address = n.address AND state <> 'rewound';
        IF NOT FOUND THEN
            INSERT INTO followd.logs (log_id, source, address, head, live, moved_at)
            VALUES (n.address, _source, n.address, n.head, n.live, coalesce(n.moved_at, now()))
            RETURNING * INTO l;
        ELSE
            -- A notice below `stored` is usually just late. It is not if it gives the true end,
            -- or tells of a move later than every stored Event.
            doubt := l.stored > 0 AND (n.doubt OR n.head < l.stored AND (n.exact OR coalesce(
                greatest(l.newest, l.stored_at) + '2s' < least(n.moved_at, now())
                AND n.moved_at IS NOT NULL, false)));
            CONTINUE WHEN l.state <> 'open' OR NOT (n.head > l.head OR doubt
                OR n.live AND l.pending AND NOT l.live);
            UPDATE followd.logs SET
                head = greatest(head, n.head),
                doubted = doubted OR doubt,
                live = n.live OR live AND pending,
                moved_at = CASE WHEN pending THEN moved_at ELSE coalesce(n.moved_at, now()) END,
                behind_since = CASE WHEN head > stored AND (live OR NOT n.live)
                    THEN behind_since ELSE now() END
            WHERE key = l.key RETURNING * INTO l;
        END IF;
        IF l.pending AND coalesce(l.retry_at <= now(), true) THEN RETURN NEXT l; END IF;
    END LOOP;
END $$;

CREATE TYPE followd.new_page AS (
    log bigint, after bigint, upto bigint, events integer, last_id text, newest timestamptz,
    types text[], live boolean,
    asks boolean,  -- it opens an Interaction
    lost bigint,  -- how many Events at its start the source no longer has
    body bytea
);

-- Appends pages and queues them for the handlers that want them. A page is refused, and its log
-- returned in `refused`, unless it starts exactly where the log ends.
CREATE FUNCTION followd.store_pages(
    _pages followd.new_page[], _replica text, _news text,
    OUT refused bigint[],
    OUT to_check bigint[],  -- logs whose open Interactions are to be read
    OUT woken integer[]  -- handlers that got work
) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan
SET jit = off AS $$
DECLARE
    p followd.new_page;
    h followd.handlers;
    handlers followd.handlers[];
    l record;
    waits_until timestamptz;
BEGIN
    refused := '{}';
    to_check := '{}';
    woken := '{}';
    PERFORM pg_advisory_xact_lock_shared(hashtext('followd.'), 0);
    handlers := ARRAY(SELECT x FROM followd.handlers x WHERE x.state <> 'dropped');
    FOREACH p IN ARRAY _pages LOOP
        UPDATE followd.logs g SET
            stored = p.upto, head = greatest(g.head, p.upto), last_id = p.last_id,
            newest = greatest(g.newest, p.newest), stored_at = now(), doubted = false,
            behind_since = CASE WHEN g.live THEN now() ELSE g.behind_since END,
            check_due = g.check_due OR g.asking OR p.asks,
            trouble = NULL, troubled_since = NULL, retry_at = NULL, accepted = false
        FROM followd.logs was
        WHERE g.key = p.log AND was.key = p.log AND g.stored = p.after AND g.state = 'open'
        RETURNING g.source, g.check_due, g.newest, was.newest AS newest_before INTO l;
        IF NOT FOUND THEN
            refused := refused || p.log;
            CONTINUE;
        END IF;
        INSERT INTO followd.pages (log, upto, after, newest_before, newest, events, types, body)
        VALUES (p.log, p.upto, p.after, l.newest_before, l.newest, p.events, p.types, p.body);
        IF l.check_due THEN to_check := to_check || p.log; END IF;
        IF p.lost > 0 AND p.after > 0 THEN
            INSERT INTO followd.omissions (log, kind, after, upto, reason) VALUES
                (p.log, 'loss', p.after, p.after + p.lost, 'the source dropped them unread');
        END IF;
        FOREACH h IN ARRAY handlers LOOP
            CONTINUE WHEN l.newest < h.start_at OR l.source <> ALL (h.sources)
                OR NOT followd.matches(p.types, h.patterns);
            -- Not ON CONFLICT, which would wait for a transaction that is moving the cursor.
            SELECT retry_at INTO waits_until FROM followd.cursors
            WHERE log = p.log AND handler = h.key;
            IF NOT FOUND THEN
                INSERT INTO followd.cursors (log, handler) VALUES (p.log, h.key);
            END IF;
            INSERT INTO followd.work (log, upto, after, due, handler, live)
            VALUES (p.log, p.upto, p.after, greatest(now(), waits_until), h.key, p.live);
            IF h.key <> ALL (woken) THEN woken := woken || h.key; END IF;
        END LOOP;
    END LOOP;
    PERFORM pg_notify('followd.logs', _news);
    IF woken <> '{}' AND EXISTS (SELECT FROM followd.replicas WHERE id <> _replica) THEN
        PERFORM pg_notify('followd.work', _replica || ' ' || array_to_string(woken, ' '));
    END IF;
END $$;
