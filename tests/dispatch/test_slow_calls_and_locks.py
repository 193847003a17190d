"""Groups give way: to a handler's own slow calls, and to the locks of the user's other programs."""

import asyncio
from collections import Counter
from contextlib import suppress

import asyncpg
import pytest

from followd import App
from tests.support.database import record, upto


@pytest.mark.long
async def test_slow_calls_are_not_cancelled_once_one_has_shown(cloud, db, follow, monkeypatch):
    for module in ("sizing", "decision"):
        monkeypatch.setattr(f"followd.dispatch.{module}.SLOW_CALL", 0.5)
    app, slow_calls = App(), Counter()

    @app.handler("effects")
    async def handle(event, tx):
        await record(event, tx)
        if "slow" in event.data:
            slow_calls[event.log_id, event.sequence] += 1
            await asyncio.sleep(1)

    def append(logs, length):
        for sequence in upto(length):
            for log in logs:
                cloud.append(log, data={"slow": True} if sequence % 10 == 0 else {})

    await follow(app)
    append(["first"], 30)
    await db.effects(30)
    slow_calls.clear()
    await follow(app)
    logs = [f"s{n}" for n in range(20)]
    append(logs, 20)
    assert await db.effects(430) == {"first": upto(30)} | {log: upto(20) for log in logs}
    assert set(slow_calls.values()) == {1}


async def update(tx, row):
    await tx.execute("UPDATE accounts SET total = total + 1 WHERE id = $1", row)


async def update_and_swallow_errors(tx, row):
    with suppress(asyncpg.PostgresError):
        async with tx.transaction():
            await update(tx, row)


@pytest.mark.parametrize(
    ("kind", "effect"),
    [("handler", update), ("batch_handler", update), ("handler", update_and_swallow_errors)],
)
@pytest.mark.many_cases
async def test_a_web_app_is_never_the_victim_of_a_groups_deadlock(
    cloud, db, dsn, follow, monkeypatch, kind, effect
):
    """The group locks row 2 and then wants row 1. The web app has 1, and waits for 2 first."""
    monkeypatch.setattr("followd.dispatch.calls.TIME_SLICE", 60)
    await db.execute("CREATE TABLE accounts AS SELECT generate_series(0, 2) AS id, 0 AS total")
    app, has_second, web_waits = App(), asyncio.Event(), asyncio.Event()

    async def one(event, tx):
        await effect(tx, event.data["row"])
        if event.data["row"] == 2:
            has_second.set()
            await web_waits.wait()

    async def many(events, tx):
        for event in events:
            await one(event, tx)

    getattr(app, kind)("effects")(one if kind == "handler" else many)
    for row in (0, 2, 1):
        cloud.append("s", data={"row": row})
    web = await asyncpg.connect(dsn)
    async with web.transaction():
        await update(web, 1)
        await follow(app)
        await has_second.wait()
        second = asyncio.create_task(update(web, 2))
        await db.until_blocked()
        web_waits.set()
        await second
    await web.close()
    await db.drained()
    assert await db.rows("SELECT total FROM accounts ORDER BY id") == [(1,), (2,), (2,)]


async def test_one_event_waits_for_a_lock_for_as_long_as_it_takes(cloud, db, dsn, follow, logs):
    await db.execute("CREATE TABLE accounts AS SELECT 1 AS id, 0 AS total")
    app, waits = App(), []

    @app.batch_handler("effects")
    async def handle(events, tx):
        waits.append((len(events), await tx.fetchval("SHOW lock_timeout")))
        for _ in events:
            await update(tx, 1)

    for _ in range(3):
        cloud.append("s")
    web = await asyncpg.connect(dsn)
    async with web.transaction():
        await update(web, 1)
        await follow(app)
        await db.until(lambda: (1, "0") in waits)
    await web.close()
    await db.drained()
    assert waits[0] == (3, "250ms")
    assert await db.value("SELECT total FROM accounts") == 4
    assert logs.named("handler_failed") == []
