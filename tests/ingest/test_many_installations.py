"""One deployment follows many installations, and none of them can harm another."""

import asyncio
import uuid
from collections import Counter
from functools import partial

import aiohttp
import asyncpg
import pytest

from followd import App, FollowdError, Installation, Settings
from followd.installation import Providers
from followd.sources.configured import open_sources
from followd.store.logs import Logs
from followd.testing import Limits
from followd.text import describe
from tests.support.database import PATIENCE, record, upto

LOADS = """
SELECT array_agg(count ORDER BY count) = $1
FROM (SELECT count(*) FROM followd.leases GROUP BY leader) loads
"""
CONNECTED = "SELECT count(*) = $1 FROM followd.listings WHERE connected"

pytestmark = pytest.mark.usefixtures("brisk_installations")


@pytest.fixture
def env(env, cloud):
    return env | {"WAMP_API": cloud.url, "WAMP_TOKEN": None}


@pytest.fixture
def listed():
    return []


@pytest.fixture
def enlist(cloud, listed):
    def add(name):
        listed.append(Installation(name, token=cloud.installation(name).token))
        return cloud.installation(name)

    return add


@pytest.fixture
def seen():
    return {}


@pytest.fixture
def app(listed, seen):
    async def installations():
        return listed

    app = App(installations=installations)

    @app.handler("effects")
    async def effects(event, tx):
        seen[event.log_id] = event.installation
        await record(event, tx)

    return app


async def metrics(follower):
    async with aiohttp.request("GET", f"{follower.url}/metrics") as response:
        return [line for line in (await response.text()).splitlines() if line.startswith("followd")]


async def test_customers_come_and_go(db, follow, app, enlist, listed, seen, status, client):
    acme = enlist("acme")
    acme.append("a", "wamp.run.completed", run_id="r")
    acme.open_interaction("a", "question")
    await follow(app)
    await db.effects(2)
    beta = enlist("beta")
    beta.append("b")
    assert await db.effects(3) == {"a": [1, 2], "b": [1]}
    assert seen == {"a": "acme", "b": "beta"}
    for view in ("events", "runs", "interactions"):
        assert (
            await db.until(f"SELECT installation FROM followd.{view} WHERE log_id = 'a'") == "acme"
        )
    assert (await anext(client.events("b"))).installation == "beta"
    assert (await client.wait_for_run("a", "r")).installation == "acme"

    gone = listed.pop(0)
    await acme.until(lambda: not acme.stats.open_streams)
    acme.append("a")
    await status("Caught up", "1 installation no longer listed")
    listed.append(gone)
    assert await db.effects(4) == {"a": upto(3), "b": [1]}


async def test_a_folder_of_tokens_as_kubernetes_mounts_it(cloud, db, follow, tmp_path, status):
    app, folder = App(), tmp_path / "tokens"
    app.handler("effects")(record)
    data = folder / "..2027_01_01"
    data.mkdir(parents=True)
    (folder / "..data").symlink_to(data.name)
    files = {
        "acme": f"\ufeff{cloud.installation('acme').token}\r\n".encode(),
        "empty": b"\n",
        "binary": b"\xff\xfe\x00",
        "two words": b"token",
    }
    for name in (*files, "dangling"):
        (folder / name).symlink_to(f"..data/{name}")
    for name, content in files.items():
        (data / name).write_bytes(content)
    cloud.installation("acme").append("a")
    await follow(app, WAMP_TOKEN_DIR=folder)
    assert await db.effects(1) == {"a": [1]}
    await status(
        "file empty gives an empty token",
        "file binary cannot be read (not UTF-8)",
        "file dangling cannot be read",
        "'two words' cannot be an installation's name",
        "4 installations (1 following, 3 stalled)",
    )
    (data / "empty").write_text(cloud.installation("empty").token)
    cloud.installation("empty").append("e")
    folder.rename(tmp_path / "away")
    await status("WAMP_TOKEN_DIR cannot be read", "the last list stays in force")
    (tmp_path / "away").rename(folder)
    assert await db.effects(2) == {"a": [1], "e": [1]}


