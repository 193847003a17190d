"""Finding Wardrik's logs, mapping its events, and going on through its faults."""

import asyncio
from datetime import datetime

import pytest

from followd import App
from followd.sources.wardrik import agent_group
from followd.testing import WardrikSimulator
from tests.support.database import record, upto
from tests.support.wardrik import handled_once
from tests.support.wardrik_catalog import AGENT_ID, RUN_ID, SAMPLES

pytestmark = pytest.mark.usefixtures("brisk")


async def test_every_type_of_the_catalog(wardrik, db, follow):
    app, seen = App(), {}

    @app.handler("effects")
    async def keep(event, tx):
        seen[event.id] = event
        await record(event, tx)

    wardrik.append("trimmed")
    wardrik.trim("trimmed", keep_from=3)
    wardrik.define(AGENT_ID)
    await follow(app)
    await wardrik.until(lambda: wardrik.stats.open_streams)
    stored = []
    for sample in sorted(SAMPLES, key=lambda sample: sample.where != "live"):
        where = {"conversation": "C1", "run_id": RUN_ID if sample.in_run else None}
        if sample.where == "live":
            wardrik.emit_live(AGENT_ID, sample.type, sample.data, **where)
        elif sample.where == "audit":
            stored.append((sample, "audit", wardrik.audit(sample.type, sample.data)))
        elif sample.where == "agent":
            sent = wardrik.append(AGENT_ID, sample.type, sample.data, **where)
            stored.append((sample, f"agents/{AGENT_ID}/conversations/C1", sent))
    await db.effects(len(stored) + 4)

    endings = ("completed", "failed", "cancelled", "deadline_exceeded")
    outcomes = {f"wardrik.run.{ending}": ending for ending in endings}
    for sample, log_id, sent in stored:
        event = seen[sent["id"]]
        assert (event.source, event.log_id, event.type) == ("wardrik", log_id, sample.type)
        assert (event.raw, event.data, event.sequence) == (sent, sample.data, int(sent["sequence"]))
        assert event.time == datetime.fromisoformat(sent["time"])
        assert event.run_id == (RUN_ID if sample.in_run else None), sample.type
        assert event.outcome == outcomes.get(sample.type)
    kept = {sample.type for sample in SAMPLES if sample.where != "live"}
    assert {event.type for event in seen.values()} == kept
    assert {type for (type,) in await db.rows("SELECT type FROM followd.events")} == kept


async def test_the_hosts_own_types_are_delivered_and_are_no_runs(wardrik, db, follow):
    app, seen = App(), {}

    @app.handler("effects")
    async def keep(event, tx):
        seen[event.id] = event
        await record(event, tx)

    wardrik.append("a", "wardrik.run.interrupted", {"interrupts": [{"id": "c1"}]}, run_id=RUN_ID)
    data = {"run": {"id": RUN_ID}, "interrupt": {"id": "c1"}}
    types = ("my_app.refund.issued", "my_app.run.completed", "my_app.interrupt.resolved")
    own = [wardrik.append("a", type, data, run_id=RUN_ID) for type in types]
    await follow(app)
    await handled_once(wardrik, db)
    for sent in own:
        event = seen[sent["id"]]
        assert "dataschema" not in sent
        assert (event.raw, event.run_id, event.outcome) == (sent, None, None)
    assert await db.rows("SELECT status FROM followd.runs") == [("interrupted",)]
    assert await db.value("SELECT count(*) FROM followd.interactions") == 1

    expired = {"interrupt": {"id": "c1"}, "decision": "expired"}
    wardrik.append("a", "wardrik.interrupt.resolved", expired, run_id=RUN_ID)
    await db.until("SELECT count(*) = 0 FROM followd.interactions")


@pytest.mark.long
async def test_old_and_new_agents_and_conversations(wardrik, db, follow, app):
    old = wardrik.fill(230, 2) + wardrik.fill(1, 1001)
    await follow(app)
    await handled_once(wardrik, db)
    wardrik.append(old[0])
    wardrik.append(old[-1], conversation="new")
    wardrik.append("new", conversation="c")
    await handled_once(wardrik, db)
    assert wardrik.stats.by_route["feed"] == 0


