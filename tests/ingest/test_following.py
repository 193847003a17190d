"""From the Cloud to a committed effect, when nothing goes wrong."""

import json
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta

import pytest

from followd import App, FollowdError
from tests.support.database import record, upto
from tests.support.growing import grow


async def test_old_and_new_events_are_handled_once_in_order(cloud, db, follow, app):
    old = cloud.fill(20, 250)
    await follow(app)
    grow(cloud, "live", 3)
    assert await db.effects(5003) == {"live": upto(3)} | {log: upto(250) for log in old}


async def test_an_event_has_the_fields_of_its_envelope(cloud, db, follow):
    app, seen = App(), []

    @app.handler("effects")
    async def keep(event, tx):
        seen.append(event)
        await record(event, tx)

    sent = cloud.append("s", "wamp.run.failed", {"why": "é"}, run_id="r")
    await follow(app)
    await db.effects(1)
    (event,) = seen
    assert (event.source, event.log_id, event.sequence) == ("wamp", "s", 1)
    assert (event.id, event.type, event.run_id) == (sent["id"], "wamp.run.failed", "r")
    assert (event.outcome, event.data, event.raw) == ("failed", {"why": "é"}, sent)
    assert event.time == datetime.fromisoformat(sent["createdAt"])
    assert "why" not in repr(event)
    with pytest.raises(AttributeError):
        event.sequence = 2
    assert await db.rows("SELECT * FROM followd.events") == [
        ("wamp", "s", 1, event.id, event.type, event.time, "r", '{"why": "é"}', "default")
    ]


async def test_unknown_types_and_fields_are_delivered(cloud, db, follow):
    app = App()

    @app.handler("effects")
    async def keep(event, tx):
        assert (event.type, event.raw["novel"], event.data) == ("wamp.new", [1], {})
        await record(event, tx)

    envelope = {"id": "e", "type": "wamp.new", "createdAt": "2026-08-12T11:21:07+23:00"}
    cloud.append_raw("s", json.dumps(envelope | {"sequence": 1, "novel": [1]}).encode())
    await follow(app)
    assert await db.effects(1) == {"s": [1]}
    assert await db.rows("SELECT time, data FROM followd.events") == [
        (datetime(2026, 8, 11, 12, 21, 7, tzinfo=UTC), "{}")
    ]


async def test_a_batch_has_many_logs_each_in_order(cloud, db, follow):
    app, sizes = App(), []
    logs = cloud.fill(30, 7)
    first = await follow(App())
    await db.stored(210)
    await first.stop()

    @app.batch_handler("effects", max_events=50)
    async def keep(events, tx):
        sizes.append(len(events))
        for event in events:
            await record(event, tx)
        events.clear()  # The list is the handler's own.

    await follow(app)
    assert await db.effects(210) == {log: upto(7) for log in logs}
    assert max(sizes) == 50


async def test_a_handler_added_later_costs_no_request(cloud, db, follow, app):
    logs = cloud.fill(10, 150)
    first = await follow(App())
    await db.stored(1500)
    await first.stop()
    fetches = cloud.stats.requests - cloud.stats.by_route["notices"]
    await follow(app)
    assert await db.effects(1500) == {log: upto(150) for log in logs}
    assert cloud.stats.requests - cloud.stats.by_route["notices"] == fetches


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"types": "wamp.run.*"}, [1, 3]),
        ({"types": ["*.failed", "wamp.a?b"]}, [3, 4, 5]),
        ({"types": "wamp.a_b"}, [4]),
        ({"types": "wamp.[ar]%b"}, [5]),
        ({"source": "wamp"}, upto(5)),
        ({"source": "wardrik"}, []),
    ],
)
@pytest.mark.many_cases
async def test_filters(cloud, db, follow, options, expected):
    app = App()
    app.handler("effects", **options)(record)
    await follow(app)
    types = ["wamp.run.started", "wamp.other", "wamp.run.failed", "wamp.a_b", "wamp.a%b"]
    for count, type in enumerate(types, 1):
        cloud.append("s", type)
        await db.stored(count)
    await db.drained()
    assert (await db.effects()).get("s", []) == expected


