"""The chart of latency against the number of busy Sessions."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from .measurement import Results


def draw(points: Mapping[int, Results], path: Path) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, measure in zip(panels, ("p50", "p99"), strict=True):
        for follower in next(iter(points.values())):
            seconds = [results[follower].figures[measure] for results in points.values()]
            panel.loglog(list(points), seconds, marker="o", label=follower)
        panel.set(title=measure, xlabel="Busy Sessions, 2 Events/s each")
        panel.set_xticks(list(points), [str(sessions) for sessions in points])
        panel.yaxis.set_major_formatter("{x:g} s")
        panel.minorticks_off()
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("From append to commit")
    panels[0].legend()
    path.parent.mkdir(exist_ok=True)
    # Text stays text, and ids and metadata are fixed, so the file is small and diffs well.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "followd"}):
        figure.savefig(path, metadata={"Date": None})
