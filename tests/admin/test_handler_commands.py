"""retry, skip, pause, resume, wait, replay and drop-handler, beside a running service."""

import asyncio

import pytest

from followd import App, FollowdError, RetryAfter
from followd.admin import handlers
from followd.postgres.transaction import HandlerTransaction
from followd.testing import Limits, deliver, make_event
from tests.support.database import record, upto

APP = """
from followd import App
from tests.support.database import record

app = App()
app.handler("effects")(record)
{}
"""
RESET = """
@app.on_reset("effects")
async def wipe(tx):
    await tx.execute("TRUNCATE effects")
"""


def grow(cloud, count, log="session-1"):
    for _ in range(count):
        cloud.append(log)


@pytest.fixture
async def failing(cloud, db, follow):
    """A handler that stands at Event 2 of 3, until that leaves the set."""
    app, broken = App(), {2}

    @app.handler("effects")
    async def handle(event, tx):
        if event.sequence in broken:
            raise RetryAfter(3600)
        await record(event, tx)

    grow(cloud, 3)
    await follow(app)
    await db.failure("session-1")
    return broken


@pytest.mark.parametrize("log", [[], ["session-1"]])
async def test_retry(cloud, db, cli, failing, log):
    failing.clear()
    assert "try again now in 1 log" in (await cli("retry", "effects", *log)).out
    assert await db.effects(3) == {"session-1": upto(3)}
    assert "not failing" in (await cli("retry", "effects", *log)).out


async def test_skip_passes_one_event_on_record(cloud, db, cli, failing):
    assert "skipped Event 2 of session-1" in (await cli("skip", "effects", "session-1")).out
    assert await db.effects(2) == {"session-1": [1, 3]}
    again = await cli("skip", "effects", "session-1")
    assert (again.status, "nothing to skip" in again.err) == (1, True)
    (skip,) = (await cli("status", "--json")).json["omissions"]
    assert (skip["kind"], skip["handler"], skip["first"], skip["last"]) == ("skip", "effects", 2, 2)


@pytest.mark.parametrize(
    ("args", "meant"),
    [
        *(([each, "efects"], "effects") for each in ("retry", "pause", "wait", "drop-handler")),
        (["skip", "effects", "sesion-1"], "session-1"),
        (["erase", "session-7"], "session-1"),
        (["accept-gap", "sess"], "session-1"),
    ],
)
@pytest.mark.many_cases
async def test_a_mistyped_name_gets_the_nearest(cloud, cli, failing, args, meant):
    result = await cli(*args)
    assert (result.status, result.err.endswith(f"did you mean {meant!r}?\n")) == (1, True)


