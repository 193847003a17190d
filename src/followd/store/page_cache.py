"""The pages that this replica has just stored, which its handlers need not read and parse again.

The cache decides nothing. A claim finds each page's row in Postgres, and only leaves out its body.
So a page that was rolled back, erased or lost in a failover is never served.
"""

import asyncio
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from followd.event import Record

_ROOM, _ROOM_FOR_SEVERAL = 20 * 2**20, 32 * 2**20
"""Pages that several handlers want are worth more room, since each would else hold a copy."""
_RECORD_OVERHEAD = 400
"""The bytes that Python needs for a record, beyond its JSON."""
_MOST_WRITES = 64
"""Each claim names them all."""
_KEPT_FOR = 2.0


class CachedPage(NamedTuple):
    records: Sequence[Record]
    """Handlers share these. Each gets Events of its own, and so its own `data`."""
    size: int
    """Of its body."""


Write = Mapping[tuple[int, int], CachedPage]
"""The pages of one transaction, by log and last sequence."""


class PageCache:
    """Owns the latest writes, each under the `stored_at` that Postgres gave its pages."""

    def __init__(self) -> None:
        self.writes: dict[datetime, Write] = {}
        self._sizes: dict[datetime, int] = {}

    def add(self, stored_at: datetime, write: Write, readers: int) -> None:
        room = _ROOM_FOR_SEVERAL if readers > 1 else _ROOM
        size = sum(page.size + _RECORD_OVERHEAD * len(page.records) for page in write.values())
        self.writes[stored_at], self._sizes[stored_at] = write, size
        while len(self.writes) > _MOST_WRITES or sum(self._sizes.values()) > room:
            self._drop(next(iter(self.writes)))
        asyncio.get_running_loop().call_later(_KEPT_FOR, self._drop, stored_at)

    def _drop(self, stored_at: datetime) -> None:
        self.writes.pop(stored_at, None)
        self._sizes.pop(stored_at, None)
