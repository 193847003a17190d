"""`delay` and `quiet_for` raise no alarm while followd cannot know that a log is silent."""

import asyncio
import signal

import pytest

from followd import App, FollowdError, Installation
from followd.admin.waiting import until_caught_up
from followd.ingest.proof import fingerprint
from followd.sources.wardrik import agent_group, discovery
from followd.store import waits
from followd.store.installations import InstallationRecord
from followd.store.summary import read_summary
from followd.testing import Limits
from tests.store.test_clock import step_clock
from tests.support.database import PATIENCE
from tests.support.silence import HOUR, OVERDUE, PARKED, ago, due_in, recording
from tests.support.silence import hurried as hurried

pytestmark = pytest.mark.usefixtures("hurried")
STARTED = "wamp.run.started"
TIMED = {"late": {"delay": HOUR, "types": STARTED}, "quiet": {"quiet_for": HOUR, "types": STARTED}}
QUIET_AGENTS = {"quiet": {"quiet_for": HOUR, "types": "*.run.started"}}
EFFECTS = "SELECT handler, log_id FROM effects ORDER BY 1, 2"
ALL_KNOWN = [("late", "silent"), ("late", "spoke"), ("quiet", "silent")]


@pytest.fixture
def limits():
    return Limits.unlimited(notice_interval=0.01, keep_alive=0.05)


async def fall_due(db):
    """Have the hour of each waiting Event end just now, as if it had been stored that long ago."""
    await db.execute(
        "BEGIN; UPDATE followd.pages SET stored_at = now() - interval '1h';"
        " UPDATE followd.work SET look_at = now(), waits_until = now() WHERE look_at IS NOT NULL;"
        " COMMIT"
    )


async def two_waiting_logs(cloud, db):
    for log_id in ("silent", "spoke"):
        cloud.append(log_id, STARTED)
    await db.until(PARKED, 4)


@pytest.mark.parametrize("fault", ["outage", "mute stream", "dead token", "malformed notice"])
@pytest.mark.many_cases
async def test_no_alarm_while_the_source_is_not_heard(cloud, db, store, follow, fault, monkeypatch):
    await follow(recording(**TIMED))
    await two_waiting_logs(cloud, db)
    token = cloud.token
    match fault:
        case "outage":
            cloud.faults.fail(10**6, route="notices")
            cloud.faults.cut_streams()
        case "mute stream":
            cloud.faults.silence_streams()
        case "dead token":
            cloud.revoke()
        case "malformed notice":  # The sweep that follows never ends.
            monkeypatch.setattr("followd.sources.wamp.reannouncement.MARGIN", 3600)
            cloud.faults.send_on_notice_streams(b"data: {\n\n")
    await fall_due(db)
    cloud.append("spoke", time=ago(minutes=90), notice=fault != "malformed notice")
    await db.until(
        "SELECT count(*) >= 2 FROM followd.work WHERE waits_until < now() - interval '0.7s'"
    )
    assert await db.rows(EFFECTS) == []
    lags = {each.name: each.live.lag_seconds for each in (await read_summary(store)).handlers}
    assert 0.7 <= lags["quiet"] < 600

    monkeypatch.setattr("followd.sources.wamp.reannouncement.MARGIN", 0.1)
    cloud.token = token
    cloud.faults.clear()
    cloud.faults.cut_streams()
    await db.drained()
    assert await db.rows(EFFECTS) == ALL_KNOWN


async def test_no_alarm_for_a_log_that_is_behind_or_set_aside(cloud, brisk, db, store, follow):
    await follow(recording(**TIMED))
    await two_waiting_logs(cloud, db)
    cloud.faults.hide("spoke", 2)
    for _ in range(2):
        cloud.append("spoke", time=ago(minutes=30))
    await db.trouble("spoke")
    await fall_due(db)
    await db.until("SELECT count(*) = 2 FROM effects")
    await db.until(OVERDUE, 2)
    assert await db.rows(EFFECTS) == [("late", "silent"), ("quiet", "silent")]
    with pytest.raises(FollowdError, match="overdue Events in 1 log that followd has set aside"):
        await until_caught_up(store, "quiet", 0.1)
    cloud.faults.restore("spoke")
    await db.execute(
        "UPDATE followd.logs SET retry_at = now(); UPDATE followd.leases SET nudges = 1"
    )
    await db.drained()
    assert await db.rows(EFFECTS) == ALL_KNOWN


async def test_no_alarm_after_a_restart_until_the_re_announcement_is_over(
    cloud, db, follow, monkeypatch
):
    first = await follow(recording(**TIMED))
    await two_waiting_logs(cloud, db)
    await db.until("SELECT swept_at FROM followd.installations")
    await first.stop()
    await fall_due(db)
    cloud.append("spoke", time=ago(minutes=30))
    monkeypatch.setattr("followd.sources.wamp.reannouncement.MARGIN", 3600)
    await follow(recording(**TIMED))
    await db.stored(3)
    await db.until(
        "SELECT count(*) >= 2 FROM followd.work WHERE waits_until < now() - interval '1s'"
    )
    assert await db.rows(EFFECTS) == []
    monkeypatch.setattr("followd.sources.wamp.reannouncement.MARGIN", 0)
    await db.drained()
    assert await db.rows(EFFECTS) == ALL_KNOWN


