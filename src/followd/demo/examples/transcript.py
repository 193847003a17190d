"""Keep every Event in a table, and tell a web app which logs have grown.

The web app runs `LISTEN transcript`, and on each notification reads that log's new rows.
"""

from collections.abc import Sequence

import asyncpg

from followd import App, Event

from .tables import creating

TABLES = """
CREATE TABLE IF NOT EXISTS transcript (
    line bigint GENERATED ALWAYS AS IDENTITY,
    log_id text, event_id text, type text, time timestamptz, data jsonb,
    PRIMARY KEY (log_id, line))
"""

app = App(lifespan=creating(TABLES))


@app.batch_handler("transcript")
async def keep(events: Sequence[Event], tx: asyncpg.Connection) -> None:
    await tx.copy_records_to_table(
        "transcript",
        columns=["log_id", "event_id", "type", "time", "data"],
        records=[(each.log_id, each.id, each.type, each.time, each.data) for each in events],
    )
    # Postgres sends these at the commit, so nobody hears of a row that cannot be read yet.
    await tx.execute(
        "SELECT pg_notify('transcript', log_id) FROM unnest($1::text[]) log_id",
        {event.log_id for event in events},
    )


@app.on_reset("transcript")
async def forget_transcript(tx: asyncpg.Connection) -> None:
    await tx.execute("TRUNCATE transcript")
