"""`followd.Client`, and what follows a handler: listeners and `after=`."""

import asyncio
from collections import Counter

import pytest

from followd import App, Client, FollowdError
from tests.support.database import PATIENCE, record, upto
from tests.support.postgres_proxy import Proxy
from tests.support.wardrik_catalog import RUN_ID


async def waiting(client, call):
    """The call as a task, once it has looked at the store and found nothing."""
    task = asyncio.ensure_future(call)
    for _ in range(2):  # Questions are answered in turn.
        with pytest.raises(FollowdError, match="no handler"):
            await client.wait_for_run("s", "r", after="nobody")
    assert not task.done()
    return task


async def sequences(events, count):
    async with asyncio.timeout(PATIENCE):
        return [(await anext(events)).sequence for _ in range(count)]


async def test_a_run_that_is_queued_and_one_that_is_over(cloud, db, follow, client):
    await follow(App())
    waiter = await waiting(client, client.wait_for_run("s", "r"))
    cloud.append("s", "wamp.run.completed", run_id="another")
    cloud.append("other", "wamp.run.completed", run_id="r")
    cloud.append("s", "wamp.run.started", run_id="r")
    sent = cloud.append("s", "wamp.run.crashed", {"why": "\0"}, run_id="r")
    ending = await waiter
    assert (ending.log_id, ending.sequence, ending.outcome, ending.raw) == ("s", 3, "crashed", sent)
    assert await client.wait_for_run("s", "r") == ending


async def test_a_run_whose_events_are_pruned(cloud, db, follow, client):
    sent = cloud.append("s", "wamp.run.completed", run_id="r")
    await follow(App(), FOLLOWD_RETENTION="1ms")
    await db.until("SELECT true FROM followd.pruned")
    assert (await client.wait_for_run("s", "r")).raw == sent
    with pytest.raises(FollowdError, match="pass after=1 or later"):
        await anext(client.events("s", after=0))
    from_oldest = await waiting(client, anext(client.events("s")))
    cloud.append("s")
    assert (await from_oldest).sequence == 2


async def test_after_waits_for_that_handlers_commit(cloud, db, follow, client):
    app, go = App(), asyncio.Event()
    app.handler("filtered", types="other")(record)

    @app.handler("effects")
    async def keep(event, tx):
        await record(event, tx)
        await go.wait()

    await follow(app)
    cloud.append("s", "wamp.run.completed", run_id="r")
    await client.wait_for_run("s", "r", after="filtered")
    waiter = await waiting(client, client.wait_for_run("s", "r", after="effects"))
    go.set()
    await waiter
    assert await db.effects() == {"s": [1]}


async def test_after_a_handler_that_is_dropped_meanwhile(cloud, follow, app, client, cli):
    await follow(app)
    waiter = await waiting(client, client.wait_for_run("s", "r", after="effects"))
    assert (await cli("drop-handler", "effects", "--yes")).status == 0
    cloud.append("s", "wamp.run.completed", run_id="r")
    with pytest.raises(FollowdError, match="was dropped"):
        await waiter


async def test_a_timeout_says_what_was_awaited(cloud, db, follow, app, client, cli):
    await follow(app)
    await cli("pause", "effects")
    cloud.append("s", "wamp.run.completed", run_id="over")
    await client.wait_for_run("s", "over")

    async def why(*ids, **options):
        for timeout in (0.1, 1, 10):  # A loaded machine may need longer for the first answer.
            with pytest.raises(TimeoutError) as raised:
                await client.wait_for_run(*ids, timeout=timeout, **options)
            if "Postgres" not in str(raised.value):
                break
        return str(raised.value)

    assert "the Run 'r' to end" in await why("s", "r")
    assert "'effects' to pass" in await why("s", "over", after="effects")
    assert "no log with the id 'typo'" in await why("typo", "over")
    assert "no log of acme with the id 's'" in await why("s", "over", installation="acme")


async def test_a_timeout_or_a_bad_argument_spares_other_waiters(cloud, follow, client):
    await follow(App())
    waiter = await waiting(client, client.wait_for_run("s", "r"))
    with pytest.raises(TimeoutError):
        await client.wait_for_run("s", "r", timeout=0.05)
    for bad in ("", "\0", "\ud800", None, 7):
        with pytest.raises(FollowdError, match="`run_id` must be"):
            await client.wait_for_run("s", bad)
    for bad in (-1, "3", 2**63):
        with pytest.raises(FollowdError, match="`after` must be"):
            await anext(client.events("s", after=bad))
    cloud.append("s", "wamp.run.completed", run_id="r")
    assert (await waiter).outcome == "completed"