async def test_a_known_agent_needs_no_poll(wardrik, db, follow, app, monkeypatch):
    monkeypatch.setattr(agent_group, "_POLL", 3600)
    wardrik.define("a")
    await follow(app)
    await handled_once(wardrik, db)
    for conversation in (None, "c", None, "c"):
        wardrik.append("a", conversation=conversation)
        await handled_once(wardrik, db)


async def test_agents_made_and_forgotten_while_followd_was_down(wardrik, db, follow, app):
    wardrik.define("known")
    follower = await follow(app)
    await handled_once(wardrik, db)
    await follower.stop()
    for agent in ("known", "brief"):
        wardrik.append(agent, conversation="c")
        wardrik.forget(agent)
    await follow(app)
    await handled_once(wardrik, db)


@pytest.mark.long
async def test_the_listing_finds_whom_the_audit_log_has_dropped(wardrik, db, follow, app):
    agents = wardrik.fill(501, 1)
    wardrik.trim("audit", keep_from=502)
    await follow(app)
    assert await db.effects(502) == {f"agents/{each}": [1] for each in agents} | {"audit": [501]}


@pytest.mark.parametrize("reaches_deployment", [True, False])
@pytest.mark.many_cases
async def test_without_the_audit_verb(wardrik, db, follow, app, logs, reaches_deployment):
    wardrik.verbs.remove("audit")
    wardrik.reaches_deployment = reaches_deployment
    wardrik.define("a")
    await follow(app)
    await db.effects(1)
    wardrik.define("b")
    assert await db.effects(2) == {"agents/a": [1], "agents/b": [1]}
    await wardrik.until(lambda: wardrik.stats.by_route["audit"] > 2)
    (warning,) = logs.named("source_limited")
    assert "`audit` verb" in warning["remedy"]
    assert not logs.named("source_unavailable")
    wardrik.verbs.add("audit")
    await handled_once(wardrik, db)


async def test_odd_ids_behind_a_path_prefix(db, follow, app):
    odd = ["a/b", "a b+c", "100%", "%2F", "a#2", "?x=1&y", ".", "..", "audit", "é\n\x1b"]
    long = ["語" * 255, *(f"{n:/>255}" for n in range(20))]
    async with WardrikSimulator(prefix="/tenants/acme") as wardrik:
        for agent in odd + long:
            wardrik.append(agent, conversation=agent if agent in odd else "c" * 80)
        wardrik.append("a" * 255, conversation="c" * 255)
        await follow(app, WARDRIK_API=f"{wardrik.url}/", WARDRIK_TOKEN=wardrik.token)
        await handled_once(wardrik, db)
    assert "agents/a%2Fb/conversations/a%2Fb" in await db.effects()


async def test_an_impossible_id_is_reported(wardrik, db, follow, app, logs):
    wardrik.define("x" * 20_000)
    wardrik.define("a")
    await follow(app)
    assert await db.effects(3) == {"audit": [1, 2], "agents/a": [1]}
    assert "1 to 255 characters" in (await logs.seen("source_limited"))["remedy"]


async def test_a_forbidden_agent_stops_no_other(wardrik, db, follow, app):
    wardrik.define("a")
    wardrik.define("secret")
    wardrik.forbid("secret")
    await follow(app)
    wardrik.append("a")
    assert await db.effects(4) == {"audit": [1, 2], "agents/a": [1, 2]}
    wardrik.allow("secret")
    await handled_once(wardrik, db)


@pytest.mark.parametrize("status", [403, 404, 500])
@pytest.mark.many_cases
async def test_a_refused_log_is_set_aside_and_keeps_its_place(wardrik, db, follow, app, status):
    wardrik.define("a")
    wardrik.define("bad")
    await follow(app)
    await handled_once(wardrik, db)
    wardrik.faults.fail(10**6, status=status, route="page", agent="bad")
    wardrik.append("bad")
    assert f"HTTP {status}" in await db.trouble("agents/bad")
    wardrik.append("a")
    assert await db.effects(5) == {"audit": [1, 2], "agents/a": [1, 2], "agents/bad": [1]}
    wardrik.faults.clear()
    await db.execute("UPDATE followd.logs SET retry_at = now()")
    wardrik.append("bad")
    await handled_once(wardrik, db)


