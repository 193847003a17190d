"""`followd.testing`, used as a user would."""

import asyncio
import re
import subprocess
import sys
import time
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta

import pytest

from followd import App, FollowdError, RetryAfter, Skip
from followd.testing import deliver, make_event
from tests.support.database import record
from tests.support.processes import ROOT, environment

MADE_AT_COLLECTION = make_event(log_id="collected")


def test_a_wamp_event_is_as_the_cloud_would_send_it():
    event = make_event("wamp.run.crashed", {"a": "\0"}, log_id="s", sequence=3, run_id="r", id="e")
    assert (event.source, event.log_id, event.sequence, event.id) == ("wamp", "s", 3, "e")
    assert (event.run_id, event.outcome, event.data) == ("r", "crashed", {"a": "\ufffd"})
    assert event.raw["subject"] == {"sessionId": "s", "runId": "r"}
    assert event.raw["data"] == {"a": "\0"}


def test_a_wardrik_event_names_its_agent_and_run():
    event = make_event("wardrik.run.failed", log_id="agents/a%2Fb/conversations/c", run_id="r")
    assert (event.source, event.run_id, event.outcome) == ("wardrik", "r", "failed")
    assert (event.raw["agent"], event.raw["conversation"]) == ("a/b", "c")
    assert event.data == {"run": {"id": "r"}}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"source": "cloud"}, "wamp, wardrik"),
        ({"time": datetime.fromisoformat("2026-01-01")}, "time zone"),
        ({"sequence": -1}, "would not store"),
    ],
)
def test_an_event_that_no_source_sends_is_refused(mistake, message):
    with pytest.raises(FollowdError, match=message):
        make_event(**mistake)


async def test_events_are_numbered_across_calls_and_handled_once(dsn, db):
    app = App()

    @app.handler("effects")
    async def keep(event, tx):
        assert (int(event.raw["sequence"]), event.data) == (event.sequence, {"a": "\ufffd"})
        await record(event, tx)

    def made(type="wamp.x", **fields):
        return make_event(type, {"a": "\0"}, **fields)

    first = [made(log_id="s"), made("wardrik.x"), made(log_id="s")]
    await deliver(app, first, dsn)
    await deliver(app, [*first, made(log_id="s", sequence=7), made(log_id="s")], dsn)
    assert await db.effects() == {"s": [1, 2, 7, 8], "agents/test": [1]}
    with pytest.raises(FollowdError, match="too late"):
        await deliver(app, [made(log_id="s", sequence=3)], dsn)


@pytest.mark.parametrize("error", [KeyError("price"), RetryAfter(3600)])
@pytest.mark.many_cases
async def test_a_failure_is_raised_rolled_back_and_retried_by_the_next_call(dsn, db, error):
    app, errors = App(), {2: error, 3: Skip()}

    @app.handler("effects")
    async def keep(event, tx):
        await record(event, tx)
        if event.sequence in errors:
            raise errors[event.sequence]

    with pytest.raises(type(error)):
        await deliver(app, [make_event(log_id="s") for _ in range(4)], dsn)
    assert await db.effects() == {"s": [1]}
    del errors[2]
    await deliver(app, [], dsn)
    assert await db.effects() == {"s": [1, 2, 4]}


async def test_a_handler_that_hangs_raises(dsn):
    app = App()

    @app.handler("stuck", timeout=0.05)
    async def hang(event, tx):
        await asyncio.Future()

    with pytest.raises(Exception, match="did not return"):
        await deliver(app, [make_event()], dsn)


async def test_a_handler_that_swallows_its_cancellation_raises_too(dsn):
    app, over = App(), asyncio.Event()

    @app.handler("stuck", timeout=0.2)
    async def hang(event, tx):
        with suppress(asyncio.CancelledError):
            await tx.execute("SELECT pg_sleep(600)")
        await over.wait()

    with pytest.raises(Exception, match="did not return"):
        await deliver(app, [make_event()], dsn)
    over.set()


