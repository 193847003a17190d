"""`App(on_error=)`."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress

import pytest

from followd import App, FollowdError, RetryAfter, Skip
from followd.observe import reports
from followd.testing import deliver, make_event
from tests.support.database import record


def app_that_fails(on_error, **options):
    app = App(on_error=on_error, **options)

    @app.handler("effects")
    async def keep(event, tx):
        await record(event, tx)
        if event.data.get("bad"):
            raise RetryAfter(3600)
        if event.data.get("skip"):
            raise Skip

    return app


def test_it_must_be_asynchronous():
    with pytest.raises(FollowdError, match="async def"):
        App(on_error=lambda error, event, handler: None)


async def test_a_failure_is_reported_once_however_its_group_is_rerun(dsn):
    reported, calls = [], []

    async def on_error(error, event, handler):
        await asyncio.sleep(0.1)
        reported.append((type(error), event.log_id, event.sequence, handler))

    app = app_that_fails(on_error)

    @app.batch_handler("batch")
    async def keep_all(events, tx):
        if any(event.data.get("bad") for event in events):
            calls.append(events)
            raise RetryAfter(3600)

    events = [make_event(data={"skip": n == 5, "bad": n == 30}, log_id="s") for n in range(1, 41)]
    with pytest.raises(RetryAfter):
        await deliver(app, events, dsn)
    assert len(calls) > 1
    assert sorted(reported) == [(RetryAfter, "s", 30, "batch"), (RetryAfter, "s", 30, "effects")]


@pytest.mark.parametrize("error", [ValueError("private"), SystemExit("private"), None])
@pytest.mark.many_cases
async def test_its_errors_and_hangs_harm_nothing(cloud, db, follow, logs, monkeypatch, error):
    async def on_error(*_):
        raise error or await asyncio.Future()

    monkeypatch.setattr(reports, "_TIMEOUT", 0.1)
    await follow(app_that_fails(on_error))
    cloud.append("bad", data={"bad": True})
    await logs.seen("on_error_failed", handler="effects")
    cloud.append("good")
    assert await db.effects(1) == {"good": [1]}
    assert "private" not in str(logs)


async def test_a_flood_is_bounded_and_does_not_hold_up_the_stop(
    cloud, db, follow, logs, monkeypatch
):
    started, over = [], asyncio.Event()

    async def on_error(_, event, __):
        started.append(event)
        while not over.is_set():
            with suppress(asyncio.CancelledError):
                await over.wait()

    for name, value in {"_AT_ONCE": 2, "_MOST_PENDING": 5, "_GRACE": 0.1}.items():
        monkeypatch.setattr(reports, name, value)
    for n in range(20):
        cloud.append(f"bad{n}", data={"bad": True})
    follower = await follow(app_that_fails(on_error))
    await logs.seen("handler_failed", 20)
    await follower.stop()
    over.set()
    assert len(started) == 2
    assert [entry["total"] for entry in logs.named("on_error_dropped")] == [1, 6, 11, 20]


async def test_a_report_under_way_ends_before_the_lifespan(cloud, follow, logs):
    order = []

    @asynccontextmanager
    async def lifespan(app):
        app.state.order = order
        try:
            yield
        finally:
            order.append("left")

    async def on_error(*_):
        await logs.seen("stopping")
        await asyncio.sleep(0.5)
        app.state.order.append("reported")

    app = app_that_fails(on_error, lifespan=lifespan)
    cloud.append("bad", data={"bad": True})
    follower = await follow(app)
    await logs.seen("handler_failed")
    await follower.stop()
    assert order == ["reported", "left"]


@pytest.mark.long
async def test_sentry_gets_each_failure_once(cloud, db, launch, tmp_path):
    for log in ("a", "b"):
        for n in range(1, 21):
            cloud.append(log, data={"failures": 2 if n == 15 else 0})
    replica = await launch("tests.support.sentry_app:app", FOLLOWD_LOG_LEVEL="debug")
    await db.effects(40)
    await db.drained()
    assert await replica.stop() == 0
    failures = [(e["handler"], e["log_id"]) for e in replica.logs.named("handler_failed")]
    assert {handler for handler, _ in failures} == {"effects", "chat"}
    sent = map(json.loads, (tmp_path / "sentry.jsonl").read_text().splitlines())
    values = [event["exception"]["values"][-1]["value"] for event in sent]
    assert sorted(values) == sorted(f"{handler} {log}" for handler, log in failures)
