"""A handler's tables, functions and types change while it runs."""

from contextlib import suppress
from decimal import Decimal

import asyncpg
import pytest
from sqlalchemy import text

from followd import App
from followd.sqlalchemy import session
from followd.testing import deliver, make_event
from tests.support.apps import deliver_to
from tests.support.database import record

INSERT = "INSERT INTO t VALUES ($1)"
WIDEN = "ALTER TABLE t ALTER v TYPE float8"
PRECISE = 16777217.5  # Neither an integer nor a real can hold it.


@pytest.fixture(params=["direct", "pooled"])
def url(request, dsn):
    return dsn if request.param == "direct" else request.getfixturevalue("pooled")


async def prepared(tx, value):
    await (await tx.prepare(INSERT)).fetch(value)


async def through_a_cursor(tx, value):
    assert [row[0] async for row in tx.cursor(f"{INSERT} RETURNING v", value)] == [value]


async def through_sqlalchemy(tx, value):
    async with session(tx) as s:
        await s.execute(text("INSERT INTO t VALUES (:v)"), {"v": value})


WRITES = [
    lambda tx, value: tx.execute(INSERT, value),
    lambda tx, value: tx.executemany(f"{INSERT} -- many", [(value,)]),
    lambda tx, value: tx.fetchval(f"{INSERT} RETURNING 1", value),
    lambda tx, value: tx.copy_records_to_table("t", records=[(value,)]),
    prepared,
    through_a_cursor,
    through_sqlalchemy,
]


async def test_every_way_to_write_follows_an_altered_column(cloud, db, follow, logs, url):
    await db.execute("CREATE TABLE t (v integer)")
    app = App()

    @app.handler("effects", concurrency=1)
    async def handle(event, tx):
        for write in WRITES:
            await write(tx, event.data["v"])
        await record(event, tx)

    await follow(app, FOLLOWD_DATABASE_URL=url)
    steps = [("integer", 1), ("bigint", 5_000_000_000), ("numeric", 2.75), ("text", "x")]
    for count, (type, value) in enumerate(steps, 1):
        await db.execute(f"TRUNCATE t; ALTER TABLE t ALTER v TYPE {type}")
        cloud.append("s", data={"v": value})
        await db.effects(count)
        assert await db.rows("TABLE t") == [(value,)] * len(WRITES)
    assert logs.named("handler_failed") == logs.named("handler_interrupted") == []


def function(type):
    body = "INSERT INTO t VALUES (x)"
    return f"CREATE FUNCTION put(x {type}) RETURNS void LANGUAGE sql AS '{body}'"


