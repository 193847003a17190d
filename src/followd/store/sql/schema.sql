-- The whole current schema. A new store is made from this file, and an existing one is brought
-- to the same state by migrations/. Functions are in functions/.

-- Every table has a primary key or a replica identity. Without one, a publication FOR ALL TABLES
-- would make Postgres refuse its updates and deletes.

-- The ledger: the versions that the schema has passed, and the releases that it still serves.
CREATE TABLE @schema.migrations (
    version integer PRIMARY KEY,
    name text NOT NULL,
    applied_at timestamptz DEFAULT now()
);

CREATE TABLE @schema.releases (
    installed integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    release text NOT NULL,
    schema_version integer NOT NULL,
    function_set text NOT NULL UNIQUE  -- ends the name of each of its functions and types
);

-- Any role that may use the schema can learn why its release is refused.
GRANT SELECT ON @schema.migrations, @schema.releases TO PUBLIC;

CREATE TABLE @schema.replicas (
    id text PRIMARY KEY,  -- also the application_name of its backends
    host text NOT NULL,
    pooled boolean NOT NULL,  -- behind a pooler it has backends only while in a transaction
    versions jsonb NOT NULL,  -- handler name -> its version, filter, upstream, code and timing
    report jsonb NOT NULL,  -- source name -> what its ingest is doing
    expires_at timestamptz NOT NULL,
    function_set text,  -- that of its release
    listings_saved bigint,  -- the version of its rows in listings
    offer_saved bigint,  -- the last version that changed what it lists, or is willing to follow
    faults text[],  -- why it cannot work, although its heartbeat goes on
    started_at timestamptz,
    beat_at timestamptz,
    blocked_by text  -- the handler and line, while user code blocks its event loop
);

-- The replicas that were evicted lately. The latest always stays.
CREATE TABLE @schema.deaths (
    replica text PRIMARY KEY,
    at timestamptz NOT NULL DEFAULT now()
);

-- What the store knows of Postgres's clock; see functions/clock.sql.
CREATE TABLE @schema.clock_state (
    single boolean PRIMARY KEY DEFAULT true CHECK (single),
    steps bigint NOT NULL DEFAULT 0,  -- how often the stored times have been moved after a step
    origin timestamptz NOT NULL DEFAULT '2000-01-01 00:00Z',  -- moves with them
    seen_at timestamptz  -- the clock, about a minute ago
);

INSERT INTO @schema.clock_state DEFAULT VALUES;

-- The sources that some replica is expected to follow.
CREATE TABLE @schema.sources (name text PRIMARY KEY);

-- What is known of the installation that each name stands for.
CREATE TABLE @schema.installations (
    source text NOT NULL,
    name text NOT NULL,
    -- Changes when the name may stand for another installation, which fences off its leader.
    generation uuid NOT NULL DEFAULT gen_random_uuid(),
    origin text,
    watermark text,  -- means nothing at another origin
    swept_at timestamptz,  -- NULL while a sweep is owed
    anothers_log text,  -- the address of another name's log, which a token of this one announced
    known_until timestamptz,  -- its logs' heads are saved up to here; raised only for parked work
    PRIMARY KEY (source, name) WITH (deduplicate_items = off)
) WITH (fillfactor = 50);

-- The tokens that were last proven to be an installation's, as one-way hashes.
CREATE TABLE @schema.proofs (
    source text NOT NULL,
    fingerprint text NOT NULL,
    installation text NOT NULL,
    at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (source, fingerprint)
);

CREATE INDEX proofs_installation ON @schema.proofs (source, installation);

-- The installations that each replica has a token for, and what it says of them.
CREATE TABLE @schema.listings (
    replica text NOT NULL REFERENCES @schema.replicas ON DELETE CASCADE,
    source text NOT NULL,
    installation text NOT NULL,
    willing boolean NOT NULL,  -- if not, it gets the lease only when no other replica is
    connected boolean NOT NULL,
    sweeping boolean NOT NULL,  -- so more may be pending than the store knows
    unproven boolean NOT NULL,  -- its token seems to be another installation's
    error text,
    since timestamptz NOT NULL DEFAULT now(),  -- when `connected` last changed
    PRIMARY KEY (replica, source, installation)
) WITH (fillfactor = 50);

