"""The order of service and the budget, over hours of virtual time."""

import itertools
import math
from contextlib import ExitStack, closing

import pytest

from followd.ingest.budget import Budget
from followd.sources.source import Quota, Rate
from tests.support.virtual_cloud import DEFAULT_STREAMS, RATE, ROUND_TRIP, VirtualCloud

HOUR = 3600


@pytest.fixture
def virtual_cloud(monkeypatch):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(closing(VirtualCloud(monkeypatch, **options)))


def steady(cloud, key, per_second, label="live", until=math.inf):
    while True:
        yield cloud.random.expovariate(per_second)
        if cloud.now > until:
            return
        cloud.append(key, label)


def bursty(cloud, key):
    """A Run of half a minute now and then, and silence between."""
    while True:
        yield cloud.random.expovariate(1 / 600)
        yield from steady(cloud, key, 2, until=cloud.now + 30)
        cloud.append(key, "ending")


def successive_runs(cloud, keys, mean_length):
    """One Session after another, each busy until its Run ends."""
    for key in keys:
        ends_at = cloud.now + cloud.random.expovariate(1 / mean_length)
        while cloud.now + (gap := cloud.random.expovariate(2)) < ends_at:
            yield gap
            cloud.append(key)
        yield ends_at - cloud.now
        cloud.append(key, "ending")


def busy(cloud, sessions, per_second=2, label="live", first=0):
    for key in range(first, first + sessions):
        cloud.process(steady(cloud, key, per_second, label))


@pytest.mark.long
def test_steady_sessions_stream_for_a_few_requests_an_hour(virtual_cloud):
    cloud = virtual_cloud()
    busy(cloud, 45)
    cloud.run(HOUR / 2)
    assert cloud.percentile("live", 0.99) <= ROUND_TRIP / 2 + 1e-6
    assert (cloud.throttled, cloud.requests < 45 * 8) == (0, True)


@pytest.mark.long
def test_bursty_sessions_take_streams_and_give_them_back(virtual_cloud):
    cloud = virtual_cloud(max_streams=31)
    for key in range(300):
        cloud.process(bursty(cloud, key))
    cloud.run(3 * HOUR)
    assert cloud.percentile("live", 0.9) < ROUND_TRIP
    assert cloud.percentile("ending", 0.99) < 0.5
    assert (cloud.throttled, cloud.peak_streams) == (0, 31)


@pytest.mark.long
def test_a_few_heavy_sessions_keep_their_streams_among_many_light_ones(virtual_cloud):
    cloud = virtual_cloud()
    busy(cloud, 2000, per_second=1 / 300, label="light")
    cloud.run(60)
    busy(cloud, 10, per_second=2, label="heavy", first=2000)
    cloud.run(2 * HOUR)
    assert cloud.percentile("heavy", 0.99) < ROUND_TRIP
    assert cloud.percentile("light", 0.99) < 1
    assert cloud.throttled == 0


@pytest.mark.long
def test_a_crowd_is_served_in_turn_at_the_full_quota(virtual_cloud):
    cloud = virtual_cloud()
    busy(cloud, 200)
    cloud.run(600)
    one_round = (200 - DEFAULT_STREAMS) / RATE.per_second
    assert cloud.percentile("live", 0.5) < 0.45 * one_round
    assert cloud.percentile("live", 1) < 1.4 * one_round  # The first round has wrong guesses.
    assert cloud.percentile("live", 0.99) < 1.1 * one_round
    assert (cloud.throttled, cloud.requests > 0.99 * 6000) == (0, True)


@pytest.mark.long
def test_more_events_than_pages_can_carry_are_still_kept_up_with(virtual_cloud):
    cloud = virtual_cloud()
    busy(cloud, 400, per_second=4)
    cloud.run(200)
    one_round = 400 / RATE.per_second
    assert cloud.percentile("live", 1) < 1.5 * one_round
    assert cloud.backlog_left < 400 * 4 * one_round


@pytest.mark.parametrize(("sessions", "ends_per_second"), [(200, 2), (120, 1), (200, 4)])
@pytest.mark.long
def test_in_a_crowd_a_runs_end_jumps_the_queue_at_a_bounded_cost(
    virtual_cloud, sessions, ends_per_second
):
    cloud, keys = virtual_cloud(), itertools.count()
    for _ in range(sessions):
        cloud.process(successive_runs(cloud, keys, mean_length=sessions / ends_per_second))
    cloud.run(200)
    # Each Run that ends without a stream needs one request, whenever it is served.
    waiting = sessions - DEFAULT_STREAMS
    one_round = waiting / (RATE.per_second - ends_per_second * waiting / sessions)
    assert cloud.percentile("ending", 0.5) < 2.5
    assert cloud.percentile("live", 0.99) < 1.2 * one_round
    assert cloud.percentile("live", 1) < 1.5 * one_round