# What there is at first, the change, the handler's statement, and its argument for a value.
CHANGES = {
    "a swapped table": (
        "CREATE TABLE t (v real)",
        "CREATE TABLE u (v float8); ALTER TABLE t RENAME TO old; ALTER TABLE u RENAME TO t",
        INSERT,
        float,
    ),
    "a view": (
        "CREATE TABLE t (v float8); CREATE TABLE old (v real); CREATE VIEW w AS TABLE old",
        "DROP VIEW w; CREATE VIEW w AS TABLE t",
        "INSERT INTO w VALUES ($1)",
        float,
    ),
    "a function": (
        f"CREATE TABLE t (v float8); {function('real')}",
        f"DROP FUNCTION put; {function('float8')}",
        "SELECT put($1)",
        float,
    ),
    "a domain": (
        "CREATE TABLE t (v float8); CREATE DOMAIN d real",
        "ALTER DOMAIN d RENAME TO old; CREATE DOMAIN d float8",
        "INSERT INTO t VALUES ($1::d)",
        float,
    ),
    "a composite's type": (
        "CREATE TABLE t (v float8); CREATE TYPE c AS (a real)",
        "ALTER TYPE c ALTER ATTRIBUTE a TYPE float8",
        "INSERT INTO t SELECT a FROM unnest($1::c[])",
        lambda value: [{"a": value}],
    ),
    "a composite's names": (
        "CREATE TABLE t (v float8); CREATE TYPE c AS (a float8, b float8)",
        "ALTER TYPE c RENAME ATTRIBUTE a TO z; ALTER TYPE c RENAME ATTRIBUTE b TO a;"
        " ALTER TYPE c RENAME ATTRIBUTE z TO b",
        "INSERT INTO t SELECT ($1::c).a",
        lambda value: {"a": value, "b": 0},
    ),
    "an enum": (
        "CREATE TABLE t (v float8); CREATE TYPE e AS ENUM ('1')",
        f"ALTER TYPE e RENAME TO old; CREATE TYPE e AS ENUM ('1', '{PRECISE}')",
        "INSERT INTO t VALUES ($1::e::text::float8)",
        str,
    ),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.many_cases
async def test_a_change_between_transactions(cloud, db, follow, logs, change):
    before, after, statement, argument = CHANGES[change]
    await db.execute(before)
    app = App()

    @app.handler("effects", concurrency=1)
    async def handle(event, tx):
        await tx.execute(statement, argument(event.data["v"]))
        await record(event, tx)

    cloud.append("s", data={"v": 1})
    await follow(app)
    await db.effects(1)
    await db.execute(after)
    cloud.append("s", data={"v": PRECISE})
    await db.effects(2)
    assert await db.value("SELECT max(v) FROM t") == PRECISE
    assert logs.named("handler_failed") == logs.named("handler_interrupted") == []


@pytest.mark.parametrize("change", ["a function", "a domain", "a composite's names"])
@pytest.mark.many_cases
async def test_a_change_that_no_lock_holds_back_repeats_the_transaction(
    cloud, db, follow, url, change
):
    before, after, statement, argument = CHANGES[change]
    await db.execute(before)
    app, pending = App(), [after]

    @app.handler("effects")
    async def handle(event, tx):
        put = await tx.prepare(statement)
        await put.fetch(argument(1))
        if pending:
            await db.execute(pending.pop())
        await put.fetch(argument(PRECISE))
        await record(event, tx)

    cloud.append("s")
    await follow(app, FOLLOWD_DATABASE_URL=url)
    await db.effects(1)
    assert await db.rows("SELECT v FROM t ORDER BY v") == [(1,), (PRECISE,)]


async def test_an_alter_waits_once_a_cached_statement_is_prepared(dsn, db):
    await db.execute("CREATE TABLE t (v real); SET lock_timeout = '10ms'")
    app = App()

    @app.handler("effects", concurrency=1, max_events=1)
    async def handle(event, tx):
        await tx.executemany(INSERT, [])
        with pytest.raises(asyncpg.LockNotAvailableError):
            await db.execute(WIDEN)

    await deliver(app, [make_event(), make_event()], dsn)


@pytest.mark.parametrize("write", [WRITES[0], WRITES[3], through_sqlalchemy])
async def test_an_alter_after_a_savepoint_has_let_go_of_the_table(dsn, db, write):
    await db.execute("CREATE TABLE t (v real)")

    async def handle(event, tx):
        with suppress(KeyError):
            async with tx.transaction():
                await write(tx, 1)
                raise KeyError
        await db.execute(WIDEN)
        await write(tx, PRECISE)

    await deliver_to(handle, dsn)
    assert await db.rows("TABLE t") == [(PRECISE,)]


async def test_a_statement_that_was_prepared_in_a_savepoint_that_rolled_back(db, url):
    await db.execute("CREATE TABLE t (v real)")

    async def handle(event, tx):
        with suppress(KeyError):
            async with tx.transaction():
                insert = await tx.prepare(INSERT)
                raise KeyError
        await db.execute(WIDEN)
        await insert.fetch(PRECISE)
        await insert.executemany([(PRECISE,)])

    await deliver_to(handle, url)
    assert await db.rows("TABLE t") == [(PRECISE,)] * 2


async def test_a_handlers_own_changes(dsn, db):
    await db.execute(f"CREATE TABLE t (v real); {function('real')}")

    async def handle(event, tx):
        await tx.execute(INSERT, 1)
        await tx.execute("SELECT put($1)", 1)
        await tx.execute(f"{WIDEN}; DROP FUNCTION put; {function('float8')}")
        await tx.execute(INSERT, PRECISE)
        await tx.execute("SELECT put($1)", PRECISE)

    await deliver_to(handle, dsn)
    assert await db.rows("SELECT v FROM t ORDER BY v") == [(1,), (1,), (PRECISE,), (PRECISE,)]


async def test_a_stale_result_that_the_handler_swallows_loses_no_write(cloud, db, follow):
    await db.execute("CREATE TABLE t (v varchar(5))")
    app = App()

    @app.handler("effects", concurrency=1)
    async def handle(event, tx):
        with suppress(asyncpg.PostgresError):
            async with tx.transaction():
                await tx.fetch(f"{INSERT} RETURNING v", "x")
        await record(event, tx)

    cloud.append("s")
    await follow(app)
    await db.effects(1)
    await db.execute("ALTER TABLE t ALTER v TYPE varchar(9)")
    cloud.append("s")
    await db.effects(2)
    assert await db.value("SELECT count(*) FROM t") == 2


async def test_an_integer_takes_whole_numbers_only(dsn):
    async def handle(event, tx):
        for type, top in (("int2", 2**15), ("int4", 2**31), ("int8", 2**63)):
            for whole in (-top, top - 1, 2.0, Decimal(3), True):
                assert await tx.fetchval(f"SELECT $1::{type}", whole) == whole
            for wrong in (2.75, Decimal("0.5"), top, "1", float("nan")):
                with pytest.raises(asyncpg.DataError):
                    await tx.fetchval(f"SELECT $1::{type}", wrong)
            with pytest.raises(asyncpg.DataError, match="fraction"):
                await tx.fetchval(f"SELECT $1::{type}[]", [1, 2.75])

    await deliver_to(handle, dsn)
