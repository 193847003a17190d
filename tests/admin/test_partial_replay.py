"""Replaying part of the past, beside running replicas."""

import asyncio
from datetime import UTC, datetime, timedelta
from functools import partial

import msgspec
import pytest

from followd import App, FollowdError, Skip
from followd.admin import failures, handlers
from followd.admin.replay_plan import downstream_note
from followd.event import Notice, Record
from followd.store.cursors import Cursors
from followd.store.logs import Logs, new_page
from followd.store.replays import Part
from followd.store.retention import prune
from tests.support import queue
from tests.support.database import record, upto
from tests.support.queue import cursor_of

FIRST_DAY = datetime(2024, 3, 1, tzinfo=UTC)
FORGET = """
DELETE FROM effects USING unnest($1::text[], $2::bigint[]) scope (id, after)
WHERE handler = 'effects' AND log_id = id AND sequence > after
"""
APP = f'''
import asyncio, os
from followd import App
from prices import CENTS

app = App()

@app.handler("effects", max_events=3)
async def charge(event, tx):
    await tx.execute(
        "INSERT INTO effects (handler, log_id, sequence, data) VALUES ('effects', $1, $2, $3)",
        event.log_id, event.sequence, CENTS)

@app.handler("later", after="effects")
async def later(event, tx):
    pass

@app.on_reset("later")
async def nothing(tx, table="not a scope"):
    assert table == "not a scope"

@app.on_reset("effects")
async def forget(tx, scope):
    await tx.execute("""{FORGET}""", list(scope.after), list(scope.after.values()))
    if os.environ.get("DIE"):
        os._exit(9)
'''


def day(number):
    return FIRST_DAY + timedelta(days=number - 1)


async def forget(tx, scope):
    await tx.execute(FORGET, list(scope.after), list(scope.after.values()))


@pytest.fixture
def project(tmp_path):
    (tmp_path / "handlers.py").write_text(APP)
    (tmp_path / "prices.py").write_text("CENTS = 25")
    return tmp_path


@pytest.fixture
async def start(dsn):
    replicas = []

    async def start(*declared):
        replicas.append(await queue.Replica.start(dsn, *declared))
        return replicas[-1]

    yield start
    for replica in replicas:
        await replica.database.close()


@pytest.fixture
def scope_of(store):
    """Replays, and gives the `scope.after` of each call of on_reset."""

    async def replay(handler, **part):
        seen = []

        async def reset(tx, scope):
            seen.append(scope.after)

        await handlers.replay(store, handler, reset, Part(**part) if part else None)
        return seen

    return replay


async def store_pages(database, address, *pages, installation="default"):
    """Each page is the days of its Events."""
    logs, after = Logs(database, "wamp", installation), 0
    (log,) = await logs.note_heads([Notice(address, 1)])
    for days in pages:
        records = [
            Record(after + n, "id", "type", day(each), msgspec.Raw(b"{}"))
            for n, each in enumerate(days, 1)
        ]
        await logs.store([new_page(log.key, after, records, False, None)], [address])
        after += len(days)


async def drain(replica, handler):
    while await replica.handle(handler):
        pass


async def owed(db):
    return await db.rows(
        "SELECT log_id, after, upto, w.live FROM followd.work w JOIN followd.logs ON key = log"
        " ORDER BY 1, 2"
    )


async def test_each_log_restarts_before_its_first_event_since(db, store, start, scope_of):
    replica = await start(handler := queue.handler())
    await store_pages(store, "mid-page", [1, 2], [3, 5, 6])
    await store_pages(store, "out of order", [1, 7, 2], [3])
    await store_pages(store, "older", [1, 2])
    await store_pages(store, "theirs", [5], installation="acme")
    await drain(replica, handler)
    await store_pages(store, "not that far", [1, 2, 9])
    assert await scope_of(handler, since=day(20)) == []
    assert await scope_of(handler, since=day(5), installation="acme") == [{"theirs": 0}]
    assert await scope_of(handler, since=day(5), log_ids=["older", "mid-page"]) == [{"mid-page": 3}]
    assert await scope_of(handler, since=day(5)) == [
        {"mid-page": 3, "out of order": 1, "theirs": 0}
    ]
    assert await scope_of(handler, since=day(6), log_ids=["mid-page"]) == []
    assert await owed(db) == [
        ("mid-page", 3, 5, False),
        ("not that far", 0, 3, False),
        ("out of order", 1, 4, False),
        ("theirs", 0, 1, False),
    ]


