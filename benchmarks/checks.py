"""Further checks, run only when they are named."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from . import fleet_trials, solo_trials, trials
from .effects import Handler
from .features import features
from .follower import FOLLOWD, RELEASE, RELEASES
from .load import Backlog, Traffic
from .report import Figure, Row, at_most, compare, followd_in, no_worse
from .runner import Runner
from .workloads import (
    BACKFILL,
    PER_EVENT_FOLLOWERS,
    STREAMED,
    Workload,
    followd_when_streamed,
    unlimited,
)

IDLE_FLEET = 500

_CHART = Path(__file__).parent.parent / "docs" / "latency.svg"


def large_store(runner: Runner) -> list[Row]:
    name = "large-store"
    trial = partial(trials.large_store, backlog=Backlog(100_000, 10), traffic=STREAMED)
    if FOLLOWD not in (results := runner.in_turn(trial, RELEASES, rounds=1)):
        return []
    return [
        compare(name, "p50", results, 1 / 1.5, followd_when_streamed(runner, "p50")),
        compare(name, "p99", results, 1 / 1.5, followd_when_streamed(runner, "p99")),
        at_most(name, "status", results, 1),
        at_most(name, "idle CPU", results, 1),
        *no_worse(name, results, "rate", "p50", "p99", "status", "idle CPU"),
    ]


def idle_fleet(runner: Runner) -> list[Row]:
    """Past `IDLE_FLEET` installations, time and memory may grow as fast as their number."""
    count, replicas = runner.installations, runner.replicas
    trial = partial(fleet_trials.idle, replicas=replicas)
    many = runner.together(partial(trial, count=count, disturb=True), [FOLLOWD])
    one = runner.together(partial(trial, count=1, disturb=False), [FOLLOWD])
    if not many:
        return []
    each_replica = max(1, count / replicas / IDLE_FLEET)
    # A replica's peak comes after the kill, when the others have its installations too.
    each_survivor = max(1, count / max(1, replicas - 1) / IDLE_FLEET)
    with_one = partial(followd_in, "a fleet of one", one)
    limits = {
        "RSS": 300 * each_replica,
        "idle CPU": 5 * each_replica,
        "status": max(1, count / IDLE_FLEET),
        "connections": with_one("connections"),
        "series": with_one("series"),
        "all followed": None,
        "new installation": 15,
        "orphans": None,
        "takeover": 15,
        "peak requests": None,
    }
    name = f"idle-fleet, {count:,} on {replicas}"
    rows = [at_most(name, each, many, limit, 300 * each_survivor) for each, limit in limits.items()]
    return [
        replace(row, rival=with_one(row.measure)) if row.measure in one[FOLLOWD].figures else row
        for row in rows
    ]


def slow_handler(runner: Runner) -> list[Row]:
    rows = []
    for concurrency in (4, 16):
        name = f"slow-handler, concurrency {concurrency}"
        handler = Handler(wait=0.2, concurrency=concurrency)
        trial = partial(trials.slow_handler, backlog=Backlog(48, 10), handler=handler)
        results = runner.together(trial, RELEASES)
        ideal = Figure("the ideal", concurrency / handler.wait)
        rows.append(compare(name, "rate", results, 0.8, ideal))
        rows.append(at_most(name, "longest transaction", results, 2))
        rows += no_worse(name, results, "rate", "longest transaction")
    return rows


def neighbour(runner: Runner) -> list[Row]:
    trial = partial(trials.neighbour, backlog=BACKFILL, per_second=3, seconds=40)
    results = runner.together(trial, (*PER_EVENT_FOLLOWERS, RELEASE))
    return [
        at_most("neighbour", "neighbour refused", results, 0),
        compare("neighbour", "rate", results, None),
        *no_worse("neighbour", results, "neighbour refused", "rate"),
    ]


def wardrik(runner: Runner) -> list[Row]:
    backlog = Backlog(1_000, 100, size=700)  # Wardrik's envelope alone has 600 bytes.
    wamp = runner.in_turn(partial(unlimited, backlog=backlog, handlers=trials.BATCH), [FOLLOWD])
    drained = runner.in_turn(partial(solo_trials.wardrik_backlog, backlog=backlog), RELEASES)
    agents = runner.together(partial(solo_trials.many_agents, count=5_000), RELEASES)
    if not wamp:
        return []
    on_wamp = Figure("followd on WAMP", wamp[FOLLOWD].figures["rate"])
    return [
        compare("wardrik", "rate", drained, 0.8, on_wamp),
        at_most("wardrik, 5,000 agents", "p50", agents, 0.1),
        at_most("wardrik, 5,000 agents", "new agent p50", agents, 3),
        at_most("wardrik, 5,000 agents", "idle CPU", agents, 1),
        *no_worse("wardrik", drained, "rate"),
        *no_worse("wardrik, 5,000 agents", agents, "p50", "new agent p50", "idle CPU"),
    ]


def waiters(runner: Runner) -> list[Row]:
    results = runner.in_turn(partial(solo_trials.waiters, count=1_000), RELEASES)
    measures = "p50", "slowest"
    rows = [at_most("waiters", measure, results, 0.1) for measure in measures]
    return rows + no_worse("waiters", results, *measures)


def chart(runner: Runner) -> list[Row]:
    from .chart import draw  # Only this check needs matplotlib.

    # Ten Sessions overdraw the quota so slightly that the burst lasts over 20 seconds.
    points = {
        sessions: runner.together(
            partial(trials.latency, traffic=Traffic(sessions, warm_up=30, window=30)),
            PER_EVENT_FOLLOWERS,
        )
        for sessions in (2, 5, 10, 30, 60, 100, 200)
    }
    draw(points, _CHART)
    return [compare(f"{each} busy Sessions", "p50", points[each], None) for each in points]


CHECKS: dict[str, Workload] = {
    "large-store": large_store,
    "idle-fleet": idle_fleet,
    "slow-handler": slow_handler,
    "neighbour": neighbour,
    "wardrik": wardrik,
    "waiters": waiters,
    "features": features,
    "chart": chart,
}
