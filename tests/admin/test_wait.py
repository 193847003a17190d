"""`followd wait`: it returns only when nothing is missing, and else says what stands in the way."""

import asyncio

import pytest

from followd import App
from followd.admin import handlers, waiting
from followd.event import Notice
from followd.store.logs import Logs
from followd.testing import deliver, make_event
from tests.support.database import PATIENCE, poll, record


@pytest.fixture
async def start_waiting(store, monkeypatch):
    """Gives the task once it has begun to poll, and so knows what it waits for."""
    tasks, naps = [], []

    class Watched:
        def __getattr__(self, name):
            return getattr(asyncio, name)

        async def sleep(self, _):
            naps.append(None)
            await asyncio.sleep(0.005)

    async def start(name="effects"):
        tasks.append(task := asyncio.create_task(waiting.until_caught_up(store, name, PATIENCE)))
        await still_waits(task)
        return task

    async def still_waits(task):
        naps.clear()
        await poll(lambda: len(naps) > 2 or task.done())
        assert not task.done()

    start.still_waits = still_waits
    monkeypatch.setattr(waiting, "asyncio", Watched())
    yield start
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@pytest.fixture
async def behind(app, dsn, db, store):
    """The store's side of the log "s", of whose five Events two are handled. Nothing runs."""
    await deliver(app, [make_event(log_id="s") for _ in range(2)], dsn)
    await db.execute("INSERT INTO followd.sources VALUES ('wamp') ON CONFLICT DO NOTHING")
    await (logs := Logs(store, "wamp", "default")).note_heads([Notice("s", 5)])
    return logs, await db.value("SELECT key FROM followd.logs")


async def test_it_waits_for_the_events_behind_a_gap(behind, store, start_waiting):
    logs, key = behind
    await logs.set_aside(key, 2, "a gap")
    task = await start_waiting()
    assert "unfetched Events in 1 log" in await waiting.obstacle(store, "effects")
    await logs.jump(key, 2, 5, None, "a gap")
    await task


async def test_a_log_that_is_rewound_below_the_awaited_head(behind, db, start_waiting):
    logs, key = behind
    task = await start_waiting()
    await logs.restart(key, 2, 1, None)
    await start_waiting.still_waits(task)
    await logs.confirm(await db.value("SELECT key FROM followd.logs WHERE log_id = 's#2'"))
    await task


async def test_a_log_that_is_muted_meanwhile(behind, start_waiting):
    logs, key = behind
    task = await start_waiting()
    await logs.mute(key, 2)
    await task


async def test_a_source_that_is_retired_meanwhile(behind, store, db, start_waiting):
    task = await start_waiting()
    assert await waiting.obstacle(store, "effects") == "no replica is running"
    await db.execute("DELETE FROM followd.sources")
    await task


async def test_a_replay_meanwhile_is_not_taken_for_progress(app, dsn, store, start_waiting):
    async def forget(tx):
        await tx.execute("TRUNCATE effects")

    await deliver(app, [make_event(log_id="s")], dsn)
    await handlers.replay(store, app.handlers["effects"], forget)
    task = await start_waiting()
    await handlers.replay(store, app.handlers["effects"], forget)
    await start_waiting.still_waits(task)
    await deliver(app, [], dsn)
    await task


async def test_the_obstacle_may_be_upstream_but_not_in_another_installation(dsn, db, store):
    app = App()

    @app.handler("first")
    async def first(event, tx):
        raise ZeroDivisionError

    app.handler("effects", after="first")(record)
    with pytest.raises(ZeroDivisionError):
        await deliver(app, [make_event(installation="acme")], dsn)
    await Logs(store, "wamp", "beta").note_heads([Notice("b", 0)])
    await db.execute(
        "INSERT INTO followd.replicas (id, host, pooled, versions, report, expires_at)"
        """ VALUES ('r', 'r', true, '{"first": {}, "effects": {}}', '{}', now() + '1h')"""
    )
    why = "it runs after first, which is failing in 1 log"
    assert await waiting.obstacle(store, "effects", "acme") == why
    assert await waiting.obstacle(store, "first", "beta") is None