@pytest.mark.parametrize("limits", [Limits.unlimited(keep_alive=0.05, look_back=0)])
async def test_a_stream_with_nothing_to_re_announce_counts_too(cloud, db, follow):
    first = await follow(recording(**TIMED))
    await two_waiting_logs(cloud, db)
    await db.until("SELECT swept_at FROM followd.installations")
    await first.stop()
    await db.execute("UPDATE followd.installations SET watermark = '9999999999999'")
    await fall_due(db)
    await follow(recording(**TIMED))
    await db.drained()
    assert len(await db.rows(EFFECTS)) == 4


async def two_waiting_agents(wardrik, db):
    for agent in ("silent", "spoke"):
        wardrik.append(agent, "wardrik.run.started")
    await db.until(PARKED, 2)


async def test_no_alarm_while_wardrik_is_down(wardrik, brisk, db, follow):
    await follow(recording(**QUIET_AGENTS))
    await two_waiting_agents(wardrik, db)
    wardrik.faults.fail(10**6)
    wardrik.faults.cut_streams()
    await fall_due(db)
    wardrik.append("spoke", time=ago(minutes=30))
    await db.until(OVERDUE, 2)
    wardrik.faults.clear()
    await db.drained()
    assert await db.rows(EFFECTS) == [("quiet", "agents/silent")]


async def test_no_alarm_for_an_agent_that_its_stream_has_begun_to_leave_out(
    wardrik, brisk, db, follow, monkeypatch
):
    wardrik.keepalive = 0.05
    monkeypatch.setattr(agent_group, "_POLL", 2)
    await follow(recording(**QUIET_AGENTS))
    await two_waiting_agents(wardrik, db)
    await db.until("SELECT swept_at < now() - interval '0.3s' FROM followd.installations")
    wardrik.forbid("spoke")
    wardrik.append("spoke", time=ago(minutes=30))
    await fall_due(db)
    await db.trouble("agents/spoke")
    await db.until("SELECT true FROM effects WHERE log_id = 'agents/silent'")
    assert await db.rows(EFFECTS) == [("quiet", "agents/silent")]


async def test_no_alarm_for_an_agent_that_was_forbidden_while_nothing_ran(
    wardrik, brisk, db, follow, monkeypatch
):
    first = await follow(recording(**QUIET_AGENTS))
    await two_waiting_agents(wardrik, db)
    await db.until("SELECT swept_at FROM followd.installations")
    await first.stop()
    wardrik.forbid("spoke")
    wardrik.append("spoke", time=ago(minutes=30))
    await fall_due(db)
    listing = discovery.Discovery._listing

    async def slow_listing(self):
        await asyncio.sleep(1)
        async for log in listing(self):
            yield log

    monkeypatch.setattr(discovery.Discovery, "_listing", slow_listing)
    await follow(recording(**QUIET_AGENTS))
    await db.trouble("agents/spoke")
    await db.until("SELECT true FROM effects WHERE log_id = 'agents/silent'")
    assert await db.rows(EFFECTS) == [("quiet", "agents/silent")]


@pytest.mark.long
async def test_no_alarm_from_a_keep_alive_that_waited_for_a_frozen_replica(cloud, db, launch):
    replica = await launch("tests.support.silence:app")
    cloud.append("spoke")
    await db.until(PARKED, 2)
    await db.until("SELECT swept_at FROM followd.installations")
    replica.send(signal.SIGSTOP)
    await asyncio.sleep(0.2)  # A few keep-alives reach its socket.
    cloud.faults.silence_streams()
    cloud.append("spoke", time=ago(minutes=30))
    await fall_due(db)
    await db.until("SELECT bool_or(waits_until < now() - interval '1.2s') FROM followd.work")
    replica.send(signal.SIGCONT)
    await db.until(
        "SELECT bool_or(waits_until < now() - interval '2.7s') OR EXISTS (TABLE effects)"
        " FROM followd.work"
    )
    assert await db.rows(EFFECTS) == []


@pytest.fixture
def listed(cloud, env, monkeypatch):
    monkeypatch.setattr("followd.ingest.source_ingest._LIST_INTERVAL", 0.05)
    env["WAMP_TOKEN"] = None
    return [Installation(name, token=cloud.installation(name).token) for name in ("acme", "other")]


def listing(listed):
    async def installations():
        if None in listed:
            raise OSError
        return listed

    return recording(App(installations=installations), **TIMED)


@pytest.mark.long
async def test_leaving_the_list_releases_a_delay_and_never_a_silence(
    cloud, listed, db, store, follow
):
    first = await follow(listing(listed))
    cloud.installation("acme").append("s", STARTED)
    await db.until(PARKED, 2)
    await first.stop()
    await fall_due(db)
    acme, listed[0] = listed[0], None
    await follow(listing(listed))
    await db.until(
        "SELECT count(*) = 2 FROM followd.work WHERE waits_until < now() - interval '1s'"
    )
    assert await db.rows(EFFECTS) == []  # A list that cannot be read has lost nobody.

    del listed[0]
    await until_caught_up(store, "late", PATIENCE)
    await until_caught_up(store, "quiet", PATIENCE)
    assert await db.rows(EFFECTS) == [("late", "s")]
    listed.append(acme)
    await db.drained()
    assert await db.rows(EFFECTS) == [("late", "s"), ("quiet", "s")]


