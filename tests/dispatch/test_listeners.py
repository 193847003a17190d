"""A listener holds many logs and records their calls together, and keeps every promise."""

import asyncio
from collections import defaultdict

import pytest

from followd import App, RetryAfter, Skip
from followd.admin import handlers
from followd.store import claims, gates
from followd.store.call_records import CallRecords
from followd.store.replays import Part
from tests.support.database import upto

POSITION = """
SELECT position FROM followd.cursors c JOIN followd.logs l ON l.key = c.log
WHERE log_id = $1 AND handler = (SELECT key FROM followd.handlers WHERE name = 'heard')
"""
NOTHING_HELD = "SELECT NOT EXISTS (SELECT FROM followd.cursors WHERE holder IS NOT NULL)"


class Listener:
    """Notes each call, and then awaits `during`."""

    def __init__(self, during=None, **options):
        self.app, self.heard = App(), defaultdict(list)

        @self.app.listener("heard", start="beginning", **options)
        async def listen(event):
            self.heard[event.log_id].append(event.sequence)
            if during:
                await during(event)


class Stop:
    """Holds the first call for Event 2 of "s" until it is released."""

    def __init__(self):
        self.reached, self.release = asyncio.Event(), asyncio.Event()

    async def __call__(self, event):
        if (event.log_id, event.sequence) == ("s", 2):
            self.reached.set()
            await self.release.wait()


@pytest.fixture
def backlog(cloud, db, follow):
    """Stores Events before any listener runs, so that one claim finds several in each log."""

    async def store(logs, length):
        for log in list(logs) * length:
            cloud.append(log)
        follower = await follow(App())
        await db.stored(len(logs) * length)
        await follower.stop()
        return {log: upto(length) for log in logs}

    return store


@pytest.fixture(autouse=True)
def _long_turns(monkeypatch):
    """On a slow machine a turn would end by the clock, and a new claim would hide a fault."""
    monkeypatch.setattr("followd.dispatch.turn._LONGEST", 60)


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)

    async def counted(*args):
        calls.append(args)
        return await original(*args)

    monkeypatch.setattr(owner, name, counted)
    return calls


async def test_logs_share_their_claims_and_writes(backlog, db, follow, monkeypatch):
    whole = await backlog([f"s{number}" for number in range(16)], 50)
    claimed = count_calls(monkeypatch, claims, "claim")
    writes = count_calls(monkeypatch, CallRecords, "_send")
    await follow((listener := Listener()).app)
    await db.drained()
    assert listener.heard == whole
    assert len(writes) < 200
    assert len(claimed) < 100
    await db.until(NOTHING_HELD)


async def test_each_call_is_recorded_before_the_next_and_concurrency_holds(
    backlog, db, follow, store
):
    whole, inside, seen = await backlog("abcdef", 6), set(), set()

    async def look(event):
        inside.add(event)
        seen.add((len(inside), event.sequence - await store.value(POSITION, event.log_id)))
        inside.remove(event)

    await follow((listener := Listener(look, concurrency=2)).app)
    await db.drained()
    assert listener.heard == whole
    assert seen == {(1, 1), (2, 1)}


async def test_a_hung_call_or_a_locked_cursor_holds_up_only_its_log(backlog, db, follow, store):
    whole, stop = await backlog("sab", 5), Stop()
    go = asyncio.Event()

    async def during(event):
        await (stop(event) if event.log_id == "s" else go.wait())

    await follow((listener := Listener(during, concurrency=3)).app)
    await stop.reached.wait()
    await db.until(lambda: len(listener.heard) == 3)
    async with store.transaction() as tx:
        await tx.fetch(f"{POSITION} FOR UPDATE OF c", "a")
        go.set()
        await db.until(f"SELECT ({POSITION}) = 5", "b")
        assert listener.heard == {"s": [1, 2], "a": [1], "b": upto(5)}
    stop.release.set()
    await db.drained()
    assert listener.heard == whole


async def test_a_call_that_awaits_its_record_takes_no_place(backlog, cloud, db, follow, store):
    await backlog("s", 3)
    await follow((listener := Listener(stop := Stop(), concurrency=1)).app)
    await stop.reached.wait()
    async with store.transaction() as tx:
        await tx.fetch(f"{POSITION} FOR UPDATE OF c", "s")
        stop.release.set()
        cloud.append("other")
        await db.until(lambda: "other" in listener.heard)
        assert listener.heard["s"] == [1, 2]


