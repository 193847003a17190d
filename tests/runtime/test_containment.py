"""User code that blocks or dies hurts only its own log."""

import asyncio
import json
import re
import signal
import sys
import time
from collections import defaultdict
from contextlib import asynccontextmanager

import pytest

from followd import App
from tests.support import processes
from tests.support.database import poll, upto

APP = "tests.support.harmful_app:app"
KINDS = ["handler", "batch_handler", "listener"]
LOGS = ["a", "bad", "c"]
LENGTH, HARMFUL = 12, 7
NO_WORK_BUT_THE_FAILING = """
SELECT NOT EXISTS (
    SELECT FROM followd.work JOIN followd.cursors USING (log, handler)
    WHERE (retry_at > now()) IS NOT TRUE)
"""


class Scene:
    """Three Sessions, one of which has a harmful Event, and replicas that are restarted."""

    def __init__(self, cloud, db, launch, follow, folder):
        self.cloud, self.db, self._launch, self._follow = cloud, db, launch, follow
        self._folder = folder
        self.replicas, self.deaths = [], 0

    async def store(self, harm, seconds=None):
        for sequence in upto(LENGTH):
            for log in LOGS:
                harmful = (log, sequence) == ("bad", HARMFUL)
                self.cloud.append(log, data={"harm": harm, "seconds": seconds} if harmful else {})
        follower = await self._follow(App())
        await self.db.stored(LENGTH * len(LOGS))
        await self.db.drained()
        await follower.stop()

    @asynccontextmanager
    async def running(self, kind, count=1, options=None, **settings):
        async def keep_one_running():
            while True:
                replica = await self._launch(
                    APP, KIND=kind, OPTIONS=json.dumps(options or {}), **settings
                )
                self.replicas.append(replica)
                await replica.process.wait()
                self.deaths += 1

        self.kind = kind
        tasks = [asyncio.create_task(keep_one_running()) for _ in range(count)]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()

    def lines(self, name):
        file = self._folder / name
        return file.read_text().splitlines() if file.exists() else []

    def logged(self, event):
        return [entry for replica in self.replicas for entry in replica.logs.named(event)]

    async def handled(self):
        """What `harmed` has done. A listener's repeats are left out."""
        if self.kind != "listener":
            return await self.db.effects(handler="harmed")
        by_log = defaultdict(list)
        for log, sequence in map(str.split, dict.fromkeys(self.lines("heard"))):
            by_log[log].append(int(sequence))
        return dict(by_log)

    async def only_the_harmful_event_fails(self):
        """Returns its error, once it waits for long and all else is done."""
        await self.db.until(
            "SELECT true FROM followd.cursors WHERE retry_at > now() + interval '20 min'",
            patience=90,
        )
        await self.db.until(NO_WORK_BUT_THE_FAILING)
        whole = {log: upto(LENGTH) for log in LOGS}
        assert await self.handled() == whole | {"bad": upto(HARMFUL - 1)}
        assert await self.db.effects(handler="bystander") == whole
        sequence, error = await self.db.failure("bad")
        assert sequence == HARMFUL
        await poll(lambda: self.logged("handler_failed"))
        assert [entry["log_id"] for entry in self.logged("handler_failed")] == ["bad"]
        assert await self.db.value("SELECT count(*) FROM followd.omissions") == 0
        return error


@pytest.fixture
def scene(cloud, db, launch, follow, tmp_path):
    return Scene(cloud, db, launch, follow, tmp_path)


@pytest.mark.parametrize(
    ("kind", "harm", "replicas"),
    [
        ("handler", "segfault", 1),
        ("handler", "out_of_memory", 2),
        ("handler", "exit_at_once", 3),
        ("batch_handler", "segfault", 2),
        ("batch_handler", "out_of_memory", 1),
        ("batch_handler", "exit_at_once", 1),
        ("listener", "segfault", 1),
        ("listener", "out_of_memory", 1),
        ("listener", "exit_at_once", 2),
    ],
)
@pytest.mark.many_cases
async def test_an_event_that_kills_the_process_fails_and_can_be_skipped(
    scene, db, cli, kind, harm, replicas
):
    await scene.store(harm)
    async with scene.running(kind, replicas):
        assert "the process died twice" in await scene.only_the_harmful_event_fails()
        assert scene.deaths <= replicas + 3
        assert (await cli("skip", "harmed", "bad")).status == 0
        await db.drained()
    assert (await scene.handled())["bad"] == [n for n in upto(LENGTH) if n != HARMFUL]
    await db.until("SELECT NOT EXISTS (SELECT FROM followd.suspects)")


