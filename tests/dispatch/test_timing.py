"""Which Events `delay` and `quiet_for` let through, on the real service."""

import asyncio
from datetime import timedelta

import pytest

from followd import App, FollowdError
from followd.admin.handlers import replay
from followd.admin.waiting import until_caught_up
from followd.store import claims
from followd.store.cursors import Cursors
from followd.store.retention import prune
from followd.store.summary import read_summary
from followd.testing import Limits, deliver, make_event
from tests.support.database import PATIENCE, record
from tests.support.silence import HOUR, PARKED, ago, due_in, recording
from tests.support.silence import hurried as hurried

pytestmark = pytest.mark.usefixtures("hurried")
LATE, QUIET = {"delay": HOUR}, {"quiet_for": HOUR}


@pytest.fixture
def limits():
    return Limits.unlimited(notice_interval=0.01, keep_alive=0.05)


@pytest.mark.parametrize("option", ["delay", "quiet_for"])
@pytest.mark.parametrize("value", [600, "10m", True, timedelta(seconds=-1), timedelta.max])
def test_a_wait_must_be_a_sane_timedelta(option, value):
    with pytest.raises(FollowdError, match=f"`{option}` must be a timedelta"):
        recording(h={option: value})


def test_only_a_delay_may_be_zero():
    assert recording(h={"delay": timedelta(0)}).handlers["h"].timing == {}
    with pytest.raises(FollowdError, match="over 0"):
        recording(h={"quiet_for": timedelta(0)})


@pytest.mark.parametrize("option", ["delay", "quiet_for"])
@pytest.mark.many_cases
async def test_each_kind_of_handler_waits_on_both_sources(
    cloud, wardrik, brisk, db, follow, option
):
    app, calls = App(), []
    options = {option: HOUR, "types": "*.run.started", "start": "beginning"}

    @app.handler("single", **options)
    async def single(event, tx):
        calls.append(("single", event.log_id, ago(HOUR) >= event.time))

    @app.batch_handler("batch", **options)
    async def batch(events, tx):
        calls.extend(("batch", event.log_id, ago(HOUR) >= event.time) for event in events)

    @app.listener("listener", **options)
    async def listener(event):
        calls.append(("listener", event.log_id, ago(HOUR) >= event.time))

    await follow(app)
    for name, time in (("soon", due_in(1)), ("later", ago())):
        cloud.append(name, "wamp.run.started", time=time)
        wardrik.append(name, "wardrik.run.started", time=time)
    await db.until(lambda: len(calls) >= 6)
    await db.until(PARKED, 6)
    kinds = ("batch", "listener", "single")
    assert sorted(calls) == [(k, log, True) for k in kinds for log in ("agents/soon", "soon")]


@pytest.mark.parametrize("limits", [Limits.unlimited(keep_alive=0.05, page_size=n) for n in (1, 9)])
@pytest.mark.many_cases
async def test_own_times_decide_whatever_the_pages_and_in_a_replay(cloud, db, store, follow):
    async def forget(tx):
        await tx.execute("DELETE FROM effects WHERE handler = 'quiet'")

    started, other = "wamp.run.started", "wamp.other"
    minutes = [(started, 900), (other, 890), (started, 700), (other, 600), (started, 500)]
    for type, before in [*minutes, (started, 450), (started, 100), (started, 10)]:
        cloud.append("s", type, time=ago(minutes=before))
    both = QUIET | {"delay": 8 * HOUR}
    await follow(app := recording(quiet=QUIET | {"types": started}, both=both, late=LATE))
    assert await db.effects(3, "quiet") == {"s": [3, 6, 7]}
    assert await db.effects(3, "both") == {"s": [2, 3, 4]}
    assert await db.effects(7, "late") == {"s": [1, 2, 3, 4, 5, 6, 7]}
    await replay(store, app.handlers["quiet"], forget)
    assert await db.effects(3, "quiet") == {"s": [3, 6, 7]}
    await db.until(PARKED, 3)