async def test_an_agent_that_breaks_every_request_stops_no_other(wardrik, db, follow, app, logs):
    agents = wardrik.fill(9, 1)
    wardrik.faults.fail(10**6, status=500, agent=agents[4])
    await follow(app)
    assert agents[4] in (await logs.seen("source_unavailable"))["error"]
    await wardrik.until(lambda: wardrik.stats.open_streams)
    wardrik.append(agents[5])
    assert f"agents/{agents[4]}" not in await db.effects(9 + 8 + 1)
    wardrik.faults.clear()
    await handled_once(wardrik, db)


async def test_a_broken_event_stops_only_its_log(wardrik, db, follow, app, cli):
    wardrik.append("bad")
    wardrik.append_raw("bad", b'{"sequence": "000000000003"}')
    wardrik.append("bad")
    wardrik.audit_trail.append_raw(b"{}")
    wardrik.append("brief")
    wardrik.forget("brief")
    await follow(app)
    assert "Event 3 cannot be read" in await db.trouble("agents/bad")
    assert "Event 2 cannot be read" in await db.trouble("audit")
    assert await db.effects(5) == {"audit": [1], "agents/bad": [1, 2], "agents/brief": [1, 2]}
    assert (await cli("accept-gap", "agents/bad")).status == 0
    assert (await db.effects(6))["agents/bad"] == [1, 2, 4]


async def test_one_source_down_does_not_delay_the_other(cloud, wardrik, db, follow, app):
    await wardrik.stop()
    await follow(app)
    cloud.append("s")
    assert await db.effects(1) == {"s": [1]}
    await cloud.stop()
    await wardrik.start()
    wardrik.define("a")
    assert await db.effects(3) == {"s": [1], "audit": [1], "agents/a": [1]}


async def test_a_cursor_that_does_not_decode_is_a_clear_error(wardrik, db, follow, app, logs):
    wardrik.define("a")
    wardrik.faults.garble_cursors(10**6)
    await follow(app)
    assert "cursor that does not decode" in (await logs.seen("source_unavailable"))["error"]
    assert await db.effects(1) == {"audit": [1]}
    wardrik.faults.clear()
    await handled_once(wardrik, db)


@pytest.mark.parametrize("fault", ["cut_streams", "silence_streams"])
@pytest.mark.many_cases
async def test_a_failed_stream_is_replaced(wardrik, db, follow, app, monkeypatch, fault):
    monkeypatch.setattr(agent_group, "_POLL", 3600)
    wardrik.keepalive = 0.1
    wardrik.define("a")
    await follow(app, FOLLOWD_SILENCE_TIMEOUT="1s")
    await handled_once(wardrik, db)
    opened = wardrik.stats.by_route["stream"]
    getattr(wardrik.faults, fault)()
    wardrik.append("a")
    await handled_once(wardrik, db)
    await wardrik.until(lambda: wardrik.stats.by_route["stream"] > opened)


async def test_polls_stand_in_where_no_stream_opens(wardrik, db, follow, app):
    wardrik.faults.fail(10**6, status=501, route="stream")
    wardrik.define("a")
    await follow(app)
    await handled_once(wardrik, db)
    wardrik.append("a")
    await handled_once(wardrik, db)


async def test_a_busy_stream_stays_open(wardrik, db, follow, app, monkeypatch):
    monkeypatch.setattr(agent_group, "_POLL", 3600)
    wardrik.define("a")
    await follow(app)
    for _ in range(500):
        wardrik.append("a")
        await asyncio.sleep(0)
    assert (await db.effects(502))["agents/a"] == upto(501)
    assert wardrik.stats.by_route["stream"] <= 2


async def test_a_changed_token_needs_no_restart(wardrik, db, follow, app, logs, tmp_path):
    wardrik.keepalive = 0.1
    wardrik.define("a")
    (file := tmp_path / "token").write_text(wardrik.token)
    follower = await follow(app, WARDRIK_TOKEN=None, WARDRIK_TOKEN_FILE=file)
    await handled_once(wardrik, db)
    wardrik.token = "wdk_another_key"
    wardrik.append("a")
    assert "WARDRIK_TOKEN_FILE" in (await logs.seen("source_unavailable"))["error"]
    file.write_text(f"{wardrik.token}\n")
    wardrik.append("b")
    await handled_once(wardrik, db)
    assert not follower.task.done()
