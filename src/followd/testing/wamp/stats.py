"""What the simulator has seen."""

from dataclasses import dataclass
from typing import Literal

from followd.testing.simulation.watching import Traffic

Route = Literal["page", "stream", "notices", "interactions", "run", "decision"]


@dataclass
class Stats(Traffic[Route]):
    throttled: int = 0
    """Requests that the rate limit answered with 429."""
    unauthorized: int = 0
    streams_refused: int = 0
    """Opens refused by the credential's or the process's cap."""
    slow_readers_closed: int = 0
    peak_streams: int = 0
