"""Each file in examples/, and the guide's recipe for a rebuild, on the real service."""

import asyncio
import json
from datetime import UTC, date, datetime, timedelta, timezone
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer, TestClient, TestServer

from examples import alerts, billing, customers, run_endpoint, transcript, usage
from examples.tables import creating
from examples.test_billing import test_each_finished_run_is_charged_once  # noqa: F401
from followd import App
from followd.testing import deliver, make_event
from tests.support.database import PATIENCE
from tests.support.wardrik_catalog import RUN_ID, SAMPLES


async def test_replicas_that_start_together_make_the_tables_once(dsn, db):
    async def start():
        async with creating(billing.TABLES, usage.TABLES)(SimpleNamespace(database_url=dsn)):
            pass

    await asyncio.gather(*(start() for _ in range(8)))
    assert await db.rows("TABLE charges") == []


async def test_billing_charges_once_also_after_a_replay(cloud, wardrik, db, follow, cli):
    for type in ("started", "progress", "completed"):
        cloud.append("s", f"wamp.run.{type}", run_id="r")
    wardrik.append("a", "wardrik.run.cancelled", run_id=RUN_ID)
    expected = [("agents/a", RUN_ID, 5), ("s", "r", 25)]
    charges = "SELECT log_id, run_id, cents FROM charges ORDER BY 1"
    await follow(billing.app)
    await db.until("SELECT count(*) = 2 FROM charges")
    assert await db.rows(charges) == expected
    await db.execute("UPDATE charges SET cents = 0 WHERE log_id = 's'")
    await cli("erase", "agents/a")
    assert (await cli("replay", "examples.billing:app", "billing")).status == 0
    await db.drained()
    assert await db.rows(charges) == expected


async def test_each_customer_is_billed_at_its_own_price(cloud, db, follow, cli, monkeypatch):
    monkeypatch.setattr("followd.ingest.source_ingest._LIST_INTERVAL", 0.05)
    await follow(customers.app, WAMP_TOKEN=None)
    for name, runs, price in (("acme", 2, 25), ("beta", 1, 40)):
        customer = cloud.installation(name)
        for run in range(runs):
            customer.append(f"of-{name}", "wamp.run.completed", run_id=f"r{run}")
        await db.execute("INSERT INTO customers VALUES ($1, $2, $3)", name, customer.token, price)
    await db.until("SELECT count(*) = 3 FROM invoice_lines")
    totals = "SELECT customer, sum(cents) FROM invoice_lines GROUP BY 1 ORDER BY 1"
    assert await db.rows(totals) == [("acme", 50), ("beta", 40)]
    await db.execute("UPDATE customers SET cents_a_run = 30")
    replay = ("replay", "examples.customers:app", "invoices", "--installation", "acme")
    assert (await cli(*replay, "--since", "7d", WAMP_TOKEN=None)).status == 0
    await db.drained()
    assert await db.rows(totals) == [("acme", 60), ("beta", 40)]
    # Both commands need the pool that the lifespan makes.
    verify, doctor = await asyncio.gather(
        cli("verify", "--app", "examples.customers:app", WAMP_TOKEN=None),
        cli("doctor", "examples.customers:app", WAMP_TOKEN=None),
    )
    assert "2 installations: 2 matching" in verify.out
    assert (doctor.status, "2 installations are listed" in doctor.out) == (0, True)


async def test_the_transcript_announces_rows_that_can_be_read(cloud, db, follow):
    grown = asyncio.Queue()
    await (await db.connection()).add_listener("transcript", lambda *n: grown.put_nowait(n[-1]))
    await follow(transcript.app)
    for count in (1, 2):
        sent = cloud.append("s", data={"text": f"line {count}"})
        assert await asyncio.wait_for(grown.get(), PATIENCE) == "s"
        rows = await db.rows("SELECT event_id, data FROM transcript ORDER BY line")
        assert rows[count - 1 :] == [(sent["id"], json.dumps(sent["data"]))]


@pytest.fixture
async def chat(monkeypatch):
    """What was said. The first request is refused."""
    said, statuses = [], [503]

    async def receive(request):
        if statuses:
            return web.Response(status=statuses.pop())
        said.append((await request.json())["text"])
        return web.Response()

    async with RawTestServer(receive) as server:
        monkeypatch.setenv("CHAT_URL", str(server.make_url("/")))
        yield said


