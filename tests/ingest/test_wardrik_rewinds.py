"""When Wardrik has dropped events, or has been wiped or restored."""

import copy
from datetime import UTC, datetime, timedelta

import aiohttp
import pytest

from tests.support.growing import grow_wardrik, trail
from tests.support.wardrik import handled_once

pytestmark = pytest.mark.usefixtures("brisk")


async def lost_events(follower):
    async with aiohttp.ClientSession() as http, http.get(f"{follower.url}/metrics") as reply:
        (line,) = [x for x in (await reply.text()).splitlines() if x.startswith("followd_lost_")]
    assert line.startswith('followd_lost_events{source="wardrik"}')
    return float(line.split()[-1])


def restore(wardrik, backup):
    vars(trail(wardrik, "agents/a")).update(vars(backup))


async def lineage(db, log):
    return {name: seen for name, seen in (await db.effects()).items() if name.startswith(log)}


both_logs = pytest.mark.parametrize("log", ["agents/a", "audit"])


@both_logs
@pytest.mark.many_cases
async def test_a_loss_reaches_handlers_in_order(wardrik, db, follow, app, cli, log):
    grow_wardrik(wardrik, log, 3)
    follower = await follow(app)
    await handled_once(wardrik, db)
    await follower.stop()
    grow_wardrik(wardrik, log, 10)
    trail(wardrik, log).trim(9)
    follower = await follow(app)
    await handled_once(wardrik, db)
    assert await lineage(db, log) == {log: [1, 2, 3, 8, 9, 10]}
    assert await db.rows(
        "SELECT type, run_id, data FROM followd.events WHERE log_id = $1 AND sequence = 8", log
    ) == [("wardrik.events.dropped", None, '{"after": 3, "oldest": 9}')]
    assert await lost_events(follower) == 5
    assert f"lost: Events 4 to 8 of {log}" in (await cli("status")).out


async def test_dropping_what_is_stored_is_no_loss(wardrik, db, follow, app):
    grow_wardrik(wardrik, "agents/a", 3)
    follower = await follow(app)
    await handled_once(wardrik, db)
    wardrik.trim("a", keep_from=4)
    wardrik.append("a")
    await handled_once(wardrik, db)
    assert await lineage(db, "agents/a") == {"agents/a": [1, 2, 3, 4]}
    assert await lost_events(follower) == 0


async def test_a_loss_before_the_first_read_is_no_alarm(wardrik, db, follow, app, logs):
    heard = []

    @app.listener("recent")
    async def hear(event):
        heard.append(event.sequence)

    wardrik.define("a", time=(yesterday := datetime.now(UTC) - timedelta(days=1)))
    for time in (yesterday, yesterday, None):
        wardrik.append("a", time=time)
    wardrik.trim("a", keep_from=3)
    follower = await follow(app)
    await handled_once(wardrik, db)
    assert await lineage(db, "agents/a") == {"agents/a": [2, 3, 4]}
    assert heard == [4]
    assert await lost_events(follower) == 0
    assert not logs.named("events_lost")


@both_logs
@pytest.mark.parametrize("running", [True, False], ids=["running", "down"])
@pytest.mark.parametrize(("kept", "regrown"), [(0, 2), (0, 9), (4, 5), (4, 6), (4, 9)])
@pytest.mark.many_cases
async def test_a_rewound_log_goes_on_as_a_new_one(
    wardrik, db, follow, app, log, running, kept, regrown
):
    grow_wardrik(wardrik, log, 6)
    follower = await follow(app)
    await handled_once(wardrik, db)
    before = await db.rows("SELECT * FROM followd.events WHERE log_id = $1", log)
    if not running:
        await follower.stop()
    trail(wardrik, log).rewind(kept)
    grow_wardrik(wardrik, log, regrown)
    if not running:
        await follow(app)
    elif regrown == 6:
        wardrik.faults.cut_streams()  # The restart is all there is to tell of it.
    await handled_once(wardrik, db)
    assert await lineage(db, log) == {
        log: [1, 2, 3, 4, 5, 6],
        f"{log}#2": list(range(kept + 1, regrown + 1)),
    }
    assert await db.rows("SELECT * FROM followd.events WHERE log_id = $1", log) == before


async def test_a_sweep_finds_a_rewind_that_nothing_told_of(wardrik, db, follow, app):
    grow_wardrik(wardrik, "agents/a", 3)
    await follow(app, FOLLOWD_SWEEP_INTERVAL="300ms")
    await handled_once(wardrik, db)
    wardrik.rewind("a", to=2)
    wardrik.append("a")
    await handled_once(wardrik, db)


