-- How far each log is known, which is what `delay` and `quiet_for` wait for. See waits.sql.

-- Whether a log will get no more Events: it was rewound, or is forbidden and has been muted, or its
-- name has since come to stand for another installation, whose notices say nothing of it.
CREATE FUNCTION @fn.has_ended(_log @schema.logs) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT _log.state <> 'open' OR _log.trouble IS NULL AND _log.troubled_since IS NOT NULL
        OR EXISTS (SELECT FROM @schema.acceptances a WHERE a.source = _log.source
                     AND a.installation = _log.installation AND a.at > _log.stored_at)
$$;

-- The log has had no other Event than those stored up to this time, or NULL. `_heard` is its
-- installation's `known_until`, which speaks only for a log that is stored to its head.
CREATE FUNCTION @fn.log_heard_until(_log @schema.logs, _heard timestamptz) RETURNS timestamptz
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN _heard IS NOT NULL AND _log.head = _log.stored AND NOT _log.must_reread
                     AND _log.trouble IS NULL AND NOT @fn.has_ended(_log)
                THEN least(now(), _heard) END
$$;

-- Every Event of the log from before this time is stored.
CREATE FUNCTION @fn.log_known_until(_log @schema.logs, _heard timestamptz) RETURNS timestamptz
LANGUAGE sql STABLE AS $$
    SELECT greatest(least(now(), _log.newest, _log.stored_at), @fn.log_heard_until(_log, _heard))
$$;

-- The sources whose lists are beyond doubt: some replica has each, and all that do could read it.
CREATE FUNCTION @fn.surely_listed_sources() RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT key FROM @fn.current_replicas(), jsonb_each(report) GROUP BY key
        HAVING every(value @> '{"list_saved": true}' AND listings_saved IS NOT NULL));
END $$;

-- Whether an installation has left its source's list, or the source is no longer followed.
CREATE FUNCTION @fn.is_gone(_source text, _installation text, _replicas text[], _sure text[])
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT NOT EXISTS (SELECT FROM @schema.sources WHERE name = _source)
        OR _source = ANY (_sure) AND NOT EXISTS (
            SELECT FROM @schema.listings
            WHERE replica = ANY (_replicas) AND source = _source AND installation = _installation)
$$;

-- For each claimed page, given by its log and a sequence in it: what decides its Events' timing.
CREATE FUNCTION @fn.page_times(_logs bigint[], _sequences bigint[], _with_next boolean)
RETURNS TABLE (
    stored_at timestamptz,
    next_time timestamptz, next_stored_at timestamptz,  -- of the Event after the page, if stored
    missing_next boolean,  -- the Events right after the page are lost, or the log has ended there
    known_until timestamptz, heard_until timestamptz, ended boolean, gone boolean, at timestamptz
) LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_bitmapscan = off
SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    replicas text[] := ARRAY(SELECT id FROM @fn.current_replicas());
    sure text[] := @fn.surely_listed_sources();
BEGIN
    RETURN QUERY
    SELECT page.stored_at, (following.head ->> 'at')::timestamptz, following.stored_at,
           coalesce(following.after > page.upto OR following.head -> 'l' IS NOT NULL,
                    l.stored > page.upto OR @fn.has_ended(l)),
           @fn.log_known_until(l, i.known_until), @fn.log_heard_until(l, i.known_until),
           @fn.has_ended(l), @fn.is_gone(l.source, l.installation, replicas, sure), now()
    FROM unnest(_logs, _sequences) WITH ORDINALITY claimed (log, sequence, n)
    LEFT JOIN LATERAL @fn.current_log(claimed.log) l ON true
    LEFT JOIN LATERAL (
        SELECT own.known_until FROM @schema.installations own
        WHERE own.source = l.source AND own.name = l.installation LIMIT 1) i ON true
    LEFT JOIN LATERAL (
        SELECT p.upto, p.stored_at FROM @schema.pages p
        WHERE p.log = claimed.log AND p.upto >= claimed.sequence ORDER BY p.upto LIMIT 1) page ON true
    LEFT JOIN LATERAL (
        SELECT p.after, p.stored_at, convert_from(p.body, 'UTF8')::json -> 0 AS head
        FROM @schema.pages p WHERE _with_next AND p.log = claimed.log AND p.upto > page.upto
        ORDER BY p.upto LIMIT 1) following ON true
    ORDER BY claimed.n;
END $$;
