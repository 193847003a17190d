"""What the marks of earlier deaths do to a replica, with those marks written by hand."""

import asyncio

import pytest

from followd import App
from followd.store import claims
from tests.support.database import record

SUSPECT = """
INSERT INTO followd.suspects (handler, log, suspect_upto, fatal, deaths)
SELECT h.key, l.key, 9, $1, 1 FROM followd.handlers h, followd.logs l
WHERE h.name = 'effects' AND l.log_id = 's'
"""


@pytest.fixture
async def held(cloud, db, follow):
    """Event 1 of "s" is handled, and a listener's call for it lasts until this is set."""
    app, called, release = App(), asyncio.Event(), asyncio.Event()

    @app.listener("held", types="held")
    async def hold(event):
        called.set()
        await release.wait()

    app.handler("effects")(record)
    await follow(app)
    cloud.append("s", "held")
    await called.wait()
    await db.effects(1)
    yield release
    release.set()


async def test_an_event_that_was_skipped_no_longer_needs_the_process_to_itself(cloud, db, held):
    await db.execute(SUSPECT, 1)
    cloud.append("s")
    await db.until("SELECT count(*) = 2 FROM effects", patience=15)


async def test_a_suspect_a_listener_and_an_erase_do_not_wait_for_each_other(cloud, db, store, held):
    await db.execute(SUSPECT, 2)
    cloud.append("s")
    await db.until("SELECT true FROM followd.suspects WHERE replica IS NOT NULL")
    assert await db.value("SELECT count(*) FROM effects") == 1
    # As an erase would, lock the listener's cursor and then wait for the suspect's.
    async with store.transaction() as tx:
        await tx.fetch("SELECT FROM followd.cursors WHERE holder IS NOT NULL FOR UPDATE")
        held.set()
        await tx.fetch("SELECT FROM followd.cursors FOR UPDATE")
    assert await db.effects(2) == {"s": [1, 2]}


@pytest.mark.long
async def test_a_note_that_a_live_replica_left_behind_runs_out(cloud, db, follow, app):
    await follow(App())
    await follow(app)
    cloud.append("s")
    await db.effects(1)
    await db.until("SELECT NOT EXISTS (SELECT FROM followd.suspects)")  # It may have had a note.
    await db.execute(SUSPECT, None)
    await db.execute(
        "UPDATE followd.suspects SET deaths = 0, held_until = now() + '1s',"
        " replica = (SELECT id FROM followd.replicas WHERE NOT versions ? 'effects')"
    )
    cloud.append("s")
    assert await db.effects(2) == {"s": [1, 2]}


async def test_a_claim_does_not_search_all_failing_logs_for_more(cloud, db, follow, app, store):
    cloud.fill(300, 1)
    follower = await follow(app)
    await db.effects(300)
    await follower.stop()
    # Every log is due again. The first and the last in the queue are the only healthy ones.
    await db.execute(
        """
        UPDATE followd.cursors SET position = 0, attempts = (log NOT IN (1, 300))::integer;
        TRUNCATE effects;
        INSERT INTO followd.work (log, upto, after, due, handler, live)
        SELECT log, 1, 0, now() - (400 - log) * interval '1s', handler, true FROM followd.cursors
        """
    )
    pages = await claims.claim(store, "none", app.handlers["effects"], claims.Scope(100))
    assert [page.log for page in pages] == [1]


async def test_a_suspect_that_waits_for_a_long_call_holds_up_no_other_log(cloud, db, held):
    await db.execute(SUSPECT, 2)
    cloud.append("s")
    await db.until("SELECT true FROM followd.suspects WHERE replica IS NOT NULL")
    cloud.append("other")
    assert await db.effects(2) == {"s": [1], "other": [1]}
    held.set()
    assert await db.effects(3) == {"s": [1, 2], "other": [1]}


async def test_calls_that_always_overlap_do_not_starve_a_suspect(cloud, db, follow, monkeypatch):
    monkeypatch.setattr("followd.dispatch.gate._BRIEFLY", 0.02)
    monkeypatch.setattr("followd.dispatch.gate._PAUSE", 2)
    app, running, company = App(), set(), []

    @app.listener("busy", types="busy")
    async def busy(event):
        running.add(event)
        await asyncio.sleep(0.2 + 0.03 * int(event.log_id))
        running.remove(event)

    @app.handler("effects", types="plain")
    async def handle(event, tx):
        company.append(len(running))
        await record(event, tx)

    await follow(app)
    cloud.append("s", "plain")
    await db.effects(1)
    for number in range(600):
        cloud.append(str(number % 4), "busy")
    await db.until(lambda: len(running) == 4)
    await db.execute(SUSPECT, 2)
    cloud.append("s", "plain")
    assert await db.effects(2) == {"s": [1, 2]}
    assert company == [0, 0]


async def test_a_kill_soon_after_another_leaves_a_batch_handler_few_suspects(cloud, db, follow):
    app, release = App(), asyncio.Event()

    @app.batch_handler("effects")
    async def handle(events, tx):
        sizes.append(len(events))
        await release.wait()

    sizes = []
    cloud.fill(10, 100)
    await follow(App())
    await db.stored(1000)
    await db.execute("INSERT INTO followd.deaths (replica, at) VALUES ('killed', now() + '1 min')")
    await follow(app)
    await db.until(lambda: sizes)
    assert sizes[0] == 100
    release.set()
    await db.drained()


async def test_only_suspects_are_called_singly(cloud, db, follow):
    app, calls = App(), []

    @app.batch_handler("effects")
    async def handle(events, tx):
        calls.append([event.log_id for event in events])

    await (await follow(app)).stop()
    await follow(App())
    for log in ("s", "innocent") * 5:
        cloud.append(log)
    await db.stored(10)
    await db.execute(SUSPECT, None)
    await follow(app)
    await db.drained()
    assert sorted(calls) == [["innocent"] * 5, *[["s"]] * 5]


async def test_a_death_just_after_a_commit_leaves_no_suspect(cloud, db, follow, app, store):
    await follow(app)
    cloud.append("s")
    await db.effects(1)
    await db.execute(SUSPECT, None)
    await db.execute(
        "UPDATE followd.suspects SET replica = 'dead', suspect_upto = 0, running_upto = 1"
    )
    await store.fetch("SELECT @fn.record_deaths('{dead}')")
    assert await db.value("SELECT count(*) FROM followd.suspects") == 0