async def test_a_replaced_installation_releases_a_delay_and_never_a_silence(
    cloud, listed, db, store, follow
):
    first = await follow(listing(listed))
    acme, successor = cloud.installation("acme"), cloud.installation("successor")
    acme.append("s", STARTED)
    await db.until(PARKED, 2)
    await first.stop()
    acme.append("s", time=ago(minutes=30))  # It is not silent, but followd will never hear of it.
    await InstallationRecord(store, "wamp", "acme").accept(
        cloud.url, fingerprint(cloud.url, successor.token), []
    )
    listed[0] = Installation("acme", token=successor.token)
    successor.append("new")
    await fall_due(db)
    await follow(listing(listed))
    await until_caught_up(store, "late", PATIENCE)
    await until_caught_up(store, "quiet", PATIENCE)
    assert await db.rows(EFFECTS) == [("late", "s")]


@pytest.mark.long
async def test_wait_names_a_stalled_installation_and_can_leave_it_out(
    cloud, listed, db, store, follow
):
    await follow(listing(listed))
    cloud.installation("acme").append("s", STARTED)
    await db.until(PARKED, 2)
    cloud.installation("acme").revoke()
    await fall_due(db)
    told = asyncio.Queue()
    waiting = asyncio.create_task(until_caught_up(store, "late", None, on_obstacle=told.put_nowait))
    assert "installation acme is stalled" in await asyncio.wait_for(told.get(), PATIENCE)
    await until_caught_up(store, "late", PATIENCE, installation="other")
    with pytest.raises(FollowdError, match="did you mean"):
        await until_caught_up(store, "late", PATIENCE, installation="acne")
    assert not waiting.done()
    waiting.cancel()
    await asyncio.wait([waiting])


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.many_cases
async def test_keep_alives_cause_no_write(cloud, db, follow, monkeypatch, timed):
    told, unpark_known = [], waits.unpark_known

    async def counting(*args):
        told.append(await unpark_known(*args))
        return told[-1]

    monkeypatch.setattr(waits, "unpark_known", counting)
    await follow(recording(**TIMED) if timed else recording(effects={}))
    cloud.append("s", STARTED)
    await db.until("SELECT swept_at < now() - interval '0.5s' FROM followd.installations")
    await db.until(lambda: len(told) > 3 or not timed)
    assert bool(told) == timed
    assert await db.value("SELECT known_until FROM followd.installations") is None


async def test_each_alarm_comes_once_through_kills_of_two_replicas(cloud, db, launch):
    replicas = [await launch("tests.support.silence:app") for _ in range(2)]
    await asyncio.gather(*(replica.url() for replica in replicas))
    names = [f"s{n}" for n in range(60)]
    for n, name in enumerate(names):
        for before in (0.5, 0):  # The second ends the first's silence.
            cloud.append(name, time=due_in(1 + n / 20 - before))
    for turn, count in enumerate((10, 50, 90)):
        await db.until("SELECT count(*) >= $1 FROM effects", count)
        await replicas[turn % 2].kill()
        replicas[turn % 2] = await launch("tests.support.silence:app")
    await db.drained()
    assert await db.effects(handler="late") == {name: [1, 2] for name in names}
    assert await db.effects(handler="quiet") == {name: [2] for name in names}


async def test_a_clock_that_was_behind_and_steps_forward_raises_no_alarm(
    cloud, db, follow, monkeypatch
):
    monkeypatch.setattr("followd.runtime.heartbeat._INTERVAL", 1)
    await follow(recording(**TIMED))
    await two_waiting_logs(cloud, db)
    await db.until("SELECT swept_at FROM followd.installations")
    # Between two heartbeats, so that the first to see the step is the timekeeper.
    await db.until("SELECT now() - beat_at BETWEEN '0.2s' AND '0.6s' FROM followd.replicas")
    await step_clock(db, 2 * HOUR)
    await db.until(
        "SELECT count(*) = 4 OR EXISTS (TABLE effects) FROM followd.work"
        " WHERE waits_until > now() + interval '50min'"
    )
    assert await db.rows(EFFECTS) == []


async def test_waiting_work_follows_its_installation_to_a_new_name(cloud, listed, db, follow, cli):
    await follow(listing(listed))
    cloud.installation("acme").append("s", STARTED)
    await db.until(PARKED, 2)
    acme = listed.pop(0)
    await db.until("SELECT count(*) = 1 FROM followd.leases")
    assert (await cli("rename-installation", "acme", "zenith")).status == 0
    listed.append(Installation("zenith", token=acme.token))
    await db.until("SELECT count(*) = 2 FROM followd.work WHERE waits_in = 'wamp zenith'")
    await fall_due(db)
    await db.drained()
    assert await db.rows(EFFECTS) == [("late", "s"), ("quiet", "s")]
