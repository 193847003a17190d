"""`followd.sqlalchemy.session`, through the real service."""

import asyncio
import subprocess
import sys
from contextlib import suppress

import pytest
from sqlalchemy import ARRAY, JSON, BigInteger, cast, func, literal, select, text
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.exc import DBAPIError, InvalidRequestError
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from followd import App
from followd.sqlalchemy import session
from followd.testing import deliver, make_event
from tests.support.database import record, upto


class Base(DeclarativeBase):
    pass


class Effect(Base):
    __tablename__ = "effects"
    n: Mapped[int] = mapped_column(BigInteger, primary_key=True)
    handler: Mapped[str]
    log_id: Mapped[str]
    sequence: Mapped[int]
    data: Mapped[object] = mapped_column(JSONB)


def effect(event, handler="effects"):
    return Effect(handler=handler, log_id=event.log_id, sequence=event.sequence, data=event.data)


async def handle(function, dsn, *events):
    app = App()
    app.handler("effects")(function)
    await deliver(app, events or [make_event(log_id="s")], dsn)


@pytest.mark.parametrize("step", ["flush", "commit", "leave"])
@pytest.mark.many_cases
async def test_a_failure_undoes_what_the_session_wrote(cloud, db, follow, step):
    app, failed = App(), set()

    def fail_once(event):
        if event.sequence % 10 == 0 and event not in failed:
            failed.add(event)
            raise RuntimeError

    @app.handler("effects")
    async def keep(event, tx):
        async with session(tx) as s:
            s.add(effect(event))
            if step != "leave":
                await getattr(s, step)()
                fail_once(event)
        fail_once(event)

    logs = cloud.fill(4, 25)
    await follow(app)
    await db.effects(100)
    await db.drained()
    assert await db.effects() == {log: upto(25) for log in logs}
    assert len(failed) == 8


async def test_rollback_undoes_only_what_followed_the_last_commit(dsn, db):
    async def keep(event, tx):
        await record(event, tx, "before")
        async with session(tx) as s:
            s.add(effect(event, "committed"))
            await s.commit()
            assert await db.rows("TABLE effects") == []
            s.add(effect(event, "rolled back"))
            await s.flush()
            await s.rollback()
            with suppress(DBAPIError):
                await s.execute(text("SELECT 1 / 0"))
            await s.rollback()
            with suppress(RuntimeError):
                async with s.begin_nested():
                    s.add(effect(event, "nested"))
                    await s.flush()
                    raise RuntimeError
            s.add(pending := effect(event, "pending"))
        assert pending.n
        await record(event, tx, "after")

    await handle(keep, dsn)
    written = await db.value("SELECT array_agg(handler ORDER BY n) FROM effects")
    assert written == ["before", "committed", "pending", "after"]


@pytest.mark.parametrize("statement", ["SELECT 1 / 0", "COMMIT", "ROLLBACK"])
async def test_a_spoiled_transaction_fails_the_event(dsn, db, statement):
    async def keep(event, tx):
        async with session(tx) as s:
            s.add(effect(event))
            await s.flush()
            with suppress(DBAPIError):
                await s.execute(text(statement))

    with pytest.raises(Exception, match=r"transaction"):
        await handle(keep, dsn)
    assert await db.effects() == {}
    assert (await db.failure("s"))[0] == 1


async def test_a_cancelled_block_leaves_nothing_and_the_handler_goes_on(dsn, db):
    async def keep(event, tx):
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as limit, session(tx) as s:
                s.add(effect(event, "cancelled"))
                await s.flush()
                limit.reschedule(asyncio.get_running_loop().time() + 0.05)
                await s.execute(text("SELECT pg_sleep(30)"))
        await record(event, tx)

    await handle(keep, dsn)
    assert await db.rows("SELECT handler FROM effects") == [("effects",)]


@pytest.mark.parametrize("value", [{"é": [1, None]}, [], '{"a": 1}'])
@pytest.mark.many_cases
async def test_json_is_decoded_in_the_session_and_text_outside(dsn, db, value):
    async def keep(event, tx):
        async with session(tx) as s:
            s.add(effect(event))
            assert await s.scalar(select(Effect.data)) == value
            assert await s.scalar(text("SELECT data FROM effects")) == value
            assert await s.scalar(select(cast(Effect.data, JSON))) == value
            assert await s.scalar(select(func.jsonb_agg(Effect.data))) == [value]
            assert await s.scalar(select(literal([{"a": 1}], ARRAY(JSONB)))) == [{"a": 1}]
            assert await s.scalar(text("SELECT NULL::jsonb")) is None
            assert [each async for each in await s.stream_scalars(select(Effect.data))] == [value]
            assert await tx.fetchval("SELECT $1::jsonb", {"a": 1}) == '{"a": 1}'
        assert await tx.fetchval("SELECT $1::json", [1]) == "[1]"

    await handle(keep, dsn, make_event(data=value, log_id="s"))
    assert await db.effects() == {"s": [1]}


async def test_a_statement_is_compiled_and_prepared_once(dsn):
    cached, prepared = [], []

    async def keep(event, tx):
        async with session(tx) as s:
            result = await (await s.connection()).execute(select(literal(1).label("marked")))
            cached.append(result.context.cache_hit.name)
        query = "SELECT array_agg(name) FROM pg_prepared_statements WHERE statement LIKE $1"
        prepared.extend(await tx.fetchval(query, "%marked"))

    app = App()
    app.handler("effects", concurrency=1)(keep)
    await deliver(app, [make_event() for _ in range(20)], dsn)
    assert cached[1:] == ["CACHE_HIT"] * 19
    assert len(set(prepared)) == 1


async def test_a_changed_table_does_not_leave_a_statement_stale(cloud, db, follow, logs):
    app = App()

    @app.handler("effects", concurrency=1)
    async def keep(event, tx):
        async with session(tx) as s:
            await s.execute(text("SELECT * FROM effects"))
            s.add(effect(event))

    cloud.append("s")
    await follow(app)
    await db.effects(1)
    await db.execute("ALTER TABLE effects ADD extra text")
    cloud.append("s")
    assert await db.effects(2) == {"s": [1, 2]}
    assert not logs.named("handler_failed")


async def test_a_session_is_unusable_after_its_block(dsn):
    async def keep(event, tx):
        async with session(tx) as s:
            pass
        await s.execute(text("SELECT 1"))

    with pytest.raises(InvalidRequestError, match="closed"):
        await handle(keep, dsn)


@pytest.mark.long
async def test_it_works_behind_pgbouncer(cloud, db, follow, logs, pooled):
    app = App()

    @app.handler("effects", max_events=3)
    async def keep(event, tx):
        async with session(tx) as s:
            s.add(row := effect(event))
            await s.commit()
            rows = await s.stream_scalars(select(Effect.data).where(Effect.n == row.n))
            assert await rows.all() == [event.data]
        assert await tx.fetchval("SELECT count(*) FROM pg_prepared_statements") == 0

    sent = cloud.fill(6, 10)
    await follow(app, FOLLOWD_DATABASE_URL=pooled)
    assert await db.effects(60) == {log: upto(10) for log in sent}
    assert not logs.named("handler_failed")


def test_without_the_extra_the_error_names_it():
    program = "import sys; sys.modules['sqlalchemy'] = None; import followd.sqlalchemy"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stderr.endswith("run: pip install 'sqlalchemy[asyncio]'\n")
