"""Streams and the budget, over real sockets."""

import asyncio
import signal

import aiohttp
import pytest

from followd.testing import Limits
from tests.support.database import PATIENCE, upto
from tests.support.replicas import SHORT_LEASE, start, start_leader


async def make_busy(cloud, db, sessions, rounds=2):
    """Append to each Session, and wait for the effects, a few times over."""
    for _ in range(rounds):
        for session in sessions:
            cloud.append(session)
        await db.effects(sum(cloud.head(session) for session in cloud.sessions))


async def make_busy_until(cloud, db, sessions, condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await make_busy(cloud, db, sessions, rounds=1)


def expected(cloud):
    return {session: upto(cloud.head(session)) for session in cloud.sessions}


async def test_a_busy_session_costs_no_more_requests(cloud, db, follow, app):
    await follow(app)
    await make_busy(cloud, db, ["s"], rounds=4)
    assert cloud.streamed_sessions == {"s"}
    requests = cloud.stats.requests
    await make_busy(cloud, db, ["s"], rounds=20)
    assert (cloud.stats.requests, await db.effects()) == (requests, expected(cloud))


async def test_a_deep_session_takes_one_request_and_gives_its_stream_back(cloud, db, follow, app):
    cloud.fill(3, 2000)
    await follow(app)
    assert await db.effects(6000) == expected(cloud)
    await cloud.until(lambda: not cloud.streamed_sessions)
    assert cloud.stats.by_route == {"notices": 1, "stream": 3}


@pytest.mark.parametrize("limits", [Limits.unlimited(pace_replay=False, unflushed_bytes=2**16)])
@pytest.mark.long
async def test_a_cloud_that_closes_slow_readers(cloud, db, follow, app):
    cloud.fill(2, 20_000, size=1000)
    await follow(app, FOLLOWD_RECONNECT_SPREAD="30s")
    await db.stored(40_000)
    assert cloud.stats.slow_readers_closed
    assert await db.value("SELECT count(DISTINCT (log_id, sequence)) FROM followd.events") == 40_000
    assert cloud.stats.requests <= 400 + 10


@pytest.mark.parametrize("most", [0, 3])
@pytest.mark.many_cases
async def test_max_streams_is_never_passed(cloud, db, follow, app, most):
    await follow(app, FOLLOWD_MAX_STREAMS=most)
    await make_busy(cloud, db, [f"s{n}" for n in range(8)], rounds=5)
    assert (cloud.stats.peak_streams, await db.effects()) == (most + 1, expected(cloud))


@pytest.mark.parametrize(
    "fault",
    [
        lambda faults: faults.cut_streams(mid_message=True, route="stream"),
        lambda faults: faults.shut_down_streams(10, route="stream"),
        lambda faults: faults.silence_streams(route="stream"),
    ],
    ids=["cut", "ended", "silent"],
)
@pytest.mark.many_cases
async def test_a_stream_that_fails_hands_over_without_a_seam(cloud, db, follow, app, fault):
    await follow(app)
    await make_busy(cloud, db, ["s"], rounds=4)
    assert cloud.streamed_sessions == {"s"}
    fault(cloud.faults)
    await make_busy(cloud, db, ["s"], rounds=5)
    assert await db.effects() == expected(cloud)


@pytest.mark.parametrize(
    "crowd", [lambda faults: faults.hold_streams(59), lambda faults: faults.cap_process_streams(5)]
)
@pytest.mark.long
async def test_where_streams_are_scarce_it_borrows_fewer_and_stops_knocking(
    cloud, db, follow, app, crowd
):
    crowd(cloud.faults)
    sessions = [f"s{n}" for n in range(20)]
    await follow(app)
    await make_busy(cloud, db, sessions, rounds=4)
    refused = cloud.stats.streams_refused
    await make_busy(cloud, db, sessions, rounds=10)
    assert 0 < refused == cloud.stats.streams_refused <= 8
    await cloud.until(lambda: len(cloud.streamed_sessions) <= 3)
    assert await db.effects() == expected(cloud)


@pytest.mark.long
async def test_by_default_a_quarter_of_the_streams_is_left_to_others(cloud, db, follow, app):
    await follow(app)
    sessions = [f"s{n}" for n in range(60)]
    await make_busy_until(cloud, db, sessions, lambda: cloud.stats.open_streams >= 48)
    await make_busy(cloud, db, sessions, rounds=3)
    assert (cloud.stats.peak_streams, cloud.stats.streams_refused) == (48, 0)


@pytest.mark.long
async def test_a_successor_follows_beside_a_frozen_leaders_streams_and_leaves_room(
    cloud, db, launch
):
    sessions = [f"s{n}" for n in range(50)]
    frozen = await start_leader(launch, FOLLOWD_LEASE=SHORT_LEASE)
    await make_busy_until(cloud, db, sessions, lambda: cloud.stats.open_streams == 48)
    await start(launch, FOLLOWD_LEASE=SHORT_LEASE)
    frozen.send(signal.SIGSTOP)
    await make_busy_until(cloud, db, sessions, lambda: cloud.stats.streams_refused)
    await cloud.until(lambda: cloud.stats.open_streams <= 48 + 12)
    await make_busy(cloud, db, sessions)
    assert (cloud.notice_streams, await db.effects()) == (2, expected(cloud))
    assert 48 + 1 < cloud.stats.open_streams <= 48 + 12
    frozen.send(signal.SIGCONT)
    await cloud.until(lambda: cloud.stats.open_streams <= 12)


async def test_with_no_place_for_the_notice_stream_it_says_so_and_waits(
    cloud, db, follow, app, logs
):
    cloud.faults.hold_streams(64)
    cloud.append("s")
    await follow(app)
    assert "too_many_streams" in (await logs.seen("source_unavailable"))["error"]
    cloud.faults.hold_streams(63)
    assert await db.effects(1) == expected(cloud)


async def test_borrowed_streams_make_way_for_the_notice_stream(cloud, db, follow, app):
    await follow(app)
    await make_busy(cloud, db, ["a", "b", "c"], rounds=4)
    assert len(cloud.streamed_sessions) == 3
    cloud.faults.hold_streams(61)
    cloud.faults.shut_down_streams(10, route="notices")
    await make_busy(cloud, db, ["new"], rounds=1)
    assert cloud.notice_streams == 1


FAST_CLOUD = Limits(quota=6000, burst=40, notice_interval=0.01)


@pytest.mark.parametrize("limits", [FAST_CLOUD])
@pytest.mark.long
async def test_live_events_pass_a_backfill_and_nobody_is_refused(cloud, db, follow, app):
    cloud.fill(400, 1)
    await follow(app)
    await db.effects(60)
    cloud.append("live")
    await db.until("SELECT true FROM effects WHERE log_id = 'live'")
    assert len(await db.effects()) < 300

    headers = {"Authorization": f"Bearer {cloud.token}"}
    async with aiohttp.ClientSession(cloud.url, headers=headers) as neighbour:
        everything = asyncio.create_task(db.effects(401))
        while not (await asyncio.wait([everything], timeout=1 / 30))[0]:
            async with neighbour.get("/v1/sessions/live/events") as response:
                assert response.status == 200
    assert cloud.stats.throttled == 0
