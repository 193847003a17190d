"""One budget bounds a replica's connections, however many handlers it has."""

import asyncio
from functools import partial

import asyncpg
import pytest

from followd import App
from followd.postgres.budget import Use
from followd.postgres.connecting import Connector
from followd.postgres.database import Database
from followd.postgres.transaction import HandlerPool
from tests.support.database import record, upto

OURS = "SELECT count(*) FROM pg_stat_activity WHERE usename = $1"


@pytest.fixture
def peak(monkeypatch):
    """`peak()` is the most connections that this process's followd has had open at once."""
    opened, counts, connect = [], [0], Connector.connect

    async def counted(*args):
        opened.append(await connect(*args))
        counts.append(sum(not each.is_closed() for each in opened))
        return opened[-1]

    monkeypatch.setattr(Connector, "connect", counted)
    return lambda: max(counts)


@pytest.fixture
async def limited(db, new_role, monkeypatch):
    """The name and URL of a role that may open 12 connections."""
    monkeypatch.setattr("followd.runtime.headroom._INTERVAL", 0.1)
    monkeypatch.setattr("followd.postgres.pools._AFTER_REFUSAL", 0.3)
    name, url = await new_role()
    await db.execute(
        f"ALTER ROLE {name} CONNECTION LIMIT 12; GRANT ALL ON effects TO {name};"
        f" GRANT CREATE ON DATABASE {await db.value('SELECT current_database()')} TO {name}"
    )
    return name, {"FOLLOWD_DATABASE_URL": url, "FOLLOWD_SCHEMA": "limited"}


def many(count, function=record):
    app = App()
    for name in map(str, range(count)):
        app.handler(name)(partial(function, handler=name))
    return app


async def slowly(event, tx, handler):
    await asyncio.sleep(0.02)
    await record(event, tx, handler)


async def all_effects(db, count):
    await db.until("SELECT count(*) >= $1 FROM effects", count)


@pytest.mark.long
async def test_handlers_and_the_apps_client_stay_within_the_budget(cloud, db, follow, peak):
    async def handle(event, tx, handler):
        await app.client.erase("unknown")
        await slowly(event, tx, handler)

    app = many(25, handle)
    logs = cloud.fill(3, 1)
    await follow(app, FOLLOWD_MAX_CONNECTIONS=10)
    await all_effects(db, 75)
    assert await db.effects(3, "24") == {log: [1] for log in logs}
    assert 6 <= peak() < 10  # One is kept for the watchdog.


async def test_an_explicit_concurrency_comes_on_top(cloud, db, follow, app, peak):
    all_in, release = asyncio.Barrier(11), asyncio.Event()

    @app.handler("wide", types="wide", concurrency=10, max_events=1)
    async def wide(event, tx):
        await all_in.wait()
        await release.wait()

    await follow(app, FOLLOWD_MAX_CONNECTIONS=4)
    for log in range(10):
        cloud.append(str(log), "wide")
    await asyncio.wait_for(all_in.wait(), 30)
    cloud.append("s")
    assert (await db.effects(11))["s"] == [1]
    release.set()
    assert peak() == 13


@pytest.mark.parametrize(("stuck", "sessions"), [(1, 20), (12, 1)], ids=["one", "more than fit"])
@pytest.mark.long
async def test_stuck_handlers_hold_back_no_other(cloud, db, follow, monkeypatch, stuck, sessions):
    for module in ("sizing", "decision"):
        monkeypatch.setattr(f"followd.dispatch.{module}.SLOW_CALL", 0.1)
    app, entered = many(25), set()

    async def hang(event, tx, name):
        entered.add(name)
        await asyncio.Event().wait()

    for name in range(stuck):
        app.handler(f"stuck-{name}", timeout=600)(partial(hang, name=name))
    cloud.fill(sessions, 1)
    await follow(app, FOLLOWD_MAX_CONNECTIONS=10, FOLLOWD_SHUTDOWN_TIMEOUT="10ms")
    await db.until(lambda: len(entered) == stuck)
    for count in upto(3):
        cloud.append("s")
        await all_effects(db, 25 * (sessions + count))