@pytest.mark.long
async def test_a_crash_that_comes_late_in_the_call(scene):
    await scene.store("exit_later", 1.5)
    async with scene.running("handler"):
        await scene.only_the_harmful_event_fails()
    assert scene.deaths <= 4


@pytest.mark.long
async def test_a_crash_behind_a_pooler_is_counted_before_the_lease_ends(scene, pooled):
    await scene.store("segfault")
    async with scene.running("handler", FOLLOWD_DATABASE_URL=pooled, FOLLOWD_LEASE="3s"):
        await scene.only_the_harmful_event_fails()
    assert scene.deaths <= 4


@pytest.mark.long
async def test_a_retry_costs_one_death_and_a_higher_version_tries_at_once(scene, db, cli, launch):
    await scene.store("exit_at_once")
    async with scene.running("handler"):
        await scene.only_the_harmful_event_fails()
        await db.until("SELECT deaths = 1 FROM followd.suspects WHERE fatal = $1", HARMFUL)
        deaths = scene.deaths
        await cli("retry", "harmed")
        await db.failure("bad", attempts=2)
        assert scene.deaths == deaths + 1
    await launch(APP, OPTIONS='{"version": 1}', MENDED="yes")
    await db.drained()
    assert await scene.handled() == {log: upto(LENGTH) for log in LOGS}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.long
async def test_kills_during_a_slow_call_blame_nobody(scene, db, kind):
    """The third kill finds the call with a note of its own, and only a fourth would convict it."""
    await scene.store("slow_call", 1.5)
    async with scene.running(kind):
        for kills in upto(3):
            await poll(lambda kills=kills: len(scene.lines("harm")) >= kills)
            scene.replicas[-1].send(signal.SIGKILL)
        await db.drained()
    assert await scene.handled() == {log: upto(LENGTH) for log in LOGS}
    assert scene.logged("handler_failed") == []
    await db.until("SELECT NOT EXISTS (SELECT FROM followd.suspects)")


async def test_a_clean_stop_is_no_death_and_new_work_needs_no_note(scene, cloud, db, launch):
    await db.execute("ALTER TABLE followd.suspects ADD CHECK (false)")
    await scene.store("slow_call", 0)
    first = await launch(APP)
    await db.effects(LENGTH * len(LOGS), "harmed")
    assert await db.value("SELECT count(*) FROM followd.deaths") == 0
    await db.drained()
    await first.kill()
    await (await launch(APP)).logs.seen("replica_evicted")
    cloud.append("new")
    assert (await db.effects(LENGTH * len(LOGS) + 1, "harmed"))["new"] == [1]


@pytest.mark.parametrize(("kind", "replicas"), [*((kind, 2) for kind in KINDS), ("handler", 1)])
@pytest.mark.long
async def test_a_call_that_blocks_for_longer_than_the_lease_is_made_once(
    scene, cloud, db, kind, replicas
):
    await scene.store("blocking_call", 5)
    async with scene.running(kind, replicas, FOLLOWD_LEASE="2s"):
        await db.effects(1, "bystander")
        await db.drained()
    assert await scene.handled() == {log: upto(LENGTH) for log in LOGS}
    assert (scene.lines("harm"), scene.deaths) == ([f"bad {HARMFUL}"], 0)
    (blocked,) = [each for each in scene.logged("event_loop_blocked") if each.get("handler")]
    assert blocked["handler"] == "harmed"
    assert re.fullmatch(rf"harms.py:\d+ in blocking_call < .* in {kind}", blocked["at"])
    for entry in ("replica_evicted", "database_unavailable", "handler_slow", "handler_failed"):
        assert scene.logged(entry) == []


@pytest.mark.long
async def test_a_call_that_keeps_the_gil_for_longer_than_the_lease_gets_through(scene, db):
    await scene.store("blocking_with_the_gil", 3)
    async with scene.running("handler", 2, FOLLOWD_LEASE="1s"):
        await db.effects(LENGTH * len(LOGS), "harmed")
    assert await scene.handled() == {log: upto(LENGTH) for log in LOGS}
    assert (scene.logged("handler_failed"), scene.deaths) == ([], 0)


