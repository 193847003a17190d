"""The main workloads and their targets."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from . import trials
from .follower import FOLLOWD
from .load import DOCUMENTED, UNLIMITED, Backlog, Traffic
from .measurement import Results
from .report import Figure, Row, at_most, compare, figure
from .runner import Runner
from .trials import BATCH, PER_EVENT

Workload = Callable[[Runner], list[Row]]

PER_EVENT_FOLLOWERS = (FOLLOWD, "guide", "pool")
BATCH_BASELINES = ("guide", "pool-batch")
BATCH_FOLLOWERS = (FOLLOWD, *BATCH_BASELINES)

LIVE = Traffic(30, warm_up=10, window=20)
# The quota serves each of 200 Sessions once in 20 seconds: the warm-up must outlast one round.
CROWD = Traffic(200, warm_up=25, window=30)
BACKFILL = Backlog(5_000, 20)

# The guide's loop is stopped early: it would take minutes, at a rate that is steady throughout.
unlimited = partial(trials.throughput, limits=UNLIMITED, stop_after={"guide": 3})


@cache
def _live_results(runner: Runner) -> Results:
    return runner.together(partial(trials.latency, traffic=LIVE), PER_EVENT_FOLLOWERS)


def followd_when_live(runner: Runner, measure: str) -> Figure | None:
    """followd's own figure in `live`, which is run now if it has not been."""
    ours = figure(_live_results(runner), measure)
    return ours and replace(ours, of="followd in live", refused=None)


def live(runner: Runner) -> list[Row]:
    return [compare("live", measure, _live_results(runner), 50) for measure in ("p50", "p99")]


def live_in_backfill(runner: Runner) -> list[Row]:
    name = "live-in-backfill"
    trial = partial(trials.latency, traffic=Traffic(5, warm_up=10, window=30), backlog=BACKFILL)
    results = runner.together(trial, PER_EVENT_FOLLOWERS)
    quota = Figure("the quota", BACKFILL.events * DOCUMENTED.quota / DOCUMENTED.window)
    rows = [
        compare(name, "p99", results, None),
        # A tenth is left for the requests that the live Sessions need.
        compare(name, "backfill", results, 0.9, quota),
    ]
    if FOLLOWD in results:
        rows.append(compare(name, "p99", results, 1 / 2, followd_when_live(runner, "p99")))
    return rows


def outcomes(runner: Runner) -> list[Row]:
    traffic = replace(CROWD, window=40, runs_ending_per_second=2)
    results = runner.together(partial(trials.latency, traffic=traffic), PER_EVENT_FOLLOWERS)
    return [compare("outcomes", "terminal p50", results, 4)]


def crowd(runner: Runner) -> list[Row]:
    results = runner.together(partial(trials.latency, traffic=CROWD), PER_EVENT_FOLLOWERS)
    return [compare("crowd", "p50", results, 1.35), compare("crowd", "p99", results, 1)]


def deep(runner: Runner) -> list[Row]:
    trial = partial(
        trials.throughput,
        limits=DOCUMENTED,
        backlog=Backlog(40, 5_000),
        handlers=BATCH,
        stop_after=dict.fromkeys(BATCH_BASELINES, 40),
    )
    results = runner.in_turn(trial, [FOLLOWD]) | runner.together(trial, BATCH_BASELINES)
    return [compare("deep", "rate", results, 50)]


def flat_out(runner: Runner) -> list[Row]:
    trial = partial(unlimited, backlog=Backlog(1_000, 100), handlers=PER_EVENT)
    return [compare("flat-out", "rate", runner.in_turn(trial, PER_EVENT_FOLLOWERS), 1)]


def flat_out_batch(runner: Runner) -> list[Row]:
    trial = partial(unlimited, backlog=Backlog(1_000, 100), handlers=BATCH)
    return [compare("flat-out-batch", "rate", runner.in_turn(trial, BATCH_FOLLOWERS), 0.9)]


def flat_out_small(runner: Runner) -> list[Row]:
    trial = partial(unlimited, backlog=Backlog(10_000, 5), handlers=BATCH)
    return [compare("flat-out-small", "rate", runner.in_turn(trial, BATCH_FOLLOWERS), 2)]


def replay(runner: Runner) -> list[Row]:
    backlog = Backlog(1_000, 100)
    # The baselines keep no log, so a new handler means fetching everything again.
    fetch_again = partial(trials.throughput, limits=DOCUMENTED, backlog=backlog, handlers=BATCH)
    results = runner.in_turn(partial(trials.replay, backlog=backlog), [FOLLOWD])
    results |= runner.together(fetch_again, BATCH_BASELINES)
    return [compare("replay", "rate", results, 150), at_most("replay", "fetches", results, 0)]


WORKLOADS: dict[str, Workload] = {
    "live": live,
    "live-in-backfill": live_in_backfill,
    "outcomes": outcomes,
    "crowd": crowd,
    "deep": deep,
    "flat-out": flat_out,
    "flat-out-batch": flat_out_batch,
    "flat-out-small": flat_out_small,
    "replay": replay,
}
