"""Further checks, run only when they are named."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from . import solo_trials, trials
from .effects import Handler
from .follower import FOLLOWD
from .load import Backlog, Traffic
from .report import Figure, Row, at_most, compare
from .runner import Runner
from .workloads import (
    BACKFILL,
    BATCH_FOLLOWERS,
    LIVE,
    PER_EVENT_FOLLOWERS,
    Workload,
    followd_when_live,
    unlimited,
)

_CHART = Path(__file__).parent.parent / "docs" / "latency.svg"


def large_store(runner: Runner) -> list[Row]:
    name = "large-store"
    trial = partial(trials.large_store, backlog=Backlog(100_000, 10), traffic=LIVE)
    if not (results := runner.together(trial, [FOLLOWD])):
        return []
    return [
        compare(name, "p50", results, 1 / 1.5, followd_when_live(runner, "p50")),
        compare(name, "p99", results, 1 / 1.5, followd_when_live(runner, "p99")),
        at_most(name, "status", results, 1),
        at_most(name, "idle CPU", results, 1),
    ]


def ten_handlers(runner: Runner) -> list[Row]:
    """The baselines write all ten rows in one transaction; followd's handlers are independent."""
    handlers = [Handler(f"rows{number}") for number in range(10)]
    batch_handlers = [replace(handler, batch=True) for handler in handlers]
    flat_out = partial(unlimited, backlog=Backlog(300, 100), handlers=batch_handlers)
    live = partial(trials.latency, traffic=LIVE, handlers=handlers)
    latencies = runner.together(live, PER_EVENT_FOLLOWERS)
    return [
        compare("ten-handlers", "p50", latencies, None),
        compare("ten-handlers", "p99", latencies, None),
        compare("ten-handlers", "rate", runner.in_turn(flat_out, BATCH_FOLLOWERS), None),
    ]


def large_events(runner: Runner) -> list[Row]:
    """Twice the memory limit in all, in pages of 5 MB."""
    trial = partial(unlimited, backlog=Backlog(40, 200, size=50_000), handlers=trials.BATCH)
    return [compare("large-events", "rate", runner.in_turn(trial, BATCH_FOLLOWERS), None)]


def slow_handler(runner: Runner) -> list[Row]:
    rows = []
    for concurrency in (4, 16):
        name = f"slow-handler, concurrency {concurrency}"
        handler = Handler(wait=0.2, concurrency=concurrency)
        trial = partial(trials.slow_handler, backlog=Backlog(48, 10), handler=handler)
        results = runner.together(trial, [FOLLOWD])
        ideal = Figure("the ideal", concurrency / handler.wait)
        rows.append(compare(name, "rate", results, 0.8, ideal))
        rows.append(at_most(name, "longest transaction", results, 2))
    return rows


def neighbour(runner: Runner) -> list[Row]:
    trial = partial(trials.neighbour, backlog=BACKFILL, per_second=3, seconds=40)
    results = runner.together(trial, PER_EVENT_FOLLOWERS)
    return [
        at_most("neighbour", "neighbour refused", results, 0),
        compare("neighbour", "rate", results, None),
    ]


def wardrik(runner: Runner) -> list[Row]:
    backlog = Backlog(1_000, 100, size=700)  # Wardrik's envelope alone has 600 bytes.
    wamp = runner.in_turn(partial(unlimited, backlog=backlog, handlers=trials.BATCH), [FOLLOWD])
    drained = runner.in_turn(partial(solo_trials.wardrik_backlog, backlog=backlog), [FOLLOWD])
    agents = runner.together(partial(solo_trials.many_agents, count=5_000), [FOLLOWD])
    if not wamp:
        return []
    on_wamp = Figure("followd on WAMP", wamp[FOLLOWD].figures["rate"])
    return [
        compare("wardrik", "rate", drained, 0.8, on_wamp),
        at_most("wardrik, 5,000 agents", "p50", agents, 0.1),
        at_most("wardrik, 5,000 agents", "new agent p50", agents, 3),
        at_most("wardrik, 5,000 agents", "idle CPU", agents, 1),
    ]


def waiters(runner: Runner) -> list[Row]:
    results = runner.together(partial(solo_trials.waiters, count=1_000), [FOLLOWD])
    return [at_most("waiters", measure, results, 0.1) for measure in ("p50", "slowest")]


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
    "ten-handlers": ten_handlers,
    "large-events": large_events,
    "slow-handler": slow_handler,
    "neighbour": neighbour,
    "wardrik": wardrik,
    "waiters": waiters,
    "chart": chart,
}