async def test_bad_entries_are_named_and_stop_no_other(
    db, follow, app, enlist, listed, status, logs, monkeypatch
):
    async def raising():
        raise KeyError("the-secret-itself")

    monkeypatch.setattr("followd.sources.credentials._PROVIDER_TIMEOUT", 0.05)
    enlist("acme").append("a")
    listed += [
        Installation("acme", token="another"),
        Installation("", token="token"),
        Installation({"token": "token-in-a-row"}, token="token"),
        ("tuple", "token"),
        Installation("elsewhere", token="token", api="cloud.example"),
        Installation("raises", token=raising),
        Installation("hangs", token=asyncio.Event().wait),
        Installation("none", token=None),
        Installation("dead", token="a-revoked-token"),
    ]
    follower = await follow(app)
    assert await db.effects(1) == {"a": [1]}
    text = await status(
        "acme is listed twice",
        "'' cannot be",
        "a dict cannot be",
        "a tuple is not a followd.Installation",
        "the `api` of elsewhere must be a URL",
        "entry raises gave no token: KeyError",
        "entry hangs gave no token: no answer",
        "entry none must give the token alone",
        "wamp installation dead cannot be followed: HTTP 401",
    )
    assert 'followd_installations{source="wamp",state="stalled"} 4.0' in await metrics(follower)
    for secret in ("the-secret-itself", "a-revoked-token"):
        assert secret not in text + repr(logs) + repr(listed)
    assert "token-in-a-row" not in text + repr(logs)
    assert len(logs.named("installation_not_listed")) == 5


async def test_a_token_in_place_of_a_name_is_not_shown(db, follow, app, enlist, listed, logs):
    like_a_name, unlike_one = "tok_0123456789abcdefghijklmnop", "tok/0123456789abcdefghijklmnop=="
    listed += [Installation(like_a_name, token=like_a_name), Installation(unlike_one, token="acme")]
    enlist("good").append("a")
    await follow(app)
    await db.effects(1)
    assert "ghijklmnop" not in repr(logs)
    assert len(logs.named("installation_not_listed")) == 2


async def test_a_replica_masks_the_tokens_that_only_others_use(env):
    token = f"never-used-{uuid.uuid4()}"

    async def installations():
        return [Installation("acme", token=f"{token}\n")]

    settings = Settings(wamp_api=env["WAMP_API"])
    async with open_sources(settings, Providers(installations=installations)):
        assert describe(OSError(f"Bearer {token} refused")) == "OSError: Bearer *** refused"


async def test_a_list_that_was_never_read_has_no_last_one(follow, logs):
    async def installations():
        raise OSError

    await follow(App(installations=installations))
    assert "last list" not in (await logs.seen("installation_not_listed"))["error"]


@pytest.mark.parametrize("fault", ["raises", "hangs", "too long", "none"])
@pytest.mark.many_cases
async def test_a_list_that_cannot_be_read_leaves_the_last(
    cloud, db, follow, logs, monkeypatch, fault
):
    acme, broken = cloud.installation("acme"), asyncio.Event()

    async def installations():
        if not broken.is_set():
            return [Installation("acme", token=acme.token)]
        if fault == "raises":
            raise FollowdError("a-secret-of-the-user")
        if fault == "hangs":
            await asyncio.Event().wait()
        return None if fault == "none" else iter(partial(Installation, "x", token="t"), None)

    monkeypatch.setattr("followd.sources.installation_list._LIST_TIMEOUT", 0.1)
    app = App(installations=installations)
    app.handler("effects")(record)
    await follow(app)
    await logs.seen("source_connected")
    broken.set()
    error = (await logs.seen("installation_not_listed"))["error"]
    assert error.startswith("App(installations=...) ")
    assert "a-secret" not in error
    acme.append("a")
    assert await db.effects(1) == {"a": [1]}


@pytest.mark.parametrize("api", ["http://.localhost", "http://local\\host"])
async def test_a_malformed_host_stops_no_other(db, follow, app, enlist, listed, logs, api):
    enlist("acme").append("a")
    listed.append(Installation("odd", token="token", api=api))
    await follow(app)
    assert "the `api` of odd" in (await logs.seen("installation_not_listed"))["error"]
    assert await db.effects(1) == {"a": [1]}


async def test_an_empty_list_is_not_called_caught_up(cloud, follow, app, status):
    await follow(app)
    await status("Needs attention", "No installation of wamp is listed")