@pytest.mark.parametrize("timeout", [2, 30])
@pytest.mark.parametrize("kind", ["handler", "batch_handler", "listener"])
@pytest.mark.many_cases
async def test_a_breakpoint_neither_times_out_nor_is_repeated(dsn, monkeypatch, kind, timeout):
    # Like a debugger, this stops the loop for longer than the service would bear with a call.
    monkeypatch.setattr(sys, "breakpointhook", lambda: time.sleep(2.3))
    app, called = App(), []

    async def stop(given, tx=None):
        for event in given if kind == "batch_handler" else [given]:
            called.append((event.log_id, event.sequence))
            if called[-1] == ("a", 3):
                breakpoint()
            await (tx.execute("SELECT") if tx else asyncio.sleep(0.01))

    getattr(app, kind)("stops", timeout=timeout)(stop)
    await deliver(app, [make_event(log_id=log) for log in "ab" * 4], dsn)
    assert sorted(called) == [(log, sequence) for log in "ab" for sequence in (1, 2, 3, 4)]


async def test_only_runs_the_named_handlers_and_those_before_them(dsn, db):
    app, called = App(), []
    for name, after in {"a": None, "b": "a", "c": "b", "later": "c", "other": None}.items():

        async def note(event, tx, name=name):
            called.append(name)

        app.handler(name, after=after)(note)

    await deliver(app, [make_event("wamp.run.started", run_id="r")], dsn, only=["c"])
    assert called == ["a", "b", "c"]
    assert await db.value("SELECT count(*) FROM followd.runs") == 1
    await deliver(app, [], dsn, only=[])
    await deliver(app, [], dsn, only="other")
    assert called[3:] == ["other"]
    with pytest.raises(FollowdError, match="did you mean 'other'"):
        await deliver(app, [], dsn, only=["otter"])


async def test_each_run_has_a_state_of_its_own(dsn, followd_dsn):
    both, seen = asyncio.Barrier(2), []

    @asynccontextmanager
    async def lifespan(app):
        assert vars(app.state) == {}
        app.state.url = app.database_url
        await both.wait()
        yield

    app = App(lifespan=lifespan)

    @app.listener("look")
    async def look(event):
        seen.append((event.data["url"], app.state.url))

    urls = [dsn, followd_dsn]
    await asyncio.gather(*(deliver(app, [make_event(data={"url": url})], url) for url in urls))
    assert sorted(seen) == sorted((url, url) for url in urls)
    with pytest.raises(FollowdError, match="only in the lifespan"):
        _ = app.state


async def test_a_listener_hears_what_tests_made_but_not_history(dsn, app):
    heard = []

    @app.listener("chat", after="effects")
    async def tell(event):
        heard.append(event.log_id)

    history = make_event(log_id="old", time=datetime.now(UTC) - timedelta(days=1))
    await deliver(app, [MADE_AT_COLLECTION, history], dsn)
    assert heard == ["collected"]


async def test_a_listener_can_ask_what_is_open(dsn):
    app, answers = App(), {}

    @app.listener("ask")
    async def ask(event):
        answers[event.log_id] = await app.client.is_open(event.log_id, "q")

    events = [
        make_event("wamp.interaction.opened", log_id="open"),
        make_event("wamp.interaction.opened", log_id="answered"),
        make_event("wardrik.run.interrupted", {"interrupts": [{"id": "q"}]}, run_id="r"),
    ]
    await deliver(app, events, dsn, still_open={"open": ["q"]})
    assert answers == {"open": True, "answered": False, "agents/test": True}


@pytest.mark.long
def test_the_manuals_tests_pass_in_a_project_of_their_own(tmp_path, followd_postgres):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/testing.md").read_text(), re.DOTALL)
    for block in blocks:
        (tmp_path / block.split()[1]).write_text(block)  # Each opens with its file's name.
    settings = {"FOLLOWD_TEST_DATABASE_URL": followd_postgres, "FOLLOWD_SCHEMA": "ignored"}
    result = subprocess.run(
        [sys.executable, "-m", "pytest"],
        env=environment(settings | {"PYTHONPATH": ""}),
        capture_output=True,
        text=True,
    )
    assert " 3 passed in" in result.stdout, result.stdout + result.stderr


@pytest.mark.long
def test_a_users_program_passes_strict_mypy():
    program = "tests/typing_usage.py"
    result = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", program],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout
