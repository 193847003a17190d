"""The main workloads and their targets."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from . import far_trials, fleet_trials, search_trials, trials
from .effects import Handler
from .follower import FOLLOWD, RELEASE, RELEASES
from .load import DOCUMENTED, UNLIMITED, Backlog, FreshBacklog, Traffic
from .measurement import Results
from .report import Figure, Row, against, at_most, compare, followd_in, no_worse
from .runner import Runner
from .trials import BATCH, PER_EVENT

Workload = Callable[[Runner], list[Row]]

PER_EVENT_FOLLOWERS = (FOLLOWD, "guide", "pool")
BATCH_BASELINES = ("guide", "pool-batch")
BATCH_FOLLOWERS = (FOLLOWD, *BATCH_BASELINES)
FLEET_FOLLOWERS = (FOLLOWD, "pool-fleet")

LIVE = Traffic(45, warm_up=10, window=20)
# So few that each has a stream: the yardstick for followd's latency under other loads.
STREAMED = replace(LIVE, sessions=30)
# The quota serves each of 200 Sessions once in 20 seconds: the warm-up must outlast one round.
CROWD = Traffic(200, warm_up=25, window=30)
BACKFILL = Backlog(5_000, 20)
FLAT_OUT = Backlog(1_000, 100)
FLEET = Traffic(40, warm_up=3, window=30)

# The guide's loop is stopped early: it would take minutes, at a rate that is steady throughout.
unlimited = partial(trials.throughput, limits=UNLIMITED, stop_after={"guide": 3})
_fleet = partial(fleet_trials.latency, count=200, traffic=FLEET)


@cache
def _streamed_results(runner: Runner) -> Results:
    return runner.together(partial(trials.latency, traffic=STREAMED), [FOLLOWD])


def followd_when_streamed(runner: Runner, measure: str) -> Figure | None:
    """followd's own figure in `live` with 30 Sessions, which is run now if it has not been."""
    return followd_in("live with 30", _streamed_results(runner), measure)


def live(runner: Runner) -> list[Row]:
    results = runner.together(partial(trials.latency, traffic=LIVE), PER_EVENT_FOLLOWERS)
    return [compare("live", measure, results, 50) for measure in ("p50", "p99")]


def live_in_backfill(runner: Runner) -> list[Row]:
    name = "live-in-backfill"
    trial = partial(trials.latency, traffic=Traffic(5, warm_up=10, window=30), backlog=BACKFILL)
    results = runner.together(trial, (*PER_EVENT_FOLLOWERS, RELEASE))
    quota = Figure("the quota", BACKFILL.events * DOCUMENTED.quota / DOCUMENTED.window)
    rows = [
        compare(name, "p99", results, None),
        # A tenth is left for the requests that the live Sessions need.
        compare(name, "backfill", results, 0.9, quota),
        *no_worse(name, results, "p50", "p99", "backfill"),
    ]
    if FOLLOWD in results:
        rows.append(compare(name, "p99", results, 1 / 2, followd_when_streamed(runner, "p99")))
    return rows


def outcomes(runner: Runner) -> list[Row]:
    traffic = replace(CROWD, window=40, runs_ending_per_second=2)
    results = runner.together(partial(trials.latency, traffic=traffic), PER_EVENT_FOLLOWERS)
    return [
        compare("outcomes", "terminal p50", results, 4),
        compare("outcomes", "other p99", results, 1),
    ]


def crowd(runner: Runner) -> list[Row]:
    results = runner.together(partial(trials.latency, traffic=CROWD), PER_EVENT_FOLLOWERS)
    every_stream = partial(trials.with_streams, traffic=CROWD, streams=63)
    with_63 = results | runner.together(every_stream, [FOLLOWD])
    return [
        compare("crowd", "p50", results, 1.7),
        compare("crowd", "p99", results, 1),
        compare("crowd, 63 streams", "p50", with_63, 2),
        compare("crowd, 63 streams", "p99", with_63, 1),
    ]


@cache
def _fleet_results(runner: Runner) -> Results:
    return runner.together(_fleet, FLEET_FOLLOWERS)


def fleet(runner: Runner) -> list[Row]:
    return [compare("fleet", measure, _fleet_results(runner), 5) for measure in ("p50", "p99")]


def fleet_backfill(runner: Runner) -> list[Row]:
    name = "fleet-backfill"
    # Long Sessions come as fast as they can be handled, and short ones outlast the window.
    trial = partial(_fleet, backlogs=[Backlog(20, 5_000), Backlog(1_000, 100)] * 5)
    results = runner.in_turn(trial, FLEET_FOLLOWERS, rounds=1)  # Each can keep the cores busy.
    rows = [compare(name, "p99", results, None), compare(name, "backfill", results, None)]
    if FOLLOWD in results:
        undisturbed = followd_in("fleet", _fleet_results(runner), "p99")
        rows.append(compare(name, "p99", results, 1 / 5, undisturbed))
    return rows


def find_events(runner: Runner) -> list[Row]:
    rows = []
    for size in (100, 2):  # A backfill stores full pages, and live Events come a few at a time.
        results = runner.together(partial(search_trials.search, events_a_page=size), [FOLLOWD])
        for search in search_trials.SEARCHES if results else ():
            view = Figure("the view", results[FOLLOWD].figures[f"{search}, on the view"])
            rows.append(compare(f"find-events, pages of {size}", search, results, 50, view))
    return rows


def deep(runner: Runner) -> list[Row]:
    trial = partial(
        trials.throughput,
        limits=DOCUMENTED,
        backlog=Backlog(40, 5_000),
        handlers=BATCH,
        stop_after=dict.fromkeys(BATCH_BASELINES, 40),
    )
    results = runner.in_turn(trial, RELEASES) | runner.together(trial, BATCH_BASELINES)
    return [compare("deep", "rate", results, None), *no_worse("deep", results, "rate")]


def flat_out(runner: Runner) -> list[Row]:
    trial = partial(unlimited, backlog=FLAT_OUT, handlers=PER_EVENT)
    return [compare("flat-out", "rate", runner.in_turn(trial, PER_EVENT_FOLLOWERS), 1)]


def _in_batches(runner: Runner, name: str, backlog: Backlog, target: float | None) -> list[Row]:
    """`target` is against the baselines that store nothing."""
    trial = partial(unlimited, backlog=backlog, handlers=BATCH)
    results = runner.in_turn(trial, (*BATCH_FOLLOWERS, "pool-archive"))
    return [
        compare(name, "rate", against(results, *BATCH_BASELINES), target),
        compare(name, "rate", against(results, "pool-archive"), 2.5),
    ]


def flat_out_batch(runner: Runner) -> list[Row]:
    return _in_batches(runner, "flat-out-batch", FLAT_OUT, 0.9)


def flat_out_small(runner: Runner) -> list[Row]:
    return _in_batches(runner, "flat-out-small", Backlog(10_000, 5), 1.5)


def large_events(runner: Runner) -> list[Row]:
    """Twice the memory limit in all, in pages of 5 MB."""
    return _in_batches(runner, "large-events", Backlog(40, 200, size=50_000), None)


def ten_handlers(runner: Runner) -> list[Row]:
    """The baselines write all ten rows in one transaction; followd's handlers are independent."""
    handlers = [Handler(f"rows{number}") for number in range(10)]
    batch_handlers = [replace(handler, batch=True) for handler in handlers]
    flat_out = partial(unlimited, backlog=Backlog(300, 100), handlers=batch_handlers)
    live = partial(trials.latency, traffic=STREAMED, handlers=handlers)
    latencies = runner.together(live, PER_EVENT_FOLLOWERS)
    return [
        compare("ten-handlers", "p50", latencies, None),
        compare("ten-handlers", "p99", latencies, None),
        compare("ten-handlers", "rate", runner.in_turn(flat_out, BATCH_FOLLOWERS), 1),
    ]


def far_handler(runner: Runner) -> list[Row]:
    trial = partial(far_trials.handler, backlog=FLAT_OUT)
    return [compare("far-handler", "rate", runner.in_turn(trial, (FOLLOWD, "pool")), 1)]


def _far_calls(runner: Runner, name: str, webhook: bool) -> list[Row]:
    trial = partial(far_trials.listener, backlog=FreshBacklog(400, 100), webhook=webhook)
    return [compare(name, "rate", runner.in_turn(trial, (FOLLOWD, "pool-notify")), 2)]


def far_listener(runner: Runner) -> list[Row]:
    return _far_calls(runner, "far-listener", webhook=False)


def far_webhook(runner: Runner) -> list[Row]:
    return _far_calls(runner, "far-webhook", webhook=True)


def replay(runner: Runner) -> list[Row]:
    backlog = Backlog(1_000, 100)
    # The baselines keep no log, so a new handler means fetching everything again.
    fetch_again = partial(trials.throughput, limits=DOCUMENTED, backlog=backlog, handlers=BATCH)
    results = runner.in_turn(partial(trials.replay, backlog=backlog), RELEASES)
    results |= runner.together(fetch_again, BATCH_BASELINES)
    return [
        compare("replay", "rate", results, None),
        *no_worse("replay", results, "rate"),
        at_most("replay", "fetches", results, 0),
    ]


WORKLOADS: dict[str, Workload] = {
    "live": live,
    "live-in-backfill": live_in_backfill,
    "outcomes": outcomes,
    "crowd": crowd,
    "fleet": fleet,
    "fleet-backfill": fleet_backfill,
    "find-events": find_events,
    "deep": deep,
    "flat-out": flat_out,
    "flat-out-batch": flat_out_batch,
    "flat-out-small": flat_out_small,
    "large-events": large_events,
    "ten-handlers": ten_handlers,
    "far-handler": far_handler,
    "far-listener": far_listener,
    "far-webhook": far_webhook,
    "replay": replay,
}
