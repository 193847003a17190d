"""Poolers and servers whose limits are tighter than followd's settings."""

import asyncio

import asyncpg
import pytest

from followd import App
from tests.support import pgbouncer
from tests.support.database import record


@pytest.mark.long
async def test_slow_calls_that_fill_a_poolers_pool_get_through(cloud, db, follow, logs, pooled):
    """The pooler has six backends. With all six in a call, the heartbeat gets none in time."""
    app = App()

    @app.handler("effects", max_events=1)
    async def slow(event, tx):
        await asyncio.sleep(1.5)
        await record(event, tx)

    sessions = cloud.fill(8, 1)
    await follow(app, FOLLOWD_DATABASE_URL=pooled, FOLLOWD_LEASE="1s")
    assert await db.effects(8) == {log: [1] for log in sessions}


async def test_a_pooler_that_takes_few_clients(cloud, db, dsn, follow, logs, monkeypatch):
    monkeypatch.setattr("followd.runtime.headroom._INTERVAL", 0.1)
    monkeypatch.setattr(
        pgbouncer, "CONFIGURATION", pgbouncer.CONFIGURATION + "max_client_conn = 8\n"
    )
    app = App()

    async def handle(event, tx):
        await asyncio.sleep(0.05)

    for name in range(12):
        app.handler(str(name))(handle)
    app.handler("effects")(record)
    async with pgbouncer.pgbouncer(dsn) as url:
        follower = await follow(app, FOLLOWD_DATABASE_URL=url)
        cloud.append("s")
        assert (await logs.seen("connections_short"))["connections"] < 8
        assert await db.effects(1) == {"s": [1]}
        await db.drained()
        (await asyncpg.connect(url)).terminate()
        await follower.stop()
    assert logs.named("database_unavailable") == []


async def test_a_server_that_ends_idle_sessions(cloud, db, follow, app, logs):
    name = await db.value("SELECT current_database()")
    await db.execute(f"ALTER DATABASE {name} SET idle_session_timeout = '1s'")
    await follow(app, FOLLOWD_LEASE="2s")
    cloud.append("s")
    await db.effects(1)
    await db.until("SELECT count(*) = 2 FROM pg_stat_activity WHERE datname = $1", name)
    cloud.append("s")
    assert await db.effects(2) == {"s": [1, 2]}
    assert logs.named("handler_interrupted") == logs.named("handler_failed") == []