-- Who ingests each installation. A row counts for as long as its replica lives and lists it.
CREATE TABLE @schema.leases (
    source text NOT NULL,
    installation text NOT NULL,
    leader text NOT NULL,
    since timestamptz NOT NULL,
    nudges bigint NOT NULL DEFAULT 0,  -- raised by a command that leaves the leader work in logs
    PRIMARY KEY (source, installation)
) WITH (fillfactor = 50);

-- Each time that an operator let a name stand for another installation.
CREATE TABLE @schema.acceptances (
    source text NOT NULL,
    installation text NOT NULL,
    at timestamptz NOT NULL DEFAULT clock_timestamp(),
    origin text NOT NULL,
    witnesses jsonb NOT NULL,  -- a few of its logs, each as [address, sequence, Event id]
    PRIMARY KEY (source, installation, at)
);

-- The pages of logs and cursors are left mostly empty. An update that finds no room in its page
-- checks every old version of the row for uniqueness, and an open snapshot keeps them all.
CREATE TABLE @schema.logs (
    key bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    log_id text NOT NULL UNIQUE,
    source text NOT NULL,
    -- The log's name at its source. A rewind ends the log, and a new one takes the address.
    address text NOT NULL,
    state text NOT NULL DEFAULT 'open' CHECK (state IN ('open', 'rewound', 'erased')),
    base bigint NOT NULL DEFAULT 0,  -- after a rewind: the Events up to here are in the old log
    head bigint NOT NULL DEFAULT 0,
    stored bigint NOT NULL DEFAULT 0,
    last_id text,  -- of the Event at `stored`, if the source can show it again
    newest timestamptz NOT NULL DEFAULT '-infinity',  -- the latest time of any stored Event
    stored_at timestamptz,
    live boolean NOT NULL DEFAULT false,  -- what is pending is happening now, and is not backfill
    moved_at timestamptz NOT NULL DEFAULT now(),  -- at the source; orders the backfill
    behind_since timestamptz NOT NULL DEFAULT now(),
    must_reread boolean NOT NULL DEFAULT false,  -- to be read even though head <= stored
    asking boolean NOT NULL DEFAULT false,  -- it has open Interactions
    check_due boolean NOT NULL DEFAULT false,  -- its open Interactions are to be read
    checked_at timestamptz,
    trouble text,  -- why it is set aside
    troubled_since timestamptz,
    retry_at timestamptz,
    accepted boolean NOT NULL DEFAULT false,  -- an operator lets it go on past its trouble
    -- A column of its own, so that updates to a log that stays caught up touch no index.
    pending boolean GENERATED ALWAYS AS (
        state = 'open' AND (head > stored OR must_reread OR check_due OR trouble IS NOT NULL)
    ) STORED,
    installation text NOT NULL DEFAULT 'default',  -- empty once that has been erased
    CHECK (stored <= head)
) WITH (autovacuum_vacuum_scale_factor = 0.02, fillfactor = 25);

CREATE UNIQUE INDEX logs_address ON @schema.logs (address) WHERE state <> 'rewound';
CREATE INDEX logs_rewound ON @schema.logs (address) WHERE state = 'rewound';
CREATE INDEX logs_pending ON @schema.logs (source, installation, live, moved_at) WHERE pending;
CREATE INDEX logs_installation ON @schema.logs (installation, source);

-- The Events with after < sequence <= upto, as one JSON array.
CREATE TABLE @schema.pages (
    log bigint NOT NULL,
    upto bigint NOT NULL,
    after bigint NOT NULL,
    newest_before timestamptz NOT NULL,  -- logs.newest before this page
    newest timestamptz NOT NULL,  -- and after it
    stored_at timestamptz NOT NULL DEFAULT now(),
    events integer NOT NULL,
    types text[] NOT NULL,
    body bytea NOT NULL,
    oldest timestamptz,  -- the earliest time of its Events; NULL if it is not known
    PRIMARY KEY (log, upto)
);

-- Postgres would otherwise move `types` out of the row to make room, before it compresses `body`.
ALTER TABLE @schema.pages ALTER types SET STORAGE MAIN;

DO $$ BEGIN
    ALTER TABLE @schema.pages ALTER body SET COMPRESSION lz4, ALTER body SET STORAGE MAIN;
EXCEPTION WHEN feature_not_supported THEN  -- a server built without lz4 keeps its default
END $$;