async def test_alerts_tell_of_failures_and_of_open_questions_only(cloud, wardrik, db, follow, chat):
    cloud.append("s", "wamp.run.completed", run_id="good")
    cloud.append("s", "wamp.run.failed", run_id="bad")
    cloud.open_interaction("s", "answered")
    cloud.close_interaction("s", "answered")
    cloud.open_interaction("s", "question")
    for agent in ("waiting", "cancelled"):
        interrupts = {"interrupts": [{"id": "refund"}]}
        wardrik.append(agent, "wardrik.run.interrupted", interrupts, run_id=RUN_ID)
    wardrik.append("cancelled", "wardrik.run.cancelled", run_id=RUN_ID)
    await follow(alerts.app)
    await db.stored(11)
    await db.drained()
    assert sorted(chat) == [
        "Run bad of s ended: failed",
        "agents/waiting is waiting for an answer to refund",
        "s is waiting for an answer to question",
    ]


async def test_the_endpoint_answers_when_the_run_ends(cloud, dsn, follow):
    await follow(App())
    path = "/sessions/s/runs/r"
    async with TestClient(TestServer(run_endpoint.make_app(dsn))) as patient:
        waiting = asyncio.ensure_future(patient.get(path))
        async with TestClient(TestServer(run_endpoint.make_app(dsn, patience=0.1))) as hasty:
            assert (await hasty.get(path)).status == 202
        assert not waiting.done()
        cloud.append("s", "wamp.run.completed", {"answer": 42}, run_id="r")
        assert await (await waiting).json() == {"outcome": "completed", "data": {"answer": 42}}


async def test_usage_of_the_whole_catalog(wardrik, db, follow):
    stored = [sample for sample in SAMPLES if sample.where == "agent"]
    noon = datetime(2026, 11, 3, 12, tzinfo=UTC)
    for conversation in (None, "side"):
        for type, _, _, data in stored:
            wardrik.append("a", type, data, conversation=conversation, run_id=RUN_ID, time=noon)
    await follow(usage.app)
    await db.stored(2 * len(stored) + 2)
    await db.drained()
    day = noon.date()
    assert set(await db.rows("TABLE model_usage")) == {
        ("a", "atlas-large", day, 2, 2 * 2210, 2 * 164, 2 * 4230, 0),
        ("a", "atlas-small", day, 2, 2 * 310, 2 * 6, 2 * 45, 0),
        ("a", "(subagent)", day, 4, 2 * (940 + 415), 2 * 38, 2 * 610, 2),
    }
    assert await db.rows("TABLE tool_usage") == [("a", "refund", day, 2, 2 * 610, 0)]


async def test_usage_leaves_out_replays_and_keeps_unpriced_apart_from_free(dsn, db):
    late = datetime(2026, 11, 3, 23, tzinfo=timezone(timedelta(hours=-5)))
    free, priced = ({"cost": {"micro_usd": amount}} for amount in (0, 9))
    events = [
        make_event(f"wardrik.{name}.completed", data, time=late)
        for name, data in [
            ("message", {"status": "error"}),
            ("message", {"usage": {}, "cost": None}),
            ("message", free),
            ("message", priced | {"replayed": True}),
            ("tool_call", priced | {"tool": {"name": "t"}, "replayed": True}),
        ]
    ]
    await deliver(usage.app, events, dsn)
    assert await db.rows("TABLE model_usage") == [
        ("test", "(unknown)", date(2026, 11, 4), 3, 0, 0, 0, 2)
    ]
    assert await db.rows("TABLE tool_usage") == []


def counting(*versions):
    """The guide's app: each version of the handler has a table of its own."""
    app = App()
    for version in versions:

        async def count(event, tx, version=version):
            await tx.execute(f"INSERT INTO search_v{version} VALUES ($1)", event.sequence)

        app.handler(f"search-v{version}")(count)
    return app


@pytest.mark.long
async def test_a_table_is_rebuilt_under_a_new_name_while_it_is_read(cloud, db, follow, cli):
    async def is_complete_after_another_event():
        head = cloud.append("s")["sequence"]
        await db.until("SELECT max(sequence) = $1 FROM search", head)
        return await db.value("SELECT count(*) FROM search") == head

    for _ in range(250):
        cloud.append("s")
    await db.execute("CREATE TABLE search_v1 (sequence int); CREATE VIEW search AS TABLE search_v1")
    old = await follow(counting(1))
    assert await is_complete_after_another_event()

    await db.execute("CREATE TABLE search_v2 (sequence int, words tsvector)")
    both = await follow(counting(1, 2))
    await old.stop()
    assert await is_complete_after_another_event()
    assert (await cli("wait", "search-v2")).status == 0
    await db.execute("BEGIN; DROP VIEW search; CREATE VIEW search AS TABLE search_v2; COMMIT")
    assert await db.value("SELECT count(*) FROM search") == cloud.head("s")

    assert (await cli("drop-handler", "search-v1")).status == 0
    await db.execute("DROP TABLE search_v1")
    assert await is_complete_after_another_event()
    await follow(counting(2))
    await both.stop()
    assert await is_complete_after_another_event()
    assert await db.value("SELECT max(attempts) FROM followd.cursors") == 0
