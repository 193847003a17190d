ALTER TABLE @schema.pages ADD oldest timestamptz, ALTER types SET STORAGE MAIN;
ALTER TABLE @schema.open_interactions ADD opened_at timestamptz;
ALTER TABLE @schema.omissions
    ADD retry_asked_at timestamptz, ADD settled_at timestamptz, ADD settled_by text,
    ADD latest_try jsonb;
CREATE INDEX omissions_asked ON @schema.omissions (handler) WHERE retry_asked_at IS NOT NULL;
-- With `fastupdate`, a write of live Events would now and then pay for thousands of others.
CREATE INDEX pages_types ON @schema.pages USING gin (types) WITH (fastupdate = off);

-- Every type that a page has had, by which `find_events` turns a glob into types for its index.
-- A name may stand twice, since a unique index would make one leader wait for another.
CREATE TABLE @schema.event_types (name text NOT NULL);

ALTER TABLE @schema.event_types REPLICA IDENTITY FULL;
CREATE INDEX event_types_name ON @schema.event_types (name);
INSERT INTO @schema.event_types SELECT DISTINCT unnest(types) FROM @schema.pages;

-- A rewind takes back what was asked after the point to which it went.
CREATE OR REPLACE VIEW @schema.interactions AS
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
