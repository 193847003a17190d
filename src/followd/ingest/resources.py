"""What the parts of a leader work with."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from followd.ingest.budget import Budget
from followd.ingest.bulk_writes import BulkWrites
from followd.ingest.stream_places import StreamPlaces
from followd.observe.metrics import SourceMetrics
from followd.observe.stalls import StallDetector
from followd.postgres.database import Database
from followd.settings import Settings
from followd.sources.source import Source
from followd.store.fence import Fence
from followd.store.logs import Logs
from followd.store.memory import Memory


@dataclass
class Backfilled:
    logs: int = 0
    events: int = 0


@dataclass
class Shared:
    """What the leaders of all of a source's installations have in common, in one replica."""

    database: Database
    settings: Settings
    metrics: SourceMetrics
    stalls: StallDetector
    on_work: Callable[[Sequence[int], str, Sequence[int]], None]
    """Wakes the handlers with these keys, for which Events have been stored. If there are several
    installations, it also names this one's live logs, so they need not wait behind a flood."""
    memory: Memory
    """The replica's, which its handlers share too."""
    last_resort: bool = False
    """This replica is to get a lease only if no other can take it."""
    blocked_seconds: Callable[[], float] = lambda: 0
    """For how long in all the event loop has been blocked, or the process frozen."""
    installations: int = 1
    stream_places: StreamPlaces = field(default_factory=StreamPlaces)
    backfilled: Backfilled = field(default_factory=Backfilled)
    bulk_writes: BulkWrites = field(default_factory=BulkWrites)
    _starting: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(2))

    async def await_turn_to_start(self) -> None:
        """Let leaders start only as fast as Postgres and the event loop get through their queries.

        Thousands at once would each wait behind all the others, and so would every live Event.
        """
        if self.installations > 1:
            async with self._starting:
                await self.database.fetch("SELECT")


class Resources(NamedTuple):
    """What one leader has."""

    source: Source
    budget: Budget
    fence: Fence
    shared: Shared

    @property
    def logs(self) -> Logs:
        return Logs(self.shared.database, self.source.name, self.source.installation, self.fence)
