-- Erasing a log, or all of an installation.

-- Waits for the handlers that are at work in these logs, and lets no other start there. It comes
-- before any lock that ingest needs.
CREATE FUNCTION @fn.await_handlers(_keys bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(hashtext('@schema.'), h.key)
    FROM @schema.handlers h ORDER BY h.key;
    PERFORM FROM @schema.cursors c WHERE c.log = ANY (_keys) ORDER BY c.log, c.handler FOR UPDATE;
END $$;

-- Deletes what is held of logs that are closed, and returns how many Events went. NULL for
-- `_most_pages` means all of them.
CREATE FUNCTION @fn.empty_logs(_keys bigint[], _most_pages integer) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    _log_ids text[] := ARRAY(SELECT log_id FROM @schema.logs WHERE key = ANY (_keys));
    _events bigint;
BEGIN
    UPDATE @schema.logs
    SET head = 0, stored = 0, last_id = NULL, newest = '-infinity', trouble = NULL
    WHERE key = ANY (_keys);

    -- Cursors and pages go first: deleting them waits for whoever is still writing to the rest.
    DELETE FROM @schema.cursors WHERE log = ANY (_keys);
    WITH gone AS (
        DELETE FROM @schema.pages WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM @schema.pages WHERE log = ANY (_keys) LIMIT _most_pages))
        RETURNING events)
    SELECT coalesce(sum(events), 0) INTO _events FROM gone;
    DELETE FROM @schema.work WHERE log = ANY (_keys);
    DELETE FROM @schema.suspects WHERE log = ANY (_keys);
    DELETE FROM @schema.pruned WHERE log = ANY (_keys);
    DELETE FROM @schema.omissions WHERE log = ANY (_keys);
    DELETE FROM @schema.run_states WHERE log_id = ANY (_log_ids);
    DELETE FROM @schema.open_interactions WHERE log_id = ANY (_log_ids);
    RETURN _events;
END $$;

-- Deletes all that is held of `log_id` and of every log that has had its address, and returns how
-- many Events went. The ids stay, so that the log is never fetched again.
-- It is called through `client_erase`, and so has that function's shape.
CREATE FUNCTION @fn.client_erase_log(_arguments jsonb) RETURNS TABLE (fields json, body bytea)
LANGUAGE plpgsql AS $$
DECLARE
    _address text := @fn.address_of(_arguments ->> 'log_id');
    _source text;
    _installation text;
    _events bigint;
BEGIN
    PERFORM @fn.await_handlers(ARRAY(SELECT l.key FROM @fn.logs_at(_address) l));
    PERFORM pg_advisory_xact_lock_shared(hashtext('@schema.'), 0);

    -- A rewind can give the address to a new log at any moment, until its holder is erased.
    INSERT INTO @schema.logs (log_id, source, address) VALUES (_address, '', _address)
    ON CONFLICT DO NOTHING;
    LOOP
        UPDATE @schema.logs l SET state = 'erased'
        WHERE l.address = _address AND l.state <> 'rewound'
        RETURNING l.source, l.installation INTO _source, _installation;
        -- With no log there, the address is itself the id of a rewound log, and so nobody's.
        EXIT WHEN FOUND OR NOT EXISTS (SELECT FROM @fn.logs_at(_address));
    END LOOP;
    _events := @fn.empty_logs(ARRAY(SELECT l.key FROM @fn.logs_at(_address) l), NULL);
    PERFORM @fn.nudge(_source, _installation);
    RETURN QUERY SELECT json_build_array(_events), NULL::bytea;
END $$;

-- Erases `log_id` only if it is known to be `installation`'s. An unknown id is not barred, as it is
-- by `client_erase_log`, because it may yet turn out to be another installation's.
CREATE FUNCTION @fn.client_erase_own_log(_arguments jsonb) RETURNS TABLE (fields json, body bytea)
LANGUAGE plpgsql AS $$
BEGIN
    IF (SELECT bool_and(l.installation = _arguments ->> 'installation')
        FROM @fn.logs_at(@fn.address_of(_arguments ->> 'log_id')) l) THEN
        RETURN QUERY SELECT * FROM @fn.client_erase_log(_arguments);
    ELSE
        RETURN QUERY SELECT json_build_array(0), NULL::bytea;
    END IF;
END $$;

-- Erases a bounded part of an installation. A log keeps the name until its last page has gone, and
-- the name's own rows go last, so the next call finds what is left. The ids stay, with no name.
CREATE FUNCTION @fn.erase_part_of(
    _source text, _name text, _most_logs integer, _most_pages integer,
    OUT logs bigint, OUT events bigint, OUT finished boolean
) LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    _keys bigint[] := ARRAY(
        SELECT key FROM @schema.logs WHERE installation = _name AND source = _source
        LIMIT _most_logs);
BEGIN
    PERFORM @fn.await_handlers(_keys);
    PERFORM @fn.stop_ingest(_source, _name);
    PERFORM pg_advisory_xact_lock_shared(hashtext('@schema.'), 0);
    -- The history may have been given another name during those waits.
    _keys := ARRAY(SELECT key FROM @schema.logs l
                   WHERE key = ANY (_keys) AND (l.installation = _name) IS TRUE);
    UPDATE @schema.logs SET state = 'erased' WHERE key = ANY (_keys) AND state = 'open';
    events := @fn.empty_logs(_keys, _most_pages);
    UPDATE @schema.logs l SET
        installation = '', base = 0, stored_at = NULL, moved_at = DEFAULT, behind_since = DEFAULT,
        asking = false, checked_at = NULL, troubled_since = NULL, retry_at = NULL
    WHERE key = ANY (_keys) AND (SELECT true FROM @schema.pages WHERE log = l.key LIMIT 1) IS NULL;
    GET DIAGNOSTICS logs = ROW_COUNT;

    finished := NOT EXISTS (
        SELECT FROM @schema.logs WHERE installation = _name AND source = _source);
    IF finished THEN
        -- The generation goes with this row, which fences off the leader.
        DELETE FROM @schema.installations WHERE source = _source AND name = _name;
        DELETE FROM @schema.proofs WHERE source = _source AND installation = _name;
        DELETE FROM @schema.acceptances WHERE source = _source AND installation = _name;
    END IF;
    PERFORM @fn.nudge(_source, _name);
END $$;
