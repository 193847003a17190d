-- Renews a replica, ends the dead ones, takes or gives up leases, and says what is to be done.
CREATE FUNCTION followd.heartbeat(
    _me followd.replicas, _lease interval, _sources text[], _evict boolean,
    OUT leads jsonb,  -- source name -> its nudges
    OUT due integer[],  -- the handlers with work
    OUT evicted text[]
) LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    INSERT INTO followd.replicas
    VALUES (_me.id, _me.host, _me.pooled, _me.versions, _me.report, now() + _lease)
    ON CONFLICT (id) DO UPDATE SET
        versions = excluded.versions, report = excluded.report, expires_at = excluded.expires_at;

    evicted := ARRAY(
        SELECT r.id FROM followd.replicas r WHERE _evict AND r.id <> _me.id
          AND NOT EXISTS (SELECT FROM followd.live_replicas live WHERE live.id = r.id));
    IF evicted <> '{}' THEN
        -- No timeout ends a backend whose client froze inside COPY.
        PERFORM pg_terminate_backend(a.pid) FROM pg_stat_activity a
        WHERE a.application_name = ANY (evicted) AND (
            pg_has_role(session_user, a.usesysid, 'USAGE')
            OR pg_has_role('pg_signal_backend', 'USAGE'));
        DELETE FROM followd.replicas WHERE id = ANY (ARRAY(
            SELECT id FROM followd.replicas WHERE id = ANY (evicted) FOR UPDATE SKIP LOCKED));
    END IF;

    UPDATE followd.sources SET leader = NULL WHERE leader = _me.id AND name <> ALL (_sources);
    IF FOUND THEN PERFORM pg_notify('followd.control', ''); END IF;
    UPDATE followd.sources SET leader = _me.id WHERE name = ANY (ARRAY(
        SELECT s.name FROM followd.sources s
        WHERE s.name = ANY (_sources)
          AND NOT EXISTS (SELECT FROM followd.replicas r WHERE r.id = s.leader)
        FOR UPDATE SKIP LOCKED));
    SELECT coalesce(jsonb_object_agg(name, nudges), '{}') INTO leads
    FROM followd.sources WHERE leader = _me.id;

    due := ARRAY(
        SELECT h.key FROM followd.handlers h
        WHERE h.state = 'active' AND _me.versions ? h.name AND EXISTS (
            SELECT FROM unnest('{t,f}'::boolean[]) lane, LATERAL (
                SELECT FROM followd.work w
                WHERE w.handler = h.key AND w.live = lane AND w.due > '-infinity' AND w.due <= now()
                ORDER BY w.due LIMIT 1) first)
    );
END $$;
