"""An open snapshot keeps every dead row. That must neither slow the queue nor hide work in it."""

import pytest

from followd.store.lookout import floors_of
from tests.support.database import poll
from tests.support.queue import handler, listener

LOGS = [f"s{number}" for number in range(20)]
LOWEST_FLOOR = """
SELECT min(value::timestamptz) FROM jsonb_each_text($1::jsonb - 'epoch')
"""


async def raise_floors(replica, db):
    """Beat until every floor has passed the present moment."""
    now = await db.value("SELECT now()")

    async def look():
        await replica.beat()
        floors = floors_of(replica.database.tag)
        return await db.value(LOWEST_FLOOR, floors) > now

    await poll(look)


@pytest.mark.long
async def test_costs_do_not_grow_with_dead_rows(start, db, other):
    first, follower, heard = handler(), handler("follower", after="h"), listener()
    replica = await start(first, follower, heard)
    # Autovacuum's reads would be counted too.
    for table in ("work", "cursors", "logs", "pages", "replicas"):
        await db.execute(f"ALTER TABLE followd.{table} SET (autovacuum_enabled = off)")

    async def costs():
        """The least of several rounds, since the update that leaves a full page reads more."""
        await raise_floors(replica, db)
        rounds = [
            {
                "store": await replica.buffers(replica.store("s0")),
                "scrape": await replica.buffers(replica.summary(first)),
                "handler": await replica.buffers(replica.handle(first)),
                "follower": await replica.buffers(replica.handle(follower)),
                "listener": await replica.buffers(replica.handle(heard)),
                "idle claim": await replica.buffers(replica.handle(heard)),
                "heartbeat": await replica.buffers(replica.beat()),
            }
            for _ in range(3)
        ]
        return {name: min(each[name] for each in rounds) for name in rounds[0]}

    async def work(rounds):
        for _ in range(rounds):
            await replica.store(*LOGS)
            for each in (first, follower):
                assert len(await replica.handle(each)) == len(LOGS)
            pages = await replica.claim(handler(heard.name))  # all at once, which is quicker
            await replica.database.fetch(replica.advance(heard, pages))

    await other.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT txid_current()")
    await work(25)  # Enough for each index to have a second level.
    before = await costs()
    await work(100)
    await db.execute("ANALYZE")  # It finds the queue empty, so that any plan looks cheap.
    after = await costs()
    assert {name: (before[name], n) for name, n in after.items() if n > before[name] + 15} == {}


async def test_work_that_commits_late_stays_above_the_floor(start, db, other):
    h = handler()
    replica = await start(h)
    await replica.store("s")
    await other.execute("BEGIN")
    # This stands for a store whose commit is slow: the row is written, and nobody sees it yet.
    (rest,) = await db.rows("DELETE FROM followd.work RETURNING log, upto, after, handler, live")
    await other.execute(
        "INSERT INTO followd.work (log, upto, after, handler, live) VALUES ($1, $2, $3, $4, $5)",
        *rest,
    )
    written = await db.value("SELECT now()")
    await db.until("SELECT now() > $1::timestamptz + '2.2s'", written)
    assert (await replica.beat()).due == []
    await other.execute("COMMIT")
    assert (await replica.beat()).due != []
    assert (await replica.summary(h)).live.events == 1
    assert await replica.handle(h) == [("s", 1)]


async def test_floors_from_before_a_restore_are_not_used(start, db):
    h = handler()
    replica = await start(h)
    await replica.beat()
    await replica.store("s")
    await db.execute("UPDATE followd.work SET due = due - interval '1 day'")
    await db.execute("VACUUM FULL followd.logs")  # Like a restore, this changes the epoch.
    assert await replica.handle(h) == [("s", 1)]


async def test_work_below_a_floor_is_found_by_the_next_full_look(start, db, monkeypatch):
    monkeypatch.setattr("followd.store.lookout._FULL_LOOK_INTERVAL", 0.1)
    monkeypatch.setattr("followd.store.lookout._FULL_LOOK_SHARE", 1)
    h = handler()
    replica = await start(h)
    await replica.beat()
    await replica.store("s")
    await db.execute("UPDATE followd.work SET due = due - interval '1 day'")

    async def has_work():
        return (await replica.beat()).due

    await poll(has_work)
    assert await replica.handle(h) == [("s", 1)]