async def test_an_event_dated_in_the_future_counts_from_when_it_was_stored(cloud, db, follow):
    brief = timedelta(seconds=0.3)
    cloud.append("s", time=ago(days=-400))
    await follow(recording(late={"delay": brief}, quiet={"quiet_for": brief}))
    assert await db.effects(1, "late") == await db.effects(1, "quiet") == {"s": [1]}


async def test_waiting_is_no_lag_and_is_kept_also_behind_another_handler(
    cloud, db, store, follow, client
):
    cloud.append("s", time=ago(minutes=30))
    await follow(recording(late=LATE, next={"after": "late"}, last={"after": "next"}))
    await db.until(PARKED, 3)
    for name in ("late", "next", "last"):
        await until_caught_up(store, name, PATIENCE)
    assert [h.live.logs + h.backfill.logs for h in (await read_summary(store)).handlers] == [0] * 4
    assert await prune(store, timedelta(0)) == 0
    await client.erase("s")
    await db.drained()
    assert await db.rows("TABLE effects") == []


async def test_a_handler_after_a_delayed_one_follows_it(cloud, db, follow, client):
    await follow(recording(late=LATE, next={"after": "late"}))
    cloud.append("s", "wamp.run.completed", run_id="r", time=due_in(1))
    cloud.append("s")
    await client.wait_for_run("s", "r", after="next", timeout=PATIENCE)
    await db.until(PARKED, 2)
    order = await db.rows("SELECT handler, sequence FROM effects ORDER BY n")
    assert order == [("late", 1), ("next", 1)]


async def test_the_end_of_a_run_is_passed_without_waiting_out_the_silence(
    cloud, db, follow, client
):
    await follow(recording(quiet=QUIET | {"types": "*.run.started"}))
    cloud.append("s", "wamp.run.started", run_id="r")
    await db.until(PARKED, 1)
    cloud.append("s", "wamp.run.completed", run_id="r")
    await client.wait_for_run("s", "r", after="quiet", timeout=PATIENCE)
    assert await db.rows("TABLE effects") == []


@pytest.mark.parametrize("options", [QUIET, QUIET | LATE], ids=["alone", "with a delay"])
@pytest.mark.many_cases
async def test_a_run_that_ends_just_before_its_log_is_parked(
    cloud, db, follow, client, monkeypatch, options
):
    park, parking = Cursors.park, asyncio.Event()

    async def late(cursors, waits):
        parking.set()
        await db.stored(2)
        await park(cursors, waits)

    monkeypatch.setattr(Cursors, "park", late)
    await follow(recording(quiet=options | {"types": "*.run.started"}))
    cloud.append("s", "wamp.run.started", run_id="r")
    await parking.wait()
    cloud.append("s", "wamp.run.completed", run_id="r")
    await client.wait_for_run("s", "r", after="quiet", timeout=PATIENCE)
    assert await db.rows("TABLE effects") == []


async def test_a_handler_after_a_quiet_one_gets_what_that_one_passes_over(cloud, db, follow):
    await follow(recording(quiet=QUIET, next={"after": "quiet"}))
    cloud.append("s")
    await db.until(PARKED, 2)
    cloud.append("s")
    assert await db.effects(1, "next") == {"s": [1]}
    await db.until(PARKED, 2)


async def test_later_events_of_a_waiting_log_cause_no_claim(cloud, db, follow, monkeypatch):
    await follow(recording(late=LATE, quiet=QUIET))
    cloud.append("s")
    await db.until(PARKED, 2)
    claimed, claim = [], claims.claim

    async def counting(queries, replica, handler, *rest):
        claimed.append(handler.name)
        return await claim(queries, replica, handler, *rest)

    monkeypatch.setattr(claims, "claim", counting)
    for count in range(2, 22):
        cloud.append("s")
        await db.stored(count)
    # Each may still have been making its last look at the queue.
    assert claimed.count("late") + claimed.count("quiet") <= 4


