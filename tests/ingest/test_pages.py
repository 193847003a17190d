"""Awkward pages and Events: each costs at most its own log."""

import json

import pytest

from followd import App
from followd.sources.envelope import MAX_EVENT_BYTES, MAX_NESTING
from tests.support.database import record, upto
from tests.support.growing import grow

pages_or_streams = pytest.mark.parametrize("streams", [0, 31], ids=["pages", "streams"])


def envelope(sequence, data=b"{}"):
    head = b'{"id":"e%d","type":"t","createdAt":"2026-08-12T09:21:07Z","sequence":%d,"data":%b}'
    return head % (sequence, sequence, data)


@pytest.mark.parametrize(
    "fault",
    [
        lambda faults: faults.cut_page(3),
        lambda faults: faults.empty_page(2),
        lambda faults: faults.empty_page(2, has_more=True),
        lambda faults: faults.fail(2, status=500, route="page"),
        lambda faults: faults.fail(2, status=404, route="page"),
        lambda faults: faults.fail(2, status=200, body="{}", route="page"),
        lambda faults: faults.fail(status=429, headers={"Retry-After": "junk"}, route="page"),
        lambda faults: faults.fail(status=302, headers={"Location": "/elsewhere"}, route="page"),
    ],
    ids=["cut", "empty", "empty with more", "500", "404", "not a page", "429", "redirect"],
)
@pytest.mark.many_cases
async def test_a_passing_fault_is_retried(cloud, db, follow, app, logs, fault):
    (log,) = cloud.fill(1, 150)
    fault(cloud.faults)
    await follow(app, FOLLOWD_MAX_STREAMS=0)
    assert await db.effects(150) == {log: upto(150)}
    assert (cloud.faults.pending, logs.named("log_set_aside")) == (0, [])
    assert cloud.stats.by_route["stream"] == 0


@pages_or_streams
async def test_nul_and_lone_surrogates_are_stored_and_handled(cloud, db, follow, streams):
    app, raws = App(), []

    @app.handler("effects")
    async def handle(event, tx):
        raws.append(event.raw["data"])
        await record(event, tx)

    data = {"a\0": "x\ud800y", "b": ["\udc00", "\U0001f600", "\\u0000", "\u2028"]}
    grow(cloud, "s", 120)
    cloud.append_raw("s", envelope(121, json.dumps(data).encode()))
    await follow(app, FOLLOWD_MAX_STREAMS=streams)
    await db.effects(121)
    clean = {"a\ufffd": "x\ufffdy", "b": ["\ufffd", "\U0001f600", "\\u0000", "\u2028"]}
    for table in ("effects", "followd.events"):
        assert json.loads(await db.value(f"SELECT data FROM {table} WHERE sequence = 121")) == clean
    assert raws[-1] == data


@pytest.mark.parametrize("size", [2 * 2**20, 17 * 2**20])
@pytest.mark.many_cases
async def test_large_and_deep_events_within_the_limits(cloud, db, follow, app, size):
    grow(cloud, "s", 110)
    cloud.append("s", data={"text": "x" * size})
    cloud.append_raw("s", envelope(112, b"[" * (MAX_NESTING - 1) + b"]" * (MAX_NESTING - 1)))
    await follow(app)
    assert await db.effects(112) == {"s": upto(112)}
    assert await db.value("SELECT max(length(data ->> 'text')) FROM followd.events") == size
    assert (cloud.stats.by_route["page"] == 0) == (size < 4 * 2**20)


BAD_EVENTS = {
    "too large": (lambda: envelope(115, b'"%b"' % (b"x" * MAX_EVENT_BYTES)), "larger than 32 MiB"),
    "far too large": (lambda: envelope(115, b'"%b"' % (b"x" * 2**26)), "larger than 32 MiB"),
    "too deep": (lambda: envelope(115, b"[" * MAX_NESTING + b"]" * MAX_NESTING), "nested"),
    "far too deep": (lambda: envelope(115, b"[" * 10**5 + b"]" * 10**5), "nested"),
    "not JSON": (lambda: b'{"id": secret-payload}', "malformed"),
    "not an object": (lambda: b'"secret-payload"', "Expected `object`"),
    "not UTF-8": (lambda: envelope(115, b'"\xff"'), "UTF-8"),
    "no time": (lambda: b'{"id":"e","type":"t","sequence":115}', "createdAt"),
    "a huge number": (lambda: envelope(115, b"1e999999"), "out of range"),
    "a tiny number": (lambda: envelope(115, b"1e-999999"), "out of range"),
    "out of order": (lambda: envelope(3), "115"),
}


