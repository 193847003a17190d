"""Nothing is stored under a credential or origin until it is proven to be the same installation."""

import aiohttp
import pytest

from followd import App
from followd.event import Notice
from followd.interactions import open_list
from followd.postgres.database import DatabaseUnavailable
from followd.store.installations import InstallationRecord
from followd.store.logs import Logs
from followd.testing import WampSimulator, WardrikSimulator
from tests.support.database import record, upto
from tests.support.wardrik import handled_once

LOGS = "SELECT array_agg(log_id ORDER BY log_id) FROM followd.logs"
REFUSED = "SELECT true FROM followd.listings WHERE unproven"

pytestmark = pytest.mark.usefixtures("brisk_tokens")


@pytest.fixture
def other(cloud):
    other = cloud.installation("other")
    other.append("foreign")
    return other


@pytest.fixture
async def filled(cloud, db, follow, app):
    """A store that holds one Event of `cloud`, with nothing running."""
    cloud.append("s")
    follower = await follow(app)
    await db.effects(1)
    await db.until("SELECT watermark FROM followd.installations")
    await follower.stop()


@pytest.mark.parametrize("by_0_1", [False, True])
@pytest.mark.many_cases
async def test_another_installations_token_stops_the_source(
    cloud, other, filled, db, follow, app, cli, logs, by_0_1
):
    if by_0_1:
        await db.execute("DELETE FROM followd.proofs")
    before = await db.value("SELECT watermark FROM followd.installations")
    follower = await follow(app, WAMP_TOKEN=other.token)
    assert "accept-installation default" in (await logs.seen("installation_unproven"))["error"]
    await db.until(REFUSED)
    shown = (await cli("status")).out
    assert shown.startswith("Needs attention")
    assert "another installation's" in shown
    async with aiohttp.request("GET", f"{follower.url}/metrics") as response:
        assert 'followd_source_up{source="wamp"} 0.0' in await response.text()
    cloud.append("s")
    await follower.stop()
    assert await db.value("SELECT watermark FROM followd.installations") == before
    await follow(app, WAMP_TOKEN=cloud.mint_token())
    assert await db.effects(2) == {"s": upto(2)}
    assert await db.value(LOGS) == ["s"]
    assert cloud.token not in await db.value("SELECT p::text FROM followd.proofs p")


@pytest.mark.long
async def test_doctor_and_repair_refuse_it_too(other, filled, db, cli):
    doctor = await cli("doctor", WAMP_TOKEN=other.token)
    assert (doctor.status, "another installation's" in doctor.out) == (1, True)
    repair = await cli("verify", "--repair", WAMP_TOKEN=other.token)
    assert (repair.status, "another installation's" in repair.err) == (1, True)
    assert await db.value(LOGS) == ["s"]


async def test_a_token_that_changes_under_a_leader(cloud, other, db, follow, app, logs, tmp_path):
    file = tmp_path / "token"
    file.write_text(cloud.token)
    cloud.append("s")
    await follow(app, WAMP_TOKEN=None, WAMP_TOKEN_FILE=file, FOLLOWD_MAX_STREAMS=0)
    await db.effects(1)
    file.write_text(other.token)
    cloud.append("s")  # Its notice comes on the old stream, and its page needs the new token.
    await logs.seen("installation_unproven")
    file.write_text(cloud.token)
    assert await db.effects(2) == {"s": upto(2)}
    assert (await db.value(LOGS), logs.named("log_set_aside")) == (["s"], [])


async def test_a_token_for_each_call_costs_few_requests(cloud, db, follow, monkeypatch):
    monkeypatch.setattr("followd.sources.credentials._KEPT_FOR", 3600)

    async def token():
        return cloud.mint_token()

    app = App(wamp_token=token)
    app.handler("effects")(record)
    cloud.fill(20, 101)
    await follow(app, WAMP_TOKEN=None)
    await db.effects(2020)
    assert cloud.stats.requests <= 2 * 20 + 3


async def test_a_replica_with_the_wrong_token_leaves_the_lease_to_another(
    cloud, other, filled, db, follow, app, cli, logs
):
    await follow(app, WAMP_TOKEN=other.token)
    await logs.seen("installation_unproven")
    await follow(app)
    cloud.append("s")
    assert await db.effects(2) == {"s": upto(2)}
    assert "does not follow wamp" in (await cli("status")).out


@pytest.mark.long
async def test_an_outage_proves_nothing(cloud, other, filled, db, follow, app, cli, logs):
    other.faults.fail(10**6, status=500, route="page")
    follower = await follow(app, WAMP_TOKEN=other.token)
    assert "cannot be checked yet" in (await logs.seen("source_unavailable"))["error"]
    assert (await cli("accept-installation", "default", WAMP_TOKEN=other.token)).status == 1
    await follower.stop()
    cloud.faults.fail(2, status=503, route="page")
    cloud.append("s")
    await follow(app, WAMP_TOKEN=cloud.mint_token())
    assert await db.effects(2) == {"s": upto(2)}
    assert logs.named("installation_unproven") == []


async def test_one_session_that_answers_is_proof(cloud, db, follow, app):
    sessions = cloud.fill(4, 1)
    follower = await follow(app)
    await db.effects(4)
    await follower.stop()
    for session in sessions[1:]:
        cloud.faults.delete_session(session)
    cloud.append("new")
    await follow(app, WAMP_TOKEN=cloud.mint_token())
    assert "new" in await db.effects(5)


