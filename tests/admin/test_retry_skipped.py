"""`retry --skipped`, beside running replicas."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from followd import App, FollowdError, Skip
from followd.admin import handlers
from followd.admin.skipped import retry_skipped
from followd.dispatch import dispatcher
from followd.store.replays import Part
from followd.store.retention import prune
from tests.support.apps import declare
from tests.support.database import record

all_kinds = pytest.mark.parametrize("kind", ["handler", "batch_handler", "listener"])

APP = """
import asyncio, os, structlog
from followd import App, Skip
from tests.support.database import record

app = App()

async def handle(event, tx=None):
    if not os.path.exists("mended"):
        raise Skip("not yet")
    if tx:
        await record(event, tx)
    if event.log_id.startswith("deadly"):
        os._exit(1)
    if os.environ.get("HOLD"):
        structlog.get_logger().info("holding")
        await asyncio.Event().wait()

declare = getattr(app, os.environ.get("KIND", "handler"))
declare("effects", start="beginning", version=int(os.environ.get("VERSION", 0)))(handle)
"""


def refuse(risk):
    raise FollowdError(risk)


async def outcomes(store, *log):
    report = await retry_skipped(store, "effects", *log, insist=refuse)
    return [(each.log_id, each.sequence, each.outcome) for each in report.events]


async def skips(db, count):
    await db.until("SELECT count(*) >= $1 FROM followd.omissions", count)
    await db.drained()


class Picky:
    """An app that skips the Events of type "odd", and gives them to `mended` once that is set."""

    def __init__(self, db, kind="handler", **options):
        self.app, self.mended = App(), None

        async def handle(event, tx):
            if event.type == "odd":
                if not self.mended:
                    raise Skip("no price")
                await self.mended(event)
            await record(event, tx)

        async def listen(event):
            await handle(event, Outside(db))

        if kind == "listener":
            self.app.listener("effects", start="beginning", **options)(listen)
        else:
            declare(self.app, kind, handle, **options)


class Outside:
    """What a listener writes through."""

    def __init__(self, db):
        self._db = db

    async def execute(self, sql, *args):
        await self._db.execute(sql, *args[:-1], None)


async def fine(_):
    pass


@pytest.fixture(autouse=True)
def _only_when_woken(monkeypatch):
    """No regular look may make up for a lost notification."""
    monkeypatch.setattr(dispatcher, "_LOOK_FOR_SKIPS", 3600)


@all_kinds
@pytest.mark.many_cases
async def test_two_replicas_run_each_skip_once(cloud, db, follow, store, kind):
    picky, logs = Picky(db, kind), ["a", "b", "c"]
    for log in logs:
        for type in ("odd", "odd", "even"):
            cloud.append(log, type)
    await follow(picky.app), await follow(picky.app)
    await skips(db, 6)
    assert {outcome for *_, outcome in await outcomes(store)} == {"skipped"}
    picky.mended = fine
    assert await outcomes(store, "b") == [("b", 1, "done"), ("b", 2, "done")]
    await asyncio.gather(outcomes(store), outcomes(store))
    assert await outcomes(store) == []
    cloud.append("a", "even")
    assert await db.effects(10) == {"a": [3, 1, 2, 4], "b": [3, 1, 2], "c": [3, 1, 2]}


@all_kinds
@pytest.mark.many_cases
async def test_a_skips_call_holds_up_its_own_log_only(cloud, db, follow, store, kind):
    picky, called, go = Picky(db, kind), asyncio.Event(), asyncio.Event()
    cloud.append("s", "odd")
    await follow(picky.app), await follow(picky.app)
    await skips(db, 1)

    async def hold(_):
        called.set()
        await go.wait()

    picky.mended = hold
    retrying = asyncio.create_task(outcomes(store))
    await called.wait()
    cloud.append("s")
    await db.stored(2)
    cloud.append("other")
    assert await db.effects(1) == {"other": [1]}
    go.set()
    assert await retrying == [("s", 1, "done")]
    assert await db.effects(3) == {"other": [1], "s": [1, 2]}


async def test_a_replay_waits_for_a_skips_call_and_undoes_it(cloud, db, follow, store):
    picky, called, go = Picky(db), asyncio.Event(), asyncio.Event()
    cloud.append("s", "odd")
    await follow(picky.app)
    await skips(db, 1)

    async def hold(_):
        called.set()
        await go.wait()

    async def forget(tx, scope):
        assert await tx.execute("DELETE FROM effects") == "DELETE 1"

    picky.mended = hold
    retrying = asyncio.create_task(outcomes(store))
    await called.wait()
    handler = picky.app.handlers["effects"]
    replay = asyncio.create_task(handlers.replay(store, handler, forget, Part(["s"])))
    await db.until_blocked()
    go.set()
    await asyncio.gather(replay, retrying)
    await db.drained()
    assert await db.effects() == {"s": [1]}


async def test_the_command_says_what_happened(cloud, db, follow, store, cli):
    picky = Picky(db, timeout=0.5)
    picky.app.handler("later", types="other", after="effects")(record)
    cloud.append("old", "odd", time=datetime.now(UTC) - timedelta(days=9))
    for log in ("fine", "raises", "slow"):
        cloud.append(log, "odd")
    await follow(picky.app)
    await skips(db, 4)
    await prune(store, timedelta(days=7))

    async def mended(event):
        if event.log_id == "raises":
            raise KeyError("no such plan")
        if event.log_id == "slow":
            await asyncio.Event().wait()

    picky.mended = mended
    result = await cli("retry", "effects", "--skipped")
    assert (result.status, "3 skips still open" in result.err) == (1, True)
    for phrase in (
        "1 skipped Event of effects: done.\n  Event 1 of fine\n",
        "Event 1 of raises: KeyError: 'no such plan'",
        'raise KeyError("no such plan")',
        "Event 1 of slow: CallTimedOut",
        "$ followd replay MODULE:APP later --log fine\n",
        "has pruned the Event.\n  Event 1 of old\n",
    ):
        assert phrase in result.out
    assert await db.value("SELECT count(*) FROM followd.cursors WHERE attempts > 0") == 0
    assert await db.effects() == {"fine": [1]}


async def test_a_request_stands_through_a_pause_and_a_stop(cloud, db, follow, store):
    picky = Picky(db)
    cloud.append("s", "odd")
    follower = await follow(picky.app)
    await skips(db, 1)
    picky.mended = fine
    await handlers.set_paused(store, "effects", True)
    assert "is paused" in (await retry_skipped(store, "effects", insist=refuse)).obstacle
    await follower.stop()
    await handlers.set_paused(store, "effects", False)
    assert "no running replica" in (await retry_skipped(store, "effects", insist=refuse)).obstacle
    assert await db.effects() == {}
    await follow(picky.app)
    assert await db.effects(1) == {"s": [1]}


async def test_a_replica_behind_a_pooler_finds_the_request(
    cloud, db, pooled, follow, store, monkeypatch
):
    monkeypatch.setattr(dispatcher, "_LOOK_FOR_SKIPS", 0.1)
    picky = Picky(db)
    cloud.append("s", "odd")
    await follow(picky.app, FOLLOWD_DATABASE_URL=pooled)
    await skips(db, 1)
    picky.mended = fine
    assert await outcomes(store) == [("s", 1, "done")]
    assert await db.effects() == {"s": [1]}


async def test_a_skip_from_before_a_replay_by_the_first_release(cloud, db, follow, store, cli):
    picky = Picky(db)
    cloud.append("s", "odd")
    await follow(picky.app)
    await skips(db, 1)
    picky.mended = fine
    # That release replayed the handler, which skipped the Event a second time.
    await db.execute(
        "UPDATE followd.omissions SET at = '2020-01-01';"
        " UPDATE followd.handlers SET generation = 1;"
        " INSERT INTO followd.omissions TABLE followd.omissions"
    )
    refused = await cli("retry", "effects", "--skipped")
    assert (refused.status, "may have replayed" in refused.err) == (1, True)
    assert await db.effects() == {}
    assert (await cli("retry", "effects", "--skipped", "--yes")).status == 0
    assert await outcomes(store) == []
    assert await db.effects() == {"s": [1]}


@pytest.fixture
def project(tmp_path):
    (tmp_path / "handlers.py").write_text(APP)
    return tmp_path


@pytest.mark.parametrize("kind", ["handler", "listener"])
@pytest.mark.long
async def test_a_kill_in_the_call_leaves_it_to_an_outranked_replica(
    cloud, db, launch, store, project, kind
):
    cloud.append("s")
    holding = await launch("handlers:app", HOLD=1, VERSION=1, KIND=kind)
    await skips(db, 1)
    await (await launch("handlers:app", KIND=kind)).logs.seen("handler_idle", state="outranked")
    (project / "mended").touch()
    retrying = asyncio.create_task(outcomes(store))
    await holding.logs.seen("holding")
    await holding.kill()
    assert await retrying == [("s", 1, "done")]
    assert await db.effects() == ({"s": [1]} if kind == "handler" else {})


@pytest.mark.long
async def test_deadly_events_start_no_crash_loop(cloud, db, launch, store, project):
    for log in ("deadly-1", "deadly-2", "deadly-3"):
        cloud.append(log)
    replica = await launch("handlers:app")
    await skips(db, 3)
    (project / "mended").touch()
    await outcomes(store)
    for _ in range(2):
        assert await replica.exited() == 1
        replica = await launch("handlers:app")
    await db.until("SELECT every(retry_asked_at IS NULL) FROM followd.omissions")
    tries = await db.rows("SELECT latest_try ->> 'outcome' FROM followd.omissions ORDER BY 1")
    assert tries == [("died",), ("withdrawn",), ("withdrawn",)]
    cloud.append("fine")
    assert await db.effects(1) == {"fine": [1]}
