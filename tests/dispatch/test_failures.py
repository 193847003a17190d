"""Failing, skipping, waiting and hanging: none of it holds back another log or handler."""

import asyncio
from contextlib import suppress
from functools import partial

import pytest

from followd import App, RetryAfter, Skip
from tests.support.apps import both_kinds, declare
from tests.support.database import record, upto


async def test_a_failing_event_is_retried_while_all_else_goes_on(cloud, db, follow, logs):
    app = App()
    app.handler("other")(partial(record, handler="other"))

    @app.handler("effects")
    async def handle(event, tx):
        if event.log_id == "bad":
            raise KeyError(event.data["card"])
        await record(event, tx)

    cloud.append("bad", data={"card": "4111-payload"})
    await follow(app)
    _, error = await db.failure("bad", attempts=3)
    cloud.append("bad")
    cloud.append("good")
    assert await db.effects(1) == {"good": [1]}
    assert await db.effects(3, "other") == {"bad": [1, 2], "good": [1]}
    assert "KeyError: '4111-payload' (at test_failures.py" in error
    entry = await logs.seen("handler_failed", handler="effects", log_id="bad", sequence=1)
    assert entry["error"].startswith("KeyError at test_failures.py")
    assert "payload" not in str(logs)


@both_kinds
@pytest.mark.many_cases
async def test_many_failing_logs_each_stop_at_their_own_event(cloud, db, follow, kind):
    app = App()

    async def handle(event, tx):
        await record(event, tx)
        if event.sequence == int(event.log_id):
            raise ValueError

    declare(app, kind, handle)
    for log in upto(30):
        for _ in range(20):
            cloud.append(str(log))
    await follow(app, FOLLOWD_RETRY_CAP="1s")
    expected = {str(log): upto(min(log - 1, 20)) for log in range(2, 31)}
    assert await db.effects(sum(map(len, expected.values()))) == expected
    assert [(await db.failure(str(log)))[0] for log in upto(20)] == upto(20)


@both_kinds
async def test_skip_undoes_the_call_and_is_on_record(cloud, db, follow, kind):
    app = App()

    async def handle(event, tx):
        await record(event, tx)
        if event.sequence % 4 == 0:
            raise Skip("a multiple of four")

    declare(app, kind, handle)
    for _ in range(10):
        cloud.append("s")
    await follow(app)
    assert await db.effects(8) == {"s": [1, 2, 3, 5, 6, 7, 9, 10]}
    assert await db.rows("SELECT kind, handler, upto, reason FROM followd.omissions") == [
        ("skip", "effects", sequence, "a multiple of four") for sequence in (4, 8)
    ]


async def test_an_event_is_not_skipped_for_its_neighbours_fault(cloud, db, follow):
    app = App()

    @app.handler("effects")
    async def handle(event, tx):
        try:
            await record(event, tx)
        except Exception:
            raise Skip("cannot write") from None
        if event.sequence == 7:
            with suppress(Exception):
                await tx.execute("SELECT 1 / 0")

    for _ in range(20):
        cloud.append("s")
    await follow(app)
    assert (await db.failure("s"))[0] == 7
    assert await db.value("SELECT count(*) FROM followd.omissions") == 0


async def test_retry_after_names_the_wait_and_new_events_do_not_shorten_it(cloud, db, follow):
    app, calls = App(), []

    @app.handler("effects")
    async def handle(event, tx):
        if event.log_id == "s":
            calls.append(event.sequence)
            raise RetryAfter(3600)
        await record(event, tx)

    cloud.append("s")
    await follow(app)
    await db.failure("s")
    cloud.append("s")
    await db.stored(2)
    cloud.append("other")
    await db.effects(1)
    wait = await db.value("SELECT max(retry_at) - now() FROM followd.cursors")
    assert (calls, 3500 < wait.total_seconds() <= 3600) == ([1], True)


async def for_ever(tx):
    await asyncio.Event().wait()


async def deaf_to_cancellation(tx):
    with suppress(asyncio.CancelledError):
        await asyncio.Event().wait()
    await tx.execute("INSERT INTO effects (handler) VALUES ('effects')")


