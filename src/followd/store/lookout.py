"""What a replica remembers of the queues between heartbeats. See `sql/functions/floors.sql`."""

import json
import time
from collections.abc import Collection
from weakref import WeakKeyDictionary, WeakValueDictionary

from followd.postgres.database import Database, Queries
from followd.store.clock import ClockWatch, bring_back_future_work

_FULL_LOOK_INTERVAL = 60.0
_FULL_LOOK_SHARE = 0.005
"""The most of its time that a replica spends on looking at the queues from their very start."""


class Lookout:
    """Finds due work, and keeps one replica's floors."""

    def __init__(self) -> None:
        self.clock = ClockWatch()
        self.floors: str | None = None
        self._full_look_at = 0.0

    async def find_due(self, queries: Database | Queries, names: Collection[str]) -> dict[str, int]:
        """The keys, by name, of those handlers that have work due."""
        if await self.clock.follow(queries):
            self.floors, self._full_look_at = None, 0
        began = time.monotonic()
        if began < self._full_look_at:
            return await self._raise_floors(queries, names, self.floors)
        # A row that was written by hand, or while the clock was briefly wrong, may lie below a
        # floor. The next look is set first, so that one which times out fails only one heartbeat.
        self._full_look_at = began + _FULL_LOOK_INTERVAL
        finished = await bring_back_future_work(queries)
        due = await self._raise_floors(queries, names, None)
        pause = max(_FULL_LOOK_INTERVAL, (time.monotonic() - began) / _FULL_LOOK_SHARE)
        self._full_look_at = began + pause if finished else 0
        return due

    async def _raise_floors(
        self, queries: Database | Queries, names: Collection[str], floors: str | None
    ) -> dict[str, int]:
        ((self.floors, due),) = await queries.fetch(
            "SELECT floors, due FROM @fn.raise_floors($1, $2)", floors, list(names)
        )
        return dict(json.loads(due))


# A lookout lives as long as its replica's `Database`. A claim knows only the replica's name.
_by_database: WeakKeyDictionary[Database, Lookout] = WeakKeyDictionary()
_by_replica: WeakValueDictionary[str, Lookout] = WeakValueDictionary()


def lookout_of(database: Database) -> Lookout:
    if database not in _by_database:
        _by_database[database] = _by_replica[database.tag] = Lookout()
    return _by_database[database]


def floors_of(replica: str) -> str | None:
    """None, which has the queues walked from their start, for a process with no heartbeat."""
    lookout = _by_replica.get(replica)
    return lookout.floors if lookout else None
