"""A real nginx in front of a source."""

import pytest

from followd.testing import Limits
from tests.support.nginx import nginx

REMEDY = "proxy_buffering off"


@pytest.fixture
def limits():
    return Limits.unlimited(notice_interval=0.01, keep_alive=0.05)


@pytest.mark.parametrize("sessions", [1, 100], ids=["nothing comes", "a buffer's worth comes"])
@pytest.mark.many_cases
async def test_run_and_doctor_name_a_buffering_proxy(cloud, db, follow, app, cli, logs, sessions):
    cloud.fill(sessions, 1)
    async with nginx(cloud.url) as url:
        settings = {"WAMP_API": url, "FOLLOWD_SILENCE_TIMEOUT": "500ms"}
        await follow(app, **settings)
        assert REMEDY in (await logs.seen("source_unavailable"))["error"]
        connections, opened = logs.named("source_connected"), cloud.stats.by_route["notices"]
        result = await cli("doctor", **settings)
        assert (result.status, REMEDY in result.out) == (1, True)
        assert cloud.stats.by_route["notices"] > opened
        assert logs.named("source_connected") == connections


async def test_notices_that_come_only_as_buffers_fill_are_named(
    monkeypatch, cloud, follow, app, logs
):
    monkeypatch.setattr("followd.sources.http._LONGEST_PAUSE_IN_MESSAGE", 0.005)
    cloud.fill(100, 1)
    async with nginx(cloud.url) as url:
        await follow(app, WAMP_API=url)
        await cloud.until(lambda: cloud.stats.requests > 5)
        for number in range(100):
            cloud.append(f"s{number}")
        assert REMEDY in (await logs.seen("source_limited"))["remedy"]


async def test_the_remedy_works(cloud, db, follow, app, logs):
    cloud.append("s")
    async with nginx(cloud.url, f"{REMEDY};") as url:
        await follow(app, WAMP_API=url)
        await db.effects(1)
        cloud.append("s")
        assert await db.effects(2) == {"s": [1, 2]}
        assert logs.named("source_unavailable") == []


@pytest.mark.long
async def test_doctor_waits_for_a_stream_that_its_sweep_did_not_need(wardrik, cli):
    wardrik.append("a")
    async with nginx(wardrik.url) as url:
        result = await cli("doctor", WARDRIK_API=url, FOLLOWD_SILENCE_TIMEOUT="3s")
    assert REMEDY in result.out
