"""What SIGTERM does, whatever is going on."""

import signal

import pytest

from tests.support.postgres_proxy import Proxy
from tests.support.replicas import APP, HOLD, RELEASE, heard, probes, start_leader

LEFT_BEHIND = """
SELECT (SELECT count(*) FROM effects), (SELECT count(*) FROM followd.replicas),
       (SELECT count(*) FROM followd.cursors WHERE attempts > 0)
"""


async def holding(cloud, launch, hold, handlers=None, **settings):
    replica = await start_leader(launch, handlers, HOLD=hold, **settings)
    cloud.append("s", data=HOLD)
    await replica.logs.seen("holding")
    return replica


@pytest.mark.console_script
async def test_streams_close_then_transactions_finish_then_the_lifespan_ends(cloud, db, launch):
    replica = await holding(cloud, launch, "await", FOLLOWD_SHUTDOWN_TIMEOUT="1h")
    cloud.append("s")
    await db.stored(2)
    replica.send(signal.SIGTERM)
    await cloud.until(lambda: cloud.stats.open_streams == 0)
    assert await probes(await replica.url()) == [200, 503, 200]
    assert replica.logs.named("lifespan_left") == []
    replica.send(RELEASE)
    assert await replica.exited() == 0
    assert await db.effects() == {"s": [1]}
    assert [entry["event"] for entry in replica.logs[-2:]] == ["lifespan_left", "stopped"]


async def test_a_listeners_call_finishes_and_is_not_repeated(cloud, db, launch):
    first = await holding(cloud, launch, "await", {"listener": {}}, FOLLOWD_SHUTDOWN_TIMEOUT="1h")
    first.send(signal.SIGINT)
    await first.logs.seen("stopping")
    first.send(RELEASE)
    assert await first.exited() == 0
    second = await start_leader(launch, {"listener": {}})
    cloud.append("s")
    await second.logs.seen("heard", sequence=2)
    assert heard(first, second) == {"s": [1, 2]}


@pytest.mark.parametrize(
    "hold",
    [
        "copy",
        "query",
        # These two leave something behind that could keep a real interpreter from exiting.
        *(pytest.param(hold, marks=pytest.mark.console_script) for hold in ("swallow", "thread")),
    ],
)
@pytest.mark.many_cases
async def test_a_call_that_never_returns_is_rolled_back_and_not_blamed(cloud, db, launch, hold):
    replica = await holding(cloud, launch, hold, FOLLOWD_SHUTDOWN_TIMEOUT="100ms")
    assert await replica.stop() == 0
    assert await db.rows(LEFT_BEHIND) == [(0, 0, 0)]
    assert replica.logs.named("handler_failed") == []
    await db.execute("SET lock_timeout = '10s'; SELECT FROM followd.cursors FOR UPDATE")


async def test_a_second_signal_cuts_the_wait_short(cloud, db, launch):
    replica = await holding(cloud, launch, "await", FOLLOWD_SHUTDOWN_TIMEOUT="1h")
    replica.send(signal.SIGTERM)
    await replica.logs.seen("stopping")
    assert await replica.stop() == 0
    assert await db.rows(LEFT_BEHIND) == [(0, 0, 0)]


@pytest.mark.long
async def test_a_call_that_blocks_the_loop_cannot_keep_the_process_alive(cloud, launch):
    replica = await holding(cloud, launch, "block", FOLLOWD_SHUTDOWN_TIMEOUT="100ms")
    assert await replica.stop() == 1
    assert replica.logs.named("stop_forced")


@pytest.mark.long
async def test_a_lifespan_that_never_ends_cannot_keep_the_process_alive(cloud, launch):
    replica = await start_leader(launch, HOLD="leaving", FOLLOWD_SHUTDOWN_TIMEOUT="100ms")
    assert await replica.stop() == 1
    assert replica.logs.named("stop_forced")


@pytest.mark.parametrize("fault", [Proxy.refuse, Proxy.silence])
@pytest.mark.many_cases
async def test_stopping_while_postgres_is_away(cloud, proxy, launch, fault):
    replica = await holding(cloud, launch, "await", FOLLOWD_DATABASE_URL=proxy.url)
    fault(proxy)
    replica.send(RELEASE)
    assert await replica.stop() == 0


@pytest.mark.long
async def test_stopping_while_a_handlers_connection_is_being_set_up(cloud, proxy, launch):
    caught = proxy.trap(b"default_transaction_read_only = on", delivered=True)
    replica = await launch(APP, FOLLOWD_DATABASE_URL=proxy.url, FOLLOWD_LEASE="60s")
    await caught
    proxy.silence()
    assert await replica.stop() == 0


@pytest.mark.parametrize("step", [b"pg_backend_pid", b"pg_tables", b'followd".heartbeat', b"BEGIN"])
async def test_stopping_at_each_step_of_starting(cloud, proxy, launch, step):
    caught = proxy.trap(step, delivered=True)
    replica = await launch(APP, FOLLOWD_DATABASE_URL=proxy.url)
    await caught
    assert await replica.stop() == 0
    assert replica.logs.named("started") == []


async def test_stopping_while_the_lifespan_is_entered(cloud, launch):
    replica = await launch(APP, HOLD="entering")
    await replica.logs.seen("holding")
    assert await replica.stop() == 0
