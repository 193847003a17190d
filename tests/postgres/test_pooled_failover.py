"""A primary and a standby, each behind a PgBouncer that repeats its first backend's greeting."""

from contextlib import asynccontextmanager

import asyncpg
import pytest

from followd import App
from followd.postgres.database import Database, DatabaseUnavailable, outages
from tests.support.database import PATIENCE, prepare, record
from tests.support.pgbouncer import pgbouncer
from tests.support.postgres_proxy import address_of, moved_to
from tests.support.replicas import SHORT_LEASE
from tests.support.standby import Cluster


@pytest.fixture
async def cluster():
    with Cluster.open() as cluster:
        await prepare(cluster.primary.url)
        await cluster.add_standby()
        yield cluster


@pytest.fixture
async def dsn(cluster):
    async with pgbouncer(cluster.standby_url) as standby, pgbouncer(cluster.primary.url) as primary:
        yield moved_to(primary, address_of(standby), address_of(primary))


@pytest.fixture
def db_url(cluster):
    return cluster.primary_url


@pytest.mark.long
async def test_work_resumes_on_the_promoted_standby(cluster, dsn, cloud, db, follow):
    @asynccontextmanager
    async def lifespan():
        connection = await asyncpg.connect(app.database_url)
        await connection.execute("CREATE TABLE IF NOT EXISTS mine ()", timeout=PATIENCE)
        await connection.close()
        yield

    with pytest.raises(DatabaseUnavailable, match="read-only"):
        await Database.open(cluster.standby_url)
    standby = await asyncpg.connect(cluster.standby_url)
    with pytest.raises(DatabaseUnavailable), outages():  # Where a pooler is pointed at one.
        await standby.execute("BEGIN READ WRITE")
    await standby.close()

    app = App(lifespan=lifespan)
    app.handler("effects")(record)
    settings = {"FOLLOWD_DATABASE_URL": f"{dsn}?connect_timeout=2", "FOLLOWD_LEASE": SHORT_LEASE}
    running = await follow(app, **settings)
    cloud.append("s")
    await db.effects(1)
    await cluster.lag()
    db.close()
    await cluster.crash_primary()
    await cluster.promote()
    cloud.append("s", "wamp.run.completed", run_id="r")
    await app.client.wait_for_run("s", "r", after="effects", timeout=PATIENCE)

    await running.stop()
    await follow(app, **settings)
    cloud.append("s")
    assert await db.effects(3) == {"s": [1, 2, 3]}