async def test_the_scope_keeps_to_start_and_to_what_is_not_pruned(store, start, scope_of):
    replica = await start(handler := queue.handler(start=day(2)))
    await store_pages(store, "s", [1, 2], [3, 4])
    await store_pages(store, "before", [1])
    await drain(replica, handler)
    assert await scope_of(handler, since=day(1)) == [{"s": 1}]
    assert await scope_of(queue.handler(start=day(4)), log_ids=["s"]) == [{"s": 1}]
    assert await scope_of(handler) == [{"s": 1, "before": 1}]
    await drain(replica, handler)
    await prune(store, datetime.now(UTC) - day(2.5))
    with pytest.raises(FollowdError, match="has pruned; pass a --since later than 2024-03-02"):
        await scope_of(handler, log_ids=["s"])
    assert await scope_of(handler, since=day(3)) == [{"s": 2}]


async def test_wider_types_reach_pages_that_were_never_queued(store, start, scope_of):
    await start(queue.handler(types="other"))
    await store_pages(store, "s", [1], [2], [3])
    replica = await start(handler := queue.handler())
    assert await scope_of(handler, since=day(2)) == [{"s": 1}]
    assert await replica.handle(handler) == [("s", 2), ("s", 3)]


async def test_a_gap_and_a_rewind_keep_their_sequences(store, start, scope_of):
    replica = await start(handler := queue.handler())
    await replica.store("s", time=day(1))
    logs, key = Logs(store, "wamp", "default"), replica.keys["s"]
    await logs.jump(key, 1, 4, None, "lost")
    event = Record(5, "id", "type", day(5), msgspec.Raw(b"{}"))
    await logs.store([new_page(key, 4, [event], False, None)], ["s"])
    assert await logs.restart(key, 5, 1, None) == "s#2"
    await drain(replica, handler)
    assert await scope_of(handler, since=day(2)) == [{"s": 4}]
    assert await replica.handle(handler) == [("s", 5)]


async def test_live_work_stays_live_and_a_failure_is_cleared(db, store, start, scope_of):
    replica = await start(handler := queue.handler())
    await replica.store("s")
    await drain(replica, handler)
    await replica.store("s")
    await replica.fail(handler, 3600)
    await handlers.set_paused(store, "h", True)
    await scope_of(handler, log_ids=["s"])
    assert await owed(db) == [("s", 0, 1, False), ("s", 1, 2, True)]
    assert await replica.handle(handler) == []
    await handlers.set_paused(store, "h", False)
    await replica.beat()
    assert await replica.handle(handler) == [("s", 1), ("s", 2)]
    await handlers.drop(store, "h")
    with pytest.raises(FollowdError, match="only a whole replay"):
        await scope_of(handler, log_ids=["s"])


async def test_a_stale_skip_cannot_move_a_cursor_that_came_back(start, scope_of):
    replica = await start(handler := queue.handler())
    await replica.store("s")
    (stale,) = await replica.claim(handler)
    await scope_of(handler, log_ids=["s"])
    assert not await Cursors(replica.database, handler).skip(cursor_of(stale), 1, "stale")
    assert await replica.handle(handler) == [("s", 1)]