@pytest.mark.parametrize("error", [RetryAfter(3600), Skip("no")], ids=["failure", "skip"])
async def test_only_the_event_that_raised_is_blamed(backlog, db, follow, error):
    whole = await backlog("st", 5)

    async def refuse(event):
        if (event.log_id, event.sequence) == ("s", 3):
            raise error

    await follow((listener := Listener(refuse)).app)
    await db.until(f"SELECT ({POSITION}) = 5", "t")
    if isinstance(error, Skip):
        await db.drained()
        assert await db.rows("SELECT after, upto FROM followd.omissions") == [(2, 3)]
        assert listener.heard == whole
    else:
        assert (await db.failure("s"))[0] == 3
        assert (listener.heard["s"], await db.value(POSITION, "s")) == ([1, 2, 3], 2)


@pytest.mark.parametrize("change", ["pause", "erase", "newer version", "lost hold"])
@pytest.mark.many_cases
async def test_the_write_after_a_call_notices(backlog, db, follow, store, change):
    await backlog("s", 5)
    follower = await follow((listener := Listener(stop := Stop())).app)
    await stop.reached.wait()
    match change:
        case "pause":
            await handlers.set_paused(store, "heard", True)
        case "erase":
            await gates.erase(store, "s")
        case "newer version":
            await follow((newer := Listener(version=1)).app)
        case "lost hold":
            await follow(App())
            await db.execute(
                "UPDATE followd.cursors SET holder = (SELECT id FROM followd.replicas"
                " WHERE NOT versions ? 'heard') WHERE holder IS NOT NULL"
            )
    stop.release.set()
    if change == "lost hold":
        await asyncio.sleep(0.3)  # A write that is refused leaves nothing to wait for.
    else:
        await db.until(NOTHING_HELD)
    await follower.stop()
    assert listener.heard == {"s": [1, 2]}
    if change == "newer version":
        await db.drained()
        assert newer.heard == {"s": [3, 4, 5]}
    else:
        assert await db.value(POSITION, "s") == {"pause": 2, "lost hold": 1}.get(change)


@pytest.mark.parametrize("part", [None, Part(log_ids=["s"])], ids=["whole", "partial"])
@pytest.mark.many_cases
async def test_a_replay_during_a_call_starts_the_log_again(backlog, db, follow, store, part):
    await backlog("s", 4)
    await follow((listener := Listener(stop := Stop())).app)
    await stop.reached.wait()
    await handlers.replay(store, listener.app.handlers["heard"], None, part)
    stop.release.set()
    await db.drained()
    assert listener.heard == {"s": [1, 2, 1, 2, 3, 4]}


async def test_a_follower_gets_each_event_as_its_call_is_recorded(backlog, db, follow):
    await backlog("s", 3)
    listener, followed = Listener(stop := Stop()), []

    @listener.app.listener("follower", start="beginning", after="heard")
    async def follower(event):
        followed.append(event.sequence)

    await follow(listener.app)
    await db.until(lambda: followed)
    assert followed == [1]
    stop.release.set()
    await db.drained()
    assert followed == [1, 2, 3]


@pytest.mark.long
async def test_stopping_lets_every_log_go_and_repeats_no_call(backlog, db, follow):
    whole = await backlog([f"s{number}" for number in range(20)], 30)
    listener = Listener(lambda _: asyncio.sleep(0.005), concurrency=4)
    follower = await follow(listener.app)
    await db.until(lambda: listener.heard)
    await follower.stop()
    assert await db.value(NOTHING_HELD)
    await follow(listener.app)
    await db.drained()
    assert listener.heard == whole


@pytest.mark.long
async def test_a_replica_whose_calls_all_hang_leaves_its_other_logs(backlog, db, follow):
    whole, release = await backlog("abcdefgh", 40), asyncio.Event()

    async def hang_later(event):
        if event.sequence == 20:
            await release.wait()

    await follow((stuck := Listener(hang_later, concurrency=1)).app)
    await db.until(lambda: any(20 in heard for heard in stuck.heard.values()))
    await follow((other := Listener()).app)
    await db.until("SELECT count(DISTINCT log) = 1 FROM followd.work")
    release.set()
    await db.drained()
    assert {log: sorted(stuck.heard[log] + other.heard[log]) for log in whole} == whole


async def test_a_new_event_does_not_wait_for_long_logs(backlog, cloud, db, follow):
    await backlog("abcdefgh", 100)
    await follow((listener := Listener(lambda _: asyncio.sleep(0.05), concurrency=1)).app)
    await db.until(lambda: listener.heard)
    cloud.append("new")
    await db.until(lambda: "new" in listener.heard)
    assert max(map(len, listener.heard.values())) < 100
