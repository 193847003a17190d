"""What one handler is working on in this replica, and whether it may take on more. Pure."""

from collections import deque

from followd.dispatch.group import Group
from followd.dispatch.pace import Pace
from followd.handler import Handler
from followd.store.cursors import Scope

_BACKFILL_EVERY = 4


class Slots:
    def __init__(self, handler: Handler, pace: Pace) -> None:
        self.workers = 0
        self.busy: set[int] = set()
        """Logs that a worker has claimed, or is narrowing a failure in."""
        self.slow: set[int] = set()
        """Logs whose call may run until its timeout. They never get the last slot."""
        self.suspects: deque[int] = deque()
        """Logs of a batch that hung, each to be tried alone."""
        self._handler = handler
        self._pace = pace
        self._claims = 0

    def has_room(self, now: float) -> bool:
        brisk = self.workers - len(self.slow)
        return self.workers < self._handler.concurrency and brisk < self._pace.width(now)

    def next_scope(self, now: float) -> Scope:
        size = self._pace.size(now)
        if self.suspects:
            return Scope(size, take_slow=True, only=[self.suspects.popleft()])
        self._claims += 1
        live_first = self._claims % _BACKFILL_EVERY != 0
        return Scope(size, live_first, self._has_slow_room(), self.busy)

    def take_slow_slot(self, group: Group) -> bool:
        if not group.logs <= self.slow and self._has_slow_room():
            self.slow |= group.logs
        return group.logs <= self.slow

    def _has_slow_room(self) -> bool:
        return len(self.slow) < max(self._handler.concurrency - 1, 1)