@pytest.mark.parametrize("which", ["token", "list"])
async def test_a_callable_that_awaits_something_cancelled_is_asked_again(cloud, db, follow, which):
    acme, cancelled, met = cloud.installation("acme"), {}, asyncio.Event()

    async def use(name):
        if future := cancelled.pop(name, None):
            met.set()
            await future

    async def token():
        await use("token")
        return acme.token

    async def installations():
        await use("list")
        return [Installation("acme", token=token)]

    app = App(installations=installations)
    app.handler("effects")(record)
    await follow(app)
    await db.until(CONNECTED, 1)
    cancelled[which] = asyncio.Future()
    cancelled[which].cancel()
    acme.faults.cut_streams()
    await met.wait()
    acme.append("a")
    assert await db.effects(1) == {"a": [1]}


async def test_a_list_and_a_single_token_are_not_both_taken(cloud, follow, app):
    with pytest.raises(FollowdError, match="and WAMP_TOKEN are both set"):
        await follow(app, WAMP_TOKEN=cloud.token)


async def test_swapped_tokens_put_nothing_under_the_wrong_name(
    db, follow, app, enlist, listed, seen, logs
):
    acme, beta = enlist("acme"), enlist("beta")
    acme.append("a"), beta.append("b")
    await follow(app)
    await db.effects(2)
    right = list(listed)
    listed[:] = [
        Installation("acme", token=beta.token),
        Installation("beta", token=acme.mint_token()),
    ]
    enlist("marker")
    await logs.seen("lease_taken", installation="marker")  # So the new list has been read.
    acme.faults.cut_streams(), beta.faults.cut_streams()
    acme.append("a2"), beta.append("b2")
    for name in ("acme", "beta"):
        await logs.seen("installation_unproven", installation=name)
    refusal = await logs.seen("installation_unproven", installation="acme")
    assert "is a token of the installation beta" in refusal["error"]
    listed[:] = right
    await db.effects(4)
    assert seen == {"a": "acme", "a2": "acme", "b": "beta", "b2": "beta"}


@pytest.mark.parametrize("same_token", [True, False])
async def test_a_second_name_for_an_installation_is_refused(
    db, follow, app, enlist, listed, seen, logs, monkeypatch, same_token
):
    monkeypatch.setattr("followd.ingest.inbox._NOTICES_A_WRITE", 1)
    acme = enlist("acme")
    acme.append("old")
    await follow(app)
    await db.effects(1)
    # While acme is not followed, it gains Sessions that a sweep may well announce first.
    original = listed.pop()
    await acme.until(lambda: not acme.stats.open_streams)
    acme.append("new"), acme.append("old"), acme.append("newer")
    listed.append(Installation("copy", token=acme.token if same_token else acme.mint_token()))
    refusal = await logs.seen("installation_unproven", installation="copy")
    assert "followd rename-installation acme copy" in refusal["error"]
    listed.append(original)
    assert await db.effects(4) == {"old": [1, 2], "new": [1], "newer": [1]}
    assert set(seen.values()) == {"acme"}
    assert logs.named("installation_unproven", installation="acme") == []


async def test_a_token_that_was_put_right_leaves_the_name_no_session_of_the_wrong_one(
    cloud, db, follow, app, enlist, listed, seen, logs
):
    acme, beta = cloud.installation("acme"), cloud.installation("beta")
    listed.append(Installation("acme", token=beta.token))
    await follow(app)
    await db.until(CONNECTED, 1)
    listed[0] = Installation("acme", token=acme.token)
    enlist("marker")
    await logs.seen("lease_taken", installation="marker")  # So the new list has been read.
    beta.append("b")  # Its notice comes on the stream that the wrong token opened.
    await beta.until(lambda: not beta.stats.open_streams)
    assert await db.rows("SELECT log_id FROM followd.logs") == []
    acme.append("a")
    listed.append(Installation("beta", token=beta.token))
    await db.effects(2)
    assert seen == {"a": "acme", "b": "beta"}


