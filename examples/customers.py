"""Bill many customers, whose tokens are in a table of your own.

followd run examples.customers:app
psql -c "INSERT INTO customers VALUES ('acme', 'TOKEN', 25)"    # It is followed within 15 s.
followd replay examples.customers:app invoices --installation acme --since 7d    # At a new price.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import asyncpg

from followd import App, Event, Installation, ReplayScope

from .tables import creating

TABLES = """
CREATE TABLE IF NOT EXISTS customers (name text PRIMARY KEY, token text, cents_a_run integer);
CREATE TABLE IF NOT EXISTS invoice_lines (
    customer text, log_id text, sequence bigint, run_id text, cents integer)
"""


@asynccontextmanager
async def lifespan(app: App) -> AsyncIterator[None]:
    async with (
        creating(TABLES)(app),
        asyncpg.create_pool(app.database_url, min_size=1, max_size=1) as app.state.pool,
    ):
        yield


async def installations() -> list[Installation]:
    # A customer who leaves keeps the row and loses the token, so the last Runs still have a price.
    rows = await app.state.pool.fetch("SELECT name, token FROM customers WHERE token IS NOT NULL")
    return [Installation(row["name"], token=row["token"]) for row in rows]


app = App(lifespan=lifespan, installations=installations)


@app.handler("invoices", types="wamp.run.completed")
async def charge(event: Event, tx: asyncpg.Connection) -> None:
    price = await tx.fetchval(
        "SELECT cents_a_run FROM customers WHERE name = $1", event.installation
    )
    if price is None:
        raise LookupError("this customer has no price")  # Only this customer's logs then wait.
    await tx.execute(
        "INSERT INTO invoice_lines VALUES ($1, $2, $3, $4, $5)",
        event.installation,
        event.log_id,
        event.sequence,
        event.run_id,
        price,
    )


@app.on_reset("invoices")
async def forget_lines(tx: asyncpg.Connection, scope: ReplayScope) -> None:
    await tx.execute(
        """
        DELETE FROM invoice_lines USING unnest($1::text[], $2::bigint[]) scope (log_id, after)
        WHERE invoice_lines.log_id = scope.log_id AND sequence > scope.after
        """,
        list(scope.after),
        list(scope.after.values()),
    )