@pytest.mark.parametrize(("make", "reason"), BAD_EVENTS.values(), ids=BAD_EVENTS)
@pytest.mark.many_cases
async def test_a_bad_event_sets_only_its_log_aside(cloud, db, follow, app, logs, make, reason):
    grow(cloud, "bad", 114)
    cloud.append_raw("bad", make())
    grow(cloud, "bad", 3)
    await follow(app)
    trouble = await db.trouble("bad")
    assert reason in trouble
    assert "115" in trouble
    cloud.append("good")
    assert await db.effects(115) == {"bad": upto(114), "good": [1]}
    assert "secret-payload" not in str(logs)


@pages_or_streams
@pytest.mark.long
async def test_a_gap_stops_its_log_until_it_closes(cloud, db, follow, app, logs, streams):
    grow(cloud, "s", 150)
    cloud.faults.hide("s", 120, 122)
    await follow(app, FOLLOWD_MAX_STREAMS=streams)
    assert "Events 120 to 122 are missing" in await db.trouble("s")
    assert (await logs.seen("log_set_aside"))["level"] == "error"
    assert await db.effects(119) == {"s": upto(119)}
    cloud.faults.restore("s")
    assert await db.effects(150) == {"s": upto(150)}
    assert await db.rows("SELECT trouble, pending FROM followd.logs") == [(None, False)]


async def test_a_session_that_is_gone_is_set_aside(cloud, db, follow, app):
    cloud.append("gone")
    cloud.append("kept")
    cloud.faults.fail(100, status=404, session_id="gone")
    await follow(app)
    assert "HTTP 404" in await db.trouble("gone")
    assert await db.effects(1) == {"kept": [1]}


@pytest.mark.parametrize(("regrown", "reason"), [(0, "shorter"), (5, "another Event at 5")])
@pytest.mark.many_cases
async def test_a_log_that_went_back_is_reported(cloud, db, follow, app, regrown, reason):
    grow(cloud, "s", 5)
    follower = await follow(app)
    await db.effects(5)
    await follower.stop()
    cloud.faults.truncate("s", 2)
    grow(cloud, "s", regrown)
    await db.execute("UPDATE followd.installations SET swept_at = NULL")
    await follow(app)
    assert reason in await db.trouble("s")
    assert await db.effects() == {"s": upto(5)}


async def test_a_sessions_id_stays_one_path_segment(cloud, db, follow, app):
    ids = ["a/b?c#d", "é %2F'", "x'); DROP TABLE effects; --"]
    for log in ids:
        cloud.append(log)
    await follow(app)
    assert await db.effects(3) == {log: [1] for log in ids}


async def test_one_sessions_retry_after_holds_back_no_other(cloud, db, follow, app):
    cloud.append("busy")
    cloud.faults.fail(status=503, headers={"Retry-After": "300"}, session_id="busy")
    await follow(app)
    await cloud.until(lambda: not cloud.faults.pending)
    cloud.append("other")
    assert await db.effects(1) == {"other": [1]}


@pytest.mark.parametrize("status", [500, 503, 522])
@pytest.mark.long
async def test_an_outage_is_no_logs_own_problem(cloud, db, follow, app, logs, status):
    sessions = cloud.fill(4, 1)
    cloud.faults.fail(17, status=status, route="page")
    cloud.faults.empty_page(4)
    await follow(app)
    assert await db.effects(4) == {session: [1] for session in sessions}
    assert logs.named("log_set_aside") == []


async def test_a_broken_list_of_interactions_does_not_stop_the_backfill(
    cloud, db, follow, app, logs, monkeypatch
):
    monkeypatch.setattr("followd.ingest.leader._LOAD", 8)
    for number in range(60):
        cloud.open_interaction(f"s{number}", "question")
    cloud.faults.fail(10**6, status=403, route="interactions")
    await follow(app)
    assert len(await db.effects(60)) == 60
    assert cloud.stats.by_route["interactions"] < 30
    assert len(logs.named("interactions_unavailable")) == 1