@pytest.mark.parametrize("now", [{}, {"delay": timedelta(minutes=1)}], ids=["removed", "shorter"])
@pytest.mark.many_cases
async def test_a_deploy_with_another_wait_applies_to_what_is_waiting(cloud, db, follow, now):
    cloud.append("s", time=ago(minutes=30))
    old = await follow(recording(h=LATE, next={"after": "h"}))
    await db.until(PARKED, 2)
    await follow(recording(h=now, next={"after": "h"}))
    await old.stop()
    assert await db.effects(1, "h") == await db.effects(1, "next") == {"s": [1]}


async def test_a_failing_event_holds_back_those_that_are_due_after_it(cloud, db, follow):
    app, fixed = App(), asyncio.Event()

    @app.handler("effects", **LATE)
    async def handle(event, tx):
        await record(event, tx)
        assert event.sequence != 2 or fixed.is_set()

    for minutes in (90, 80, 70, 1):
        cloud.append("s", time=ago(minutes=minutes))
    await follow(app)
    assert (await db.failure("s"))[0] == 2
    assert await db.effects(1) == {"s": [1]}
    fixed.set()
    await db.until(PARKED, 1)
    assert await db.effects(3) == {"s": [1, 2, 3]}


async def test_a_rewind_releases_a_delay_and_never_a_silence(wardrik, brisk, db, follow):
    only = {"types": "*.run.started"}
    await follow(recording(late=LATE | only, quiet=QUIET | only))
    wardrik.append("a", "wardrik.run.started", time=ago(minutes=1))
    await db.until(PARKED, 2)
    wardrik.rewind("a", to=0)
    wardrik.append("a", "wardrik.other")
    await db.until("SELECT array_agg(waits_in) = ARRAY[''] FROM followd.work")
    await db.execute(
        "BEGIN; UPDATE followd.pages SET stored_at = stored_at - interval '1h';"
        " UPDATE followd.work SET waits_until = now(); COMMIT"
    )
    await db.drained()
    assert await db.rows("SELECT handler, log_id FROM effects") == [("late", "agents/a")]


@pytest.mark.parametrize(
    "ending",
    [
        "UPDATE followd.logs SET troubled_since = now()",
        "INSERT INTO followd.acceptances VALUES ('wamp', 'default', now(), '', '[]')",
    ],
    ids=["muted", "another installation accepted"],
)
@pytest.mark.parametrize("overdue_at", ["now()", "NULL"], ids=["followed", "was off the list"])
@pytest.mark.many_cases
async def test_a_log_that_has_ended_raises_no_alarm_and_holds_up_no_follower(
    cloud, db, follow, ending, overdue_at
):
    cloud.append("s")
    await follow(recording(quiet=QUIET, next={"after": "quiet"}))
    await db.until(PARKED, 2)
    await db.execute(
        f"BEGIN; {ending}; UPDATE followd.pages SET stored_at = now() - interval '2h';"
        f" UPDATE followd.work SET look_at = now(), waits_until = {overdue_at}"
        " WHERE look_at IS NOT NULL; COMMIT"
    )
    await db.drained()
    assert await db.rows("SELECT handler, sequence FROM effects") == [("next", 1)]


async def test_deliver_does_not_wait(dsn, db):
    events = [make_event(log_id="s", time=ago(minutes=-later)) for later in (0, 10, 100, 110)]
    await deliver(recording(late=LATE, quiet=QUIET), events, dsn)
    assert await db.effects(handler="late") == {"s": [1, 2, 3, 4]}
    assert await db.effects(handler="quiet") == {"s": [2, 4]}


async def test_an_earlier_event_with_a_later_time_proves_no_silence(cloud, db, follow):
    cloud.append("s", "wamp.other", time=ago(days=-2))
    cloud.append("s", "wamp.run.started", time=ago(minutes=90))
    cloud.append("s", "wamp.other", time=ago(minutes=89))
    cloud.faults.hide("s", 3)
    cloud.append("s", "wamp.other")
    await follow(recording(quiet=QUIET | {"types": "wamp.run.started"}))
    await db.until(PARKED, 1)
    assert await db.effects(0, "quiet") == {}
