"""Nothing that one call leaves behind reaches the next."""

import asyncio
import json
import os
import sys
from contextvars import ContextVar

import asyncpg
import msgspec
import pytest
from sqlalchemy import text

from followd import App
from followd.sqlalchemy import session
from followd.testing import deliver, make_event
from tests.support.apps import deliver_to, sql
from tests.support.database import record
from tests.support.pgbouncer import pgbouncer

STRAY = "INSERT INTO effects (handler) VALUES ('stray')"
STATE = """
SELECT current_user::text, session_user::text, coalesce(current_setting('app.tenant', true), ''),
       to_regclass('scratch')::text
"""


async def handle_many(function, url, count=8):
    await deliver_to(function, url, count, concurrency=1)


@pytest.fixture(autouse=True)
def _long_groups(monkeypatch):
    """A slow machine must not be what ends a group."""
    monkeypatch.setattr("followd.dispatch.calls.TIME_SLICE", 60)
    monkeypatch.setattr("followd.dispatch.sizing.TIME_SLICE", 60)


async def test_each_call_has_its_own_context(dsn):
    tenant, seen = ContextVar("tenant"), []

    async def handle(event, tx):
        seen.append(tenant.get())
        token = tenant.set("first")
        await tx.execute("SELECT")
        tenant.reset(token)
        tenant.set(event.id)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await asyncio.Event().wait()
        assert tenant.get() == event.id

    tenant.set("outside")
    await handle_many(handle, dsn)
    assert seen == ["outside"] * 8


async def in_a_session(tx):
    async with session(tx) as s:
        await s.execute(text("SELECT set_config('app.tenant', :t, true)"), {"t": "a"})


SETTERS = {
    "SET LOCAL": sql("SELECT 1; /* ; */ set local app.tenant = 'a'"),
    "SET ROLE": lambda tx: tx.fetch("SET ROLE pg_monitor"),
    "SET SESSION AUTHORIZATION": sql("SET SESSION AUTHORIZATION pg_monitor"),
    "set_config": sql("SELECT set_config('app.tenant', $1, false)", "a"),
    "SQLAlchemy": in_a_session,
    "a DO block": sql("DO $$ BEGIN SET LOCAL app.tenant = 'a'; END $$"),
    "a function": sql("SELECT become($1)", "a"),
    "a function with no parameter": sql("SELECT become('a')"),
    "a temporary table": sql("CREATE TEMP TABLE IF NOT EXISTS scratch (n int)"),
}


@pytest.mark.parametrize("setter", SETTERS)
@pytest.mark.many_cases
async def test_what_a_call_sets_ends_with_it(dsn, db, setter):
    await db.execute(
        "CREATE FUNCTION become(t text) RETURNS text RETURN set_config('app.tenant', t, true)"
    )
    (clean,), seen = await db.rows(STATE), []

    async def handle(event, tx):
        seen.append(tuple(await tx.fetchrow(STATE)))
        await SETTERS[setter](tx)
        assert tuple(await tx.fetchrow(STATE)) != clean

    await handle_many(handle, dsn)
    assert seen == [clean] * 8


async def test_an_update_does_not_end_the_group(dsn):
    transactions = []

    async def handle(event, tx):
        await tx.execute("UPDATE effects\nSET handler = '; SET a = 1' WHERE n = abs($1)", 0)
        transactions.append(await tx.fetchval("SELECT txid_current()"))

    await handle_many(handle, dsn, 21)
    assert len(set(transactions)) <= 4


async def test_what_a_call_kept_cannot_write_in_the_next(dsn, db):
    kept, tasks = [], []

    async def handle(event, tx):
        for use in kept:
            with pytest.raises(asyncpg.InterfaceError, match="after the call"):
                await use()
        await record(event, tx)
        statement, savepoint = await tx.prepare(STRAY), tx.transaction()
        cursor = tx.cursor(f"{STRAY} RETURNING n")
        kept[:] = [lambda: tx.execute(STRAY), statement.fetch, savepoint.start, lambda: cursor]
        tasks.extend(map(asyncio.create_task, (tx.execute(STRAY), statement.fetch())))

    await handle_many(handle, dsn)
    assert await db.rows("SELECT DISTINCT handler FROM effects") == [("effects",)]
    results = await asyncio.gather(*tasks, return_exceptions=True)
    assert [type(each) for each in results] == [asyncpg.InterfaceError] * 16


@pytest.mark.parametrize(
    "script",
    [
        f"ROLLBACK; {STRAY}",
        f"ABORT; BEGIN; {STRAY}; COMMIT",
        f"{STRAY}; CLOSE ALL; END",
    ],
)
@pytest.mark.many_cases
async def test_behind_a_pooler_a_handler_cannot_commit_by_itself(dsn, db, script):
    async def handle(event, tx):
        await tx.execute(script)

    async with pgbouncer(dsn) as url:
        with pytest.raises(asyncpg.InterfaceError, match="ended followd's transaction"):
            await handle_many(handle, url, 1)
    assert await db.rows("TABLE effects") == []


async def test_a_payload_that_is_a_string_is_stored_as_one(dsn, db):
    payloads = ["123", "1", 1, "", "words", '{"a": 1}', "é"]
    app = App()

    @app.batch_handler("effects")
    async def handle(events, tx):
        rows = [(e.data, json.dumps(e.data), [e.data]) for e in events]
        await tx.executemany("INSERT INTO docs VALUES ($1, $2, $3)", rows)
        assert [json.loads(msgspec.json.encode(e.data)) for e in events] == payloads

    await db.execute("CREATE TABLE docs (bare jsonb, dumped json, listed jsonb)")
    await deliver(app, [make_event(log_id="s", data=each) for each in payloads], dsn)
    stored = [tuple(map(json.loads, row)) for row in await db.rows("TABLE docs")]
    assert stored == [(each, each, [each]) for each in payloads]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("status", [None, 0, 3])
async def test_a_forked_child_ends_where_it_leaves_the_call(dsn, status):
    app, statuses = App(), []

    @app.batch_handler("forks")
    async def fork(events, tx):
        if child := os.fork():
            statuses.append(
                os.waitstatus_to_exitcode((await asyncio.to_thread(os.waitpid, child, 0))[1])
            )
        elif status is not None:
            sys.exit(status)

    await deliver(app, [make_event()], dsn)
    assert statuses == [status or 0]
