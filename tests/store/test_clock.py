"""A step of Postgres's clock, and an Event with a wrong date, have no effect."""

from datetime import UTC, datetime, timedelta

import pytest

from followd import FollowdError
from followd.store.retention import prune
from tests.support.queue import handler, listener

HOUR = timedelta(hours=1)
NEXT_YEAR = datetime.now(UTC) + timedelta(days=365)
either_way = pytest.mark.parametrize("step", [-HOUR, HOUR], ids=["back", "forward"])

SERVER_TIMES = """
SELECT table_name, string_agg(format('%1$I = %1$I - $1::interval', column_name), ', ')
FROM information_schema.columns JOIN information_schema.tables USING (table_schema, table_name)
WHERE table_schema = 'followd' AND table_type = 'BASE TABLE'
  AND data_type = 'timestamp with time zone'
  AND column_name NOT IN ('newest', 'newest_before', 'start_at', 'moved_at')
GROUP BY table_name
"""


async def step_clock(db, step):
    """To the store, a step of the clock is the same as the opposite step of each time it took."""
    tables = await db.rows(SERVER_TIMES)
    await db.execute("BEGIN; LOCK followd.clock_state, followd.replicas")
    for table, assignments in tables:
        await db.execute(f"UPDATE followd.{table} SET {assignments}", step)
    await db.execute("COMMIT")


@either_way
async def test_work_stays_due_and_keeps_its_lag(start, db, step):
    h = handler()
    one, two = await start(h), await start(h)
    await one.store("before")
    await db.execute("UPDATE followd.work SET since = since - interval '100s'")
    await one.beat(), await two.beat()
    await step_clock(db, step)
    await one.store("after")
    for replica in (one, two):
        beat = await replica.beat()
        assert (len(beat.due), beat.evicted) == (1, [])
        assert 100 <= (await replica.summary(h)).live.lag_seconds < 160
    assert await two.handle(h, events=1) + await two.handle(h, events=1) in (
        [("before", 1), ("after", 1)],
        [("after", 1), ("before", 1)],
    )


@either_way
async def test_waits_holds_and_leases_keep_their_length(start, db, step):
    h, heard = handler(), listener(timeout=540)
    one, two = await start(h, heard), await start(h, heard)
    await one.store("s")
    await one.beat(), await two.beat()
    await one.fail(h, wait=600)
    assert await one.claim(heard)
    await db.execute("UPDATE followd.logs SET trouble = 'gap', retry_at = now() + '10min'")
    await step_clock(db, step)
    await two.beat()
    ends = await db.rows(
        """
        SELECT ends - now() BETWEEN '9min' AND '10min 1s' FROM (
            SELECT coalesce(retry_at, held_until) FROM followd.cursors
            UNION ALL SELECT retry_at FROM followd.logs
            UNION ALL SELECT expires_at FROM followd.replicas) waits (ends)
        """
    )
    assert ends == [(True,)] * 5
    await one.beat()
    assert await two.claim(h) == await two.claim(heard) == []


@either_way
@pytest.mark.many_cases
async def test_a_running_service_goes_on(cloud, db, follow, app, logs, step):
    await follow(app)
    await logs.seen("source_connected")
    await db.until("SELECT connected FROM followd.listings")
    await step_clock(db, step)
    await db.until("SELECT steps = 1 FROM followd.clock_state")
    cloud.append("s")
    assert await db.effects(1) == {"s": [1]}
    assert await db.value(
        "SELECT bool_and(now() - since BETWEEN '-1s' AND '1min') FROM ("
        " SELECT since FROM followd.listings UNION ALL SELECT since FROM followd.leases) times"
    )


async def test_a_failure_after_a_step_back_keeps_the_lag(start, db):
    h = handler()
    replica = await start(h)
    await replica.store("s")
    await db.execute("UPDATE followd.work SET since = since - interval '100s'")
    await replica.beat()
    await step_clock(db, -HOUR)
    await replica.beat()
    await replica.fail(h, wait=0)
    assert 100 <= (await replica.summary(h)).live.lag_seconds < 160


async def test_a_step_back_while_no_replica_runs(start, db):
    h = handler()
    old = await start(h)
    await old.store("failing")
    await old.fail(h, wait=0)
    await old.beat()
    await old.store("new")
    await db.execute("DELETE FROM followd.replicas")
    await step_clock(db, -HOUR)
    new = await start(h)
    handled = []

    async def look():
        await new.beat()
        handled.extend(await new.handle(h))
        return len(handled) == 2

    await db.until(look)
    assert sorted(handled) == [("failing", 1), ("new", 1)]


async def test_a_replica_whose_own_clock_stood_still_moves_nothing(start, db):
    h = handler()
    replica = await start(h)
    await replica.beat()
    await step_clock(db, HOUR)
    await db.execute(  # To this one, an hour has passed.
        "INSERT INTO followd.replicas (id, host, pooled, versions, report, expires_at, beat_at)"
        " VALUES ('running', '', true, '{}', '{}', now() + '1min', now())"
    )
    await replica.beat()
    assert await db.value("SELECT steps FROM followd.clock_state") == 0


@pytest.mark.parametrize("pruned", [False, True])
async def test_an_event_dated_next_year_is_history_to_a_new_listener(start, db, pruned):
    replica = await start()
    await replica.store("s", time=NEXT_YEAR)
    await replica.store("s")
    await db.execute("UPDATE followd.pages SET stored_at = now() - interval '2 days'")
    if pruned:
        assert await prune(replica.database, timedelta(days=1)) == 2
        yesterday = datetime.now(UTC) - timedelta(days=1)
        with pytest.raises(FollowdError, match="later than") as refusal:
            await start(handler())
        assert datetime.fromisoformat(str(refusal.value).split()[-3].strip(",")) < yesterday
    await start(heard := listener())
    assert await replica.handle(heard) == []
    await replica.store("s")
    assert await replica.handle(heard) == [("s", 3)]