-- With `fastupdate`, a write of live Events would now and then pay for thousands of others.
CREATE INDEX pages_types ON @schema.pages USING gin (types) WITH (fastupdate = off);

-- Every type that a page has had, by which `find_events` turns a glob into types for its index.
-- A name may stand twice, since a unique index would make one leader wait for another.
CREATE TABLE @schema.event_types (name text NOT NULL);

ALTER TABLE @schema.event_types REPLICA IDENTITY FULL;
CREATE INDEX event_types_name ON @schema.event_types (name);

-- Apart from logs, so that pruning locks no row that ingest writes.
CREATE TABLE @schema.pruned (
    log bigint PRIMARY KEY,
    upto bigint NOT NULL,
    newest timestamptz NOT NULL,
    last_stored_at timestamptz  -- when the last of the pruned pages was stored
);

-- Every Event that a handler did not get although it should have, and why.
CREATE TABLE @schema.omissions (
    log bigint NOT NULL,
    kind text NOT NULL CHECK (kind IN ('skip', 'gap', 'loss', 'rewind')),
    handler text,
    after bigint NOT NULL,
    upto bigint NOT NULL,
    reason text NOT NULL,
    at timestamptz NOT NULL DEFAULT now(),
    -- For a skip: when `retry --skipped` asked for it, and when and how it was made up for.
    retry_asked_at timestamptz,
    settled_at timestamptz,
    settled_by text,  -- 'retry' or 'replay'
    latest_try jsonb  -- while the skip is open; see functions/skips.sql
);

ALTER TABLE @schema.omissions REPLICA IDENTITY FULL;
CREATE INDEX omissions_log ON @schema.omissions (log);
CREATE INDEX omissions_recent ON @schema.omissions (kind, at);
CREATE INDEX omissions_asked ON @schema.omissions (handler) WHERE retry_asked_at IS NOT NULL;

CREATE TABLE @schema.handlers (
    key integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name text NOT NULL UNIQUE,
    kind text NOT NULL,
    state text NOT NULL DEFAULT 'active' CHECK (state IN ('active', 'paused', 'dropped')),
    generation integer NOT NULL DEFAULT 0,  -- raised when the cursors are reset
    -- What to queue: all that any deployment has asked for, so that a rollback misses nothing.
    patterns text[] NOT NULL,
    sources text[] NOT NULL,
    start_at timestamptz NOT NULL,
    upstream text,
    registered_at timestamptz NOT NULL DEFAULT now(),
    slow_call float8,  -- the seconds of its longest recent call, which counts until `slow_until`
    slow_until timestamptz,
    timings jsonb[]  -- each `delay` and `quiet_for` with which a replica runs it
);

-- Locking a row is claiming that log for that handler. Ingest only ever adds rows.
CREATE TABLE @schema.cursors (
    log bigint NOT NULL,
    position bigint NOT NULL DEFAULT 0,
    handler integer NOT NULL,
    attempts integer NOT NULL DEFAULT 0,
    slow boolean NOT NULL DEFAULT false,  -- a call outlasted the handler's patience
    holder text,  -- the replica whose listener is being called
    failed_sequence bigint,
    error text,
    failing_since timestamptz,
    retry_at timestamptz,
    held_until timestamptz,  -- with `holder`: by when that call is certain to be over
    held_after integer[],  -- with `holder`: the handlers upstream of that listener
    left_for jsonb,  -- the filter of another deployment, which alone wants the next Event
    traceback text,  -- with `error`
    PRIMARY KEY (log, handler)
) WITH (autovacuum_vacuum_scale_factor = 0.02, fillfactor = 40);

CREATE INDEX cursors_waiting ON @schema.cursors (handler) WHERE retry_at IS NOT NULL;

-- These are scanned backwards, as in functions/current_rows.sql. Merged entries are read forwards.
ALTER INDEX @schema.replicas_pkey SET (deduplicate_items = off);
ALTER INDEX @schema.logs_pkey SET (deduplicate_items = off);
ALTER INDEX @schema.logs_address SET (deduplicate_items = off);
ALTER INDEX @schema.cursors_pkey SET (deduplicate_items = off);

