"""Behind PgBouncer in transaction mode, where nothing outlives a transaction."""

import asyncio
import random
import signal

import pytest

from followd import Client
from followd.postgres.database import Database
from tests.support.database import upto
from tests.support.postgres_proxy import Proxy
from tests.support.replicas import (
    APP,
    HOLD,
    RELEASE,
    SHORT_LEASE,
    check_takeover_from_frozen,
    heard,
    start,
    start_leader,
)


@pytest.fixture
def env(env, pooled):
    return env | {"FOLLOWD_DATABASE_URL": pooled}


async def test_ingest_handlers_and_listeners(cloud, wardrik, db, launch):
    expected = {log: upto(10) for log in cloud.fill(10, 10)}
    handlers = {"effects": {"source": "wamp"}, "listener": {"source": "wamp", "after": "effects"}}
    wardrik.append("agent")
    replicas = await asyncio.gather(start(launch, handlers), start(launch, handlers))
    cloud.append("live")
    assert await db.effects(101) == expected | {"live": [1]}
    await db.until("SELECT count(*) = 2 FROM followd.events WHERE log_id = 'agents/agent'")
    await db.drained()
    assert await db.rows("SELECT pooled FROM followd.replicas") == [(True,), (True,)]
    assert [await replica.stop() for replica in replicas] == [0, 0]
    assert heard(*replicas) == expected | {"live": [1]}
    assert [entry for each in replicas for entry in each.logs if entry["level"] != "info"] == []


@pytest.mark.long
async def test_commands(cloud, db, launch, cli):
    async def run(*args, **settings):
        result = await cli(*args, **settings)
        assert result.status == 0, result.err
        return result.out

    assert "Applied" in await run("migrate", FOLLOWD_SCHEMA="another")
    await start_leader(launch)
    await run("pause", "effects")
    cloud.append("s")
    await db.stored(1)
    assert "paused" in await run("status")
    await run("resume", "effects")
    await db.effects(1)
    await run("replay", APP, "effects")
    await run("wait", "effects")
    assert await db.rows("SELECT n, sequence FROM effects") == [(2, 1)]


async def test_the_client(cloud, follow, app, pooled):
    await follow(app)
    async with Client(pooled) as client:
        ending = asyncio.create_task(client.wait_for_run("s", "r", after="effects"))
        events = client.events("s")
        for sequence, type in enumerate(["wamp.run.started", "wamp.run.completed"], 1):
            cloud.append("s", type, run_id="r")
            assert (await anext(events)).sequence == sequence
        await events.aclose()
        assert (await ending).outcome == "completed"
        assert await client.erase("s") == 2


@pytest.mark.parametrize("hold", ["await", "copy"])
@pytest.mark.long
async def test_another_takes_over_from_a_frozen_replica(cloud, db, launch, hold):
    await check_takeover_from_frozen(cloud, db, launch, hold)


@pytest.mark.long
async def test_a_replica_frozen_while_it_receives_a_claim_is_ended(cloud, db, launch):
    """The statement has locked the cursor, and cannot commit until its large result is read."""
    await (await start(launch, {"listener": {}})).stop()
    frozen = await start_leader(launch, {"effects": {}})
    cloud.append("s", data={"text": random.Random(0).randbytes(7 * 2**20).hex()})
    await db.effects(1)
    await frozen.stop()

    await db.execute("BEGIN; LOCK followd.pages")
    frozen = await start(launch, {"listener": {}}, FOLLOWD_LEASE=SHORT_LEASE)
    while not await db.value(
        "SELECT true FROM pg_locks WHERE relation = 'followd.pages'::regclass AND NOT granted"
    ):
        await asyncio.sleep(0.05)
    frozen.send(signal.SIGSTOP)
    await db.execute("COMMIT")
    other = await start(launch, {"listener": {}})
    await other.logs.seen("heard")


@pytest.mark.long
async def test_a_transaction_stranded_in_the_pooler_is_ended(cloud, db, launch, pooled, tmp_path):
    # The replica learns that the commit is lost only when the query times out.
    (tmp_path / "impatient.py").write_text(
        "from followd.postgres import transaction\n"
        "from tests.support.replica_app import app\n"
        "transaction.QUERY_TIMEOUT /= 10\n"
    )
    async with Proxy(pooled) as proxy:
        replica = await launch(
            "impatient:app", HOLD="await", FOLLOWD_DATABASE_URL=proxy.url, FOLLOWD_LEASE=SHORT_LEASE
        )
        await replica.logs.seen("source_connected")
        cloud.append("s", data=HOLD)
        await replica.logs.seen("holding")
        proxy.silence()
        await replica.logs.seen("database_unavailable")
        replica.send(RELEASE)
        await proxy.restore()
        assert await db.effects(1) == {"s": [1]}


async def test_looking_up_a_type_leaves_no_setting_on_a_shared_backend(pooled):
    database = await Database.open(pooled)

    async def jit_of_three_backends():
        query = "SELECT current_setting('jit'), pg_sleep(0.1)"
        return await asyncio.gather(*(database.value(query) for _ in range(3)))

    before = await jit_of_three_backends()
    await database.fetch("SELECT $1::@fn.notice[]", [])
    assert await jit_of_three_backends() == before
    await database.close()


async def test_a_stricter_default_isolation_is_refused_with_the_remedy(cloud, db, dsn, cli):
    name = await db.value("SELECT current_database()")
    await db.execute(f"ALTER DATABASE {name} SET default_transaction_isolation = serializable")
    result = await cli("run")
    assert result.status == 1
    assert "ALTER ROLE" in result.err
