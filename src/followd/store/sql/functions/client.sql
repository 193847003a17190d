-- What a Client reads. It calls these through `client_read`, so they all have that function's shape:
-- named arguments in, and out a JSON array of fields for each row, with a stored page where needed.

-- With an installation's name, a log of any other is like one that does not exist.
CREATE FUNCTION @fn.is_visible(_owner text, _installation text) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT _installation IS NULL OR _owner = _installation
$$;

-- For each [log_id, run_id, handler, installation]: how far the log is stored, which log a rewind
-- made of it, and whether the Run has ended.
CREATE FUNCTION @fn.client_read_answers(_arguments jsonb) RETURNS TABLE (fields json, body bytea)
LANGUAGE plpgsql STABLE SET jit = off AS $$
BEGIN
    RETURN QUERY
    SELECT json_build_array(
               l.state, coalesce(l.stored, 0),
               l.state <> 'open' AND (
                   SELECT bool_or(kin.state = 'erased') FROM @fn.logs_at(l.address) kin),
               CASE WHEN l.state = 'rewound' THEN (
                   SELECT kin.log_id FROM @fn.logs_at(l.address) kin
                   WHERE kin.key > l.key ORDER BY kin.key LIMIT 1) END,
               run.source, run.log_id, l.installation, h.key,
               CASE WHEN h.key IS NOT NULL AND run.key IS NOT NULL
                    THEN @fn.passed(h.key, run.key) END),
           run.ending
    FROM jsonb_array_elements(_arguments -> 'questions') WITH ORDINALITY q (question, n)
    LEFT JOIN @schema.handlers h ON h.name = question ->> 2 AND h.state <> 'dropped'
    LEFT JOIN LATERAL (
        SELECT * FROM @schema.logs
        WHERE log_id = question ->> 0 AND @fn.is_visible(installation, question ->> 3) LIMIT 1
    ) l ON true
    LEFT JOIN LATERAL (
        SELECT kin.key, r.source, r.log_id, r.ending FROM @fn.logs_at(l.address) kin, LATERAL (
            SELECT * FROM @schema.run_states
            WHERE log_id = kin.log_id AND run_id = question ->> 1 LIMIT 1) r
        WHERE r.ending IS NOT NULL ORDER BY kin.key LIMIT 1) run ON true
    ORDER BY q.n;
END $$;

-- The next pages of `log_id` past `after`, up to about `bytes`, that have a type like one of
-- `patterns` and contain the text `mark`. A last row without a page says whose the log is, and how
-- far it was read and is pruned.
CREATE FUNCTION @fn.client_read_pages(_arguments jsonb) RETURNS TABLE (fields json, body bytea)
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    l @schema.logs;
    _after bigint := _arguments -> 'after';
    _room bigint := _arguments -> 'bytes';
    _patterns text[] := ARRAY(SELECT jsonb_array_elements_text(_arguments -> 'patterns'));
    _mark bytea := convert_to(_arguments ->> 'mark', 'UTF8');
    _upto bigint;
BEGIN
    SELECT * INTO l FROM @schema.logs WHERE log_id = _arguments ->> 'log_id'
        AND @fn.is_visible(installation, _arguments ->> 'installation');
    IF NOT FOUND THEN RETURN; END IF;
    FOR _upto, body IN
        SELECT p.upto, CASE WHEN @fn.matches(p.types, _patterns)
                             AND (_mark IS NULL OR position(_mark IN p.body) > 0) THEN p.body END
        FROM @schema.pages p WHERE p.log = l.key AND p.upto > _after ORDER BY p.upto LIMIT 5000
    LOOP
        CONTINUE WHEN body IS NULL;
        RETURN NEXT;
        _room := _room - octet_length(body);
        EXIT WHEN _room <= 0;
    END LOOP;
    RETURN QUERY SELECT json_build_array(
        l.source, l.installation, coalesce(_upto, l.stored),
        coalesce((SELECT upto FROM @schema.pruned WHERE log = l.key), 0)), NULL::bytea;
END $$;

CREATE FUNCTION @fn.client_read_handlers(_arguments jsonb) RETURNS TABLE (fields json, body bytea)
LANGUAGE sql STABLE AS $$
    SELECT json_build_array(h.name, h.state), NULL::bytea FROM @schema.handlers h
$$;

-- The open Interactions of `log_id` and of the logs that rewinds made of it, or else of every log.
CREATE FUNCTION @fn.client_read_interactions(_arguments jsonb)
RETURNS TABLE (fields json, body bytea)
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    wanted text := _arguments ->> 'log_id';
BEGIN
    RETURN QUERY
    SELECT json_build_array(
               i.source, i.log_id, i.id, i.data, i.checked_at, i.installation, i.opened_at, i.run_id),
           NULL::bytea
    FROM @schema.interactions i
    WHERE (wanted IS NULL OR i.log_id = ANY (ARRAY(SELECT l.log_id FROM @fn.lineage(wanted) l)))
      AND @fn.is_visible(i.installation, _arguments ->> 'installation')
    ORDER BY i.checked_at, i.log_id, i.id;
END $$;

-- A row for as long as the Interactions of `log_id` have not been read from the source since
-- `since`. It asks the leader to read them.
CREATE FUNCTION @fn.client_read_unchecked(_arguments jsonb) RETURNS TABLE (fields json, body bytea)
LANGUAGE plpgsql AS $$
DECLARE
    unchecked record;
BEGIN
    SELECT l.key, l.source, l.installation INTO unchecked FROM @fn.lineage(_arguments ->> 'log_id') l
    WHERE l.state = 'open' AND coalesce(l.checked_at < (_arguments ->> 'since')::timestamptz, true)
      AND @fn.is_visible(l.installation, _arguments ->> 'installation');
    IF NOT FOUND THEN RETURN; END IF;
    UPDATE @schema.logs SET check_due = true, live = true
    WHERE key = unchecked.key AND NOT (check_due AND live);
    IF FOUND THEN PERFORM @fn.nudge(unchecked.source, unchecked.installation); END IF;
    RETURN QUERY SELECT json_build_array(), NULL::bytea;
END $$;

-- A row for as long as `handler` is owed an Event of `log_id` that was stored by `stored_by`.
CREATE FUNCTION @fn.client_read_unhandled(_arguments jsonb) RETURNS TABLE (fields json, body bytea)
LANGUAGE sql STABLE AS $$
    SELECT json_build_array(), NULL::bytea
    FROM @fn.lineage(_arguments ->> 'log_id') l JOIN @schema.work w ON w.log = l.key
    WHERE w.handler = (SELECT h.key FROM @schema.handlers h WHERE h.name = _arguments ->> 'handler')
      AND w.since <= (_arguments ->> 'stored_by')::timestamptz
      AND @fn.is_visible(l.installation, _arguments ->> 'installation')
    LIMIT 1
$$;
