"""Each wake-up arrives by itself. Elsewhere a periodic look would make up for one that is lost."""

import asyncio

import pytest

from followd import App, RetryAfter
from tests.support.database import PATIENCE, record, upto
from tests.support.replicas import ENDLESS_LEASE

AT_REST = """
SELECT bool_and(state <> 'active' AND state_change < clock_timestamp() - interval '200ms')
FROM pg_stat_activity
WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()
"""


@pytest.fixture(autouse=True)
def _no_periodic_looks(monkeypatch):
    monkeypatch.setattr("followd.runtime.heartbeat._INTERVAL", 3600)
    monkeypatch.setattr("followd.client.subscriptions._POLL", 3600)
    monkeypatch.setattr("followd.ingest.source_ingest._LOAD_INTERVAL", 3600)


@pytest.fixture
def env(env, cloud):
    """A short lease would bring the heartbeat back."""
    return env | {"FOLLOWD_LEASE": ENDLESS_LEASE}


@pytest.fixture
def lead(follow, logs, db):
    async def start(app, **settings):
        follower = await follow(app, **settings)
        await logs.seen("source_connected")
        await at_rest(db)
        return follower

    return start


async def at_rest(db):
    """Wait until followd has stopped querying, since a look under way could find the next work."""
    await db.until(AT_REST)


class Held:
    """An app whose handler waits for `release` before it records an Event."""

    def __init__(self, **options):
        self.app = App()
        self.release = asyncio.Event()
        self._called = asyncio.Event()
        self.app.handler("effects", timeout=600, **options)(self._handle)

    async def called(self):
        await asyncio.wait_for(self._called.wait(), PATIENCE)

    async def _handle(self, event, tx):
        self._called.set()
        await self.release.wait()
        await record(event, tx)


def recording(name="effects", app=None, **options):
    app = app or App()

    @app.handler(name, **options)
    async def handle(event, tx):
        await record(event, tx, name)

    return app


def failing_once(retry_after):
    app, failures = App(), [RetryAfter(retry_after)]

    @app.handler("effects")
    async def handle(event, tx):
        if failures:
            raise failures.pop()
        await record(event, tx)

    return app


async def test_the_periodic_looks_are_out_of_the_way(cloud, db, lead, app):
    """Were a new one added, the other tests here would pass whatever wake-up is lost."""
    await lead(app)
    await db.until(AT_REST.replace("200ms", "2500ms"))


async def test_ingest_wakes_its_own_replica(cloud, db, lead, app):
    await lead(app)
    cloud.append("s")
    assert await db.effects(1) == {"s": [1]}


async def test_ingest_wakes_another_replica(cloud, db, lead, follow, app):
    await lead(App())
    await follow(app)
    await at_rest(db)
    cloud.append("s")
    assert await db.effects(1) == {"s": [1]}


async def test_a_handler_goes_on_to_what_its_claim_left(cloud, db, lead):
    held = Held(concurrency=1, max_events=1)
    await lead(held.app)
    for _ in range(4):
        cloud.append("s")
    await db.stored(4)
    await at_rest(db)
    held.release.set()
    assert await db.effects(4) == {"s": upto(4)}


async def test_a_handler_goes_on_to_what_came_during_its_call(cloud, db, lead):
    held = Held()
    await lead(held.app)
    cloud.append("s")
    await held.called()
    cloud.append("s")
    await db.stored(2)
    await at_rest(db)
    held.release.set()
    assert await db.effects(2) == {"s": [1, 2]}


@pytest.mark.parametrize("upstream", ["effects", "between"])
@pytest.mark.many_cases
async def test_a_commit_wakes_the_handlers_downstream(cloud, db, lead, upstream):
    held = Held()
    recording("between", held.app, after="effects", types="never")
    await lead(recording("last", held.app, after=upstream))
    cloud.append("s")
    await held.called()
    await at_rest(db)
    held.release.set()
    assert await db.effects(1, "last") == {"s": [1]}


async def test_a_timer_brings_a_retry(cloud, db, lead):
    await lead(failing_once(retry_after=1))
    cloud.append("s")
    assert await db.effects(1) == {"s": [1]}


async def test_leaving_an_event_wakes_the_deployment_that_wants_it(cloud, db, lead, follow):
    held = Held(types="a")
    await lead(held.app)
    await follow(recording(types="b"))
    await at_rest(db)
    cloud.append("s", "a")
    await held.called()
    cloud.append("s", "b")
    await db.stored(2)
    await at_rest(db)
    held.release.set()
    assert await db.effects(2) == {"s": [1, 2]}


async def test_a_replica_that_begins_to_stop_passes_on_its_lease(cloud, db, lead, follow, app):
    held = Held()
    first = await lead(held.app, FOLLOWD_SHUTDOWN_TIMEOUT="60s")
    cloud.append("held")
    await held.called()
    await follow(app)
    await at_rest(db)
    first.task.cancel()
    cloud.append("s")
    assert await db.effects(1) == {"s": [1]}
    held.release.set()
    assert await db.effects(2) == {"held": [1], "s": [1]}