@pytest.mark.long
async def test_a_blocked_leader_hands_ingest_over_and_status_names_it(cloud, db, launch, cli):
    blocked = await launch(APP)
    await blocked.logs.seen("source_connected")
    cloud.append("bad", data={"harm": "blocking_call", "seconds": 25})
    await blocked.logs.seen("event_loop_blocked", log_id="bad", sequence=1)
    await db.until("SELECT true FROM followd.replicas WHERE blocked_by IS NOT NULL")
    status = (await cli("status")).out
    assert status.startswith("Needs attention")
    assert "harmed at harms.py" in status
    await launch(APP)
    cloud.append("other")
    assert await db.effects(1, "harmed") == {"other": [1]}


@pytest.mark.long
async def test_blocked_time_counts_against_no_other_call(cloud, db, follow, logs):
    app, waiting, blocked = App(), asyncio.Event(), asyncio.Event()

    @app.handler("patient", timeout=1)
    async def patient(event, tx):
        waiting.set()
        await blocked.wait()
        await asyncio.sleep(0.05)

    @app.listener("blocks")
    async def blocks(event):
        await waiting.wait()
        blocked.set()
        time.sleep(2.5)  # noqa: ASYNC251

    await follow(app)
    cloud.append("s")
    await db.stored(1)
    await db.drained()
    assert logs.named("handler_failed") == []


@pytest.mark.parametrize(("kind", "replicas"), [("handler", 2), *((kind, 1) for kind in KINDS[1:])])
@pytest.mark.long
async def test_an_endless_loop_fails_its_event_at_the_timeout(scene, db, kind, replicas):
    await scene.store("endless_loop")
    async with scene.running(kind, replicas, {"timeout": 2}):
        error = await scene.only_the_harmful_event_fails()
    assert "blocked the event loop" in error
    assert "in endless_loop" in error
    assert scene.deaths == (2 if kind == "batch_handler" else 1)


@pytest.mark.long
async def test_an_endless_loop_is_on_record_before_the_process_ends(cloud, db, launch):
    cloud.append("bad", data={"harm": "endless_loop"})
    replica = await launch(APP, OPTIONS='{"timeout": 1}')
    assert await replica.exited() == 1
    assert replica.logs.named("event_loop_stuck", handler="harmed", log_id="bad", sequence=1)
    sequence, error = await db.failure("bad")
    assert (sequence, "blocked the event loop" in error) == (1, True)


async def test_a_stuck_process_ends_although_postgres_refuses_the_record(cloud, db, launch):
    await db.execute("ALTER TABLE followd.suspects ADD CHECK (false)")
    cloud.append("bad", data={"harm": "blocking_call", "seconds": 3600})
    replica = await launch(APP, OPTIONS='{"timeout": 1}')
    assert await replica.exited() == 1
    assert replica.logs.named("event_loop_stuck", handler="harmed")


@pytest.mark.long
async def test_a_call_that_keeps_blocking_times_out_in_a_process_that_lives(scene, db):
    await scene.store("blocking_again_and_again", 0.9)
    async with scene.running("handler", 1, {"timeout": 2}):
        sequence, error = await db.failure("bad")
    assert (sequence, "`timeout` of 2 s" in error, scene.deaths) == (HARMFUL, True, 0)


@pytest.mark.parametrize("harm", ["endless_loop_in_a_task", "runaway_regex"])
@pytest.mark.long
async def test_a_block_that_the_watchdog_cannot_place_is_found_like_a_crash(scene, harm):
    await scene.store(harm)
    async with scene.running("listener", 1, {"timeout": 1}):
        assert "the process died twice" in await scene.only_the_harmful_event_fails()
    assert scene.deaths <= 4


@pytest.mark.long
async def test_in_the_users_own_program_the_process_is_not_ended(scene, env, tmp_path):
    await scene.store("endless_loop")
    options = {"timeout": 2}
    stuck = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "tests.support.harmful_app"),
        env=processes.environment(env | {"OPTIONS": json.dumps(options)}),
        cwd=tmp_path,
    )
    try:
        await poll(lambda: scene.lines("harm"))
        async with scene.running("handler", 1, options):
            assert "blocked the event loop" in await scene.only_the_harmful_event_fails()
        assert (stuck.returncode, scene.deaths, len(scene.lines("harm"))) == (None, 0, 1)
    finally:
        stuck.kill()
        await stuck.wait()
