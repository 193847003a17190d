"""Several replicas on one database: sharing, taking over, and deploying."""

import asyncio
import signal

import aiohttp
import pytest

from followd.ingest.source_ingest import SourceIngest
from followd.observe import stalls
from followd.postgres.placeholders import in_schema
from followd.runtime.heartbeat import Heartbeat
from followd.testing.pytest_plugin import fresh_database
from tests.support.database import PATIENCE, Db, upto
from tests.support.replicas import (
    ENDLESS_LEASE,
    HOLD,
    RELEASE,
    SHORT_LEASE,
    authors,
    check_takeover_from_frozen,
    heard,
    probes,
    start,
    start_leader,
)


async def test_one_ingests_and_all_dispatch(cloud, db, launch):
    handlers = {"effects": {"concurrency": 1}}
    leader = await start_leader(launch, handlers, NAME="leader", HOLD="await")
    cloud.append("held", data=HOLD)
    await leader.logs.seen("holding")
    other = await start(launch, handlers, NAME="other")
    cloud.append("s")
    await db.effects(1)
    assert await authors(db) == ["other"]
    assert cloud.stats.by_route["notices"] == 1
    assert other.logs.named("lease_taken") == []


async def test_another_ingests_while_the_first_still_drains(cloud, db, launch):
    settings = {"FOLLOWD_LEASE": ENDLESS_LEASE, "FOLLOWD_SHUTDOWN_TIMEOUT": "1h"}
    first = await start_leader(launch, NAME="first", HOLD="await", **settings)
    cloud.append("held", data=HOLD)
    await first.logs.seen("holding")
    await start(launch, NAME="second", **settings)
    first.send(signal.SIGTERM)
    await first.logs.seen("stopping")
    cloud.append("s")
    assert await db.effects(1) == {"s": [1]}
    first.send(RELEASE)
    assert await first.exited() == 0
    assert await authors(db) == ["first", "second"]
    assert await db.effects() == {"held": [1], "s": [1]}


@pytest.mark.parametrize(("hold", "lease"), [("await", ENDLESS_LEASE), ("query", SHORT_LEASE)])
async def test_another_takes_over_from_a_killed_one(cloud, db, launch, hold, lease):
    """Only a backend that runs on, unaware that its client is dead, makes it wait for the lease."""
    killed = await start_leader(launch, HOLD=hold, FOLLOWD_LEASE=lease)
    cloud.append("s", data=HOLD)
    await killed.logs.seen("holding")
    await start(launch)
    await killed.kill()
    cloud.append("s")
    assert await db.effects(2) == {"s": [1, 2]}


@pytest.mark.parametrize("hold", ["await", "copy"])
@pytest.mark.long
async def test_another_takes_over_from_a_frozen_one(cloud, db, launch, hold):
    await check_takeover_from_frozen(cloud, db, launch, hold)


async def test_replicas_start_together_on_an_empty_database(cloud, followd_postgres, launch):
    cloud.append("s", "wamp.run.completed", run_id="r")
    with fresh_database(followd_postgres) as url:
        db = Db(url)
        # All must have seen the database empty before any may migrate it.
        await db.execute(in_schema("SELECT pg_advisory_lock(hashtext('@schema.'), -1)", "followd"))
        starting = asyncio.gather(
            *(start(launch, {"listener": {}}, FOLLOWD_DATABASE_URL=url) for _ in range(3))
        )
        await db.until_blocked(3)
        db.close()
        replicas = await starting
        await cloud.until(lambda: cloud.stats.by_route["page"])
        assert [await replica.stop() for replica in replicas] == [0, 0, 0]
    assert sum(len(replica.logs.named("migrated")) for replica in replicas) == 1


@pytest.mark.long
async def test_a_deploy_of_other_handlers_and_its_rollback_lose_nothing(cloud, db, launch):
    old, new = {"effects": {}, "retired": {}}, {"effects": {}, "added": {}}
    running = await start_leader(launch, old)
    for step, handlers in enumerate([new, old, new]):
        cloud.append("s")
        await db.effects(2 * step + 1)
        successor = await start(launch, handlers)
        cloud.append("s")
        for name in old | new:
            assert await db.effects(2 * step + 2, name) == {"s": upto(2 * step + 2)}
        assert await running.stop() == 0
        running = successor


@pytest.mark.long
async def test_a_rollback_gets_the_types_that_a_deploy_left_out(cloud, db, launch):
    old = await start_leader(launch, {"effects": {"types": ["a", "b"]}})
    new = await start(launch, {"effects": {"types": "a"}})
    await old.stop()
    await start(launch, {"unrelated": {}})
    await new.stop()
    cloud.append("s", "b")
    await db.stored(1)
    await start(launch, {"effects": {"types": ["a", "b"]}})
    assert await db.effects(1) == {"s": [1]}


@pytest.mark.parametrize(
    ("options", "types"),
    [({"types": "a", "version": 2}, "aaaa"), ({"types": ["a", "b"], "version": 1}, "abab")],
    ids=["higher version", "wider types"],
)
@pytest.mark.many_cases
async def test_the_new_one_alone_runs_until_it_is_rolled_back(cloud, db, launch, options, types):
    await start_leader(launch, {"effects": {"types": "a", "version": 1}}, NAME="old")
    new = await start(launch, {"effects": options}, NAME="new")
    for count, type in enumerate(types, 1):
        cloud.append("s", type)
        await db.effects(count)
    await new.kill()
    cloud.append("s", "a")
    assert await db.effects(5) == {"s": upto(5)}
    assert await authors(db) == ["new"] * 4 + ["old"]