async def test_another_origin_must_show_the_same_events(cloud, filled, db, follow, app, logs):
    async with WampSimulator(seed=1) as elsewhere:
        elsewhere.append("s")
        elsewhere.append("s")
        follower = await follow(app, WAMP_API=elsewhere.url)
        await logs.seen("installation_unproven")
        await follower.stop()
    cloud.append("s")
    await follow(app, WAMP_API=cloud.url.replace("127.0.0.1", "localhost"))
    assert await db.effects(2) == {"s": upto(2)}


@pytest.mark.parametrize("empty", [False, True])
@pytest.mark.long
async def test_an_accepted_installation_replaces_the_old_one(
    cloud, db, follow, app, cli, logs, empty
):
    production = cloud.installation("production")
    old = [] if empty else production.fill(3, 1)
    cloud.append("s")
    await follow(app)
    await db.effects(1)
    assert "already stands for" in (await cli("accept-installation", "default")).err
    accepted = await cli("accept-installation", "default", WAMP_TOKEN=production.token)
    assert accepted.status == 0, accepted.err
    await logs.seen("installation_unproven")
    cloud.append("s")
    await follow(app, WAMP_TOKEN=production.mint_token())
    await production.until(lambda: production.notice_streams)
    production.append("new")
    assert await db.effects(len(old) + 2) == {log: [1] for log in ("s", "new", *old)}
    assert "installation accepted: default of wamp" in (await cli("status")).out
    assert (await cli("verify", WAMP_TOKEN=production.token)).status == 0


async def test_a_token_trusted_while_nothing_was_stored_is_not_trusted_later(
    cloud, other, db, follow, app, logs, tmp_path
):
    file = tmp_path / "token"
    file.write_text(cloud.token)
    other.fill(1, 1)
    await follow(app, WAMP_TOKEN=None, WAMP_TOKEN_FILE=file)
    await cloud.until(lambda: cloud.notice_streams)
    file.write_text(other.token)
    cloud.faults.cut_streams()
    await db.effects(2)
    file.write_text(cloud.token)
    other.faults.cut_streams()
    await logs.seen("installation_unproven")


@pytest.mark.usefixtures("brisk")
@pytest.mark.parametrize("change", ["key", "wipe and key", "restore and URL"])
@pytest.mark.many_cases
async def test_the_same_wardrik_deployment_goes_on(wardrik, db, follow, app, change):
    wardrik.append("a")
    follower = await follow(app)
    await handled_once(wardrik, db)
    await follower.stop()
    url, wardrik.token = wardrik.url, "wdk_next_key"
    if change == "wipe and key":
        wardrik.rewind("a", to=0)
        wardrik.rewind("audit", to=0)
    elif change == "restore and URL":
        wardrik.rewind("a", to=1)
        wardrik.rewind("audit", to=0)
        url = url.replace("127.0.0.1", "localhost")
    wardrik.define("b")
    await follow(app, WARDRIK_API=url, WARDRIK_TOKEN=wardrik.token)
    await handled_once(wardrik, db)


@pytest.mark.usefixtures("brisk")
@pytest.mark.parametrize("same_url", [True, False])
@pytest.mark.many_cases
async def test_another_wardrik_deployment_waits_to_be_accepted(
    wardrik, db, follow, app, cli, logs, monkeypatch, same_url
):
    wardrik.append("a")
    follower = await follow(app)
    await handled_once(wardrik, db)
    await follower.stop()
    if same_url:
        await wardrik.stop()
        monkeypatch.setattr("followd.testing.wardrik.envelope._DEPLOYMENT", "wardrik://another")
    async with WardrikSimulator(token="wdk_other_key", port=wardrik.port * same_url) as another:
        another.append("a")
        settings = {"WARDRIK_API": another.url, "WARDRIK_TOKEN": another.token}
        follower = await follow(app, **settings)
        await logs.seen("installation_unproven")
        assert await db.value(LOGS) == ["agents/a", "audit"]
        assert (await cli("accept-installation", "default", **settings)).status == 0
        await handled_once(another, db)
        await follower.stop()


async def test_a_leader_from_another_epoch_writes_nothing(filled, db, store):
    fence = (await InstallationRecord(store, "wamp", "default").standing()).fence
    logs, key = (
        Logs(store, "wamp", "default", fence),
        await db.value("SELECT key FROM followd.logs"),
    )
    await logs.confirm(key)
    await db.execute("VACUUM FULL followd.logs")  # A restore, too, makes the table's file anew.
    before = await db.rows("SELECT l::text, s::text FROM followd.logs l, followd.installations s")
    for write in (
        lambda: logs.note_heads([Notice("s", 9)]),
        lambda: logs.note_heads([], origin="", watermark="1", swept=True),
        lambda: logs.store([], []),
        lambda: logs.confirm(key),
        lambda: logs.set_aside(key, 1, "why"),
        lambda: logs.withdraw_acceptance(key),
        lambda: logs.jump(key, 1, 5, None, "why"),
        lambda: logs.restart(key, 1, 0, None),
        lambda: open_list.save_check(store, key, 1, {"q": b"{}"}, 0, fence),
    ):
        with pytest.raises(DatabaseUnavailable):
            await write()
    assert (
        await db.rows("SELECT l::text, s::text FROM followd.logs l, followd.installations s")
        == before
    )


async def test_a_leader_starts_afresh_when_the_heartbeat_saw_no_failover(cloud, db, follow, app):
    cloud.append("a")
    await follow(app, FOLLOWD_MAX_STREAMS=0)
    await db.effects(1)
    await db.execute("VACUUM FULL followd.logs")
    cloud.append("a")
    assert await db.effects(2) == {"a": upto(2)}
    assert cloud.stats.by_route["notices"] in (2, 3)  # The heartbeat may then see it too.
