"""What a handler may do to its transaction, and what comes of it."""

import asyncio
import json
from decimal import Decimal

import asyncpg
import pytest

from followd import App, RetryAfter, Skip
from tests.support.apps import both_kinds, declare, sql
from tests.support.database import record, upto


async def swallow_a_sql_error(tx):
    try:
        await tx.execute("SELECT 1 / 0")
    except asyncpg.DivisionByZeroError:
        return


async def commit_and_carry_on(tx):
    with pytest.raises(asyncpg.InterfaceError):
        await tx.execute("COMMIT")


async def write_after_a_rollback(tx):
    await tx.execute("ROLLBACK")
    await tx.execute("INSERT INTO effects (handler) VALUES ('stray')")


async def leave_a_query_running(tx):
    leave_a_query_running.task = asyncio.create_task(tx.execute("SELECT pg_sleep(600)"))
    await asyncio.sleep(0)


async def cancel_itself(tx):
    asyncio.current_task().cancel()


def raising(error):
    async def misbehave(tx):
        raise error

    return misbehave


STRAY = "INSERT INTO effects (handler) VALUES ('stray')"
MISBEHAVIOURS = {
    "raises": (raising(ValueError("no good")), "ValueError: no good"),
    "raises CancelledError": (raising(asyncio.CancelledError()), "CancelledError"),
    "exits": (raising(SystemExit(3)), "SystemExit"),
    "loses another connection": (raising(ConnectionResetError("api")), "ConnectionResetError"),
    "raises unstorable text": (raising(ValueError("a\0\ud800\x1b")), r"a\x00\ud800\x1b"),
    "cancels its own task": (cancel_itself, "CancelledError"),
    "always collides": (sql("DO $$ BEGIN RAISE serialization_failure; END $$"), "Serialization"),
    "asks for a Decimal wait": (raising(RetryAfter(Decimal("0.1"))), "RetryAfter"),
    "swallows a SQL error": (swallow_a_sql_error, "InFailedSQLTransactionError"),
    "commits": (sql("COMMIT"), "ended followd's transaction"),
    "commits and carries on": (commit_and_carry_on, "ended followd's transaction"),
    "rolls back": (sql("ROLLBACK"), "ended followd's transaction"),
    "rolls back and begins": (sql("ROLLBACK; BEGIN"), "ended followd's transaction"),
    "rolls back and chains": (sql("ROLLBACK AND CHAIN"), "ended followd's transaction"),
    "writes after a rollback": (write_after_a_rollback, "ended followd's transaction"),
    "writes with its rollback": (sql(f"ROLLBACK; {STRAY}"), "ended followd's transaction"),
    "commits one of its own": (
        sql(f"ROLLBACK; BEGIN; {STRAY}; COMMIT"),
        "ended followd's transaction",
    ),
    "breaks a deferred constraint": (sql("INSERT INTO pair VALUES (1), (1)"), "UniqueViolation"),
    "leaves a query running": (leave_a_query_running, "another operation is in progress"),
    "ends its backend": (sql("SELECT pg_terminate_backend(pg_backend_pid())"), "was lost"),
    "closes the connection": (lambda tx: tx.close(), "was lost"),
}


