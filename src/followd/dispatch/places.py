"""How many calls one listener makes at once, and how many logs it holds for them.

A log whose call is being recorded needs no place, so quick calls need more logs than places. A
replica holds no more than it can call soon, which leaves the rest to other replicas.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Sequence
from itertools import islice

from followd.dispatch.group import Group

_SOON = 0.05
_MOST_LOGS = 256
"""Beyond `concurrency`. More would not make the calls' records any cheaper."""
_ENOUGH_BYTES = 8 * 2**20
_SWAP_EVERY = 0.1
"""A listener that has enough logs swaps some this often, so that none waits behind long ones."""


class Places:
    """Owns a listener's `concurrency` places, and the groups that it holds, one for each log."""

    def __init__(self, concurrency: int) -> None:
        self._concurrency = concurrency
        self._taken = 0
        self._waiting: deque[asyncio.Future[bool]] = deque()
        """A semaphore with a timeout would do, but costs a quick call a tenth of its time."""
        self._call_ends: deque[float] = deque(maxlen=_MOST_LOGS)
        self._staying: dict[Group, None] = {}
        """The held groups that have not been asked to give way, the oldest first."""
        self._held = self._bytes = 0
        self._claimed_at = -math.inf
        self._swapping = False

    async def take(self, patience: float = math.inf) -> bool:
        """False if no place came free within that many seconds. Otherwise `leave` must follow."""
        if self._taken < self._concurrency:
            self._taken += 1
            return True
        loop = asyncio.get_running_loop()
        granted: asyncio.Future[bool] = loop.create_future()
        self._waiting.append(granted)
        timer = loop.call_later(patience, self._turn_away, granted)
        try:
            return await granted
        except asyncio.CancelledError:
            if not granted.cancelled() and granted.result():
                self.leave(called=False)
            raise
        finally:
            timer.cancel()

    def _turn_away(self, granted: asyncio.Future[bool]) -> None:
        if not granted.done():
            self._waiting.remove(granted)
            granted.set_result(False)

    @property
    def has_queue(self) -> bool:
        """Whether enough calls wait for a place to fill all the places again."""
        return len(self._waiting) >= self._concurrency

    def leave(self, *, called: bool) -> None:
        """The place passes to the call that has waited longest."""
        if called:
            self._call_ends.append(time.monotonic())
        while self._waiting:
            if not (granted := self._waiting.popleft()).cancelled():
                granted.set_result(True)
                return
        self._taken -= 1

    def plan_claim(self, now: float) -> int:
        """How many logs the next claim may take."""
        while self._call_ends and self._call_ends[0] < now - _SOON:
            self._call_ends.popleft()
        recent = len(self._call_ends)
        free = self._concurrency - self._taken
        lacking = self._concurrency + (recent if self._bytes < _ENOUGH_BYTES else 0) - self._held
        # A claim walks past all the logs that are held, so it waits until it can take several.
        self._swapping = not free or lacking <= recent // 8
        if not self._swapping:
            return lacking
        too_many = self._held >= self._concurrency + 2 * _MOST_LOGS
        too_large = self._held >= self._concurrency and self._bytes >= 2 * _ENOUGH_BYTES
        if too_many or too_large or now < self._claimed_at + _SWAP_EVERY:
            return 0
        return max(free, math.ceil(recent / 8))

    def hold(self, groups: Sequence[Group], now: float) -> None:
        """These are what the planned claim took. `release` must follow for each."""
        if self._swapping:
            for oldest in list(islice(self._staying, len(groups))):
                del self._staying[oldest]
        self._claimed_at = now
        self._staying |= dict.fromkeys(groups)
        self._held += len(groups)
        self._bytes += sum(group.bytes for group in groups)

    def may_stay(self, group: Group) -> bool:
        return group in self._staying

    def release(self, group: Group) -> None:
        self._staying.pop(group, None)
        self._held -= 1
        self._bytes -= group.bytes