async def test_waiting_through_an_outage(cloud, db, follow, app, dsn):
    await follow(app)
    async with Proxy(dsn) as proxy, Client(proxy.url) as client:
        before = await waiting(client, client.wait_for_run("s", "r"))
        proxy.refuse()
        during = asyncio.gather(
            client.wait_for_run("s", "r", after="effects"),
            anext(client.events("s")),
            client.open_interactions("s"),
        )
        cloud.append("s", "wamp.run.completed", run_id="r")
        await db.effects(1)
        await proxy.restore()
        assert await during == [await before, await before, []]


async def test_closing_ends_every_wait(dsn, db):
    tasks = asyncio.all_tasks()
    async with Proxy(dsn) as proxy:
        client = Client(proxy.url)
        asleep = await waiting(client, client.wait_for_run("s", "r"))
        caught = proxy.trap(b"in-flight", delivered=False)
        asking = asyncio.create_task(anext(client.events("in-flight")))
        await caught
        await client.close()
        for call in (asleep, asking, client.erase("s")):
            with pytest.raises(FollowdError, match="is closed"):
                await call
    left = asyncio.all_tasks() - tasks
    assert not [task for task in left if "Subscriptions" in repr(task)]


async def test_what_is_wrong_at_first_use_is_raised(dsn):
    with pytest.raises(FollowdError, match="must look like postgresql://"):
        Client("mysql://db")
    with pytest.raises(FollowdError, match="Client's schema must be a name"):
        Client(dsn, schema="")
    async with Client(dsn, schema="absent") as client:
        with pytest.raises(FollowdError, match="followd migrate"):
            await client.wait_for_run("s", "r")


async def test_a_thousand_waiters_share_a_few_connections(cloud, db, follow, client):
    await follow(App())
    runs = [(f"s{n % 100}", f"r{n}") for n in range(1000)]
    waiters = await waiting(client, asyncio.gather(*(client.wait_for_run(*run) for run in runs)))
    for log_id, run_id in runs:
        cloud.append(log_id, "wamp.run.completed", run_id=run_id)
    assert [(ending.log_id, ending.run_id) for ending in await waiters] == runs
    connections = await db.value(
        "SELECT count(*) FROM pg_stat_activity"
        " WHERE application_name = 'followd-client' AND datname = current_database()"
    )
    assert 1 <= connections <= 4


async def test_waiters_are_woken_and_need_no_poll(cloud, db, follow, monkeypatch):
    monkeypatch.setattr("followd.client.subscriptions._POLL", 3600)
    await follow(App(), FOLLOWD_SCHEMA="other")
    async with Client(db.url, schema="other") as client:
        for n in range(3):
            both = asyncio.gather(
                client.wait_for_run("s", f"r{n}"), anext(client.events("s", after=n))
            )
            await waiting(client, both)
            cloud.append("s", "wamp.run.completed", run_id=f"r{n}")
            assert [event.sequence for event in await both] == [n + 1, n + 1]


async def test_events_stored_then_live_until_erased(cloud, db, follow, client):
    (log,) = cloud.fill(1, 450, size=5000)
    await follow(App())
    everything, late = client.events(log), client.events(log, after=449)
    assert await sequences(everything, 450) == upto(450)
    cloud.append(log)
    assert await sequences(everything, 1) == [451]
    assert await sequences(late, 2) == [450, 451]
    assert await client.erase(log) == 451
    assert [event async for event in late] == []
    await everything.aclose()


@pytest.mark.usefixtures("brisk")
async def test_a_run_that_ends_after_a_rewind(wardrik, db, follow, client):
    wardrik.append("a", "wardrik.run.started", run_id=RUN_ID)
    wardrik.append("a")
    await follow(App())
    await db.stored(4)
    wardrik.rewind("a", to=2)
    wardrik.faults.cut_streams()
    wardrik.append("a", "wardrik.run.completed", run_id=RUN_ID)
    assert (await client.wait_for_run("agents/a", RUN_ID)).log_id == "agents/a#2"
    assert [event.sequence async for event in client.events("agents/a")] == [1, 2, 3]
    assert await client.erase("agents/a") == 4
    with pytest.raises(FollowdError, match="was erased"):
        await client.wait_for_run("agents/a", RUN_ID)


async def wipe_and_append(wardrik, db, log_id):
    """Start the agent's log over, and wait until it is stored under this id."""
    if "#" in log_id:
        wardrik.rewind("a", to=0)
        wardrik.faults.cut_streams()
    # Each part is longer than the one before, so that the head alone shows a change.
    *_, event = [wardrik.append("a") for _ in range(2 * int(log_id.partition("#")[2] or 1))]
    await db.until(
        "SELECT true FROM followd.events WHERE log_id = $1 AND id = $2", log_id, event["id"]
    )


