"""What all of a replica's handlers share."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from followd.dispatch.gate import Gate
from followd.dispatch.recorder import OnFailure
from followd.dispatch.slots import SlowPlaces
from followd.observe.metrics import Metrics
from followd.observe.stalls import StallDetector
from followd.postgres.database import Database
from followd.store.memory import Memory


class Shared(NamedTuple):
    database: Database
    memory: Memory
    tasks: asyncio.TaskGroup
    metrics: Metrics
    stalls: StallDetector
    gate: Gate
    slow_places: SlowPlaces
    retry_cap: float
    on_failure: OnFailure
    on_progress: Callable[[str], None]
    """Is given the name of a handler that may have moved its cursors."""
