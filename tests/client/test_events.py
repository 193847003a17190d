"""What `Client.events` gives and when it ends, and `installation=` on every method."""

import asyncio
import gc

import asyncpg
import pytest

from followd import App, Client, FollowdError, Installation
from followd.store.logs import Logs
from tests.client.stored import prune, put
from tests.client.test_client import waiting
from tests.support.database import PATIENCE, poll, upto
from tests.support.wardrik_catalog import RUN_ID


async def all_of(events):
    async with asyncio.timeout(PATIENCE):
        return [event.sequence async for event in events]


@pytest.mark.parametrize("runs_are_kept", [True, False])
async def test_one_run_and_some_types(dsn, db, client, runs_are_kept):
    await put(dsn, "s", "r started", "x started", "r progress")
    await put(dsn, "s", "x failed")
    await put(dsn, "s", "r completed", "r progress", "y started")
    if runs_are_kept:
        for after in (5, 6, 99):
            assert await all_of(client.events("s", run_id="r", after=after)) == []
    else:  # As while the built-in handler is behind.
        await db.execute("DELETE FROM followd.run_states")
    for options, expected in [
        ({"run_id": "r"}, [1, 3, 5]),
        ({"run_id": "r", "after": 3}, [5]),
        ({"run_id": "r", "types": "*.progress"}, [3]),
        ({"run_id": "r", "types": ["none"]}, []),
        ({"run_id": "y", "follow": False}, [7]),
        ({"follow": False}, upto(7)),
        ({"follow": False, "types": {"*.[f]ailed", "*.st?rted"}, "after": 1}, [2, 4, 7]),
    ]:
        assert await all_of(client.events("s", **options)) == expected, options
    assert await all_of(client.events("unknown", follow=False)) == []


async def test_pages_of_other_runs_and_types_are_not_unpacked(dsn, db, client):
    run_id = 'é"\\%'
    for step in ("other failed", f"{run_id} progress", f"{run_id} completed"):
        await put(dsn, "s", step)
    await db.execute("UPDATE followd.pages SET body = 'unreadable' WHERE upto = 1")
    assert await all_of(client.events("s", run_id=run_id)) == [2, 3]
    assert await all_of(client.events("s", types="*.progress", follow=False)) == [2]


async def test_a_run_is_followed_through_a_killed_leader_and_an_outage(cloud, db, launch, proxy):
    cloud.append("s", "wamp.run.started", run_id="r")
    leader = await launch(FOLLOWD_LEASE="2s")
    async with Client(proxy.url) as client:
        events = client.events("s", run_id="r")
        assert (await anext(events)).sequence == 1
        await launch()
        await db.until("SELECT count(*) = 2 FROM followd.replicas")
        rest = await waiting(client, all_of(events))
        proxy.refuse()
        await leader.kill()
        for what in ("progress", "completed"):
            cloud.append("s", f"wamp.run.{what}", run_id="r")
        await db.stored(3)
        await proxy.restore()
        assert await rest == [2, 3]


async def test_waiting_until_the_run_ends_or_asks(cloud, follow, client):
    await follow(App())
    events = client.events("s", run_id="r", types="wamp.interaction.opened")
    asked = await waiting(client, anext(events))
    for run_id in ("other", "r"):
        cloud.append("s", "wamp.interaction.opened", run_id=run_id)
    assert (await asked).sequence == 2
    ended = await waiting(client, anext(events, None))
    cloud.append("s", "wamp.run.completed", run_id="r")
    assert await ended is None


async def test_an_end_before_after_is_heard_once_it_is_recorded(
    cloud, db, follow, client, monkeypatch
):
    monkeypatch.setattr("followd.client.subscriptions._POLL", 3600)
    await follow(App())
    await db.execute("BEGIN; LOCK followd.run_states IN SHARE MODE")
    cloud.append("s", "wamp.run.completed", run_id="r")
    await anext(client.events("s"))
    ended = await waiting(client, all_of(client.events("s", run_id="r", after=1)))
    await db.execute("COMMIT")
    assert await ended == []


