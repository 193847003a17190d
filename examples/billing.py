"""Charge once for each finished Run.

followd run examples.billing:app
followd replay examples.billing:app billing --since 7d    # After correcting a price.
"""

import asyncpg

from followd import App, Event, ReplayScope

from .tables import creating

CENTS = {"completed": 25, "cancelled": 5}  # A Run that ends in any other way is free.

TABLES = """
CREATE TABLE IF NOT EXISTS charges (
    log_id text, sequence bigint, run_id text, outcome text, cents integer, ended_at timestamptz)
"""

app = App(lifespan=creating(TABLES))


@app.handler("billing", types="*.run.*")
async def charge(event: Event, tx: asyncpg.Connection) -> None:
    # No check for a duplicate: the row commits together with the handler's place in the log.
    if event.outcome:
        await tx.execute(
            "INSERT INTO charges VALUES ($1, $2, $3, $4, $5, $6)",
            event.log_id,
            event.sequence,
            event.run_id,
            event.outcome,
            CENTS.get(event.outcome, 0),
            event.time,
        )


@app.on_reset("billing")
async def forget_charges(tx: asyncpg.Connection, scope: ReplayScope) -> None:
    # Undo only what comes again. TRUNCATE would also lose the charges of logs that were erased.
    await tx.execute(
        """
        DELETE FROM charges USING unnest($1::text[], $2::bigint[]) scope (log_id, after)
        WHERE charges.log_id = scope.log_id AND sequence > scope.after
        """,
        list(scope.after),
        list(scope.after.values()),
    )