async def test_a_log_that_is_empty_at_the_start_and_then_regrows(wardrik, db, follow, app):
    grow_wardrik(wardrik, "agents/a", 5)
    follower = await follow(app)
    await handled_once(wardrik, db)
    await follower.stop()
    wardrik.rewind("a", to=0)
    polls = wardrik.stats.by_route["head"]
    await follow(app)
    await wardrik.until(lambda: wardrik.stats.by_route["head"] > polls + 1)
    wardrik.append("a")
    await handled_once(wardrik, db)


@both_logs
@pytest.mark.many_cases
async def test_rewound_again_and_again(wardrik, db, follow, app, log):
    grow_wardrik(wardrik, log, 6)
    await follow(app)
    for kept, regrown in ((4, 8), (6, 7), (2, 3)):
        await handled_once(wardrik, db)
        trail(wardrik, log).rewind(kept)
        grow_wardrik(wardrik, log, regrown)
    await handled_once(wardrik, db)
    later = {name.removeprefix(log): seen for name, seen in (await lineage(db, f"{log}#")).items()}
    assert later == {"#2": [5, 6, 7, 8], "#3": [7], "#4": [3]}


@pytest.mark.parametrize(("kept", "regrown"), [(0, 1), (0, 0), (3, 3)])
@pytest.mark.many_cases
async def test_a_backup_that_undoes_a_rewind_doubles_nothing(
    wardrik, db, follow, app, logs, kept, regrown
):
    grow_wardrik(wardrik, "agents/a", 8)
    backup = copy.deepcopy(trail(wardrik, "agents/a"))
    grow_wardrik(wardrik, "agents/a", 10)
    await follow(app)
    await handled_once(wardrik, db)
    wardrik.rewind("a", to=kept)
    grow_wardrik(wardrik, "agents/a", regrown)
    await logs.seen("log_rewound")
    await handled_once(wardrik, db)
    restore(wardrik, backup)
    wardrik.append("a")
    await handled_once(wardrik, db)
    assert (await db.effects())["agents/a#3"] == [9]


async def test_a_backup_with_events_that_were_dropped_doubles_nothing(wardrik, db, follow, app):
    grow_wardrik(wardrik, "agents/a", 105)
    backup = copy.deepcopy(trail(wardrik, "agents/a"))
    grow_wardrik(wardrik, "agents/a", 110)
    wardrik.trim("a", keep_from=101)
    await follow(app)
    await handled_once(wardrik, db)
    restore(wardrik, backup)
    wardrik.append("a")
    await db.until("SELECT true FROM effects WHERE log_id = 'agents/a#2' AND sequence = 106")
    assert (await db.effects())["agents/a#2"] == [106]


@pytest.mark.long
async def test_survivors_behind_a_broken_event_are_not_handled_again(wardrik, db, follow, app, cli):
    grow_wardrik(wardrik, "agents/a", 2)
    wardrik.append_raw("a", b"{}")
    grow_wardrik(wardrik, "agents/a", 1200)
    await follow(app)
    await db.trouble("agents/a")
    await cli("accept-gap", "agents/a")
    await db.effects(1200)
    wardrik.rewind("a", to=5)
    wardrik.append("a")
    assert (await db.effects(1201))["agents/a#2"] == [6]


@both_logs
@pytest.mark.many_cases
async def test_a_log_that_was_dropped_whole_and_then_wiped(wardrik, db, follow, app, log):
    grow_wardrik(wardrik, log, 5)
    trail(wardrik, log).trim(6)
    await follow(app)
    await db.effects(2)
    trail(wardrik, log).rewind(0)
    grow_wardrik(wardrik, log, 2)
    await handled_once(wardrik, db)
    assert await lineage(db, log) == {log: [5], f"{log}#2": [1, 2]}


async def test_pruned_events_that_survive_are_not_handled_again(wardrik, db, follow, app):
    grow_wardrik(wardrik, "agents/a", 6)
    await follow(app, FOLLOWD_RETENTION="1ms")
    await db.effects(7)
    await db.until("SELECT NOT EXISTS (SELECT FROM followd.pages)")
    wardrik.rewind("a", to=4)
    grow_wardrik(wardrik, "agents/a", 7)
    assert (await db.effects(10))["agents/a#2"] == [5, 6, 7]


async def test_a_rewound_audit_log_still_finds_agents(wardrik, db, follow, app):
    grow_wardrik(wardrik, "audit", 6)
    await follow(app)
    await handled_once(wardrik, db)
    wardrik.rewind("audit", to=0)
    wardrik.define("brief")
    wardrik.forget("brief")
    await handled_once(wardrik, db)


async def test_an_outage_is_no_rewind(wardrik, db, follow, app, logs):
    grow_wardrik(wardrik, "agents/a", 3)
    await follow(app)
    await handled_once(wardrik, db)
    await wardrik.stop()
    await logs.seen("source_unavailable")
    wardrik.append("a")
    await wardrik.start()
    await handled_once(wardrik, db)
    assert await lineage(db, "agents/a") == {"agents/a": [1, 2, 3, 4]}
