"""`followd try`, in a process of its own."""

import asyncio
import os
import pty
import signal

import pytest

from followd import App
from followd.testing import deliver, make_event
from tests.support.database import PATIENCE
from tests.support.processes import FOLLOWD, environment

APP = "tests.support.trial_app:app"
LOCK = "UPDATE account SET cents = 1"
DEFERRED = "INSERT INTO account VALUES (1, 2)"


@pytest.fixture
async def given(dsn, db):
    """`await given(data)` stores Event 1 of "s". No trial may leave anything behind."""
    await db.execute(
        "CREATE TABLE account (id int UNIQUE DEFERRABLE INITIALLY DEFERRED, cents int);"
        "INSERT INTO account VALUES (1, 0)"
    )
    yield lambda data, type="wamp.run.progress": deliver(
        App(), [make_event(type, data, log_id="s", run_id="r")], dsn
    )
    assert await db.rows("TABLE effects") == []
    assert await db.rows("TABLE account") == [(1, 0)]
    assert await db.rows("SELECT name FROM followd.handlers") == [("followd.runs",)]


class Terminal:
    def __init__(self, process, end, reader):
        self.process, self._end, self._reader = process, end, reader

    async def until(self, text):
        return (await asyncio.wait_for(self._reader.readuntil(text.encode()), PATIENCE)).decode()

    def type(self, line):
        os.write(self._end, f"{line}\n".encode())

    async def ask(self, line):
        self.type(line)
        return await self.until("(Pdb) ")

    async def status(self):
        return await asyncio.wait_for(self.process.wait(), PATIENCE)


@pytest.fixture
async def terminal(env):
    ours, theirs = pty.openpty()
    reader, processes = asyncio.StreamReader(), []
    asyncio.get_running_loop().add_reader(ours, lambda: reader.feed_data(os.read(ours, 65536)))

    async def start(name, *options):
        process = await asyncio.create_subprocess_exec(
            *(FOLLOWD, "try", APP, name, "s", "1", *options),
            env=environment(env | {"TERM": "dumb"}),
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
        )
        processes.append(process)
        return Terminal(process, ours, reader)

    yield start
    for process in processes:
        if process.returncode is None:
            process.kill()
        await process.wait()
    asyncio.get_running_loop().remove_reader(ours)
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize(
    ("data", "status", "said"),
    [
        ({}, 0, "effects handled Event 1 of s. Its writes are rolled back."),
        ({"raise": True}, 1, "ValueError: ready to fail"),
        ({"skip": True}, 1, "would skip"),
        ({"sql": "COMMIT"}, 1, "ended followd's transaction"),
        ({"sql": DEFERRED}, 1, "UniqueViolationError"),
    ],
)
@pytest.mark.many_cases
async def test_it_says_what_would_happen_and_keeps_nothing(given, cli, data, status, said):
    await given(data)
    result = await cli("try", APP, "effects", "s", "1")
    assert result.status == status
    assert said in result.out + result.err
    assert "lifespan left" in result.out
    assert "reported" not in result.out


async def test_the_other_kinds_of_handler(given, cli, db):
    await given({}, "wamp.run.started")
    assert "batch of [1]" in (await cli("try", APP, "batch", "s", "1")).out
    await db.execute("DELETE FROM followd.run_states")
    assert (await cli("try", APP, "followd.runs", "s", "1")).status == 0
    assert await db.rows("TABLE followd.runs") == []
    refused = await cli("try", APP, "chat", "s", "1")
    assert (refused.status, refused.out) == (1, "")
    assert "--yes" in refused.err
    assert "told 1" in (await cli("try", APP, "chat", "s", "1", "--yes")).out