@both_kinds
@pytest.mark.parametrize(("misbehave", "error"), MISBEHAVIOURS.values(), ids=MISBEHAVIOURS)
@pytest.mark.many_cases
async def test_a_failure_is_that_events_alone(cloud, db, follow, kind, misbehave, error):
    await db.execute("CREATE TABLE pair (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    app, broken = App(), True

    async def one(event, tx):
        await record(event, tx)
        if broken and (event.log_id, event.sequence) == ("bad", 7):
            await misbehave(tx)

    declare(app, kind, one)
    for log in ("a", "bad", "z"):
        for _ in range(12):
            cloud.append(log)
    await follow(app)

    sequence, stored_error = await db.failure("bad")
    assert (sequence, error in stored_error) == (7, True), stored_error
    assert await db.effects(30) == {"a": upto(12), "bad": upto(6), "z": upto(12)}
    broken = False
    assert await db.effects(36) == {"a": upto(12), "bad": upto(12), "z": upto(12)}
    assert await db.effects(0, "stray") == {}
    assert await db.value("SELECT count(*) FROM followd.cursors WHERE attempts > 0") == 0


def running(function):
    """An app that calls `function(tx)` before it records each Event."""
    app = App()

    @app.handler("effects", concurrency=1, max_events=1)
    async def handle(event, tx):
        await function(tx)
        await record(event, tx)

    return app


async def test_json_parameters_take_text_and_objects(cloud, db, follow):
    await db.execute("CREATE TABLE docs (a jsonb, b json)")
    values = [json.dumps({"k": 1}), {"k": 1}, [{"k": 1}]]

    async def write(tx):
        await tx.executemany("INSERT INTO docs VALUES ($1, $2)", [(v, v) for v in values])
        await tx.copy_records_to_table("docs", records=[(v, v) for v in values])
        assert await tx.fetchval("SELECT a FROM docs LIMIT 1") == '{"k": 1}'
        assert isinstance(tx, asyncpg.Connection)

    cloud.append("s")
    await follow(running(write))
    await db.effects(1)
    kinds = await db.rows("SELECT jsonb_typeof(a), json_typeof(b) FROM docs")
    assert kinds == [("object", "object"), ("object", "object"), ("array", "array")] * 2


async def test_a_nested_transaction_is_a_savepoint(cloud, db, follow):
    async def nest(tx):
        with pytest.raises(asyncpg.DivisionByZeroError):  # noqa: PT012
            async with tx.transaction():
                await tx.execute(STRAY)
                await tx.execute("SELECT 1 / 0")
        async with tx.transaction():
            await tx.execute("INSERT INTO effects (handler, sequence) VALUES ('kept', 1)")
        assert [row[0] async for row in tx.cursor("SELECT generate_series(1, 3)")] == [1, 2, 3]

    cloud.append("s")
    await follow(running(nest))
    assert await db.effects(1) == {"s": [1]}
    assert (await db.effects(0, "kept"), await db.effects(0, "stray")) == ({None: [1]}, {})


async def test_tx_is_unusable_after_its_transaction(cloud, db, follow):
    kept = []

    async def keep(tx):
        kept.append(tx)

    cloud.append("s")
    cloud.append("s")
    await follow(running(keep))
    await db.effects(2)
    with pytest.raises(asyncpg.InterfaceError):
        await kept[0].execute(STRAY)


async def test_settings_and_roles_do_not_outlast_the_transaction(cloud, db, follow):
    seen = []
    app = App()

    @app.handler("effects", concurrency=1, max_events=1)
    async def handle(event, tx):
        seen.append(tuple(await tx.fetchrow("SELECT current_user, current_schemas(false)")))
        await record(event, tx)
        await tx.execute("SET search_path = pg_catalog; SET LOCAL ROLE pg_monitor")

    for _ in range(3):
        cloud.append("s")
    await follow(app)
    assert await db.effects(3) == {"s": upto(3)}
    assert seen == [(await db.value("SELECT current_user"), ["public"])] * 3


async def test_max_events_bounds_a_transaction(cloud, db, follow):
    app = App()
    app.handler("effects", max_events=3)(record)
    cloud.fill(2, 50)
    await follow(app)
    await db.effects(100)
    sizes = await db.rows("SELECT count(*) FROM effects GROUP BY xmin::text")
    assert max(sizes) == (3,)


async def test_handlers_that_deadlock_make_progress_and_do_not_fail(cloud, db, follow, logs):
    await db.execute("CREATE TABLE totals AS SELECT id, 0 AS n FROM generate_series(0, 1) id")
    app, both_hold_one = App(), asyncio.Barrier(2)
    first_calls = {"0", "1"}

    @app.handler("effects")
    async def handle(event, tx):
        mine = int(event.log_id)
        await tx.execute("UPDATE totals SET n = n + 1 WHERE id = $1", mine)
        if event.log_id in first_calls:
            first_calls.remove(event.log_id)
            await both_hold_one.wait()
        try:
            await tx.execute("UPDATE totals SET n = n + 1 WHERE id = $1", 1 - mine)
        except asyncpg.PostgresError:
            raise Skip("a careless handler takes any error for a bad Event") from None
        await record(event, tx)

    for _ in range(40):
        cloud.append("0")
        cloud.append("1")
    await follow(app)
    assert await db.effects(80) == {"0": upto(40), "1": upto(40)}
    assert await db.rows("SELECT n FROM totals") == [(80,), (80,)]
    assert logs.named("handler_interrupted")
    assert logs.named("handler_failed") == []
