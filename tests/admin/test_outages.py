"""Commands during a release of the source."""

import re

import pytest

from followd.testing.wamp import wire
from tests.support.relay import edge as edge
from tests.support.relay import reply

APP = "tests.support.hurried_app:app"
AWAY = reply(503, "Retry-After: 3", body=b'{"error": "service_unavailable"}')
RELEASE = [AWAY, reply(502, body=b"<html>"), *[AWAY] * 6, reply(504)]


def waited(result):
    return max(map(int, re.findall(r"waited until (\d+)", result.out)), default=0)


@pytest.fixture
async def stored(cloud, db, follow, app):
    cloud.open_interaction("s", "q")
    follower = await follow(app)
    await db.effects(1)
    await follower.stop()


@pytest.fixture
def run(stored, cli, edge):
    """The edge is a new origin, so a command must also prove the token there."""
    return lambda *args: cli(*args, WAMP_API=edge.url)


@pytest.mark.parametrize(
    "command", [("verify", "--deep", "--app"), ("doctor",)], ids=lambda c: c[0]
)
@pytest.mark.parametrize("route", ["/sessions/stream", "/events?"])
@pytest.mark.many_cases
async def test_a_check_rides_out_a_release(run, edge, command, route):
    edge.answer_first(*RELEASE, to=route)
    result = await run(*command, APP)
    assert (result.status, waited(result) > 20) == (0, True), result
    assert result.err.count("Waiting for the source") == 1


@pytest.mark.parametrize("command", [("verify", "--app"), ("doctor",)], ids=lambda c: c[0])
async def test_a_source_that_stays_away_is_not_damage(run, edge, command):
    edge.answer = lambda _: AWAY
    result = await run(*command, APP)
    assert (result.status, 30 <= waited(result) < 40) == (69, True), result
    assert "could not check" in result.out + result.err
    assert "FAIL" not in result.out


@pytest.mark.long
async def test_an_unreadable_page_is_not_damage_but_hides_none(stored, cloud, cli):
    cloud.faults.fail(10**6, status=500, route="page")
    result = await cli("verify", "--deep")
    assert (result.status, result.out.split(": ")[:2]) == (69, ["s", "not checked"])
    cloud.append("unknown")
    result = await cli("verify", "--deep")
    assert result.status == 1
    assert "1 could not be checked, 1 behind or different" in result.out


@pytest.mark.long
async def test_a_refused_token_is_not_waited_for(cloud, cli):
    result = await cli("verify", "--app", APP, WAMP_TOKEN="another-token")
    assert (result.status, waited(result)) == (69, 0)
    assert "put a valid token in WAMP_TOKEN" in result.err


async def test_a_decision_is_sent_again_only_if_it_cannot_have_been_taken(run, edge):
    decide = ("decide", "s", "q", "--json", "{}", "--app", APP)
    edge.answer_first(*[AWAY] * 7, reply(200, body=b"{}"))
    result = await run(*decide)
    assert (result.status, waited(result) > 20) == (0, True), result
    edge.answer_first(reply(504))
    result = await run(*decide)
    assert (result.status, len(edge.heads)) == (1, 9)
    assert "not confirmed" in result.err


async def test_an_outage_is_waited_out_once_for_all_installations(stored, cli, edge, tmp_path):
    (folder := tmp_path / "tokens").mkdir()
    for number in range(40):
        (folder / f"customer-{number}").write_text(f"token-{number}")
    edge.answer = lambda _: AWAY
    result = await cli("doctor", APP, WAMP_API=edge.url, WAMP_TOKEN=None, WAMP_TOKEN_DIR=folder)
    assert (result.status, "40 could not be checked" in result.out) == (69, True), result
    assert result.err.count("Waiting for the source") == 1


async def test_a_malformed_notice_is_no_match(cloud, stored, cli, monkeypatch):
    cloud.append("never-stored")
    notice = wire.notice
    monkeypatch.setattr(wire, "notice", lambda *head: notice(*head) if head[0] == "s" else b"{")
    result = await cli("verify")
    assert (result.status, "1 could not be checked" in result.out) == (69, True)


async def test_a_repair_queues_no_log_that_ingest_would_refuse(cloud, stored, db, cli):
    cloud.append("s#2"), cloud.append("t\x1b[2J")
    result = await cli("verify", "--repair")
    assert (result.status, result.out.count("followd cannot follow a log with this id")) == (1, 2)
    assert await db.rows("SELECT log_id FROM followd.logs") == [("s",)]
