"""Each route that keeps failing is in `status` with its own cause, for as long as it fails."""

import pytest

from followd.sources.wardrik import agent_group, discovery
from followd.store.summary import read_summary
from tests.support.wardrik import handled_once

pytestmark = pytest.mark.usefixtures("brisk")

FOREVER = 10**6


@pytest.fixture(autouse=True)
async def follower(wardrik, db, follow, app, monkeypatch):
    monkeypatch.setattr(discovery, "_LISTING", 0.05)
    monkeypatch.setattr(agent_group, "backoff", lambda *_, **__: 0.02)
    wardrik.keepalive = 0.1
    wardrik.define("a")
    await follow(app, FOLLOWD_LEASE="2s")
    await handled_once(wardrik, db)


@pytest.fixture
def reported(db, store):
    """Waits until the report behind `status` has all these words, or with none is sound."""

    async def matches(words):
        (source,) = (await read_summary(store)).sources
        report = source.report
        if not (report and words):
            return report and report.connected and not report.error
        return not report.connected and all(word in (report.error or "") for word in words)

    return lambda *words: db.until(lambda: matches(words))


def refuse(wardrik, route, status):
    wardrik.faults.fail(FOREVER, status=status, route=route)
    wardrik.faults.cut_streams()


@pytest.mark.parametrize(
    ("route", "name"),
    [("stream", "streams"), ("agents", "agent listing"), ("head", "heads"), ("audit", "audit log")],
)
@pytest.mark.many_cases
async def test_a_broken_route(wardrik, db, reported, route, name):
    for status in (500, 503):
        wardrik.faults.clear()
        refuse(wardrik, route, status)
        await reported(f"{name}: HTTP {status}")
    wardrik.faults.clear()
    await reported()
    wardrik.append("a")
    await handled_once(wardrik, db)


async def test_one_failure_does_not_hide_another(wardrik, reported):
    refuse(wardrik, "agents", 502)
    refuse(wardrik, "audit", 500)
    await reported("agent listing: HTTP 502", "audit log: HTTP 500")


async def test_forbidden_streams_are_reported_while_polling_goes_on(wardrik, db, reported, cli):
    refuse(wardrik, "stream", 403)
    await reported("streams: HTTP 403")
    wardrik.append("a")
    await handled_once(wardrik, db)
    shown = " ".join((await cli("status")).out.split())
    assert "streams: HTTP 403" in shown
    assert ", connected" not in shown
    assert (await cli("verify")).status == 0


async def test_streams_that_open_and_end_at_once(wardrik, reported):
    headers = {"Content-Type": "text/event-stream"}
    wardrik.faults.fail(FOREVER, status=200, headers=headers, body="", route="stream")
    wardrik.faults.cut_streams()
    await reported("streams: each one ends")
    wardrik.faults.clear()
    await reported()


async def test_an_outage_is_not_blamed_on_streams(wardrik, reported, logs):
    await wardrik.stop()
    await reported("agent listing, heads, audit log: cannot connect")
    await wardrik.start()
    await reported()
    assert not logs.named("source_limited")


async def test_pages_that_fail_for_every_log(wardrik, db, reported):
    wardrik.faults.fail(FOREVER, status=503, route="page")
    for conversation in "abc":
        wardrik.append("a", conversation=conversation)
    await reported("pages: HTTP 503")
    wardrik.faults.clear()
    await reported()


@pytest.mark.long
async def test_a_hidden_conversation_shows_until_it_is_allowed(wardrik, db, cli):
    async def shows(words):
        return words in " ".join((await cli("status")).out.split())

    wardrik.forbid("a", conversation="dm")
    wardrik.append("a", conversation="dm")
    await db.until(lambda: shows("limited: the key cannot read these conversations"))
    assert not await shows("Caught up")
    wardrik.allow("a", conversation="dm")
    await db.until(lambda: shows("Caught up"))