async def test_pause_waits_for_open_transactions_and_resume_goes_on(cloud, db, follow, cli):
    app, entered, release = App(), asyncio.Event(), asyncio.Event()

    @app.handler("effects")
    async def handle(event, tx):
        entered.set()
        await release.wait()
        await record(event, tx)

    grow(cloud, 1)
    await follow(app)
    await entered.wait()
    pausing = asyncio.create_task(cli("pause", "effects"))
    await db.until(
        "SELECT true FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
        " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    )
    release.set()
    assert "effects is paused" in (await pausing).out
    assert await db.effects() == {"session-1": [1]}

    grow(cloud, 2)
    await db.stored(3)
    waited = await cli("wait", "effects", "--timeout", "300ms")
    assert (waited.status, "it is paused" in waited.err) == (1, True)
    assert await db.effects() == {"session-1": [1]}
    assert "resumed" in (await cli("resume", "effects")).out
    assert (await cli("wait", "effects")).out == "effects has caught up.\n"
    assert await db.effects() == {"session-1": upto(3)}


@pytest.mark.parametrize("limits", [Limits(quota=3000, burst=10)])
@pytest.mark.long
async def test_wait_covers_the_backfill(cloud, db, follow, app, cli):
    cloud.fill(100, 2)
    await follow(app)
    assert (await cli("wait", "effects")).status == 0
    assert await db.value("SELECT count(*) FROM effects") == 200


async def test_replay_resets_and_reruns_with_no_request(cloud, db, follow, app, cli, tmp_path):
    (tmp_path / "handlers.py").write_text(APP.format(RESET))
    logs = cloud.fill(5, 30)
    await follow(app)
    await db.effects(150)
    requests = cloud.stats.requests
    assert "5 logs to go through again" in (await cli("replay", "handlers:app", "effects")).out
    assert await db.effects(150) == {log: upto(30) for log in logs}
    assert (await db.value("SELECT min(n) FROM effects"), cloud.stats.requests) == (151, requests)


async def test_a_replay_is_reported_although_the_lifespan_fails_to_end(app, dsn, cli, tmp_path):
    lifespan = """
from contextlib import asynccontextmanager

@asynccontextmanager
async def lifespan():
    yield
    raise RuntimeError
"""
    code = APP.format(RESET).replace("App()", "App(lifespan=lifespan)")
    (tmp_path / "handlers.py").write_text(lifespan + code)
    await deliver(app, [make_event()], dsn)
    assert "effects is reset, with 1 log" in (await cli("replay", "handlers:app", "effects")).out


async def test_a_replay_whose_commit_is_unanswered_may_have_begun(app, dsn, store, monkeypatch):
    commit = HandlerTransaction.commit

    async def unanswered(transaction):
        await commit(transaction)
        raise ConnectionResetError

    await deliver(app, [], dsn)
    monkeypatch.setattr(HandlerTransaction, "commit", unanswered)
    with pytest.raises(FollowdError, match="The replay may have begun"):
        await handlers.replay(store, app.handlers["effects"], None)


@pytest.mark.repeats_effects
async def test_replay_needs_an_on_reset_or_consent(cloud, db, follow, app, cli, tmp_path):
    (tmp_path / "handlers.py").write_text(APP.format(""))
    grow(cloud, 2)
    await follow(app)
    await db.effects(2)
    refused = await cli("replay", "handlers:app", "effects")
    assert (refused.status, "--keep-effects" in refused.err) == (1, True)
    await cli("replay", "handlers:app", "effects", "--keep-effects")
    assert await db.effects(4) == {"session-1": [1, 2, 1, 2]}


@pytest.mark.parametrize("fault", ["raise ValueError", 'await tx.execute("COMMIT")'])
@pytest.mark.many_cases
async def test_a_failing_on_reset_changes_nothing(cloud, db, follow, app, cli, tmp_path, fault):
    (tmp_path / "handlers.py").write_text(APP.format(f"{RESET}    {fault}"))
    grow(cloud, 2)
    await follow(app)
    await db.effects(2)
    result = await cli("replay", "handlers:app", "effects")
    assert (result.status, "nothing was reset" in result.err) == (1, True)
    grow(cloud, 1)
    assert await db.effects(3) == {"session-1": upto(3)}


@pytest.mark.long
async def test_replays_and_new_handlers_under_load_lose_nothing(cloud, db, follow, app, store):
    async def wipe(tx):
        await tx.execute("DELETE FROM effects WHERE handler = 'effects'")

    await follow(app)
    for turn in range(20):
        for log in range(turn * 3 + 3):
            cloud.append(f"s{log}")
        await db.until("SELECT true FROM followd.logs WHERE log_id = $1", f"s{turn * 3}")
        await handlers.replay(store, app.handlers["effects"], wipe)
    expected = {log: upto(cloud.head(log)) for log in cloud.sessions}
    assert await db.effects(sum(map(len, expected.values()))) == expected
    await db.drained()
    assert await db.effects() == expected


@pytest.mark.long
async def test_a_dropped_name_stays_dropped_until_replayed(
    cloud, db, follow, app, cli, logs, tmp_path
):
    (tmp_path / "handlers.py").write_text(APP.format(RESET))
    grow(cloud, 1)
    follower = await follow(app)
    await db.effects(1)
    assert "is dropped" in (await cli("drop-handler", "effects")).out
    await follower.stop()
    await follow(app)
    assert "replay" in (await logs.seen("handler_idle", state="dropped"))["remedy"]
    grow(cloud, 1)
    await db.stored(2)
    assert await db.value("SELECT count(*) FROM followd.work") == 0
    assert "was dropped" in (await cli("resume", "effects")).err
    await cli("replay", "handlers:app", "effects")
    assert await db.effects(2) == {"session-1": upto(2)}


async def test_a_handler_that_another_follows_cannot_be_dropped(cloud, follow, app, cli):
    app.handler("later", after="effects")(record)
    await follow(app)
    result = await cli("drop-handler", "effects")
    assert (result.status, "'later' runs after 'effects'" in result.err) == (1, True)
    assert "cannot be dropped" in (await cli("drop-handler", "followd.runs")).err


async def test_running_after_a_dropped_handler_is_refused(cloud, follow, app, store):
    await (await follow(app)).stop()
    await handlers.drop(store, "effects")
    app.handler("later", after="effects")(record)
    with pytest.raises(FollowdError, match="'effects', which was dropped"):
        await follow(app)


async def test_a_listeners_long_reset_does_not_stop_ingest(cloud, db, follow, store):
    app, all_called, resetting = App(), asyncio.Barrier(13), asyncio.Event()

    @app.listener("tell")
    async def tell(event):
        if not resetting.is_set():
            await all_called.wait()
            await resetting.wait()

    async def reset(tx):
        resetting.set()
        for count in range(13, 16):
            cloud.append(f"s{count}")
            await db.stored(count)

    for number in range(12):
        cloud.append(f"s{number}")
    await follow(app)
    await all_called.wait()
    assert await handlers.replay(store, app.handlers["tell"], reset) == 15