@pytest.mark.parametrize(
    "hang", [for_ever, deaf_to_cancellation, lambda tx: tx.execute("SELECT pg_sleep(600)")]
)
@pytest.mark.many_cases
async def test_a_call_that_never_returns_times_out(cloud, db, follow, hang):
    app, hanging = App(), True

    @app.handler("effects", timeout=0.5)
    async def handle(event, tx):
        await record(event, tx)
        if hanging and event.sequence == 3:
            await hang(tx)

    for _ in range(5):
        cloud.append("s")
    await follow(app)
    sequence, error = await db.failure("s")
    assert (sequence, "`timeout` of 0.5 s" in error) == (3, True)
    assert "await hang(tx)" in await db.until("SELECT max(traceback) FROM followd.cursors")
    hanging = False
    assert await db.effects(5) == {"s": upto(5)}


@both_kinds
@pytest.mark.long
async def test_hanging_logs_never_take_every_slot(cloud, db, follow, kind):
    app, release = App(), asyncio.Event()
    logs = [f"fine-{n}" for n in range(10)] + ["hang-1", "hang-2", "hang-3"]
    for log in logs:
        for _ in range(3):
            cloud.append(log)
    await follow(App())
    await db.stored(39)

    async def handle(event, tx):
        await record(event, tx)
        if event.log_id.startswith("hang"):
            await release.wait()

    declare(app, kind, handle, concurrency=2, timeout=600)
    await follow(app)
    assert await db.effects(30) == {log: upto(3) for log in logs[:10]}
    cloud.append("fine-0")
    await db.effects(31)
    release.set()
    assert await db.effects(40) == {log: upto(3) for log in logs} | {"fine-0": upto(4)}


async def test_concurrency_is_reached_and_not_passed(cloud, db, follow):
    app, all_in = App(), asyncio.Event()
    inside = peak = 0

    @app.handler("effects", concurrency=6)
    async def handle(event, tx):
        nonlocal inside, peak
        inside += 1
        peak = max(peak, inside)
        if inside == 6:
            all_in.set()
        await all_in.wait()
        await record(event, tx)
        inside -= 1

    cloud.fill(20, 5)
    await follow(app)
    await db.effects(100)
    assert peak == 6


async def test_a_stuck_handler_holds_back_neither_ingest_nor_another(cloud, db, follow, app):
    entered = asyncio.Event()

    @app.handler("stuck", concurrency=1, timeout=600)
    async def stuck(event, tx):
        entered.set()
        await asyncio.Event().wait()

    cloud.append("s")
    await follow(app, FOLLOWD_SHUTDOWN_TIMEOUT="10ms")
    await entered.wait()
    for count in range(2, 6):
        cloud.append("s")
        assert await db.effects(count) == {"s": upto(count)}


@pytest.mark.long
async def test_a_hang_met_while_narrowing_does_not_hold_the_group(cloud, db, follow):
    app = App()
    for count, log in enumerate(["raises", "hangs", "fine", "also fine"], 1):
        cloud.append(log)
        if count == 1:
            await follow(App())
        await db.stored(count)

    async def handle(event, tx):
        if event.log_id == "raises":
            raise ValueError
        if event.log_id == "hangs":
            await asyncio.Event().wait()
        await record(event, tx)

    declare(app, "batch_handler", handle, timeout=600)
    await follow(app)
    assert await db.effects(2) == {"fine": [1], "also fine": [1]}


@pytest.mark.long
async def test_many_blocked_logs_neither_hide_a_free_one_nor_stay_locked(cloud, db, follow):
    app, release = App(), asyncio.Event()
    blocked = cloud.fill(500, 1)

    @app.handler("first", types="wamp.*")
    async def first(event, tx):
        await release.wait()

    @app.handler("effects", after="first", timeout=600)
    async def second(event, tx):
        if event.log_id == "hangs":
            await asyncio.Event().wait()
        await record(event, tx)

    await follow(app)
    await db.stored(500)
    cloud.append("hangs", "unwanted")
    cloud.append("free", "unwanted")
    assert await db.effects(1) == {"free": [1]}
    release.set()
    assert await db.effects(501) == {log: [1] for log in [*blocked, "free"]}
