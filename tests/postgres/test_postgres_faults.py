"""Postgres going away in every manner, and Postgres set up in unusual ways."""

import asyncio
import shutil
import socket
import subprocess
from itertools import groupby, pairwise

import pytest

from followd import App
from followd.postgres.budget import Use
from followd.postgres.database import Database, DatabaseUnavailable
from followd.postgres.embedded.folder import ServerFolder
from followd.postgres.embedded.server import temporary
from tests.support.database import PATIENCE, Db, prepare, upto
from tests.support.effects import check_exactly_once
from tests.support.postgres_proxy import address_of, free_port, moved_to
from tests.support.replicas import (
    APP,
    ENDLESS_LEASE,
    HOLD,
    RELEASE,
    SHORT_LEASE,
    probes,
    start,
    start_leader,
)

UP, WITHOUT_POSTGRES = [200, 200, 200], [200, 503, 200]
OUTAGE = ("database_unavailable", "database_available")


@pytest.fixture
async def role(db, new_role):
    """A role that may write effects and nothing else: its name and its URL."""
    name, url = await new_role()
    await db.execute(f"GRANT ALL ON effects TO {name}")
    return name, url


@pytest.fixture
async def owner(db, role):
    """The same role, owning an empty schema."""
    await db.execute(f"DROP SCHEMA followd CASCADE; CREATE SCHEMA followd AUTHORIZATION {role[0]}")
    return role


def outage_entries(replica):
    """An outage is logged again when its cause changes, but never twice in a row for one cause."""
    entries = [(e["event"], e.get("error")) for e in replica.logs if e["event"] in OUTAGE]
    assert all(one != other for one, other in pairwise(entries))
    return tuple(event for event, _ in groupby(event for event, _ in entries))


async def check_outage(cloud, db, launch, url, begin, end, lease="4s"):
    """It strikes while a transaction is open, and more Events come while it lasts."""
    replica = await start_leader(
        launch, HOLD="await", FOLLOWD_DATABASE_URL=url, FOLLOWD_LEASE=lease
    )
    cloud.append("s")
    await db.effects(1)
    cloud.append("s", data=HOLD)
    await replica.logs.seen("holding")
    await completed(begin())
    await replica.logs.seen("database_unavailable")
    replica.send(RELEASE)
    cloud.append("s")
    assert await probes(await replica.url()) == WITHOUT_POSTGRES
    await cloud.until(lambda: cloud.stats.open_streams == 0)
    await completed(end())
    await replica.logs.seen("database_available")
    assert await db.effects(3) == {"s": upto(3)}
    assert await probes(await replica.url()) == UP
    assert await replica.stop() == 0
    assert outage_entries(replica) == OUTAGE
    assert replica.logs.named("handler_failed") == []


async def completed(result):
    if result is not None:
        await result


