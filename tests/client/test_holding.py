"""A Client in the ways that web frameworks hold one: made at import, and used from anywhere."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvloop

from followd import App, FollowdError
from tests.support.database import PATIENCE

BACKENDS = """
SELECT count(*) <= $1 FROM pg_stat_activity
WHERE datname = current_database() AND application_name = 'followd-client'
"""
FORKING = """
import asyncio, gc, os, sys, uvloop
from followd import Client

client = Client(sys.argv[1])
new_loop = {"asyncio": asyncio, "uvloop": uvloop}[sys.argv[2]].new_event_loop

def request(loop):
    assert loop.run_until_complete(client.wait_for_run("s", "r", timeout=30)).sequence == 1

request(parents := new_loop())
backends = client._links._all()[0]._opened[0].value
before = parents.run_until_complete(backends("SELECT pg_backend_pid()"))
for _ in range(2):
    if not os.fork():
        request(loop := new_loop())
        loop.run_until_complete(client.close())
        gc.collect()
        sys.exit()
assert [os.wait()[1], os.wait()[1]] == [0, 0]
request(parents)
assert parents.run_until_complete(backends("SELECT pg_backend_pid()")) == before
parents.run_until_complete(client.close())
"""


@pytest.fixture
async def ended(cloud, db, follow):
    cloud.append("s", "wamp.run.completed", run_id="r")
    await follow(App())
    await db.until("SELECT true FROM followd.runs")


def closing_only(work):
    loop = asyncio.new_event_loop()
    try:
        return loop.run_until_complete(work)
    finally:
        loop.close()


def never_closing(work):
    return asyncio.new_event_loop().run_until_complete(work)


@pytest.mark.parametrize(
    ("run", "left"), [(asyncio.run, 0), (uvloop.run, 0), (closing_only, 1), (never_closing, 1)]
)
@pytest.mark.many_cases
async def test_a_new_loop_for_each_request(ended, db, client, run, left):
    for _ in range(6):
        ending = await asyncio.to_thread(run, client.wait_for_run("s", "r", timeout=PATIENCE))
        assert ending.sequence == 1
    await db.until(BACKENDS, left)


async def test_threads_wait_at_once_and_are_closed_from_another(cloud, db, follow, client):
    await follow(App())
    with ThreadPoolExecutor(4) as threads:
        *served, unserved = [
            asyncio.wrap_future(
                threads.submit(asyncio.run, client.wait_for_run("s", run, timeout=PATIENCE))
            )
            for run in ("r", "r", "r", "never")
        ]
        await db.until(
            "SELECT count(*) = 4 FROM pg_stat_activity WHERE datname = current_database()"
            " AND application_name = 'followd-client' AND query ~ '^(LISTEN|SELECT$)'"
        )
        cloud.append("s", "wamp.run.completed", run_id="r")
        assert [each.sequence for each in await asyncio.gather(*served)] == [1, 1, 1]
        await client.close()
        with pytest.raises(FollowdError, match="is closed"):
            await unserved
    await db.until(BACKENDS, 0)


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
@pytest.mark.long
async def test_across_a_fork(ended, dsn, loop):
    command = [sys.executable, "-c", FORKING, dsn, loop]
    result = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


async def test_an_iterator_says_that_it_belongs_to_its_loop(ended, client):
    async def step():
        return await anext(events)

    events = client.events("s")
    await step()
    with pytest.raises(FollowdError, match="another event loop"):
        await asyncio.to_thread(asyncio.run, step())
