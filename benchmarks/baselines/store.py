"""Where the baselines keep their place."""

CREATE = """
    CREATE TABLE cursors (session_id text PRIMARY KEY, sequence bigint NOT NULL);
    CREATE TABLE watermark AS SELECT 0::bigint AS value"""
SAVE_CURSOR = """
    INSERT INTO cursors VALUES ($1, $2)
    ON CONFLICT (session_id) DO UPDATE SET sequence = excluded.sequence"""