async def test_a_listeners_calls_in_flight_count_only_outside_the_scope(cloud, db, follow, store):
    app, heard, in_calls, go = App(), [], asyncio.Barrier(3), asyncio.Event()

    @app.listener("tell")
    async def tell(event):
        heard.append(event.log_id)
        if not go.is_set():
            await in_calls.wait()
            await go.wait()

    await follow(app), await follow(app)
    cloud.append("inside"), cloud.append("outside")
    await in_calls.wait()
    assert await handlers.replay(store, app.handlers["tell"], None, Part(["inside"])) == 1
    go.set()
    await db.drained()
    assert sorted(heard) == ["inside", "inside", "outside"]


async def test_ingest_goes_on_while_the_cursors_are_put_back(cloud, db, follow, app, store):
    cloud.append("s")
    await follow(app)
    await db.effects(1), await db.drained()
    async with store.transaction(timeout=None) as tx:
        await tx.script("SET LOCAL idle_in_transaction_session_timeout = 0")
        await tx.fetch("SELECT FROM followd.cursors FOR UPDATE")
        replay = asyncio.create_task(
            handlers.replay(store, app.handlers["effects"], forget, Part(["s"]))
        )
        await db.until_blocked()
        cloud.append("s")
        await db.until("SELECT stored = 2 FROM followd.logs", patience=10)
    assert await replay == 1
    assert await db.effects(2) == {"s": [1, 2]}


async def test_a_listener_downstream_is_waited_for(cloud, db, follow, app, store):
    called, go = asyncio.Event(), asyncio.Event()

    @app.listener("tell", after="effects")
    async def tell(event):
        called.set()
        await go.wait()

    async def reset(tx, scope):
        assert go.is_set()
        await forget(tx, scope)

    await follow(app)
    cloud.append("s")
    await called.wait()
    replay = asyncio.create_task(
        handlers.replay(store, app.handlers["effects"], reset, Part(["s"]))
    )
    await db.until(
        "SELECT true FROM pg_stat_activity WHERE datname = current_database()"
        " AND state = 'idle in transaction' AND query LIKE '%held_after%'"
    )
    go.set()
    assert await replay == 1


async def test_a_replay_of_a_waiting_log_gives_the_same_silences(cloud, db, follow, store):
    app = App()
    app.handler("effects", quiet_for=timedelta(hours=1))(record)
    for time in (day(1), day(1.01), day(2), None):
        cloud.append("s", time=time)
    await follow(app)
    assert await db.effects(2) == {"s": [2, 3]}
    parked = "SELECT true FROM followd.work WHERE after = 3 AND due = '-infinity'"
    await db.until(parked)
    await handlers.replay(store, app.handlers["effects"], forget, Part(["s"]))
    await db.until(parked)
    assert await db.effects() == {"s": [2, 3]}


async def test_a_replay_settles_only_the_skips_that_it_covers(cloud, db, follow, store):
    app, broken = App(), {1, 3}

    @app.handler("effects")
    async def handle(event, tx):
        if event.sequence in broken:
            raise Skip("no price")
        await record(event, tx)

    for number in upto(3):
        cloud.append("s", time=day(number))
    await follow(app)
    await db.until("SELECT count(*) = 2 FROM followd.omissions")
    broken.clear()
    settled = "SELECT upto, settled_by FROM followd.omissions ORDER BY 1"
    await handlers.replay(store, app.handlers["effects"], forget, Part(since=day(2)))
    assert await db.rows(settled) == [(1, None), (3, "replay")]
    await handlers.replay(store, app.handlers["effects"], forget)
    assert await db.rows(settled) == [(1, "replay"), (3, "replay")]
    assert await db.effects(3) == {"s": upto(3)}


