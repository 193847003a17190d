"""What one trial found."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Self


@dataclass(frozen=True)
class Measurement:
    figures: dict[str, float]
    refused: int
    """Requests that were answered with 429."""
    peak_rss_mb: float
    cut_short: bool = False
    """Some measured Events were still waiting at the end, so latencies are lower bounds."""
    stopped_early: bool = False
    """The follower was stopped after a set time, and rated on what it had done."""

    @classmethod
    def of_rounds(cls, rounds: Sequence[Self]) -> Self:
        """The median of each figure, and the worst of the rest."""
        return cls(
            {name: median(each.figures[name] for each in rounds) for name in rounds[0].figures},
            max(each.refused for each in rounds),
            max(each.peak_rss_mb for each in rounds),
            any(each.cut_short for each in rounds),
            any(each.stopped_early for each in rounds),
        )


Results = dict[str, Measurement]
"""By follower."""
