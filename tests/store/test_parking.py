"""Parked and postponed work comes back, also when another transaction is at work in its log."""

from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from followd.event import Record
from followd.store import registry, waits
from followd.store.cursors import Cursors, Wait
from followd.store.logs import Logs, new_page
from tests.support.queue import cursor_of, handler

HOUR = timedelta(hours=1)
PARKED = "SELECT count(*) FROM followd.work WHERE due = '-infinity'"


@pytest.fixture
async def silence(start):
    """Two replicas, a handler with a follower, and a function that parks that handler's log."""
    quiet, follower = handler(types="type", quiet_for=HOUR), handler("follower", after="h")
    one, two = await start(quiet, follower), await start(quiet, follower)
    await one.store("s")
    (page,) = await two.claim(quiet)

    async def park(awaits="silence"):
        wait = Wait(datetime.now(UTC) + HOUR, awaits)
        await Cursors(two.database, quiet).park([(cursor_of(page), wait)])

    return one, two, follower, park


async def end_the_silence(replica, queries):
    """The handler does not want this Event, so storing it leaves its row of work alone."""
    queries.tag = replica.database.tag
    record = Record(2, "id", "unwanted", datetime.now(UTC), msgspec.Raw(b"{}"))
    page = new_page(replica.keys["s"], 1, [record], True, None)
    assert (await Logs(queries, "wamp", "default").store([page], ["s"])).grown


async def test_a_silence_is_not_awaited_while_the_next_page_commits(silence, db):
    one, _, _, park = silence
    async with one.database.transaction() as tx:
        await end_the_silence(one, tx)
        await park()
    assert await db.value(PARKED) == 0


async def test_a_page_ends_a_silence_while_a_follower_parks_behind_it(silence, db):
    one, two, follower, park = silence
    await park()
    assert await db.value(PARKED) == 1
    await db.execute("UPDATE followd.work SET since = since - interval '1 minute'")
    async with two.database.transaction() as tx:
        assert await two.claim(follower, tx) == []
        await end_the_silence(one, one.database)
    assert await db.rows(
        "SELECT name FROM followd.work JOIN followd.handlers ON key = handler"
        " WHERE due = '-infinity'"
    ) == [("follower",)]


async def try_follower(replica, db, follower):
    """Have a follower that has waited for a minute find its log blocked."""
    await db.execute("UPDATE followd.work SET since = since - interval '1 minute'")
    assert await replica.claim(follower) == []


async def test_a_follower_lags_while_its_upstream_waits_for_a_return(silence, db):
    one, _, follower, park = silence
    await park("return")
    await try_follower(one, db, follower)
    owed = (await one.summary(follower)).live
    assert (owed.logs, owed.lag_seconds >= 60) == (1, True)


async def test_an_old_replica_parks_no_handler_whose_after_was_removed(silence, start, db):
    old, _, follower, park = silence
    await park()
    await start(handler("follower"))
    await try_follower(old, db, follower)
    assert await db.value(PARKED) == 1


async def test_removing_after_frees_the_rest_of_the_chain(start, db):
    late, last = handler(delay=HOUR), handler("last", after="middle")
    one = await start(late, handler("middle", after="h", types="other"), last)
    await one.store("s")
    (page,) = await one.claim(late)
    wait = Wait(datetime.now(UTC) + HOUR, "source")
    await Cursors(one.database, late).park([(cursor_of(page), wait)])
    await try_follower(one, db, last)
    assert await db.value(PARKED) == 2
    await registry.register(one.database, [handler("middle", types="other")], {})
    assert await one.handle(last) == [("s", 1)]


async def test_parked_work_is_watched_although_no_handler_has_a_timing(silence, db):
    one, _, follower, park = silence
    await park()
    await try_follower(one, db, follower)
    await db.execute("UPDATE followd.handlers SET state = 'dropped' WHERE name = 'h'")
    assert await waits.follow_timings(one.database) == (True, True)


async def test_a_handler_goes_on_although_its_follower_is_being_postponed(start, db):
    first, middle, last = handler(), handler("middle", after="h"), handler("last", after="middle")
    one, two = await start(first, middle, last), await start(first, middle, last)
    await one.store("s")
    await db.execute("UPDATE followd.work SET since = since - interval '1 hour'")
    assert await two.handle(middle) == []
    async with two.database.transaction() as postponing, one.database.transaction() as committing:
        pages = await one.claim(first, committing)
        # As in the middle of the commit, the first handler's row cannot be pinned.
        await committing.script(
            "SELECT FROM followd.work WHERE handler = (SELECT min(key) FROM followd.handlers)"
            " FOR UPDATE"
        )
        assert await two.claim(last, postponing) == []
        await committing.script(one.advance(first, pages))
    assert await two.handle(middle) == [("s", 1)]
    assert await two.handle(last) == [("s", 1)]
