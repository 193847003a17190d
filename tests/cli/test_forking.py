"""A handler's forked child has none of the replica's signal handling or sockets."""

import asyncio
import os
import signal
import socket
from urllib.parse import urlsplit

import asyncpg
import pytest

from followd.postgres.database import Database
from tests.support.database import PATIENCE

pytestmark = pytest.mark.console_script

APP = """
import multiprocessing, os, signal, sys, time
from concurrent.futures import ProcessPoolExecutor
from followd import App
from tests.support.database import record

app = App()
fork = multiprocessing.get_context("fork")

def signal_state():
    return [
        signal.getsignal(signal.SIGTERM) is signal.SIG_DFL,
        signal.getsignal(signal.SIGINT) is signal.default_int_handler,
        signal.set_wakeup_fd(-1) == -1,
        not signal.pthread_sigmask(signal.SIG_BLOCK, []),
    ]

def terminate():
    child = fork.Process(target=time.sleep, args=(60,))
    child.start()
    child.terminate()
    child.join(10)
    status = child.exitcode
    child.kill()
    return status

def inspect():
    with ProcessPoolExecutor(1, mp_context=fork) as pool:
        return pool.submit(signal_state).result()

def unwind():
    if not (pid := os.fork()):
        sys.exit()
    return os.WIFEXITED(os.waitpid(pid, 0)[1])

def linger():
    if pid := os.fork():
        return pid
    os.close(1)  # The test reads the replica's output to its end.
    os.close(2)
    time.sleep(120)
    os._exit(0)

@app.handler("effects")
async def handle(event, tx):
    result = globals()[event.data["do"]]()
    await tx.execute("INSERT INTO results VALUES ($1)", {"result": result})
    await record(event, tx)
"""


async def forked(action, cloud, db, launch, tmp_path):
    """A replica whose handler has done that, and the result."""
    (tmp_path / "forks.py").write_text(APP)
    await db.execute("CREATE TABLE results (result jsonb)")
    replica = await launch("forks:app")
    await replica.url()
    cloud.append("s", data={"do": action})
    await db.effects(1)
    return replica, await db.value("SELECT result ->> 'result' FROM results")


@pytest.mark.parametrize(("action", "expected"), [("terminate", "-15"), ("unwind", "true")])
@pytest.mark.many_cases
async def test_a_child_ends_and_the_replica_goes_on(cloud, db, launch, tmp_path, action, expected):
    replica, result = await forked(action, cloud, db, launch, tmp_path)
    assert result == expected
    cloud.append("s", data={"do": action})
    assert await db.effects(2) == {"s": [1, 2]}
    assert await replica.stop() == 0
    assert [entry for entry in replica.logs if entry["level"] != "info"] == []


@pytest.mark.long
async def test_a_pool_worker_has_default_signal_handling(cloud, db, launch, tmp_path):
    _, state = await forked("inspect", cloud, db, launch, tmp_path)
    assert state == "[true, true, true, true]"


async def until_no_backends(db, tag):
    query = "SELECT count(*) FROM pg_stat_activity WHERE application_name = $1"
    async with asyncio.timeout(PATIENCE):
        while await db.value(query, tag):  # Nothing announces the end of a backend.
            await asyncio.sleep(0.05)


@pytest.mark.long
async def test_a_child_keeps_no_socket_of_a_dead_replica(cloud, db, launch, tmp_path):
    replica, child = await forked("linger", cloud, db, launch, tmp_path)
    try:
        port = urlsplit(await replica.url()).port
        tag = await db.value("SELECT id FROM followd.replicas")
        await replica.kill()
        socket.create_server(("127.0.0.1", port)).close()
        await until_no_backends(db, tag)
    finally:
        os.kill(int(child), signal.SIGKILL)


async def test_a_child_keeps_no_connection_that_was_still_being_opened(db, dsn, monkeypatch):
    database = await Database.open(dsn, tag="forked-while-connecting")
    connect, opened, children = asyncpg.connect, [], []

    async def connect_and_fork(*args, **options):
        opened.append(await connect(*args, **options))
        if not children:
            if not (pid := os.fork()):
                signal.pause()
                os._exit(0)
            children.append(pid)
        return opened[-1]

    await db.connection()
    monkeypatch.setattr(asyncpg, "connect", connect_and_fork)
    try:
        assert await database.value("SELECT 1") == 1
        await database.forget_connections()  # As if killed: Postgres gets no goodbye.
        await until_no_backends(db, database.tag)
    finally:
        await database.close()
        os.kill(children[0], signal.SIGKILL)
        await asyncio.to_thread(os.waitpid, children[0], 0)