async def test_an_event_that_no_filter_wants_queues_no_work(cloud, db, follow):
    app = App()
    app.handler("effects", types="wamp.run.failed")(record)
    await follow(app)
    cloud.append("s")
    await db.stored(1)
    assert await db.value("SELECT count(*) FROM followd.cursors") == 0


async def test_widening_types_does_not_reach_the_past(cloud, db, follow):
    narrow, wide = App(), App()
    narrow.handler("effects", types="a")(record)
    wide.handler("effects", types=["a", "b"])(record)
    follower = await follow(narrow)
    for count, type in enumerate("ab", 1):
        cloud.append("s", type)
        await db.stored(count)
        await db.drained()
    await follower.stop()
    await follow(wide)
    cloud.append("s", "b")
    assert await db.effects(2) == {"s": [1, 3]}


@pytest.mark.parametrize("wider", [["run_a", "run_b"], "run_*", None])
@pytest.mark.many_cases
async def test_during_a_deploy_the_wider_filter_does_the_work(cloud, db, follow, wider):
    narrow, wide = App(), App()
    narrow.handler("effects", types="run_a")(record)
    wide.handler("effects", types=wider)(record)
    await follow(narrow)
    newcomer = await follow(wide)
    for count in upto(10):
        cloud.append("s", "run_b")
        await db.stored(count)
    assert await db.effects(10) == {"s": upto(10)}
    await newcomer.stop()
    cloud.append("s", "run_a")
    assert await db.effects(11) == {"s": upto(11)}


@pytest.mark.parametrize("stored_first", [False, True])
@pytest.mark.parametrize(
    "start", ["now", datetime.now(UTC) - timedelta(hours=1)], ids=["now", "at"]
)
@pytest.mark.many_cases
async def test_start_passes_over_a_prefix_only(cloud, db, follow, start, stored_first):
    app = App()
    app.handler("effects", start=start)(record)
    old = datetime.now(UTC) - timedelta(days=1)
    cloud.append("old", time=old)
    for time in (old, old, datetime.now(UTC) + timedelta(minutes=1), old):
        cloud.append("s", time=time)
    if stored_first:
        await follow(App())
        await db.stored(5)
    await follow(app)
    await db.effects(2)
    cloud.append("s", time=old)
    assert await db.effects(3) == {"s": [3, 4, 5]}


async def test_start_now_is_the_first_registration(cloud, db, follow):
    app = App()
    app.handler("effects", start="now")(record)
    await (await follow(app)).stop()
    await db.execute("UPDATE followd.handlers SET start_at = start_at - interval '1 hour'")
    cloud.append("s", time=datetime.now(UTC) - timedelta(minutes=30))
    await follow(app)
    assert await db.effects(1) == {"s": [1]}


@pytest.mark.parametrize("takes_app", [True, False])
async def test_the_lifespan_surrounds_every_call(cloud, db, follow, dsn, takes_app):
    steps = []

    @asynccontextmanager
    async def lifespan(app):
        steps.append(app.database_url)
        try:
            yield
        finally:
            steps.append("left")

    app = App(lifespan=lifespan if takes_app else lambda: lifespan(app))

    @app.handler("effects")
    async def keep(event, tx):
        steps.append("called")
        await record(event, tx)

    cloud.append("s")
    follower = await follow(app)
    await db.effects(1)
    await follower.stop()
    assert steps == [dsn, "called", "left"]
    with pytest.raises(FollowdError, match="only in the lifespan"):
        app.client  # noqa: B018


async def test_another_schema_holds_everything(cloud, db, follow, app):
    cloud.append("s", "wamp.run.completed", run_id="r")
    await follow(app, FOLLOWD_SCHEMA="My-Follower")
    assert await db.effects(1) == {"s": [1]}
    assert await db.value('SELECT count(*) FROM "My-Follower".events') == 1
    assert await db.value("SELECT count(*) FROM followd.logs") == 0
