"""A statement that `tx` has run before takes a shorter way, on which every guard still holds."""

import asyncio

import asyncpg
import pytest

from followd.postgres.database import Database
from followd.postgres.lending import lend, take_back
from followd.postgres.transaction import HandlerPool

LOCK = "SELECT pg_advisory_xact_lock($1)"


@pytest.fixture(params=["dsn", "pooled"])
def url(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
async def pool(url):
    database = await Database.open(url)
    pool = HandlerPool(database, 2)
    yield pool
    pool.close()
    await database.close()


@pytest.fixture
async def transaction(pool):
    async with pool.transaction() as transaction:
        await transaction.connection.execute(LOCK, 1)
        yield transaction


async def test_it_gives_its_status_and_ends_with_the_call(transaction):
    tx = lend(transaction.connection)
    assert await tx.execute(LOCK, 1) == "SELECT 1"
    late = tx.execute(LOCK, 1)
    take_back(tx)
    with pytest.raises(asyncpg.InterfaceError, match="after the call"):
        await late


async def test_one_that_is_left_running_stops_the_commit_and_any_other(transaction):
    tx = transaction.connection
    running = asyncio.create_task(tx.execute(LOCK, 1))
    await asyncio.sleep(0)
    with pytest.raises(asyncpg.InterfaceError, match="await every query"):
        await transaction.commit()
    with pytest.raises(asyncpg.InterfaceError, match="another operation"):
        await tx.execute(LOCK, 1)
    assert await running == "SELECT 1"


async def test_a_lock_timeout_spoils_the_transaction_though_it_is_caught(pool, transaction):
    tx = transaction.connection
    transaction.expect_lock_timeouts()
    await transaction.script("SET LOCAL lock_timeout = '1ms'")
    async with pool.transaction() as other:
        await other.connection.execute(LOCK, 2)
        with pytest.raises(asyncpg.LockNotAvailableError):
            await tx.execute(LOCK, 2)
    for step in (tx.execute(LOCK, 1), transaction.commit()):
        with pytest.raises(asyncpg.LockNotAvailableError):
            await step


@pytest.mark.parametrize("method", ["execute", "_execute"])
async def test_a_tracer_sees_every_one(pool, monkeypatch, method):
    seen, plain = [], getattr(asyncpg.Connection, method)

    def traced(connection, query, *args, **options):
        seen.append(query)
        return plain(connection, query, *args, **options)

    monkeypatch.setattr(asyncpg.Connection, method, traced)
    async with pool.transaction() as transaction:
        for key in range(3):
            await transaction.connection.execute(LOCK, key)
    assert seen.count(LOCK) == 3


async def test_a_query_logger_sees_it(transaction):
    logged = asyncio.Queue()
    with transaction.connection.query_logger(logged.put_nowait):
        await transaction.connection.execute(LOCK, 1)
    assert (await asyncio.wait_for(logged.get(), 10)).query == LOCK


async def test_common_arrays_need_no_look_up_and_keep_their_elements_codecs(transaction):
    tx, query = transaction.connection, "SELECT $1::bool[], $2::int8[], $3::jsonb[]"
    row = await tx.fetchrow(query, [True, None], [[1], [2]], [{"a": 1}])
    assert tuple(row) == ([True, None], [[1], [2]], ['{"a": 1}'])
    assert not await tx.fetch("SELECT FROM pg_prepared_statements WHERE statement ~ '^WITH REC'")
    with pytest.raises(asyncpg.DataError, match="fraction"):
        await tx.fetchrow(query, [], [2.5], [])


async def test_it_is_not_described_again_even_between_other_statements(transaction, monkeypatch):
    tx = transaction.connection
    assert await tx.fetchval("SELECT $1::text", "a") == "a"
    described, get_statement = [], asyncpg.Connection._get_statement

    async def counting(connection, query, *args, **options):
        if not connection._stmt_cache_enabled:
            described.append(query)
        return await get_statement(connection, query, *args, **options)

    monkeypatch.setattr(asyncpg.Connection, "_get_statement", counting)
    assert await tx.execute(LOCK, 1) == "SELECT 1"
    assert await tx.fetchval("SELECT $1::text", "b") == "b"
    assert described == []
