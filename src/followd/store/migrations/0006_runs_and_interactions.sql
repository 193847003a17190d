-- The built-in tables. Users read the views.

CREATE TABLE followd.run_states (
    log_id text NOT NULL,
    run_id text NOT NULL,
    source text NOT NULL,
    status text NOT NULL,
    started_at timestamptz,
    ended_at timestamptz,
    ending bytea,  -- the terminal Event as a page of one, which outlives pruning
    PRIMARY KEY (log_id, run_id)
);

CREATE VIEW followd.runs AS
SELECT source, log_id, run_id, status, started_at, ended_at,
       (convert_from(ending, 'UTF8')::json #> '{0,e,data}')::jsonb AS data
FROM followd.run_states;

CREATE TABLE followd.open_interactions (
    log_id text NOT NULL,
    id text NOT NULL,
    source text NOT NULL,
    run_id text,
    data jsonb NOT NULL,
    checked_at timestamptz NOT NULL DEFAULT now()
);

CREATE INDEX open_interactions_log ON followd.open_interactions (log_id);

CREATE VIEW followd.interactions AS
SELECT source, log_id, id, data, checked_at FROM followd.open_interactions;
