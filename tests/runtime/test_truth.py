"""Whenever work cannot go on, `status`, the probe, the metrics and the log name the real cause."""

import aiohttp
import pytest

from followd.testing.wamp import Limits
from tests.support.database import upto

FAIL_WRITES = """
CREATE FUNCTION public.refuse() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN RAISE USING ERRCODE = TG_ARGV[0], MESSAGE = TG_ARGV[1]; END $$
"""


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr("followd.observe.faults._LASTING", 0.2)
    monkeypatch.setattr("followd.runtime.heartbeat._INTERVAL", 0.05)
    monkeypatch.setattr("followd.ingest.ingester._SETTLED_AFTER", 0.1)
    monkeypatch.setattr("followd.ingest.requests._LASTING", 0.2)
    monkeypatch.setattr("followd.observe.endpoints._SUMMARY_KEPT", 0)


async def get(follower, path):
    async with aiohttp.request("GET", f"{follower.url}/{path}") as response:
        return response.status, await response.text()


async def refuse(db, table, code, message):
    await db.execute(
        f"CREATE OR REPLACE TRIGGER refuse BEFORE INSERT OR UPDATE ON followd.{table}"
        f" FOR EACH ROW EXECUTE FUNCTION public.refuse('{code}', '{message}')"
    )


@pytest.mark.long
async def test_a_full_disk_is_not_blamed_on_the_source(cloud, db, follow, app, cli, logs, status):
    table, entry = "pages", "ingest_interrupted"
    follower = await follow(app)
    await db.execute(FAIL_WRITES)
    await refuse(db, table, "disk_full", "No space left on device")
    cloud.append("s")
    assert "No space left" in (await logs.seen(entry))["error"]
    assert (await status("No space left")).startswith("Needs attention")
    code, why = await get(follower, "readyz")
    assert (code, "No space left" in why) == (503, True)
    assert "followd_database_up 0.0" in (await get(follower, "metrics"))[1]
    doctor = await cli("doctor")
    assert (doctor.status, "No space left" in doctor.out) == (1, True)

    await refuse(db, table, "io_error", "Input/output error")
    assert "Input/output" in (await logs.seen(entry, 2))["error"]
    await db.execute(f"DROP TRIGGER refuse ON followd.{table}")
    assert await db.effects(1) == {"s": [1]}
    await status("Caught up")
    assert (await get(follower, "readyz"))[0] == 200
    assert logs.named("source_unavailable") == []


@pytest.mark.long
async def test_a_handler_that_cannot_move_its_cursor(cloud, db, follow, app, logs, status):
    cloud.append("s")
    follower = await follow(app)
    await db.effects(1)
    await db.execute(FAIL_WRITES)
    await refuse(db, "cursors", "disk_full", "No space left on device")
    cloud.append("s")
    assert "No space left" in (await logs.seen("dispatch_interrupted"))["error"]
    assert "No space left" in await status("effects cannot work")
    assert (await get(follower, "readyz"))[0] == 503
    await db.execute("DROP TRIGGER refuse ON followd.cursors")
    assert await db.effects(2) == {"s": upto(2)}
    await status("Caught up")


@pytest.mark.long
async def test_a_replica_that_cannot_open_connections_is_not_ready(
    cloud, db, new_role, follow, app, logs, status
):
    role, url = await new_role()
    await db.execute(f"ALTER ROLE {role} SUPERUSER")
    follower = await follow(app, FOLLOWD_DATABASE_URL=url)
    await status("Caught up")
    await db.execute(f"ALTER ROLE {role} PASSWORD 'rotated'")
    cloud.append("s")  # The handler's connection has yet to be opened, or has been closed as idle.
    await db.execute(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
        f" WHERE usename = '{role}' AND query ~ 'claim|COMMIT|ROLLBACK'"
    )

    async def refused():
        code, why = await get(follower, "readyz")
        return code == 503 and "password" in why

    await db.until(refused)
    assert "followd_database_up 0.0" in (await get(follower, "metrics"))[1]
    await db.execute(f"ALTER ROLE {role} PASSWORD '{role}'")
    assert await db.effects(1) == {"s": [1]}
    await status("Caught up")


@pytest.mark.long
async def test_pages_that_fail_while_notices_come(cloud, db, follow, app, status):
    await follow(app)
    cloud.faults.fail(10**6, status=429, route="page")
    cloud.append("s")
    await status(", stalled,", "wamp cannot be followed: pages: HTTP 429")
    cloud.faults.clear()
    assert await db.effects(1) == {"s": [1]}
    await status("Caught up")


@pytest.mark.parametrize("limits", [Limits.unlimited(notice_interval=0.01, keep_alive=0.05)])
@pytest.mark.long
async def test_notices_that_stay_unreadable(cloud, db, follow, app, logs, status, monkeypatch):
    with monkeypatch.context() as changed_format:
        changed_format.setattr("followd.testing.wamp.wire.notice", lambda *_: b"{")
        changed_format.setattr("followd.sources.wamp.notices.backoff", lambda *_, **__: 0.1)
        cloud.append("s")
        cloud.append("t")
        await follow(app)
        await logs.seen("source_unavailable")
        await status(", stalled,", "wamp cannot be followed: its notices cannot be read")
    cloud.faults.shut_down_streams(0)
    assert await db.effects(2) == {"s": [1], "t": [1]}
    await status("Caught up")


async def test_a_log_whose_id_is_refused(cloud, follow, app, status):
    cloud.append("odd#2")
    await follow(app)
    assert "Caught up" not in await status("log odd#2 is not followed")


@pytest.mark.long
async def test_a_source_that_was_removed_can_be_retired(
    cloud, wardrik, db, follow, app, cli, status
):
    wardrik.append("agent")
    first = await follow(app)
    await db.until("SELECT true FROM effects")
    assert "still follows" in (await cli("drop-source", "wardrik")).err
    await first.stop()
    await db.execute("UPDATE followd.logs SET head = head + 1 WHERE source = 'wardrik'")
    second = await follow(app, WARDRIK_API=None, WARDRIK_TOKEN=None)
    await status("followd drop-source wardrik")
    assert "did you mean" in (await cli("drop-source", "wardrick")).err
    assert (await cli("drop-source", "wardrik")).status == 0
    await status("Caught up")
    assert (await cli("wait", "effects", "--timeout", "20")).status == 0
    assert await db.value("SELECT count(*) FROM followd.events WHERE source = 'wardrik'")
    await second.stop()
    await follow(app)
    await status("wardrik ingested by")