async def test_a_replica_that_has_stopped_passes_on_its_work(cloud, db, lead, follow):
    await lead(recording(version=1))
    held = Held(version=2)
    newer = await follow(held.app, FOLLOWD_SHUTDOWN_TIMEOUT="50ms")
    cloud.append("s")
    await held.called()
    await at_rest(db)
    await newer.stop()
    assert await db.effects(1) == {"s": [1]}


async def test_a_refused_replica_wakes_the_one_that_it_gives_the_lease(
    cloud, db, follow, app, logs, monkeypatch
):
    monkeypatch.setattr("followd.ingest.ingester._LOOK_AGAIN", 0.05)
    cloud.append("s")
    first = await follow(app)
    await db.effects(1)
    await first.stop()
    await follow(app, WAMP_TOKEN=cloud.installation("other").token)
    await logs.seen("installation_unproven")
    await follow(app)
    cloud.append("s")
    assert await db.effects(2) == {"s": [1, 2]}


async def test_a_lost_connection_wakes_the_heartbeat(cloud, db, lead, app, logs):
    await lead(app)
    await db.execute(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
        " WHERE datname = current_database() AND query ~ 'save_listings|leases'"
        " AND pid <> pg_backend_pid()"
    )
    await logs.seen("database_available")
    cloud.append("s")
    assert await db.effects(1) == {"s": [1]}


async def test_resume_wakes_the_handler(cloud, db, lead, app, cli):
    await lead(app)
    await cli("pause", "effects")
    cloud.append("s")
    await db.stored(1)
    await at_rest(db)
    await cli("resume", "effects")
    assert await db.effects(1) == {"s": [1]}


@pytest.mark.parametrize(("command", "handled"), [("retry", [1, 2]), ("skip", [2])])
@pytest.mark.many_cases
async def test_a_command_wakes_a_failing_handler(cloud, db, lead, cli, command, handled):
    await lead(failing_once(retry_after=3600))
    cloud.append("s")
    await db.failure("s")
    cloud.append("s")
    await db.stored(2)
    await at_rest(db)
    await cli(command, "effects", "s")
    assert await db.effects(len(handled)) == {"s": handled}


@pytest.mark.repeats_effects
async def test_replay_wakes_the_handler(cloud, db, lead, app, cli, tmp_path):
    (tmp_path / "handlers.py").write_text(
        "from followd import App\n"
        "from tests.support.database import record\n"
        "app = App()\n"
        "app.handler('effects')(record)\n"
    )
    await lead(app)
    cloud.append("s")
    await db.effects(1)
    await at_rest(db)
    await cli("replay", "handlers:app", "effects", "--keep-effects")
    assert await db.effects(2) == {"s": [1, 1]}


async def test_repair_wakes_the_leader(cloud, db, lead, app, cli):
    await lead(app)
    cloud.append("s", notice=False)
    assert (await cli("verify", "--repair")).status == 0
    assert await db.effects(1) == {"s": [1]}


async def test_accept_gap_wakes_the_leader(cloud, db, lead, app, cli, brisk):
    for _ in range(3):
        cloud.append("s")
    cloud.faults.hide("s", 2)
    await lead(app)
    await db.trouble("s")
    await at_rest(db)
    await cli("accept-gap", "s")
    assert await db.effects(2) == {"s": [1, 3]}


@pytest.mark.parametrize("command", ["erase", "accept-installation"])
@pytest.mark.many_cases
async def test_a_command_that_ends_some_ingest_brings_a_heartbeat(
    cloud, db, lead, app, cli, command
):
    cloud.append("s")
    await lead(app)
    await db.effects(1)
    await at_rest(db)
    before = await db.value("SELECT expires_at FROM followd.replicas")
    if command == "erase":
        result = await cli("erase", "s")
    else:
        other = cloud.installation("other")
        other.append("foreign")
        result = await cli(command, "default", "--yes", WAMP_TOKEN=other.token)
    assert result.status == 0, result
    await db.until("SELECT expires_at > $1 FROM followd.replicas", before)


async def test_a_client_that_asks_what_is_open_wakes_the_leader(cloud, db, lead, client):
    cloud.open_interaction("s", "question")
    await lead(App())
    await db.until("SELECT true FROM followd.interactions")
    await at_rest(db)
    assert await client.is_open("s", "question", timeout=PATIENCE)


async def test_a_stored_event_wakes_a_client(cloud, db, lead, client):
    await lead(App())
    reading = asyncio.ensure_future(anext(client.events("s")))
    await listening(db)
    cloud.append("s")
    assert (await asyncio.wait_for(reading, PATIENCE)).sequence == 1


async def test_the_end_of_a_run_wakes_a_client(cloud, db, lead, client):
    await lead(App())
    waiting = asyncio.create_task(client.wait_for_run("s", "r", timeout=PATIENCE))
    await listening(db)
    cloud.append("s", "wamp.run.completed", run_id="r")
    assert (await waiting).outcome == "completed"


async def listening(db):
    """Wait until the Client has subscribed and has made the look that follows from that."""
    await db.until(
        "SELECT true FROM pg_stat_activity WHERE datname = current_database()"
        " AND query LIKE 'LISTEN%runs%'"
    )
    await at_rest(db)