async def test_without_follow_it_ends_although_the_log_grows(dsn, client, monkeypatch):
    monkeypatch.setattr("followd.client.reads._READ_BYTES", 1)
    for _ in range(2):
        await put(dsn, "s", "r progress")
    events = client.events("s", follow=False)
    await anext(events)
    await put(dsn, "s", "r progress")
    assert await all_of(events) == [2]


async def test_a_pruned_or_erased_run(dsn, db, client, monkeypatch):
    monkeypatch.setattr("followd.client.subscriptions._POLL", 0.05)
    await put(dsn, "s", "r started", "r completed", "x started")
    await put(dsn, "s", "r progress", "x progress")
    await prune(db, "s", 3)
    assert await all_of(client.events("s", run_id="r")) == [2]
    assert await all_of(client.events("s", run_id="r", after=2)) == []
    assert await all_of(client.events("s", run_id="x", follow=False)) == [5]
    with pytest.raises(FollowdError, match="up to 3 have been pruned"):
        await anext(client.events("s", run_id="x", after=1))
    unfinished = await waiting(client, all_of(client.events("s", run_id="x")))
    await client.erase("s")
    with pytest.raises(FollowdError, match="was erased"):
        await unfinished


async def test_pruning_that_overtakes_a_reader_is_raised(dsn, db, client):
    await put(dsn, "s", "r started")
    events = client.events("s", run_id="r")
    await anext(events)
    await put(dsn, "s", "r progress", "r completed")
    await prune(db, "s", 3)
    with pytest.raises(FollowdError, match="have been pruned"):
        await anext(events)


@pytest.mark.usefixtures("brisk")
async def test_a_run_is_followed_across_a_rewind(wardrik, follow, client, cli):
    wardrik.append("a", "wardrik.run.started", run_id=RUN_ID)
    wardrik.append("a", "wardrik.step.started", run_id=RUN_ID)
    await follow(App())
    events = client.events("agents/a", run_id=RUN_ID, after=2)
    assert (await anext(events)).sequence == 3
    wardrik.rewind("a", to=2)
    wardrik.faults.cut_streams()
    wardrik.append("a", "wardrik.run.completed", run_id=RUN_ID)
    assert [(e.log_id, e.sequence) async for e in events] == [("agents/a#2", 3)]
    assert await all_of(client.events("agents/a", run_id=RUN_ID, after=3)) == [3]
    assert await all_of(client.events("agents/a#2", run_id=RUN_ID, after=3)) == []
    stored = await cli("tail", "agents/a", "--no-follow")
    assert (stored.status, len(stored.out.splitlines())) == (0, 4)


async def test_cancelling_anext_at_every_turn_of_the_loop_loses_nothing(dsn, client, monkeypatch):
    monkeypatch.setattr("followd.client.reads._READ_BYTES", 1)

    async def write():
        for what in ("started", "progress", "completed"):
            await put(dsn, "s", "r progress", f"r {what}")

    writing = asyncio.create_task(write())
    events, got, cancelled = client.events("s", run_id="r"), [], 0
    async with asyncio.timeout(PATIENCE):
        while None not in got:
            try:
                async with asyncio.timeout(0):
                    event = await anext(events, None)
                got.append(event and event.sequence)
            except TimeoutError:
                cancelled += 1
    await writing
    assert got == [*upto(6), None]
    assert cancelled > 6


@pytest.mark.parametrize("closed", [True, False])
async def test_an_iterator_that_is_given_up_stops_waiting(client, closed):
    events = client.events("s")
    asking = await waiting(client, anext(events, None))
    _, subscriptions = await client._links.open()
    assert subscriptions._bells
    if closed:
        await events.aclose()
        assert await asking is None
    else:
        asking.cancel()
        await asyncio.wait([asking])
        del events, asking
        gc.collect()
    await poll(lambda: not subscriptions._bells)