async def test_the_command(cloud, db, launch, cli, project):
    for log in ("a", "b", "c"):
        for number in upto(3):
            cloud.append(log, time=day(number))
    await launch("handlers:app")
    await db.effects(9)
    replay = partial(cli, "replay", "handlers:app", "effects")
    part = ("--log", "a", "--log", "b", "--since", "2024-03-03")
    dry = (await replay(*part, "--dry-run")).out
    assert "2 Events in 2 logs" in dry
    assert "b: Events 3 to 3" in dry
    assert "replay handlers:app later --log a --log b --since 2024-03-03T00:00:00+00:00\n" in dry
    assert (await replay(*part, DIE=1)).status == 9
    assert "nothing to replay" in (await replay("--since", "1m")).out
    assert "is in the future" in (await replay("--since", "2999-01-01")).err
    assert "no installation is named" in (await replay("--installation", "acme")).err
    assert "takes no `scope`" in (await cli("replay", "handlers:app", "later", *part)).err
    assert (await cli("replay", "handlers:app", "later")).status == 0

    (project / "prices.py").write_text("CENTS = 300")
    refused = await replay(*part)
    assert (refused.status, "other code on 1 running replica" in refused.err) == (1, True)
    assert await db.value("SELECT max(n) FROM effects") == 9
    forced = await replay(*part, "--yes")
    assert ("Warning" in forced.err, "2 logs to go through again" in forced.out) == (True, True)
    assert await db.effects(9) == {log: upto(3) for log in "abc"}
    again = await db.rows("SELECT log_id, sequence FROM effects WHERE n > 9 ORDER BY 1")
    assert again == [("a", 3), ("b", 3)]


async def test_the_replays_that_must_follow_are_given_in_order(db, store, start):
    chain = {"h": None, "z": "h", "dropped": "h", "a": "z", "unrelated": None}
    await start(*(queue.handler(name, after=after) for name, after in chain.items()))
    await handlers.drop(store, "dropped")
    note = await downstream_note(store, "h", Part(None, "acme", day(1)), "my:app")
    assert note.splitlines()[1:] == [
        f"  $ followd replay my:app {name} --installation acme --since 2024-03-01T00:00:00+00:00"
        for name in "za"
    ]
    assert await downstream_note(store, "a", Part()) is None


async def test_a_reset_with_no_scope_is_warned_of_erased_logs(store, start, cli, project):
    await start(queue.handler("effects"), queue.handler("later", after="effects"))
    await store_pages(store, "gone", [1])
    dry_run = partial(cli, "replay", "--dry-run", "handlers:app")
    assert "erased" not in (await dry_run("later")).out
    await cli("erase", "gone")
    assert "undo the effects of 1 erased log" in (await dry_run("later")).out
    assert "erased" not in (await dry_run("effects")).out


async def test_partial_replays_under_traffic_and_kills(cloud, db, launch, store, project):
    handler, logs = queue.handler("effects"), [f"s{n}" for n in range(6)]
    replicas = [await launch("handlers:app") for _ in range(2)]
    for replica in replicas:
        await replica.logs.seen("started")
    for turn in range(1, 13):
        for log in logs * 2:
            cloud.append(log, time=day(turn))
        await db.stored(12 * turn)
        await handlers.replay(
            store, handler, forget, Part(logs[turn % 3 :: 2], None, day(turn / 2))
        )
        if turn % 6 == 3:
            await replicas.pop(0).kill()
            replicas.append(await launch("handlers:app"))
    await db.drained()
    assert await db.effects() == {log: upto(24) for log in logs}


async def test_failures_of_one_installation(db, store, start, cli):
    replica = await start(handler := queue.handler())
    await store_pages(store, "ours", [1])
    await store_pages(store, "theirs", [1], installation="acme")
    for _ in range(2):
        await replica.fail(handler, 3600)
    (listed,) = await failures.list_failing(store, None, 20, installation="acme")
    assert (listed.log_id, listed.total) == ("theirs", 1)
    assert await failures.retry(store, "h", installation="acme") == 1
    assert await replica.handle(handler) == [("theirs", 1)]
    acme = ("--installation", "acme")
    assert "no log has the id 'ours'" in (await cli("skip", "h", "ours", *acme)).err
    assert "not failing there" in (await cli("retry", "h", *acme)).out
    assert (await cli("wait", "h", *acme)).out == "h has caught up.\n"
