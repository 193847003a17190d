"""The check `features`: each feature beside a plain handler, on the same input and set-up."""

from collections.abc import Collection
from functools import partial
from itertools import product

from . import feature_trials, store_trials
from .effects import Handler
from .feature_trials import CHAIN, SET_UPS
from .follower import FOLLOWD
from .load import RARE, MixedBacklog
from .measurement import Results
from .report import Figure, Row, compare
from .runner import Runner, Trial
from .trials import PER_EVENT

_INPUTS = {"tiny-logs": MixedBacklog(1_500, 2), "long-logs": MixedBacklog(4, 7_500, size=1_000)}
# The small input gets time to finish, since a chain that is stopped has yet to fill its last link.
_SECONDS = {"tiny-logs": 5, "long-logs": 2.5}
_FAILED_LOGS = {"1000-failed": MixedBacklog(1_000, 2), "20000-failed": MixedBacklog(20_000, 2)}
_HANDLERS = {
    "after": CHAIN,
    "sqlalchemy": (Handler(style="sqlalchemy"),),
    "data": (Handler(style="data"),),
    "filter": (Handler(types=RARE),),
    "delay": (Handler(delay=3_600),),
}
_FEATURES = (*_HANDLERS, *store_trials.STEPS, "live", "recovery")
CELLS = (*_FEATURES, *_INPUTS, *_FAILED_LOGS, *SET_UPS)


def features(runner: Runner) -> list[Row]:
    def picked(names: Collection[str], *others: str) -> list[str]:
        """Where no word of a kind is given, all of that kind are meant."""
        wanted = {*names, *others} & set(runner.cells)
        return [name for name in names if name in wanted or not wanted]

    def run(name: str, trial: Trial, **arguments: object) -> Results:
        runner.workload = name
        return runner.together(partial(trial, **arguments), [FOLLOWD])

    rows, wanted = [], picked(_FEATURES)
    for size, set_up in product(picked(_INPUTS, *_FAILED_LOGS), picked(SET_UPS)):
        cell, where = f"{size}, {set_up}", {"backlog": _INPUTS[size], "set_up": set_up}
        handle = partial(feature_trials.handling, seconds=_SECONDS[size], **where)
        if names := [name for name in _HANDLERS if name in wanted]:
            plain = run(f"plain, {cell}", handle, handlers=PER_EVENT)
            for name in names:
                results = run(f"{name}, {cell}", handle, handlers=_HANDLERS[name])
                rows += _beside(plain, f"{name}, {cell}", results)
        if steps := [name for name in store_trials.STEPS if name in wanted]:
            results = run(cell, store_trials.use, steps=steps, **where)
            rows += _beside(results, cell, results, "a batch handler")
    for set_up in picked(SET_UPS) if "live" in wanted else ():
        results = run(f"live, {set_up}", feature_trials.live, set_up=set_up)
        rows += _beside(results, f"live, {set_up}", results)
    for size, set_up in product(picked(_FAILED_LOGS, *_INPUTS), picked(SET_UPS)):
        # Failing 20,000 logs takes minutes in the other set-ups, so there it must be asked for.
        is_long = size == "20000-failed" and set_up != "near"
        if "recovery" in wanted and (not is_long or {size, set_up} <= set(runner.cells)):
            cell, where = f"{size}, {set_up}", {"backlog": _FAILED_LOGS[size], "set_up": set_up}
            plain = run(
                f"plain, {cell}", feature_trials.handling, handlers=PER_EVENT, seconds=2.5, **where
            )
            rows += _beside(plain, cell, run(cell, feature_trials.recovery, **where))
    return rows


def _beside(plain: Results, name: str, results: Results, of: str = "a plain handler") -> list[Row]:
    """A row for each figure. One that ends in "rate" or "p50" is set beside the plain one."""
    if not results:
        return []
    rows, ours = [], results[FOLLOWD]
    name += " (stopped early)" * ours.stopped_early
    for measure in ours.figures:
        yardstick = measure.split()[-1]
        if plain is not results or measure != yardstick:
            value = plain[FOLLOWD].figures.get(yardstick) if yardstick in ("rate", "p50") else None
            rows.append(compare(name, measure, results, None, value and Figure(of, value)))
    return rows