@pytest.mark.parametrize("name", ["effects", "listener"])
@pytest.mark.parametrize(
    ("old_types", "new_types"),
    [(["a", "both"], ["ab", "both"]), (["a", "both"], ["a[b]", "both"])],
    ids=["swapped", "a glob that only looks wider"],
)
@pytest.mark.many_cases
async def test_an_event_that_only_one_deployment_wants_is_left_for_it(
    cloud, db, launch, name, old_types, new_types
):
    old = await start_leader(launch, {name: {"types": old_types}}, NAME="old")
    new = await start(launch, {name: {"types": new_types}}, NAME="new")
    for type in ("a", "ab", "neither", "ab", "both", "a", "a", "ab"):
        cloud.append("s", type)
        cloud.append("t", type)
    await db.stored(16)
    await db.drained()
    expected = {log: [1, 2, 4, 5, 6, 7, 8] for log in "st"}
    await old.stop(), await new.stop()
    assert (heard(old, new) if name == "listener" else await db.effects()) == expected


async def test_an_event_left_for_a_deployment_that_ends_holds_nothing_up(cloud, db, launch):
    await start_leader(launch, {"effects": {"types": "a"}})
    other = await start(launch, {"effects": {"types": "b"}})
    other.send(signal.SIGSTOP)
    cloud.append("s", "b")
    cloud.append("s", "a")
    await db.until("SELECT true FROM followd.cursors WHERE left_for IS NOT NULL")
    assert await db.effects() == {}
    await other.kill()
    assert await db.effects(1) == {"s": [2]}


async def test_a_listener_hears_each_event_once_across_replicas(cloud, db, launch):
    replicas = await asyncio.gather(*(start(launch, {"listener": {}}) for _ in range(2)))
    last = 0
    while not all(heard(replica) for replica in replicas):
        last += 20
        for log in "abcdefgh" * 20:
            cloud.append(log)
        await db.stored(8 * last)
        await db.drained()
    for replica in replicas:
        await replica.stop()
    assert heard(*replicas) == {log: upto(last) for log in "abcdefgh"}


async def test_a_listener_cut_off_by_a_freeze_is_called_again_elsewhere(cloud, db, launch):
    frozen = await start_leader(launch, {"listener": {}}, HOLD="await", FOLLOWD_LEASE=SHORT_LEASE)
    cloud.append("s", data=HOLD)
    cloud.append("s")
    await frozen.logs.seen("holding")
    frozen.send(signal.SIGSTOP)
    other = await start(launch, {"listener": {}})
    await other.logs.seen("heard", sequence=2)
    await db.drained()
    frozen.send(RELEASE)
    frozen.send(signal.SIGCONT)
    await frozen.logs.seen("database_available")
    assert await frozen.stop() == 0
    assert (heard(frozen), heard(other)) == ({"s": [1]}, {"s": [1, 2]})


async def test_losing_the_lease_closes_every_stream(cloud, wardrik, db, follow, app):
    wardrik.append("agent")
    await follow(app)
    async with asyncio.timeout(PATIENCE):
        while not cloud.streamed_sessions:
            cloud.append("busy")
            await db.effects(cloud.head("busy"))
        await wardrik.until(lambda: wardrik.stats.open_streams)
        await db.execute(
            "INSERT INTO followd.replicas VALUES ('rival', '', true, '{}', '{}', 'infinity');"
            "INSERT INTO followd.listings SELECT 'rival', source, installation, true, true, true,"
            " false FROM followd.listings;"
            "UPDATE followd.leases SET leader = 'rival'"
        )
        await cloud.until(lambda: cloud.stats.open_streams == 0)
        await wardrik.until(lambda: wardrik.stats.open_streams == 0)


@pytest.mark.console_script
@pytest.mark.long
async def test_a_background_task_that_dies_ends_the_process(cloud, db, launch):
    replica = await start_leader(launch)
    await db.execute("ALTER TABLE followd.logs RENAME head TO hidden")
    cloud.append("s")
    assert await replica.exited() == 70
    assert "UndefinedColumnError" in replica.output[-1]
    assert await db.value("SELECT count(*) FROM followd.replicas") == 0


async def test_a_background_task_that_is_cancelled_ends_the_service(
    cloud, follow, app, monkeypatch
):
    async def await_something_cancelled(_):
        raise asyncio.CancelledError

    monkeypatch.setattr(SourceIngest, "run", await_something_cancelled)
    with pytest.raises(RuntimeError, match="background task"):
        await follow(app)


async def test_a_stalled_task_turns_healthz_to_503(cloud, follow, app, monkeypatch):
    follower = await follow(app, FOLLOWD_LEASE=SHORT_LEASE)
    assert await probes(follower.url) == [200, 200, 200]
    stalled = asyncio.Event()

    async def stall(*_):
        stalled.set()
        await asyncio.Event().wait()

    monkeypatch.setattr(stalls, "STALL", -3600)
    monkeypatch.setattr(Heartbeat, "_beat", stall)
    await stalled.wait()
    async with aiohttp.request("GET", f"{follower.url}/healthz") as response:
        assert response.status == 503
        assert "heartbeat" in await response.text()
