"""How large a handler's groups are, and how many run at once. Pure: the clock is passed in."""

import math

from followd.handler import Handler

TIME_SLICE = 0.1
"""A group takes no further call after this many seconds, so no transaction stays open for long."""
_LONGER_SLICES = ((100, 0.3), (20, 1.0))
"""A slice lasts that many round trips, as far as those seconds allow."""
_BATCH_SLICE = 0.5
_SMALLEST_BATCH = 100
"""A batch is not cut below this for being slow, since its cost may not depend on its size."""
SLOW_CALL = 2.0
"""No call is given up sooner than this."""
NARROW_AFTER_DEADLOCK, NARROW_AFTER_GIVING_WAY = 30.0, 2.0
_NOTED_AT_FIRST, _NOTED_A_SECOND = 100, 400
_MOST_WAITING = 500
_A_TURN = 100
_RECOVERIES_TO_MIX = 8
_FAR, _FAR_CONCURRENCY = 0.001, 20
"""With Postgres that many seconds away, a call mostly waits, so more groups run side by side.
With Postgres near, they would only compete for the CPU."""


def most_connections(handler: Handler) -> int:
    """How many transactions it may ever have open. A `concurrency` of the user's always holds."""
    return _FAR_CONCURRENCY if handler.shares and handler.kind == "handler" else handler.concurrency


def least_slice(round_trip: float) -> float:
    """A transaction costs four or more round trips of its own, so its calls get time for many more.

    Otherwise a busy replica would shrink its groups to one Event, which makes it busier still.
    """
    return max(min(trips * round_trip, seconds) for trips, seconds in _LONGER_SLICES)


class Sizing:
    """Owns what this replica has learned of one handler's speed and deadlocks."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._batches = handler.kind == "batch_handler"
        self._size = 5 * _SMALLEST_BATCH if self._batches else 1
        self._usual_call = 0.0
        self._serial_until = self._single_until = -math.inf
        self._noted_since = math.inf
        self._recoveries = 0
        self.concurrency = handler.concurrency

    def note_distance(self, round_trip: float) -> None:
        is_far = round_trip >= _FAR
        self.concurrency = most_connections(self._handler) if is_far else self._handler.concurrency

    def size(self, now: float) -> int:
        """How many Events the next group may hold."""
        if self._handler.kind == "listener":
            return _A_TURN
        return 1 if now < self._single_until else min(self._size, self._handler.max_events)

    @property
    def mixes_failing(self) -> bool:
        """Whether failing logs may be claimed with others, as when their cause has been fixed."""
        return self._handler.kind == "listener" or self._recoveries >= _RECOVERIES_TO_MIX

    def retried(self, *, recovered: bool) -> None:
        self._recoveries = self._recoveries + 1 if recovered else 0

    def width(self, now: float) -> int:
        """How many groups may run at once."""
        return 1 if now < self._serial_until else self.concurrency

    def most_noted(self, now: float) -> float:
        """How many noted Events may be in flight. A death would have each one called singly.

        That is far slower than a batch, so the number starts low, and grows for as long as the
        process lives. Kills in quick succession then leave few suspects.
        """
        if not self._batches:
            return math.inf
        return _NOTED_AT_FIRST + _NOTED_A_SECOND * max(now - self._noted_since, 0)

    def noted(self, now: float) -> None:
        self._noted_since = min(self._noted_since, now)

    def patience(self, slow_call: float | None) -> float:
        """How long a call may hold up other logs. `slow_call` is the longest seen lately."""
        return min(
            max(SLOW_CALL, 4 * self._usual_call, 4 * (slow_call or 0)), self._handler.timeout
        )

    def succeeded(self, events: int, seconds: float, *, full: bool, at_least: float = 0) -> None:
        """Aim at groups that fill their time slice. Only a group that was `full` can grow it."""
        if not events:
            # Events that only wait take no time, and must not be claimed one by one.
            if full and self._handler.timing:
                self._size = max(self._size, min(4 * self._size, _MOST_WAITING))
            return
        call = seconds if self._batches else seconds / events
        self._usual_call += (call - self._usual_call) * 0.3
        time_slice = max(_BATCH_SLICE if self._batches else TIME_SLICE, at_least)
        fits = int(time_slice * events / max(seconds, 1e-6))
        if self._batches:
            fits = max(fits, _SMALLEST_BATCH if seconds < self._handler.timeout / 4 else events)
        ceiling = max(4 * events, self._size) if full else self._size
        self._size = max(1, min(fits, ceiling, self._handler.max_events))

    def failed(self, events: int) -> None:
        """Smaller groups waste less while Events keep failing."""
        if events > 1:
            self._size = max(1, min(self._size, events) // 2)

    def narrow(self, now: float, seconds: float) -> None:
        """Run one group at a time. If that has not helped, run one Event a transaction."""
        if now < self._serial_until:
            self._single_until = max(self._single_until, now + seconds)
        self._serial_until = max(self._serial_until, now + seconds)

    def forget_deadlocks(self) -> None:
        self._serial_until = self._single_until = -math.inf