class TestOnAServerOfItsOwn:
    @pytest.fixture
    def server(self):
        with temporary({"fsync": "off"}) as server:
            yield server

    @pytest.fixture
    async def dsn(self, server):
        await prepare(server.url)
        return server.url

    @pytest.mark.parametrize("ending", ["crash", "stop"])
    @pytest.mark.many_cases
    async def test_going_down(self, cloud, db, launch, server, ending):
        await check_outage(cloud, db, launch, server.url, getattr(server, ending), server.start)

    @pytest.mark.long
    async def test_turning_read_only(self, cloud, db, launch, dsn):
        async def set_read_only(value):
            await db.execute(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
            await db.execute("SELECT pg_reload_conf()")

        await check_outage(
            cloud, db, launch, dsn, lambda: set_read_only("on"), lambda: set_read_only("off")
        )

    @pytest.mark.long
    async def test_failing_over_to_a_standby_that_is_behind(self, cloud, db, launch, server):
        """The standby has neither the last effects nor their cursors, so they are done again."""
        cloud.append("s")
        first = await start(launch)
        await db.effects(1)
        await first.stop()
        with temporary({"fsync": "off"}) as standby:
            standby.crash()
            server.stop()
            copy_as_standby(server, standby)
            server.start()
            standby.start()
            promoted = Db(moved_to(server.url, address_of(standby.url)))
            both = moved_to(server.url, address_of(standby.url), address_of(server.url))
            replica = await start_leader(launch, FOLLOWD_DATABASE_URL=both)
            cloud.append("s")
            cloud.append("quiet")
            await db.effects(3)
            server.crash()
            await replica.logs.seen("database_unavailable")
            cloud.append("s")
            await promoted.execute("SELECT pg_promote()")
            assert await promoted.effects(4) == {"s": upto(3), "quiet": [1]}
            assert outage_entries(replica) == OUTAGE
            await replica.stop()
            await check_exactly_once(promoted)
            promoted.close()


def copy_as_standby(primary, standby):
    data = ServerFolder(standby.folder).data
    shutil.rmtree(data)
    subprocess.run(["cp", "-a", ServerFolder(primary.folder).data, data], check=True)
    (data / "standby.signal").touch()


@pytest.mark.parametrize("fault", ["refuse", "silence"])
@pytest.mark.many_cases
async def test_the_network_failing(cloud, db, launch, proxy, fault):
    await check_outage(cloud, db, launch, proxy.url, getattr(proxy, fault), proxy.restore)


async def test_too_many_connections(cloud, db, launch, owner):
    name, url = owner

    def crowd_out():
        return db.execute(
            f"ALTER ROLE {name} CONNECTION LIMIT 0; COMMIT;"
            f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{name}'"
        )

    def make_room():
        return db.execute(f"ALTER ROLE {name} CONNECTION LIMIT -1")

    await check_outage(cloud, db, launch, url, crowd_out, make_room)


async def test_room_for_the_heartbeat_alone_is_one_outage(cloud, db, launch, role):
    name, url = role
    await db.execute(f"GRANT pg_read_all_data, pg_write_all_data TO {name}")
    replica = await launch(APP, HOLD="entering", FOLLOWD_DATABASE_URL=url, FOLLOWD_LEASE="2s")
    await replica.logs.seen("holding")
    await db.execute(f"ALTER ROLE {name} CONNECTION LIMIT 1")
    await db.execute(
        "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = $1", name
    )
    replica.send(RELEASE)
    await replica.logs.seen("database_unavailable")
    since = await db.value("SELECT now()")
    await db.until(
        "SELECT expires_at > $1::timestamptz + '4s' FROM followd.replicas", since
    )  # Several heartbeats, and several tries at registering.
    await db.execute(f"ALTER ROLE {name} CONNECTION LIMIT -1")
    await replica.logs.seen("started")
    assert outage_entries(replica) == OUTAGE


async def test_refusing_connections_at_start(cloud, db, launch, proxy):
    proxy.refuse()
    cloud.append("s")
    listen = f"127.0.0.1:{free_port()}"
    replica = await launch(APP, FOLLOWD_DATABASE_URL=proxy.url, FOLLOWD_LISTEN=listen)
    await replica.logs.seen("database_unavailable")
    assert await probes(f"http://{listen}") == WITHOUT_POSTGRES
    await proxy.restore()
    assert await db.effects(1) == {"s": [1]}
    assert outage_entries(replica) == OUTAGE


async def test_going_silent_during_registration(cloud, db, launch, proxy):
    """That transaction has no timeout of its own, since it may queue every stored log."""
    cloud.append("s")
    caught = proxy.trap(b"pg_advisory_xact_lock(", delivered=True)
    replica = await launch(APP, FOLLOWD_DATABASE_URL=proxy.url, FOLLOWD_LEASE=SHORT_LEASE)
    await caught
    proxy.silence()
    await replica.logs.seen("database_unavailable")
    await proxy.restore()
    assert await db.effects(1) == {"s": [1]}


async def test_a_silent_host_does_not_hide_the_next_in_the_url(
    cloud, db, dsn, follow, app, proxy, monkeypatch
):
    monkeypatch.setattr("followd.postgres.connecting.CONNECT_TIMEOUT", 1)
    both = moved_to(dsn, proxy.address, address_of(dsn))
    first = await follow(app, FOLLOWD_DATABASE_URL=both, FOLLOWD_LEASE=SHORT_LEASE)
    proxy.silence()
    cloud.append("s")
    await db.effects(1)
    await first.stop()
    await follow(app, FOLLOWD_DATABASE_URL=both)
    cloud.append("s")
    assert await db.effects(2) == {"s": [1, 2]}


@pytest.mark.parametrize("committed", [True, False])
async def test_the_connection_dropping_during_commit(cloud, db, launch, proxy, committed):
    replica = await start_leader(launch, HOLD="await", FOLLOWD_DATABASE_URL=proxy.url)
    cloud.append("s", data=HOLD)
    await replica.logs.seen("holding")
    caught = proxy.trap(b"(U&'", delivered=committed)
    replica.send(RELEASE)
    link = await caught
    await db.effects(int(committed))
    link.cut()
    cloud.append("s")
    assert await db.effects(2) == {"s": [1, 2]}
    assert len(replica.logs.named("holding")) == (1 if committed else 2)
    assert replica.logs.named("handler_failed") == []


async def test_a_claim_whose_connection_breaks_at_our_end_alone(cloud, db, launch, follow, proxy):
    """The backend holds the log's lock and hears nothing, and its replica stays alive."""
    cloud.append("s")
    await follow(App())
    await db.stored(1)
    # A claim's arguments: the end of its filter, no upstream, and its kind after its length.
    arguments = b"}\xff\xff\xff\xff\x00\x00\x00\x07handler"
    caught = proxy.trap(arguments, delivered=True)
    await start(launch, FOLLOWD_DATABASE_URL=proxy.url, FOLLOWD_LEASE=ENDLESS_LEASE)
    link = await caught
    await db.until(
        "SELECT true FROM pg_stat_activity WHERE datname = current_database()"
        " AND state = 'idle in transaction' AND backend_xid IS NOT NULL"
    )
    assert await db.effects() == {}
    link.client.transport.abort()
    assert await db.effects(1) == {"s": [1]}


async def test_an_outage_ends_a_connection_that_is_still_being_set_up(proxy):
    database = await Database.open(proxy.url)
    pool = database.create_pool(Use.OWN, 1, lambda each: each.execute("SELECT 'set-up'"))
    caught = proxy.trap(b"set-up", delivered=False)
    acquiring = asyncio.ensure_future(database.acquire(pool).__aenter__())
    await caught
    await database.forget_connections()
    with pytest.raises(DatabaseUnavailable):
        await asyncio.wait_for(acquiring, 5)
    await database.close()


async def test_a_connection_cancelled_inside_begin_is_discarded(proxy):
    database = await Database.open(proxy.url, size=1)
    backend = await database.value("SELECT pg_backend_pid()")
    caught = proxy.trap(b"BEGIN", delivered=True)
    beginning = asyncio.create_task(database.transaction().__aenter__())
    await caught
    beginning.cancel()
    async with asyncio.timeout(PATIENCE):
        assert await database.value("SELECT pg_backend_pid()") != backend
    assert beginning.cancelled()
    await database.close()


async def test_a_query_that_waits_too_long_for_a_lock_points_to_locks(store):
    async with store.transaction() as tx:
        await tx.script("LOCK followd.omissions")
        with pytest.raises(DatabaseUnavailable, match="look for a lock"):
            async with store.transaction(timeout=0.3) as blocked:
                await blocked.fetch("TABLE followd.omissions")


async def test_both_ends_probe_an_idle_connection(store):
    async with store.dedicated(PATIENCE) as queries:
        ours = queries.connection._transport.get_extra_info("socket")
        assert ours.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert await queries.value("SHOW tcp_keepalives_idle") == "15"


async def test_a_role_that_owns_only_its_schema(cloud, db, launch, owner):
    settings = {"FOLLOWD_DATABASE_URL": owner[1], "FOLLOWD_LEASE": SHORT_LEASE}
    killed = await start_leader(launch, HOLD="query", **settings)
    cloud.append("s", data=HOLD)
    await killed.logs.seen("holding")
    await killed.kill()
    await start(launch, **settings)
    assert await db.effects(1) == {"s": [1]}


async def test_a_backend_that_may_not_be_ended_stops_nobody(cloud, db, launch, owner):
    """As when the role changes in a deploy: only a superuser may end a superuser's backend."""
    name, url = owner
    await db.execute(f"GRANT pg_signal_backend TO {name}; SET application_name = 'expired'")
    replica = await start_leader(launch, FOLLOWD_DATABASE_URL=url)
    await db.execute(
        "INSERT INTO followd.replicas VALUES ('expired', '', false, '{}', '{}', now())"
    )
    await replica.logs.seen("replica_evicted", patience=10)


async def test_a_role_that_cannot_create_the_schema_is_told_the_remedy(cloud, cli, role):
    result = await cli("run", FOLLOWD_DATABASE_URL=role[1], FOLLOWD_SCHEMA="absent")
    assert result.status == 1
    assert 'CREATE SCHEMA "absent" AUTHORIZATION' in result.err


@pytest.mark.long
async def test_a_database_that_defaults_to_serializable(cloud, db, launch):
    name = await db.value("SELECT current_database()")
    await db.execute(f"ALTER DATABASE {name} SET default_transaction_isolation = serializable")
    await db.execute(
        "ALTER TABLE effects ADD isolation text DEFAULT current_setting('transaction_isolation')"
    )
    logs = cloud.fill(20, 120)
    replicas = await asyncio.gather(start(launch), start(launch))
    assert await db.effects(2400) == {log: upto(120) for log in logs}
    assert await db.rows("SELECT DISTINCT isolation FROM effects") == [("read committed",)]
    assert [entry for each in replicas for entry in each.logs if entry["level"] != "info"] == []
