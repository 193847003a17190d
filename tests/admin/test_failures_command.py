"""`followd failures`, and the traceback that it shows."""

import shlex

import pytest

from followd import App
from followd.testing import deliver, make_event

KEPT = "SELECT count(traceback) FROM followd.cursors"


def failing_app(broken):
    app = App()

    @app.handler("billing")
    async def charge(event, tx):
        if broken:
            try:
                event.data["price"]
            except KeyError as error:
                raise ValueError(f"{event.raw['data'].get('text')} {broken[0]}") from error

    return app


@pytest.mark.long
async def test_the_log_entry_leads_to_the_event_and_the_traceback(cloud, db, follow, cli, logs):
    broken = [cloud.token]
    cloud.append("s 1", data={"price": 1})
    cloud.append("s 1", data={"text": "private\x1b[2J\x9b\0\ud800\r", "token": cloud.token})
    await follow(failing_app(broken))
    entry = await logs.seen("handler_failed")
    assert cloud.token not in await db.value("SELECT max(traceback) FROM followd.cursors")

    shown = await cli(*shlex.split(entry["remedy"].split("`")[1])[1:])
    assert shown.status == 0
    for part in (
        "billing fails on Event 2 of s 1",
        '"text": "private',
        'event.data["price"]',
        "KeyError: 'price'",
        r"ValueError: private\x1b[2J\x9b\x00\ud800\r ***",
        "followd try MODULE:APP billing 's 1' 2 --pdb",
    ):
        assert part in shown.out
    assert "dispatch/calls.py" not in shown.out
    listed = await cli("failures")
    assert "Event 2 of s 1" in listed.out
    assert (shown.out + listed.out).replace("\n", "").isprintable()
    assert cloud.token not in shown.out + listed.out
    assert "private" not in str(logs)

    broken.clear()
    await db.drained()
    assert await db.value(KEPT) == 0
    assert (await cli("failures")).out == "Nothing fails.\n"
    assert (await cli("failures", "billing", "s 1")).out == "billing is not failing there.\n"


@pytest.fixture
async def failed(dsn, db):
    with pytest.raises(ValueError, match="broken"):
        await deliver(failing_app(["broken"]), [make_event(log_id="s")], dsn)
    assert await db.value(KEPT) == 1


@pytest.mark.parametrize("command", [("erase", "s"), ("skip", "billing", "s")])
async def test_the_traceback_goes_with_the_failure(failed, db, cli, command):
    assert (await cli(*command)).status == 0
    assert await db.value(KEPT) == 0


async def test_a_failure_with_no_traceback_shows_its_error(failed, db, cli):
    await db.execute("UPDATE followd.cursors SET traceback = NULL")
    out = (await cli("failures", "billing", "s")).out
    assert "ValueError: None broken" in out
    assert "No traceback" in out
    assert "did you mean 'billing'" in (await cli("failures", "biling")).err
    assert "no log has the id" in (await cli("failures", "billing", "t")).err


async def test_a_flood_is_short_and_hides_no_rare_error(failed, db, cli):
    await db.execute(
        """
        WITH made AS (
            INSERT INTO followd.logs (log_id, source, address)
            SELECT 'f' || n, 'wamp', 'f' || n FROM generate_series(1, 20000) n RETURNING key)
        INSERT INTO followd.cursors
            (log, handler, attempts, failed_sequence, error, failing_since, retry_at)
        SELECT made.key, h.key, 1, 1, 'OSError: ' || made.key || ' (at a.py:1 in f)',
               now() - interval '1h', now()
        FROM made, followd.handlers h WHERE h.name = 'billing'
        """
    )
    out = (await cli("failures")).out
    assert "fails in 20,001 logs" in out
    assert "19,981 more" in out
    assert "ValueError: None broken" in out
    assert len(out.splitlines()) < 50