@pytest.mark.long
async def test_a_roles_limit_leaves_room_and_the_budget_grows_back(
    cloud, db, limited, follow, logs
):
    name, settings = limited
    cloud.fill(4, 1)
    await follow(many(25, slowly), **settings)
    assert (await logs.seen("connections_short"))["connections"] <= 10
    await db.until(f"SELECT ({OURS}) <= 10", name)
    web_app = [await asyncpg.connect(settings["FOLLOWD_DATABASE_URL"]) for _ in range(2)]
    await db.until(f"SELECT ({OURS}) <= 10", name)
    await all_effects(db, 100)
    await db.execute(f"ALTER ROLE {name} CONNECTION LIMIT 100")
    await logs.seen("connections_restored")
    cloud.append("s")
    await db.until(f"SELECT ({OURS}) > 14", name)
    await all_effects(db, 125)
    assert len(logs.named("connections_short")) == 1
    assert logs.named("dispatch_interrupted") == logs.named("database_unavailable") == []
    for connection in web_app:
        connection.terminate()


async def test_a_refusal_shrinks_the_budget_and_fails_no_transaction(db, limited):
    name, settings = limited
    database = await Database.open(settings["FOLLOWD_DATABASE_URL"], limit=24)
    pools = [database.create_pool(Use.SHARING, 1) for _ in range(25)]
    served, all_answered = [], asyncio.Event()

    async def work(pool):
        async with database.acquire(pool) as connection:
            served.append(await connection.fetchval("SELECT 1"))
            await all_answered.wait()

    working = asyncio.gather(*map(work, pools))
    # A connection that closed earlier would let in one that Postgres has no room for.
    await db.until(lambda: served and len(served) == database.pools.budget.in_use)
    all_answered.set()
    await working
    await db.until(f"SELECT ({OURS}) BETWEEN 1 AND 9", name)
    for pool in pools:
        database.close_pool(pool)


LEFTOVERS = {
    "lock": lambda tx: tx.execute("SELECT pg_advisory_lock(1)"),
    "listen": lambda tx: tx.execute("LISTEN news"),
    "sequence": lambda tx: tx.execute("SELECT nextval('effects_n_seq')"),
    "prepare": lambda tx: tx.execute("PREPARE mine AS SELECT"),
    "codec": lambda tx: tx.set_type_codec("date", schema="pg_catalog", encoder=str, decoder=str),
}


@pytest.mark.parametrize("kind", LEFTOVERS)
async def test_nothing_of_a_session_passes_to_another_handler(dsn, kind):
    database = await Database.open(dsn, limit=4)
    first, second = (HandlerPool(database, 1, shares=True) for _ in range(2))
    await database.fetch("SELECT")
    async with first.transaction() as transaction:
        backend = await transaction.value("SELECT pg_backend_pid()")
        await LEFTOVERS[kind](transaction.connection)
        await transaction.commit()
    async with second.transaction() as transaction:
        tx = transaction.connection
        is_same = await tx.fetchval("SELECT pg_backend_pid()") == backend
        assert is_same == (kind not in ("prepare", "codec"))
        assert await tx.fetchval("SHOW default_transaction_read_only") == "on"
        assert not isinstance(await tx.fetchval("SELECT current_date"), str)
        assert not await tx.fetch(
            "SELECT FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"
            " UNION ALL SELECT FROM pg_listening_channels()"
            " UNION ALL SELECT FROM pg_prepared_statements WHERE from_sql"
        )
        with pytest.raises(asyncpg.ObjectNotInPrerequisiteStateError):
            await tx.execute("SELECT lastval()")
    await database.close()


async def test_a_call_that_outlives_its_connection_gives_its_place_up(dsn):
    database = await Database.open(dsn, limit=4)
    first, second = (HandlerPool(database, 1, shares=True) for _ in range(2))
    async with first.transaction():
        await database.forget_connections()
        await asyncio.sleep(0)
        async with asyncio.timeout(10), second.transaction() as transaction:
            assert await transaction.value("SELECT 1") == 1
    assert database.pools.budget.in_use == 0
    await database.close()


async def test_handlers_that_wait_for_each_other_open_no_further_connection(dsn):
    database, backends = await Database.open(dsn, limit=8), set()

    async def work(pool):
        for _ in range(5):
            async with database.acquire(pool) as connection:
                backends.add(connection.get_server_pid())
                await asyncio.sleep(0)

    async def adopt(connection):
        return True

    pools = [database.create_pool(Use.SHARING, 8, adopt=adopt) for _ in range(10)]
    await asyncio.gather(*map(work, pools))
    for pool in pools:
        database.close_pool(pool)
    assert len(backends) <= database.pools.budget.for_pools
