"""Judging measurements against targets, and the table that shows it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from .follower import FOLLOWD, RELEASE, RELEASES
from .measurement import Measurement, Results

MEMORY_LIMIT_MB = 200
NOISE = 0.1
"""A figure that is worse than the release's by up to this share is reported as within noise."""

_RATES = ("rate", "backfill")
# Two readings can differ by this much for no cause: two clock ticks in the 20 idle seconds.
_RESOLUTION = {"idle CPU": 0.1}
_COUNTS = ("fetches", "neighbour refused", "connections", "series", "orphans")
_HEADER = (
    "Workload", "Measure", "followd", "Compared with", "Ratio", "Target", "Met", "429s", "Peak RSS"
)  # fmt: skip


@dataclass(frozen=True)
class Figure:
    of: str
    value: float
    is_lower_bound: bool = False
    refused: int | None = None


@dataclass(frozen=True)
class Row:
    """A ratio above 1 favours followd. `met` also requires no 429 and the memory limit."""

    workload: str
    measure: str
    followd: Figure | None
    rival: Figure | None
    ratio: float | None
    target: str
    met: bool | None
    peak_rss_mb: float | None
    within_noise: bool = False
    """It is `met` only by the allowance for noise."""


def compare(
    workload: str,
    measure: str,
    results: Results,
    target: float | None,
    rival: Figure | None = None,
) -> Row:
    """followd against the better baseline, or against `rival`."""
    ours = figure(results, measure)
    rival = rival or _better_baseline(results, measure)
    ratio, reached = ours and rival and _ratio(measure, ours, rival), None
    if target is None:
        reached = True
    elif ratio is not None:
        reached = ratio >= target
    text = "none" if target is None else f"{target:.3g}x"
    return _row(workload, measure, results, rival, ratio, text, reached)


def at_most(
    workload: str,
    measure: str,
    results: Results,
    limit: float | Figure | None,
    memory_limit_mb: float = MEMORY_LIMIT_MB,
) -> Row:
    """followd against a fixed limit or another figure. With no limit, the row only informs."""
    ours, rival = figure(results, measure), _better_baseline(results, measure)
    if isinstance(limit, Figure):
        rival, limit = limit, limit.value
    reached = None if ours is None else limit is None or ours.value <= limit
    text = "none" if limit is None else f"at most {_quantity(measure, limit)}"
    return _row(workload, measure, results, rival, None, text, reached, memory_limit_mb)


def no_worse(workload: str, results: Results, *measures: str) -> list[Row]:
    """followd against release 0.1, with an allowance for noise."""
    rows = []
    for measure in measures:
        ours, theirs = figure(results, measure), figure(results, measure, RELEASE)
        ratio = reached = None
        shortfall = 0.0
        if ours and theirs:
            ratio = _ratio(measure, ours, theirs)
            shortfall = (ours.value - theirs.value) * (-1 if _is_rate(measure) else 1)
            reached = shortfall <= max(NOISE * theirs.value, _RESOLUTION.get(measure, 0))
        row = _row(workload, measure, results, theirs, ratio, f"no worse, ±{NOISE:.0%}", reached)
        rows.append(replace(row, within_noise=bool(row.met) and shortfall > 0))
    return rows


def against(results: Results, *baselines: str) -> Results:
    """The results of followd and of just these baselines."""
    return {name: each for name, each in results.items() if name in (FOLLOWD, *baselines)}


def followd_in(workload: str, results: Results, measure: str) -> Figure | None:
    """followd's own figure in another workload, as a rival."""
    ours = figure(results, measure)
    return ours and replace(ours, of=f"followd in {workload}", refused=None)


def figure(results: Results, measure: str, follower: str = FOLLOWD) -> Figure | None:
    if (measurement := results.get(follower)) is None:
        return None
    is_lower_bound = measurement.cut_short and not _is_rate(measure)
    return Figure(follower, measurement.figures[measure], is_lower_bound, measurement.refused)


def table(rows: Iterable[Row]) -> str:
    lines = [_HEADER, ["---"] * len(_HEADER), *map(_cells, rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _is_rate(measure: str) -> bool:
    return measure.endswith(_RATES)


def _ratio(measure: str, ours: Figure, rival: Figure) -> float | None:
    over, under = (ours, rival) if _is_rate(measure) else (rival, ours)
    return over.value / under.value if under.value else None


def _better_baseline(results: Results, measure: str) -> Figure | None:
    figures = [figure(results, measure, name) for name in results if name not in RELEASES]
    best = max if _is_rate(measure) else min
    return best(filter(None, figures), key=lambda each: each.value, default=None)


def _row(
    workload: str,
    measure: str,
    results: Results,
    rival: Figure | None,
    ratio: float | None,
    target: str,
    reached: bool | None,
    memory_limit_mb: float = MEMORY_LIMIT_MB,
) -> Row:
    ours = results.get(FOLLOWD)
    if ours is None:
        return Row(workload, measure, None, rival, None, target, None, None)
    met = _within_bounds(ours, memory_limit_mb) and reached
    ours_figure = figure(results, measure)
    return Row(workload, measure, ours_figure, rival, ratio, target, met, ours.peak_rss_mb)


def _within_bounds(ours: Measurement, memory_limit_mb: float) -> bool:
    return not ours.refused and not ours.cut_short and ours.peak_rss_mb < memory_limit_mb


def _cells(row: Row) -> list[str]:
    def shown(figure: Figure) -> str:
        return ("> " if figure.is_lower_bound else "") + _quantity(row.measure, figure.value)

    ours, rival = row.followd, row.rival
    refusals = str(ours.refused) if ours else "-"
    if rival and rival.refused is not None:
        refusals += f" ({rival.of} {rival.refused:,})"
    return [
        row.workload,
        row.measure,
        shown(ours) if ours else "-",
        f"{rival.of} {shown(rival)}" if rival else "-",
        "-" if row.ratio is None else f"{row.ratio:,.{2 if row.ratio < 10 else 0}f}x",
        row.target,
        "within noise" if row.within_noise else {True: "yes", False: "**no**", None: "-"}[row.met],
        refusals,
        "-" if row.peak_rss_mb is None else f"{row.peak_rss_mb:.0f} MB",
    ]


def _quantity(measure: str, value: float) -> str:
    if _is_rate(measure):
        return f"{value:,.0f} Events/s"
    if measure in _COUNTS:
        return f"{value:,.0f}"
    if measure == "idle CPU":
        return f"{value:.{2 if value < 10 else 3}g}%"
    if measure == "RSS":
        return f"{value:,.0f} MB"
    if measure in ("peak requests", "log lines"):
        return f"{value:,.0f}/s"
    return f"{value * 1000:.{0 if value > 0.001 else 1}f} ms" if value < 1 else f"{value:.1f} s"