-- Each stored Event that a handler is still owed lies in one of its rows here; the advisory locks in
-- locks.py keep that true. Ingest lengthens a log's last row, or inserts one if that is locked, so
-- it never waits for dispatch.
CREATE TABLE @schema.work (
    log bigint NOT NULL,
    upto bigint NOT NULL,
    after bigint NOT NULL,
    since timestamptz NOT NULL DEFAULT now(),
    due timestamptz NOT NULL DEFAULT clock_timestamp(),  -- see functions/floors.sql
    handler integer NOT NULL,
    live boolean NOT NULL,
    -- Set while the row is parked for a `delay` or `quiet_for`; see functions/waits.sql.
    waits_in text,  -- the installation to hear from; empty if only the clock counts
    waits_until timestamptz,  -- from when it is overdue; NULL if nobody follows its log
    look_at timestamptz,  -- it is looked at again once the installation is known up to here
    PRIMARY KEY (log, handler, upto)
) WITH (
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000,
    vacuum_truncate = false  -- truncating takes a lock that stalls ingest
);

-- Partial, so that no look-up by log can be planned on it.
CREATE INDEX work_due ON @schema.work (handler, live, due) WHERE due > '-infinity';
CREATE INDEX work_parked ON @schema.work (waits_in, look_at) WHERE look_at IS NOT NULL;
CREATE INDEX work_overdue ON @schema.work (waits_in, waits_until) WHERE waits_until IS NOT NULL;

-- What is in flight after a replica has died, and what is suspected of killing one. Apart from
-- cursors, because a note must commit while its cursor is locked.
CREATE TABLE @schema.suspects (
    handler integer NOT NULL,
    log bigint NOT NULL,
    replica text,  -- is running the Events up to `running_upto`
    running_upto bigint,
    held_until timestamptz,  -- as in cursors
    calling bigint,  -- and, if they are suspects, the call for this one
    suspect_upto bigint NOT NULL DEFAULT 0,
    fatal bigint,  -- the Event in whose call a process has died `deaths` times
    deaths integer NOT NULL DEFAULT 0,  -- 1 has it called alone and 2 convicts it; then back to 1
    version integer,  -- the handler's, in that process
    blocked_at text,  -- the stack, if the watchdog ended the process
    PRIMARY KEY (handler, log)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);

CREATE TABLE @schema.run_states (
    log_id text NOT NULL,
    run_id text NOT NULL,
    source text NOT NULL,
    status text NOT NULL,
    started_at timestamptz,
    ended_at timestamptz,
    ending bytea,  -- the terminal Event as a page of one, which outlives pruning
    PRIMARY KEY (log_id, run_id)
);

CREATE TABLE @schema.open_interactions (
    log_id text NOT NULL,
    id text NOT NULL,
    source text NOT NULL,
    run_id text,  -- with `sequence` and `opened_at`: of the Event that opened it, if that is known
    sequence bigint,
    data jsonb NOT NULL,
    checked_at timestamptz NOT NULL DEFAULT now(),
    opened_at timestamptz
);

ALTER TABLE @schema.open_interactions REPLICA IDENTITY FULL;
CREATE INDEX open_interactions_log ON @schema.open_interactions (log_id);

-- The public views. Users build on them, so a migration only ever adds columns at their end.

CREATE VIEW @schema.events AS
SELECT l.source, l.log_id, r.s AS sequence, r.i AS id, r.t AS type, r.at AS time, r.r AS run_id,
       coalesce((r.e -> 'data')::jsonb, '{}') AS data, l.installation
FROM @schema.logs l
JOIN @schema.pages p ON p.log = l.key
CROSS JOIN LATERAL json_to_recordset(convert_from(p.body, 'UTF8')::json)
    AS r (s bigint, i text, t text, at timestamptz, r text, e json);

