"""Pruning takes only what is old and what every handler has passed."""

from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from followd import App, FollowdError
from followd.admin import handlers
from followd.store.retention import prune
from tests.support.database import record, upto

WEEK = timedelta(days=7)
OLD = datetime.now(UTC) - 2 * WEEK


async def store_singly(cloud, db, log, times):
    for time in times:
        cloud.append(log, time=time)
        await db.stored(sum(cloud.head(each) for each in cloud.sessions))


async def kept(db):
    return await db.rows("SELECT log_id, sequence FROM followd.events ORDER BY 1, 2")


async def test_only_an_old_prefix_that_is_handled_goes(cloud, db, follow, app, store, cli):
    @app.handler("picky")
    async def picky(event, tx):
        if (event.log_id, event.sequence) == ("failing", 2):
            raise ValueError

    await follow(app)
    await store_singly(cloud, db, "failing", [OLD, OLD, OLD])
    await store_singly(cloud, db, "mixed", [OLD, None, OLD])
    await db.until(
        "SELECT bool_and(after = 1) FROM (SELECT min(after) after FROM followd.work GROUP BY log) w"
        " HAVING count(*) = 1"
    )
    await db.effects(6)
    assert await prune(store, WEEK) == 2
    assert await kept(db) == [("failing", 2), ("failing", 3), ("mixed", 2), ("mixed", 3)]
    assert (await cli("verify", "--deep")).status == 0


async def test_the_service_prunes_and_the_log_goes_on(cloud, db, follow, app, logs):
    old = cloud.fill(600, 2)
    await follow(app, FOLLOWD_RETENTION="5s")
    await db.effects(1200)
    await db.until("SELECT NOT EXISTS (SELECT FROM followd.pages)")
    cloud.append(old[0])
    assert (await db.effects(1201))[old[0]] == upto(3)


async def test_whoever_needs_pruned_events_is_refused(cloud, db, follow, app, store):
    await follow(app)
    await store_singly(cloud, db, "s", [OLD, None])
    await db.effects(2)
    assert await prune(store, WEEK) == 1
    with pytest.raises(FollowdError, match="'effects' needs Events that FOLLOWD_RETENTION has"):
        await handlers.replay(store, app.handlers["effects"], None)

    late, modest = App(), App()
    late.handler("late")(record)
    with pytest.raises(FollowdError, match="give it a `start` later than"):
        await follow(late)
    modest.handler("late", start=OLD + WEEK)(partial(record, handler="late"))
    await follow(modest)
    assert await db.effects(1, "late") == {"s": [2]}
    assert await db.effects() == {"s": [1, 2]}


async def test_a_page_from_when_the_clock_was_behind_waits_for_those_before_it(start, db, store):
    replica = await start()
    for time in (OLD, None, None):
        await replica.store("s", time=time)
    await db.execute("UPDATE followd.pages SET stored_at = $1 WHERE upto = 3", OLD)
    assert await prune(store, WEEK) == 1
    assert await kept(db) == [("s", 2), ("s", 3)]