async def test_a_token_that_was_put_right_is_used_though_the_wrong_one_shows_nothing(
    cloud, db, follow, app, listed, monkeypatch
):
    monkeypatch.setattr("followd.ingest.leader._TOKEN_INTERVAL", 0.05)
    acme, empty = cloud.installation("acme"), cloud.installation("empty")
    acme.append("a")
    listed.append(Installation("acme", token=empty.token))
    await follow(app)
    await db.until(CONNECTED, 1)
    listed[0] = Installation("acme", token=acme.token)
    assert await db.effects(1) == {"a": [1]}


async def test_a_first_session_is_kept_if_the_new_token_shows_it_too(
    db, follow, app, enlist, listed, logs
):
    acme = enlist("acme")
    await follow(app)
    await db.until(CONNECTED, 1)
    listed[0] = Installation("acme", token=acme.mint_token())
    enlist("marker")
    await logs.seen("lease_taken", installation="marker")
    acme.append("a")
    assert await db.effects(1) == {"a": [1]}
    assert acme.stats.by_route["notices"] == 1


async def test_two_names_that_start_with_one_token(db, follow, app, enlist, listed, logs, seen):
    acme = enlist("acme")
    listed.append(Installation("copy", token=acme.token))
    await follow(app)
    refused = (await logs.seen("installation_unproven"))["installation"]
    sessions = "abcde"
    for session in sessions * 2:
        acme.append(session)
    assert await db.effects(10) == {session: [1, 2] for session in sessions}
    assert set(seen.values()) == {"acme", "copy"} - {refused}


@pytest.mark.long
async def test_leases_spread_and_are_taken_over(cloud, db, follow, app, enlist):
    customers = [enlist(f"c{number}") for number in range(9)]
    for number, customer in enumerate(customers):
        customer.append(f"s{number}")
    first = await follow(app)
    await db.effects(9)
    await db.until("SELECT count(watermark) = 9 FROM followd.installations")
    await follow(app), await follow(app)
    await db.until(LOADS, [3, 3, 3])
    await first.stop()
    await db.until(LOADS, [4, 5])
    for number, customer in enumerate(customers):
        customer.append(f"s{number}")
    assert await db.effects(18) == {f"s{number}": [1, 2] for number in range(9)}
    await db.until(lambda: all(each.notice_streams == 1 for each in customers))


@pytest.mark.long
async def test_series_and_idle_queries_do_not_follow_the_count(
    db, follow, app, enlist, monkeypatch, cli
):
    enlist("first")
    follower = await follow(app)
    await db.until(CONNECTED, 1)
    series = len(await metrics(follower))
    for number in range(40):
        enlist(f"c{number}")
    await db.until(CONNECTED, 41)
    assert len(await metrics(follower)) == series
    assert len((await cli("status")).out.splitlines()) < 12

    looks, loads = Counter(), Counter()

    async def count_look(database, source):
        looks[source] += 1
        return []

    async def count_load(self, **_):
        loads[self] += 1
        return []

    monkeypatch.setattr(Logs, "pending", count_load)
    monkeypatch.setattr("followd.ingest.source_ingest.with_pending_logs", count_look)
    await db.until(lambda: looks)
    assert not loads


@pytest.mark.parametrize("limits", [Limits.unlimited(shared=True, streams=4, notice_interval=0.01)])
async def test_a_notice_stream_comes_before_a_borrowed_one(db, follow, app, enlist, status):
    busy = enlist("busy")
    await follow(app)

    async def keep_busy():
        while True:
            for session in "abc":
                busy.append(session)
            await asyncio.sleep(0.05)

    traffic = asyncio.create_task(keep_busy())
    await busy.until(lambda: len(busy.streamed_sessions) == 3)
    enlist("late").append("late")
    await db.until("SELECT true FROM effects WHERE log_id = 'late'")
    traffic.cancel()


@pytest.mark.parametrize("limits", [Limits.unlimited(shared=True, streams=1, notice_interval=0.01)])
async def test_an_installation_with_no_notice_stream_is_stalled(db, follow, app, enlist, status):
    enlist("first"), enlist("second")
    await follow(app)
    await status("Needs attention", "(1 following, 1 stalled)", "cannot be followed: HTTP")