CREATE VIEW @schema.runs AS
SELECT r.source, log_id, run_id, status, started_at, ended_at,
       CASE WHEN ending IS NOT NULL THEN
           coalesce((convert_from(ending, 'UTF8')::json #> '{0,e,data}')::jsonb, '{}')
       END AS data,
       l.installation
FROM @schema.run_states r LEFT JOIN @schema.logs l USING (log_id);

-- A rewind takes back what was asked after the point to which it went.
CREATE VIEW @schema.interactions AS
SELECT i.source, log_id, id, data, i.checked_at, i.opened_at, i.run_id, own.installation
FROM @schema.open_interactions i LEFT JOIN @schema.logs own USING (log_id)
WHERE NOT EXISTS (
    -- The OR lets the planner use both partial indexes on `address`.
    SELECT FROM @schema.logs l JOIN @schema.logs later
        ON later.address = l.address AND (later.state = 'rewound' OR later.state <> 'rewound')
    WHERE l.log_id = i.log_id AND l.state = 'rewound' AND later.key > l.key
      AND later.base < coalesce(i.sequence, l.stored + 1));

-- `running` and `waiting` follow the built-in handler `followd.runs`, and the list of Interactions.
CREATE VIEW @schema.sessions AS
SELECT l.source, l.log_id,
       CASE WHEN EXISTS (SELECT FROM @schema.interactions i WHERE i.log_id = l.log_id) THEN 'waiting'
            WHEN l.state = 'open' AND EXISTS (
                SELECT FROM @schema.run_states r WHERE r.log_id = l.log_id AND r.ending IS NULL)
            THEN 'running' ELSE 'idle' END AS state,
       l.stored AS last_sequence, nullif(l.newest, '-infinity') AS last_event_at, l.installation
FROM @schema.logs l WHERE l.head > 0;

-- The rows of `events` with since <= time < until, and a type that matches one of the globs. It
-- unpacks only the pages that may hold one. NULL stands for no condition.
CREATE FUNCTION @schema.find_events(
    since timestamptz DEFAULT NULL, until timestamptz DEFAULT NULL,
    types text[] DEFAULT NULL, installation text DEFAULT NULL
) RETURNS SETOF @schema.events LANGUAGE plpgsql STABLE SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_custom_plan SET jit = off AS $$
DECLARE
    pattern text := (
        SELECT string_agg(replace(replace(replace(
            regexp_replace(glob, '[.+^$(){}|\\]', '\\\&', 'g'), '*', '.*'), '?', '.'), '[!', '[^'), '|')
        FROM unnest(types) glob);
    matching text[] := ARRAY(SELECT name FROM @schema.event_types WHERE name ~ ('^(' || pattern || ')$'));
BEGIN
    IF installation = '' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'an installation''s name is never empty',
            HINT = 'Leave it out, or pass NULL, for all installations.';
    END IF;
    RETURN QUERY
    SELECT l.source, l.log_id, r.s, r.i, r.t, r.at::timestamptz, r.r,
           coalesce((r.e::json -> 'data')::jsonb, '{}'), l.installation
    FROM @schema.logs l
    JOIN @schema.pages p ON p.log = l.key
    CROSS JOIN LATERAL json_to_recordset(convert_from(p.body, 'UTF8')::json)
        AS r (s bigint, i text, t text, at text, r text, e text)  -- Only a match pays for the casts.
    WHERE (find_events.installation IS NULL OR l.installation = find_events.installation)
      -- `newest` never falls along a log, so the search goes back only to the first older page.
      AND (since IS NULL OR l.newest >= since AND r.at::timestamptz >= since AND p.upto > coalesce((
          SELECT older.upto FROM @schema.pages older
          WHERE older.log = l.key AND older.newest < since ORDER BY older.upto DESC LIMIT 1), 0))
      AND (until IS NULL OR (p.oldest >= until) IS NOT TRUE AND r.at::timestamptz < until)
      AND (find_events.types IS NULL OR p.types && matching AND r.t = ANY (matching));
END $$;

REVOKE ALL ON FUNCTION @schema.find_events FROM PUBLIC;

-- What a Client's role is granted. Their names never change, and each calls the function that the
-- Client's own release installed, with the owner's rights: see functions/client.sql and erase.sql.
CREATE FUNCTION @schema.client_read(_function text, _arguments jsonb)
RETURNS TABLE (fields json, body bytea)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY EXECUTE format('SELECT * FROM @schema.%I($1)', 'client_read_' || _function)
    USING _arguments;
END $$;

CREATE FUNCTION @schema.client_erase(_function text, _arguments jsonb)
RETURNS TABLE (fields json, body bytea)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY EXECUTE format('SELECT * FROM @schema.%I($1)', 'client_erase_' || _function)
    USING _arguments;
END $$;

REVOKE ALL ON FUNCTION @schema.client_read, @schema.client_erase FROM PUBLIC;
