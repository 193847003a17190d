"""`followd export`."""

import asyncio
import json
import os
from datetime import UTC, datetime

import pytest

from followd import App
from followd.testing import deliver, make_event
from tests.client.stored import prune, put
from tests.support import processes
from tests.support.database import upto


def day(number):
    return datetime(2026, 3, number, tzinfo=UTC)


@pytest.fixture
async def exported(dsn, cli):
    """`await exported(*args)` gives each line's log and sequence, as in "a1 a2 b1"."""
    await put(dsn, "b", "r started", time=day(1), installation="beta")
    await put(dsn, "a", "r started", "r progress", time=day(2), installation="acme")
    await put(dsn, "b", "r failed", time=day(4), installation="beta")
    await put(dsn, "b", "x started", time=day(3), installation="beta")

    async def run(*args, err=""):
        result = await cli("export", *args)
        assert (result.status, result.err) == (0, err)
        lines = map(json.loads, result.out.splitlines())
        return " ".join(f"{line['log_id']}{line['sequence']}" for line in lines)

    return run


async def test_what_the_options_select(exported):
    for args, expected in [
        ("", "b1 b2 b3 a1 a2"),
        ("--since 2026-03-02 --until 2026-03-04", "b3 a1 a2"),
        ("--since 2026-03-04", "b2"),
        ("--since 1s", ""),
        ("--types *.failed,none --types *.progres[s]", "b2 a2"),
        ("--log a --log a", "a1 a2"),
        ("--installation beta --types *.started", "b1 b3"),
    ]:
        assert await exported(*args.split()) == expected, args


async def test_pages_that_cannot_match_are_not_unpacked(exported, db):
    await db.execute("UPDATE followd.pages SET body = 'unreadable' WHERE events = 1")
    assert await exported("--types", "*.progress") == "a2"
    await db.execute("DELETE FROM followd.pages WHERE upto = 3")
    assert await exported("--since", "2026-03-02", "--until", "2026-03-03") == "a1 a2"


async def test_it_says_when_part_has_yet_to_be_fetched(exported, db):
    await db.execute("UPDATE followd.logs SET head = 5, trouble = 'a gap' WHERE log_id = 'a'")
    said = (
        "This may be incomplete: followd has yet to fetch 3 Events of 1 log; "
        "see `followd status`.\n"
    )
    assert await exported("--installation", "acme", err=said) == "a1 a2"
    assert await exported("--installation", "beta") == "b1 b2 b3"
    assert await exported("--until", "2026-03-02") == "b1"


async def test_it_says_when_part_was_pruned(exported, db):
    await prune(db, "b", 1)
    said = (
        "This may be incomplete: FOLLOWD_RETENTION has pruned Events of 1 log, "
        "the newest from 2026-03-01T00:00:00+00:00.\n"
    )
    assert await exported("--log", "b", err=said) == "b2 b3"
    assert await exported("--installation", "acme") == "a1 a2"
    assert await exported("--since", "2026-03-02") == "b2 b3 a1 a2"


async def test_mistakes_are_refused(cli, client):
    await client.erase("gone")
    for args, expected in [
        (["--since", "1h", "--until", "2h"], "must be earlier"),
        (["--types", ""], "takes globs"),
        (["--log", "gone"], "has been erased"),
        (["--installation", "nobody"], "no installation is named"),
    ]:
        result = await cli("export", *args)
        assert (result.status, result.out) == (1, "")
        assert expected in result.err


async def test_a_line_is_to_dict_in_ascii(dsn, cli, client):
    texts = ["plain\n\x1b", "\0\ud800\u2028\x9bé"]
    await deliver(App(), [make_event(data={"text": text}, log_id="s") for text in texts], dsn)
    lines = (await cli("export")).out.splitlines()
    assert all(line.isascii() and line.isprintable() for line in lines)
    stored = [event.to_dict() async for event in client.events("s", follow=False)]
    assert list(map(json.loads, lines)) == stored


async def start(env, stdout):
    return await asyncio.create_subprocess_exec(
        *(processes.FOLLOWD, "export"),
        env=processes.environment(env),
        stdout=stdout,
        stderr=asyncio.subprocess.PIPE,
    )


@pytest.mark.long
async def test_a_slow_reader_holds_no_snapshot_and_misses_nothing(dsn, db, env):
    for log_id in "aaab":
        events = [make_event(data=os.urandom(50_000).hex(), log_id=log_id) for _ in range(8)]
        await deliver(App(), events, dsn)
    process = await start(env, asyncio.subprocess.PIPE)
    first = await process.stdout.readexactly(1)
    ended = await db.rows(
        "SELECT state, backend_xmin, pg_terminate_backend(pid, 5000) FROM pg_stat_activity"
        " WHERE datname = current_database() AND query LIKE '%export_pages%'"
        " AND pid <> pg_backend_pid()"
    )
    await put(dsn, "a", "r started")
    await put(dsn, "later", "r started")
    rest, err = await process.communicate()
    assert ended == [("idle", None, True)]
    assert (process.returncode, err) == (0, b"")
    assert [json.loads(line)["sequence"] for line in (first + rest).splitlines()] == [
        *upto(24),
        *upto(8),
    ]


async def test_a_closed_pipe_ends_it_quietly(dsn, env):
    await put(dsn, "s", "r started")
    reader, writer = os.pipe()
    os.close(reader)
    process = await start(env, writer)
    os.close(writer)
    assert (await process.communicate(), process.returncode) == ((None, b""), 141)