@pytest.mark.parametrize("named", ["agents/a", "agents/a#2", "agents/a#3"])
@pytest.mark.usefixtures("brisk")
@pytest.mark.many_cases
async def test_erasing_any_part_of_a_rewound_log_erases_all(wardrik, db, follow, client, named):
    await follow(App())
    for log_id in ("agents/a", "agents/a#2", "agents/a#3"):
        await wipe_and_append(wardrik, db, log_id)
    assert await client.erase(named) >= 3
    assert await db.rows("SELECT * FROM followd.events WHERE log_id LIKE 'agents/%'") == []
    assert await db.value("SELECT state FROM followd.logs WHERE log_id = 'agents/a#3'") == "erased"


@pytest.mark.usefixtures("brisk")
async def test_a_rewind_while_erase_waits_for_a_handler(wardrik, db, follow, client):
    app, called, go = App(), asyncio.Event(), asyncio.Event()

    @app.handler("effects", types="held")
    async def hold(event, tx):
        called.set()
        await go.wait()

    await follow(app)
    wardrik.append("a", "held")
    await called.wait()
    erasing = asyncio.create_task(client.erase("agents/a"))
    await db.until_blocked()
    await wipe_and_append(wardrik, db, "agents/a#2")
    go.set()
    await erasing
    assert await db.rows("SELECT * FROM followd.events WHERE log_id LIKE 'agents/%'") == []
    assert await db.value("SELECT state FROM followd.logs WHERE log_id = 'agents/a#2'") == "erased"


async def test_erasing_a_log_that_is_not_known_yet(cloud, db, follow, app, client):
    assert await client.erase("s") == 0
    cloud.append("s")
    cloud.append("other")
    await follow(app)
    assert await db.effects(1) == {"other": [1]}
    assert cloud.stats.by_route["page"] == 1


@pytest.mark.long
async def test_erasing_while_handlers_are_at_work(cloud, db, follow, client):
    app, called, go = App(), asyncio.Event(), asyncio.Event()

    @app.handler("effects", max_events=1)
    async def keep(event, tx):
        await record(event, tx)
        called.set()
        await go.wait()

    cloud.append("s", "wamp.run.started", run_id="r")
    cloud.open_interaction("s", "q")
    await follow(app)
    await called.wait()
    await db.until("SELECT true FROM followd.interactions")
    waiter = await waiting(client, client.wait_for_run("s", "r"))
    erasing = await waiting(client, client.erase("s"))
    go.set()
    assert await erasing == 2
    handled = await db.effects()
    with pytest.raises(FollowdError, match="was erased"):
        await waiter
    cloud.append("s", "wamp.run.completed", run_id="r")
    cloud.append("other")
    assert await db.effects(len(handled["s"]) + 1) == handled | {"other": [1]}
    for view in ("events", "runs", "interactions"):
        assert await db.rows(f"SELECT * FROM followd.{view} WHERE log_id = 's'") == []


async def test_a_listeners_failure_repeats_no_other_call(cloud, db, follow):
    app, calls = App(), []

    @app.listener("tell")
    async def tell(event):
        calls.append((event.log_id, event.sequence))
        if calls[-1] == ("a", 3) and calls.count(("a", 3)) < 3:
            raise ConnectionError

    for log in "ab" * 5:
        cloud.append(log)
    await follow(app)
    await db.stored(10)
    await db.drained()
    assert [sequence for log, sequence in calls if log == "a"] == [1, 2, 3, 3, 3, 4, 5]
    assert [sequence for log, sequence in calls if log == "b"] == upto(5)


@pytest.mark.parametrize("kind", ["listener", "handler"])
@pytest.mark.parametrize("hindrance", ["failing", "paused"])
@pytest.mark.many_cases
async def test_a_follower_never_overtakes(cloud, db, follow, cli, store, kind, hindrance):
    app, mended, seen = App(), hindrance != "failing", Counter()

    @app.handler("effects", types="wanted")
    async def keep(event, tx):
        await record(event, tx)
        assert mended or (event.log_id, event.sequence) != ("s", 2)

    async def note(event):
        committed = await store.value(
            "SELECT count(*) FROM effects WHERE log_id = $1", event.log_id
        )
        seen[event.log_id, event.sequence, committed >= event.sequence // 2] += 1

    async def note_in_transaction(event, _):
        await note(event)

    getattr(app, kind)("follower", after="effects")(
        note if kind == "listener" else note_in_transaction
    )
    await follow(app)
    if hindrance == "paused":
        await cli("pause", "effects")
    for type in ("unwanted", "wanted") * 2:
        cloud.append("s", type)
    cloud.append("free", "unwanted")
    await db.stored(5)
    await db.until(lambda: seen["free", 1, True])
    if hindrance == "failing":
        await db.failure("s", attempts=3)
    assert {sequence for log, sequence, _ in seen if log == "s"} <= {1}
    mended = True
    if hindrance == "paused":
        await cli("resume", "effects")
    await db.drained()
    assert seen == {("free", 1, True): 1} | {("s", sequence, True): 1 for sequence in upto(4)}
