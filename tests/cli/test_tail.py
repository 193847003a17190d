"""`followd tail`."""

import asyncio
import json
import os
import signal

import pytest

from followd import App
from tests.client.stored import put
from tests.support import processes
from tests.support.database import PATIENCE
from tests.support.many import Tokens
from tests.support.wardrik_catalog import RUN_ID


@pytest.fixture
async def tail(env, tmp_path):
    """`await tail(*args)` starts the command, and returns its process."""
    started = []

    async def start(*args):
        started.append(await processes.spawn(["tail", *args], env, tmp_path))
        return started[-1]

    yield start
    for process in started:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def line(stream):
    return (await asyncio.wait_for(stream.readline(), PATIENCE)).decode()


def sequences(output):
    return [int(line.split()[0]) for line in output.splitlines()]


async def test_stored_then_live_until_interrupted(cloud, follow, tail):
    sent = [cloud.append("s", data={"text": text}) for text in ("skipped", "\0\ud800\u2028é")]
    await follow(App())
    process = await tail("s", "--json", "--after", "1")
    assert json.loads(await line(process.stdout)) == sent[1]
    live = cloud.append("s")
    assert json.loads(await line(process.stdout)) == live
    process.send_signal(signal.SIGINT)
    assert await process.wait() == 130


async def test_the_status_is_the_outcome(cloud, db, follow, cli):
    for type in ("started", "progress"):
        for run in ("good", "bad"):
            cloud.append("s", f"wamp.run.{type}", run_id=run)
    cloud.append("s", "wamp.run.failed", run_id="bad")
    cloud.append("s", "wamp.run.completed", run_id="good")
    await follow(App())
    await db.stored(6)
    good, bad = await asyncio.gather(
        cli("tail", "s", "--run", "good"), cli("tail", "s", "--run", "bad", "--after", "99")
    )
    assert (good.status, sequences(good.out)) == (0, [1, 3, 6])
    assert (bad.status, sequences(bad.out)) == (1, [5])
    assert bad.err.endswith("The Run's outcome: failed\n")


async def test_a_run_whose_events_are_pruned(cloud, db, follow, cli):
    cloud.append("s", "wamp.run.completed", run_id="r")
    await follow(App(), FOLLOWD_RETENTION="1ms")
    await db.until("SELECT true FROM followd.pruned")
    result = await cli("tail", "s", "--run", "r")
    assert (result.status, sequences(result.out)) == (0, [1])


async def test_a_queued_run_shows_its_record(cloud, follow, tail):
    cloud.set_run("s", "r", {"status": "queued"})
    await follow(App())
    process = await tail("s", "--run", "r")
    assert "That log has no Events yet" in await line(process.stderr)
    assert await line(process.stderr) == 'The Run has no Events yet: {"status": "queued"}\n'
    cloud.set_run("s", "r", {"status": "queued", "lastError": {"code": "no_capacity"}})
    assert "(lastError.code: no_capacity)" in await line(process.stderr)
    cloud.append("s", "wamp.run.crashed", run_id="r")
    assert "wamp.run.crashed" in await line(process.stdout)
    assert await process.wait() == 1


@pytest.mark.long
async def test_a_queued_run_is_not_sought_in_every_installation(cloud, env, tail, tmp_path):
    tokens = Tokens(cloud, tmp_path / "tokens")
    acme, beta = tokens.add("acme"), tokens.add("beta")
    acme.set_run("s", "r", {"status": "queued"})
    env |= {"WAMP_TOKEN": None, "WAMP_TOKEN_DIR": tokens.folder}
    process = await tail("s", "--run", "r")
    await line(process.stderr)
    assert "add --installation NAME" in await line(process.stderr)
    assert acme.stats.requests == beta.stats.requests == 0


@pytest.mark.long
async def test_hostile_text_stays_text_on_a_terminal(cloud, db, follow, env):
    hostile = "\x1b]0;title\x07\x9b2J\r\n\u202e\x7f"
    cloud.append("s", f"odd{hostile}", {hostile: hostile}, run_id="r")
    cloud.append("s", "wamp.run.completed", run_id="r")
    await follow(App())
    await db.stored(2)
    screen, terminal = os.openpty()
    process = await asyncio.create_subprocess_exec(
        *(processes.FOLLOWD, "tail", "s", "--run", "r"),
        env=processes.environment(env),
        stdout=terminal,
    )
    assert await process.wait() == 0
    odd, ending = os.read(screen, 2**16).decode().removesuffix("\r\n").split("\r\n")
    os.close(screen)
    os.close(terminal)
    assert "\x1b[1mwamp.run.completed" in ending
    assert "odd\\x1b]0;title" in odd
    assert odd.replace("\x1b[22m", "").replace("\x1b[0m", "").isprintable()


@pytest.mark.long
async def test_a_closed_pipe_ends_it_quietly(cloud, db, follow, env):
    cloud.append("s")
    await follow(App())
    await db.stored(1)
    reader, writer = os.pipe()
    os.close(reader)
    process = await asyncio.create_subprocess_exec(
        *(processes.FOLLOWD, "tail", "s"),
        env=processes.environment(env),
        stdout=writer,
        stderr=asyncio.subprocess.PIPE,
    )
    os.close(writer)
    assert (await process.communicate(), process.returncode) == ((None, b""), 141)


@pytest.mark.usefixtures("brisk")
@pytest.mark.long
async def test_a_wardrik_run_across_a_rewind(wardrik, follow, tail):
    wardrik.append("a", "wardrik.run.started", run_id=RUN_ID)
    wardrik.append("a", "wardrik.step.started", run_id=RUN_ID)
    await follow(App())
    process = await tail("agents/a", "--run", RUN_ID)
    assert sequences(await line(process.stdout) + await line(process.stdout)) == [2, 3]
    wardrik.rewind("a", to=2)
    wardrik.faults.cut_streams()
    wardrik.append("a", "wardrik.run.deadline_exceeded", run_id=RUN_ID)
    out, err = await process.communicate()
    assert (process.returncode, sequences(out.decode())) == (1, [3])
    assert b"rewound" in err


async def test_no_follow_ends_at_what_is_stored(dsn, cli):
    await put(dsn, "session", "r started", "x completed")
    for args, expected in [
        ([], (0, [1, 2])),
        (["--run", "x"], (0, [2])),
        (["--run", "r"], (1, [1])),
        (["--run", "absent"], (1, [])),
    ]:
        result = await cli("tail", "session", "--no-follow", *args)
        assert (result.status, sequences(result.out)) == expected
    assert result.err == "No end of that Run is stored.\n"


async def test_another_installations_log_is_not_suggested(dsn, tail):
    await put(dsn, "session", "r started", installation="acme")
    process = await tail("sessiom", "--installation", "beta")
    assert await line(process.stderr) == "That log has no Events yet; waiting\n"