async def test_bad_arguments_are_refused_before_anything_is_read(client):
    for types in ("", [], "a,b", [7], 7):
        with pytest.raises(FollowdError, match="`types` must be"):
            client.events("s", types=types)
    with pytest.raises(FollowdError, match="`run_id` must be"):
        client.events("s", run_id="")
    for name in ("", 0, False, "a\0"):
        for call in (
            lambda **given: client.events("s", **given),
            lambda **given: client.wait_for_run("s", "r", **given),
            lambda **given: client.open_interactions("s", **given),
            lambda **given: client.is_open("s", "q", **given),
            lambda **given: client.erase("s", **given),
        ):
            with pytest.raises(FollowdError, match="cannot be an installation's name"):
                await call(installation=name)


async def test_another_installations_log_is_like_an_unknown_one(cloud, db, follow, new_role, cli):
    async def installations():
        return [
            Installation(each, token=cloud.installation(each).token) for each in ("acme", "beta")
        ]

    role, url = await new_role()
    await db.execute(
        f"GRANT USAGE ON SCHEMA followd TO {role};"
        f"GRANT EXECUTE ON FUNCTION followd.client_read, followd.client_erase TO {role}"
    )
    service = await follow(App(installations=installations), WAMP_TOKEN=None)
    async with Client(url) as client:
        strangers = [
            await waiting(client, anext(client.events("s", installation="beta"))),
            await waiting(client, client.wait_for_run("s", "r", installation="beta")),
        ]
        assert await client.erase("s", installation="beta") == 0
        cloud.installation("acme").append("s", "wamp.run.completed", run_id="r")
        cloud.installation("acme").open_interaction("s", "q")
        assert (await client.wait_for_run("s", "r", installation="acme")).installation == "acme"
        await db.stored(2)
        (asked,) = await client.open_interactions("s", installation="acme")
        assert await db.rows("SELECT id, 'acme', opened_at, run_id FROM followd.interactions") == [
            (asked.id, asked.installation, asked.opened_at, asked.run_id)
        ]
        assert asked.opened_at
        await service.stop()  # A question that reached the log would now wait for ever.

        assert await client.open_interactions("s", installation="beta", timeout=PATIENCE) == []
        assert not await client.is_open("s", "q", installation="beta", timeout=PATIENCE)
        assert await all_of(client.events("s", follow=False, installation="beta")) == []
        for log_id in ("s", "s#2"):
            assert await client.erase(log_id, installation="beta") == 0
        assert await all_of(client.events("s", follow=False, installation="acme")) == [1, 2]

        for command in (
            ["tail", "s", "--no-follow"],
            ["export", "--log", "s"],
            ["interactions", "s"],
            ["decide", "s", "q", "--json", "{}"],
        ):
            refused = await cli(*command, "--installation", "beta")
            assert (refused.status, refused.err) == (1, "followd: no log has the id 's'\n")
        for name, listed in (("acme", True), ("beta", False)):
            assert ("s  q" in (await cli("interactions", "--installation", name)).out) == listed

        assert await client.erase("s", installation="acme") == 2
        with pytest.raises(TimeoutError):
            await client.wait_for_run("s", "r", installation="beta", timeout=0.1)
        for stranger in strangers:
            assert stranger.cancel()


async def test_erasing_an_id_that_only_looks_like_a_rewound_logs(dsn, db, store, client):
    for log_id in ("s", "t", "t#2"):
        await put(dsn, log_id, "r started")
    key = await db.value("SELECT key FROM followd.logs WHERE log_id = 's'")
    assert await Logs(store, "wamp", "default").restart(key, 1, 0, None) == "s#2"
    assert await client.erase("t#2") == 1
    async with asyncio.timeout(PATIENCE):
        assert await client.erase("s#2#3") == 0
    assert await db.rows("SELECT log_id FROM followd.events ORDER BY 1") == [("s",), ("t",)]


async def test_a_waiter_polls_if_listening_is_refused(dsn, client, monkeypatch):
    refused = asyncio.Event()

    async def refuse(*_):
        refused.set()
        raise asyncpg.FeatureNotSupportedError("LISTEN is not supported")

    monkeypatch.setattr(asyncpg.Connection, "add_listener", refuse)
    waiter = asyncio.create_task(client.wait_for_run("s", "r", timeout=PATIENCE))
    await refused.wait()
    await put(dsn, "s", "r completed")
    assert (await waiter).sequence == 1
