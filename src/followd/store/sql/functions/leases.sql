-- Who can follow which installation, and who does. runtime/leases.py calls these.

CREATE TYPE @fn.listing AS (
    source text, installation text,
    willing boolean, connected boolean, sweeping boolean, unproven boolean, error text
);
CREATE TYPE @fn.lease_move AS (source text, installation text, holder text, successor text);

-- Saves what has changed in a replica's listings since it saved version `_saved`. It then tells
-- whether the leases need another look, in a form that is cheap to compare.
CREATE FUNCTION @fn.save_listings(
    _replica text, _saved bigint, _changed @fn.listing[], _gone @fn.listing[],
    _offer_changed boolean,  -- whether it matters to who gets a lease
    _evict boolean,
    OUT saved bigint,  -- NULL if the store has another version, so that all must be saved again
    OUT offers jsonb,  -- each replica that may hold leases -> the version of its offer
    OUT leases text  -- a digest of them
) LANGUAGE plpgsql SET jit = off AS $$
BEGIN
    IF _saved IS NULL THEN
        DELETE FROM @schema.listings WHERE replica = _replica;
    ELSE
        SELECT listings_saved INTO saved FROM @fn.current_replicas()
        WHERE id = _replica AND listings_saved = _saved;
        IF NOT FOUND THEN RETURN; END IF;
    END IF;
    IF _saved IS NULL OR _changed <> '{}' OR _gone <> '{}' THEN
        -- A transaction's id is never the version of an earlier save, even after an eviction.
        UPDATE @schema.replicas SET
            listings_saved = txid_current(),
            offer_saved = CASE WHEN _offer_changed THEN txid_current() ELSE offer_saved END
        WHERE id = _replica RETURNING listings_saved INTO saved;
        IF NOT FOUND THEN RETURN; END IF;
        DELETE FROM @schema.listings l USING unnest(_gone) g
        WHERE (l.replica, l.source, l.installation) = (_replica, g.source, g.installation);
        INSERT INTO @schema.listings AS l
            (replica, source, installation, willing, connected, sweeping, unproven, error)
        SELECT _replica, c.* FROM unnest(_changed) c
        ON CONFLICT (replica, source, installation) DO UPDATE SET
            willing = excluded.willing, connected = excluded.connected,
            sweeping = excluded.sweeping, unproven = excluded.unproven, error = excluded.error,
            since = CASE WHEN l.connected = excluded.connected THEN l.since ELSE now() END;
        IF _offer_changed THEN PERFORM @fn.notify('@schema.control', ''); END IF;
    END IF;
    -- After an outage the others have had no chance to show that they are alive.
    SELECT coalesce(jsonb_object_agg(id, offer_saved), '{}') INTO offers FROM @fn.current_replicas()
    WHERE blocked_by IS NULL AND (NOT _evict OR id IN (SELECT id FROM @fn.live_replicas()));
    SELECT coalesce(sum(hashtextextended(l::text, 0)), 0)::text INTO leases FROM @schema.leases l;
END $$;

-- Moves each lease that `holder` still has; NULL stands for nobody. False if another replica is
-- moving leases just now.
CREATE FUNCTION @fn.move_leases(_moves @fn.lease_move[]) RETURNS boolean
LANGUAGE plpgsql SET jit = off AS $$
BEGIN
    IF NOT pg_try_advisory_xact_lock(hashtext('@schema.leases'), 0) THEN RETURN false; END IF;
    -- The heartbeat calls this, and so must not wait for a command that has nudged a leader.
    SET LOCAL lock_timeout = '200ms';
    DELETE FROM @schema.leases l USING unnest(_moves) m
    WHERE (l.source, l.installation, l.leader) = (m.source, m.installation, m.holder);
    INSERT INTO @schema.leases (source, installation, leader, since)
    SELECT source, installation, successor, now() FROM unnest(_moves) WHERE successor IS NOT NULL
    ON CONFLICT DO NOTHING;
    PERFORM @fn.notify('@schema.control', '');
    RETURN true;
EXCEPTION WHEN lock_not_available THEN
    RETURN false;
END $$;

-- Has the installation's leader read its pending logs again.
CREATE FUNCTION @fn.nudge(_source text, _installation text) RETURNS void LANGUAGE sql AS $$
    UPDATE @schema.leases SET nudges = nudges + 1
    WHERE source = _source AND installation = _installation;
    SELECT @fn.notify('@schema.control', '');
$$;

-- Each installation that a live replica lists, as its leader sees it.
CREATE FUNCTION @fn.listed()
RETURNS TABLE (
    source text, installation text, host text, connected boolean, sweeping boolean,
    unproven boolean, error text,
    since timestamptz  -- when it last connected, or else since when it could have
) LANGUAGE sql STABLE AS $$
    SELECT DISTINCT ON (l.source, l.installation)
           l.source, l.installation, CASE WHEN lease.leader IS NOT NULL THEN r.host END,
           l.connected AND lease.leader IS NOT NULL, l.sweeping, l.unproven, l.error,
           CASE WHEN l.connected OR l.error IS NOT NULL THEN l.since
                ELSE greatest(l.since, lease.since) END
    FROM @fn.live_replicas() r JOIN @schema.listings l ON l.replica = r.id
    LEFT JOIN @schema.leases lease
        ON (lease.source, lease.installation, lease.leader) = (l.source, l.installation, l.replica)
    ORDER BY l.source, l.installation, lease.leader IS NULL
$$;

-- The pending logs, without those of installations that have left their source's list.
CREATE FUNCTION @fn.followed_pending_logs() RETURNS SETOF @schema.logs LANGUAGE sql STABLE AS $$
    WITH listed AS MATERIALIZED (SELECT source, installation FROM @fn.listed())
    SELECT * FROM @schema.logs
    WHERE pending AND source IN (SELECT name FROM @schema.sources) AND (
        (source, installation) IN (TABLE listed) OR source NOT IN (SELECT source FROM listed))
$$;

-- Each listed installation, with the first state that fits it. Its lag is how long a live log has
-- been waiting to be stored.
CREATE FUNCTION @fn.installation_states()
RETURNS TABLE (
    source text, name text, leader text, state text, connected boolean, sweeping boolean,
    unproven boolean, error text, since timestamptz, lag_seconds float8
) LANGUAGE sql STABLE AS $$
    SELECT source, installation, host,
           CASE WHEN error IS NOT NULL OR NOT connected AND since < now() - interval '1min'
                    THEN 'stalled'
                WHEN lag > 60 THEN 'behind'
                WHEN NOT connected AND since < now() - interval '5s' THEN 'reconnecting'
                ELSE 'following' END,
           connected, sweeping, unproven, error, since, coalesce(lag, 0)
    FROM @fn.listed() LEFT JOIN (
        SELECT source, installation, date_part('epoch', now() - min(behind_since)) AS lag
        FROM @schema.logs WHERE pending AND live AND head > stored AND trouble IS NULL
        GROUP BY source, installation) unstored USING (source, installation)
$$;