async def test_an_event_that_cannot_be_tried_is_explained(given, cli, db):
    async def refusal(*args):
        result = await cli("try", APP, *args)
        assert (result.status, result.out) == (1, "")
        return result.err

    await given({}, "wamp.message")
    assert "did you mean 'effects'" in await refusal("efects", "s", "1")
    assert "no log has the id" in await refusal("effects", "t", "1")
    assert "stored up to 1" in await refusal("effects", "s", str(2**70))
    assert "its `types` is '*.run.*'" in await refusal("effects", "s", "1")
    await db.execute(
        "WITH gone AS (DELETE FROM followd.pages RETURNING log, upto, newest)"
        " INSERT INTO followd.pruned (log, upto, newest) TABLE gone"
    )
    assert "has pruned Event 1" in await refusal("batch", "s", "1")
    await cli("erase", "s")
    assert "was erased" in await refusal("batch", "s", "1")


@pytest.mark.parametrize("data", [{"in_helper": True}, {"sql": "SELECT 1 / 0"}, {"sql": DEFERRED}])
@pytest.mark.long
async def test_the_debugger_sees_the_calls_writes_and_cannot_commit(given, terminal, data):
    await given(data)
    session = await terminal("effects", "--pdb")
    await session.until("(Pdb) ")
    assert "at 1 of 's'" in await session.ask("p event")
    assert "UndefinedTableError" in await session.ask("await tx.fetch('TABLE typo')")
    assert "4200" in await session.ask("await tx.fetchval('SELECT 4199 + count(*) FROM effects')")
    assert "TransactionEnded" in await session.ask("await tx.execute('COMMIT')")
    session.type("quit")
    await session.until("lifespan left")
    assert await session.status() == 1


@pytest.mark.parametrize(("command", "status"), [("continue", 0), ("quit", 1)])
@pytest.mark.many_cases
async def test_a_breakpoint(given, terminal, command, status):
    await given({"stop": True})
    session = await terminal("effects")
    await session.until("(Pdb) ")
    assert "'ready'" in await session.ask("p word")
    session.type(command)
    await session.until("lifespan left")
    assert await session.status() == status


@pytest.mark.parametrize("data", [{"stop": True}, {"raise": True}])
@pytest.mark.long
async def test_a_debugger_holds_nobody_up(given, terminal, db, data):
    await given(data | {"sql": LOCK})
    session = await terminal("patient", "--pdb")
    await session.until("(Pdb) ")
    await asyncio.wait_for(db.execute("UPDATE account SET cents = 0"), PATIENCE)
    await session.until("followd pause patient")
    assert "'ready'" in await session.ask("p word")
    if "raise" in data:
        session.process.terminate()
        # Python acts on a signal that comes just before it reads a line only once it has the line.
        session.type("")
    else:
        session.type("quit")
    await session.until("lifespan left")
    assert await session.status() in (1, 130)


@pytest.mark.long
async def test_an_interrupt_ends_the_query_too(given, terminal, db):
    await given({"sql": f"{LOCK}; SELECT pg_advisory_lock(7)"})
    await db.execute("SELECT pg_advisory_lock(7)")
    session = await terminal("patient")
    await db.until_blocked()
    session.process.send_signal(signal.SIGINT)
    assert await session.status() == 130
    await asyncio.wait_for(db.execute("UPDATE account SET cents = 0"), PATIENCE)


@pytest.mark.long
async def test_the_service_goes_on_beside_it_and_leaves_it_alone(cloud, db, app, follow, terminal):
    cloud.append("s", data={"raise": True})
    await follow(app, FOLLOWD_LEASE="2s")
    await db.effects(1)
    session = await terminal("effects", "--pdb")
    await session.until("(Pdb) ")
    cloud.append("s")
    assert await db.effects(2) == {"s": [1, 2]}
    expiry = await db.value("SELECT expires_at FROM followd.replicas")
    await db.until("SELECT now() > $1", expiry)
    assert "4203" in await session.ask("await tx.fetchval('SELECT 4200 + count(*) FROM effects')")
    session.type("continue")
    assert await session.status() == 1
    assert await db.effects() == {"s": [1, 2]}