@pytest.mark.long
def test_live_goes_first_and_backfill_takes_the_rest(virtual_cloud):
    cloud = virtual_cloud()
    cloud.backlog(range(100, 20_100), events=20)
    cloud.run(30)
    busy(cloud, 50, per_second=1 / 25)
    cloud.run(HOUR)
    assert cloud.percentile("live", 0.99) < 0.4
    assert cloud.percentile("backfill", 1) < 20_000 / 7.5
    assert (len(cloud.latencies["backfill"]), cloud.throttled) == (400_000, 0)


@pytest.mark.long
def test_backfill_is_not_starved_by_a_crowd(virtual_cloud):
    cloud = virtual_cloud()
    busy(cloud, 200)
    cloud.run(30)
    cloud.backlog(range(1000, 1200), events=5)
    cloud.run(220)
    assert len(cloud.latencies["backfill"]) == 1000


def test_a_deep_log_costs_one_request_even_when_live_ones_hold_every_stream(virtual_cloud):
    cloud = virtual_cloud(max_streams=5)
    busy(cloud, 5)
    cloud.run(30)
    before = cloud.requests
    cloud.backlog(range(100, 140), events=5000)
    cloud.run(30)
    assert len(cloud.latencies["backfill"]) == 200_000
    assert cloud.requests - before < 200


def test_pages_only(virtual_cloud):
    cloud = virtual_cloud(max_streams=0)
    busy(cloud, 30)
    cloud.backlog([99], events=5000)
    cloud.run(600)
    assert (cloud.peak_streams, cloud.throttled, len(cloud.latencies["backfill"])) == (0, 0, 5000)
    assert cloud.percentile("live", 1) < 6


@pytest.mark.long
def test_a_neighbour_is_never_refused_during_a_backfill(virtual_cloud):
    cloud = virtual_cloud()
    cloud.process(cloud.neighbour(3))
    cloud.backlog(range(30_000), events=1)
    cloud.run(HOUR)
    assert (cloud.neighbour_refused, cloud.throttled) == (0, 0)
    assert cloud.requests + cloud.neighbour_served > 0.99 * 10 * HOUR


def test_a_greedy_neighbour_leaves_followd_its_floor(virtual_cloud):
    cloud = virtual_cloud()
    cloud.process(cloud.neighbour(9))
    cloud.backlog(range(10_000), events=1)
    cloud.run(HOUR)
    assert cloud.requests >= 0.99 * 2 * HOUR


@pytest.mark.long
def test_it_does_not_keep_knocking_where_others_hold_the_streams(virtual_cloud):
    cloud = virtual_cloud(free_streams=3)
    busy(cloud, 10, per_second=1)
    cloud.run(2 * HOUR)
    assert cloud.refused_streams < 30
    cloud.free_streams = 63
    cloud.run(700)
    assert cloud.peak_streams == 10


@pytest.mark.parametrize(("free", "kept"), [(15, 11), (43, 32), (3, 2)])
def test_once_refused_it_leaves_a_quarter_of_the_places_that_it_found(virtual_cloud, free, kept):
    cloud = virtual_cloud(free_streams=free)
    busy(cloud, 60)
    cloud.run(15)
    assert (cloud.peak_streams, cloud.open_streams) == (free, kept)
    cloud.free_streams = 63
    cloud.run(30)
    assert cloud.open_streams == DEFAULT_STREAMS


def test_a_refusal_while_the_quota_is_spent_costs_only_one_stream(virtual_cloud):
    cloud = virtual_cloud()
    busy(cloud, 40)
    cloud.run(30)
    cloud.budget.observe(Quota(RATE, 0), cloud.now)
    cloud.jobs.streams.refused(cloud.now)
    cloud.run(5)
    assert cloud.open_streams == 39


def test_idle_logs_are_forgotten(virtual_cloud):
    cloud = virtual_cloud()
    for key in range(100):
        cloud.process(steady(cloud, key, 1, until=60))
    cloud.run(300)
    cloud.append(1000)
    cloud.run(1)
    assert (cloud.backlog_left, list(cloud.jobs.scheduler.logs)) == (0, [1000])


@pytest.mark.parametrize(("reserve", "spent"), [(0.25, 90), (0.5, 60), (20, 100), (0, 118)])
def test_the_reserve_is_a_share_or_a_count(reserve, spent):
    budget, count = Budget(RATE, reserve, now=0), 0
    while not budget.delay(0):
        budget.spend(0)
        count += 1
    assert count == spent


def test_headers_correct_the_budget():
    budget = Budget(RATE, 0.25, now=0)
    budget.observe(Quota(None, 9), now=0)
    budget.observe(Quota(None, 100), now=0)  # A late reply, from before the last.
    budget.observe(Quota(None, None), now=0)
    assert budget.tokens(0) == 10
    budget.observe(Quota(Rate(100, 1000), 900), now=0)
    assert (budget.tokens(0), budget.tokens(0.5)) == (901, 951)


def test_a_429_stops_even_the_floor():
    budget = Budget(RATE, 0.25, now=0)
    budget.throttled(7, now=1)
    assert (budget.delay(2), budget.delay(8)) == (6, 0)
