"""status, metrics and logs."""

import asyncio
import re
import signal
from urllib.parse import urlsplit

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from followd import App
from followd.testing import Limits
from tests.support import processes

SLOW_CLOUD = Limits(quota=1200, burst=10, notice_interval=0.01)


async def scrape(url):
    async with aiohttp.request("GET", f"{url}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
        if sample.name.startswith("followd_")
    }


async def scraped(db, url, key, value):
    """A scrape in which the series has that value; store-wide figures are kept for a second."""

    async def check():
        samples = await scrape(url)
        return samples.get(key) == value and samples

    return await db.until(check)


@pytest.mark.long
async def test_the_series_are_fixed_whatever_the_logs_and_types(cloud, db, follow, app):
    follower = await follow(app)
    before = await scraped(db, follower.url, ("followd_source_up", "wamp"), 1)
    for n in range(300):
        cloud.append(f"session-{n}", f"wamp.novel.{n}")
    await db.effects(300)
    after = await scraped(db, follower.url, ("followd_events_handled_total", "effects"), 300)
    assert after.keys() == before.keys()
    assert after["followd_events_stored_total", "wamp"] == 300
    assert after["followd_requests_total", "ok", "wamp"] == 300


@pytest.mark.parametrize("limits", [SLOW_CLOUD])
@pytest.mark.long
async def test_a_first_run_is_backfill_and_not_live_lag(cloud, db, follow, app, cli):
    cloud.fill(1000, 2)
    follower = await follow(app)
    await db.effects(70)
    samples = await scrape(follower.url)
    assert samples["followd_ingest_lag_seconds", "backfill", "wamp"] > 0
    assert samples["followd_ingest_lag_seconds", "live", "wamp"] == 0
    assert samples["followd_handler_lag_seconds", "effects", "live"] == 0
    # The time left needs a pace, which only a later heartbeat reports.
    await db.until(
        "SELECT (report #>> '{wamp,backfill_logs_per_second}')::float8 > 0 FROM followd.replicas"
    )
    status = await cli("status")
    assert status.out.startswith("Live Events are current; backfilling")
    assert re.search(r"backfill █*░+ \d+%, \d+ logs to go, about \d+ (s|min) left", status.out), (
        status.out
    )


@pytest.mark.long
async def test_every_replica_tells_the_same_of_the_store(cloud, db, follow):
    app = App()

    @app.handler("billing")
    async def bill(event, tx):
        raise ValueError

    first, second = await follow(app), await follow(app)
    cloud.append("s")
    await db.until("SELECT swept_at FROM followd.installations")
    cloud.append("t")
    leaders = []
    for follower in (first, second):
        samples = await scraped(db, follower.url, ("followd_handler_failing_logs", "billing"), 2)
        assert samples["followd_replicas",] == samples["followd_handler_replicas", "billing"] == 2
        assert samples["followd_handler_lag_seconds", "billing", "live"] > 0
        leaders.append(samples["followd_leader", "wamp"])
    assert leaders == [1, 0]


async def test_status_says_why_and_what_to_type(cloud, db, follow, cli):
    app = App()

    @app.handler("billing")
    async def bill(event, tx):
        raise ValueError("[bold]\x1b[2Jno price")

    cloud.append("it's; rm -rf")
    follower = await follow(app)
    await db.failure("it's; rm -rf")
    out = (await cli("status")).out
    assert out.startswith("Needs attention  (1 replica)")
    assert r"ValueError: [bold]\x1b[2Jno price (at test_observing.py" in out
    assert """$ followd skip billing 'it'"'"'s; rm -rf'\n""" in out
    (failure,) = (await cli("status", "--json")).json["failures"]
    assert (failure["handler"], failure["sequence"]) == ("billing", 1)
    await follower.stop()
    assert (await cli("status")).out.startswith("Not running")


@pytest.mark.long
async def test_status_watch_keeps_printing(cloud, db, follow, app, env, tmp_path):
    await follow(app)
    watch = await processes.spawn(["status", "--watch"], env, tmp_path)
    try:
        async with asyncio.timeout(30):
            await watch.stdout.readuntil(b"0 Events in 0 logs")
            cloud.append("s")
            await watch.stdout.readuntil(b"1 Event in 1 log")
    finally:
        watch.send_signal(signal.SIGINT)
        _, errors = await watch.communicate()
    assert (watch.returncode, errors) == (130, b"")


LEAKY = """
import asyncio, structlog
from followd import App

app = App()

async def stray(text):
    raise ValueError(text)

@app.handler("leaky")
async def leak(event, tx):
    asyncio.create_task(stray(event.data))
    structlog.contextvars.bind_contextvars(card=event.data["card"])
    await tx.execute("SELECT $1::text::int", event.data["card"])
"""


@pytest.mark.parametrize("style", ["json", "console"])
@pytest.mark.many_cases
async def test_no_token_password_or_payload_reaches_a_log(cloud, db, dsn, launch, tmp_path, style):
    (tmp_path / "leaky.py").write_text(LEAKY)
    cloud.append("s", data={"card": "4111-payload"})
    replica = await launch(
        "leaky:app",
        FOLLOWD_LOG_LEVEL="debug",
        FOLLOWD_LOG_FORMAT=style,
        FOLLOWD_PORT="tcp://10.0.0.1:9464",
    )
    await db.failure("s", attempts=2)
    assert await replica.stop() == 0
    output = "".join(replica.output)
    for expected in ("stray_error", "handler_failed"):
        assert expected in output
    for secret in ("4111-payload", cloud.token, f":{urlsplit(dsn).password}@"):
        assert secret not in output
    assert len(replica.logs) == (len(replica.output) if style == "json" else 0)