@pytest.mark.parametrize("limits", [Limits(shared=True, quota=6000, burst=6, notice_interval=0.01)])
async def test_a_shared_quota_loses_nothing(cloud, db, follow, app, enlist):
    sessions = [session for name in "abcd" for session in enlist(name).fill(8, 2)]
    await follow(app)
    assert await db.effects(64) == {session: [1, 2] for session in sessions}


@pytest.mark.parametrize("kind", ["handler", "listener"])
@pytest.mark.many_cases
async def test_a_flood_does_not_delay_another_installation(cloud, db, follow, listed, enlist, kind):
    async def installations():
        return listed

    app, calls, flooded, arrived = App(installations=installations), [], 150, asyncio.Event()
    release = asyncio.Event()

    async def slow(event, tx=None):
        await release.wait()
        calls.append(event.installation)
        if event.installation == "quiet":
            arrived.set()
        await asyncio.sleep(0.03)

    getattr(app, kind)("slow", concurrency=2, start="beginning")(slow)
    flood, quiet = enlist("flood"), enlist("quiet")
    await follow(app)
    await db.until(CONNECTED, 2)
    flood.append("f"), quiet.append("q0")
    release.set()
    await arrived.wait()
    arrived.clear(), release.clear()
    for number in range(flooded):
        flood.append(f"f{number}")
    await db.stored(flooded + 2)
    quiet.append("q")
    await db.stored(flooded + 3)
    calls.clear(), release.set()
    await arrived.wait()
    assert calls.count("flood") < flooded / 3


async def test_a_fault_in_one_installations_ingest_stops_no_other(
    db, follow, app, enlist, status, monkeypatch
):
    checkpoint = Logs.checkpoint

    async def fail_for_one(self, origin):
        if "odd" in self._owner:
            raise UnicodeError("a-secret")
        return await checkpoint(self, origin)

    monkeypatch.setattr(Logs, "checkpoint", fail_for_one)
    enlist("odd"), enlist("acme").append("a")
    await follow(app)
    assert "a-secret" not in await status("odd cannot be followed", "unexpected UnicodeError")
    assert await db.effects(1) == {"a": [1]}


async def test_an_installation_is_tried_again_after_a_fault(db, follow, app, enlist, monkeypatch):
    checkpoint = Logs.checkpoint

    async def fail_once(self, origin):
        monkeypatch.setattr(Logs, "checkpoint", checkpoint)
        raise UnicodeError

    monkeypatch.setattr(Logs, "checkpoint", fail_once)
    monkeypatch.setattr("followd.ingest.ingester._AFTER_A_CRASH", 0)
    enlist("odd").append("a")
    await follow(app)
    assert await db.effects(1) == {"a": [1]}


async def test_a_fault_while_stopping_does_not_keep_the_replica_running(
    follow, app, enlist, monkeypatch
):
    reached = asyncio.Event()

    async def fail_when_cancelled(self, origin):
        reached.set()
        try:
            await asyncio.Event().wait()
        finally:
            raise UnicodeError

    monkeypatch.setattr(Logs, "checkpoint", fail_when_cancelled)
    enlist("odd")
    follower = await follow(app)
    await reached.wait()
    # Without its lease, the leader would have ended before the rest is stopped.
    monkeypatch.setattr("followd.ingest.source_ingest.SourceIngest.lead", lambda *_: None)
    follower.task.cancel()
    stopped, _ = await asyncio.wait([follower.task], timeout=PATIENCE)
    assert stopped


async def test_a_write_that_waits_for_a_lock_holds_up_no_other_installation(
    db, dsn, follow, app, enlist
):
    locked, other = enlist("locked"), enlist("other")
    await follow(app)
    await db.until(CONNECTED, 2)
    large = {"text": "x" * 200_000}
    locked.append("l")
    await db.effects(1)
    blocker = await asyncpg.connect(dsn)
    await blocker.execute(
        "BEGIN; INSERT INTO followd.pages (log, upto, after, newest_before, newest, events, types,"
        " body) SELECT log, 2, 1, now(), now(), 1, '{}', '' FROM followd.pages"
    )
    locked.append("l", data=large)
    await db.until_blocked()
    other.append("o", data=large)
    await db.until("SELECT true FROM effects WHERE log_id = 'o'", patience=20)
    await blocker.close()
    assert await db.effects(3) == {"l": [1, 2], "o": [1]}
