"""Which logs one handler is working on in this replica, and whether it may take on more."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from followd.dispatch.fair_turns import FairTurns
from followd.dispatch.group import Group
from followd.dispatch.places import Places
from followd.dispatch.put_off import PutOff
from followd.dispatch.sizing import Sizing
from followd.store.claims import GROUP_LOGS, Scope
from followd.store.memory import Hold

_BACKFILL_EVERY = 4
"""One claim in this many looks at backfill before live work."""


@dataclass(eq=False)
class Slot:
    """One of a handler's `concurrency` places, from a claim until all its reruns are over.

    A listener's is one claim, until all its turns are over. `Places` bounds the calls.
    """

    scope: Scope
    memory: Hold
    """For the large pages of its claim."""
    logs: set[int] = field(default_factory=set)
    claims: int = 0
    noted: int = 0
    """How many of its Events have a note."""
    slow: bool = False
    """Its call may run until the handler's `timeout`."""


class SlowPlaces:
    """Owns the slow calls of all the handlers that share connections, which never get them all."""

    def __init__(self) -> None:
        self.taken: set[Slot] = set()
        self._refused: dict[Callable[[], None], None] = {}

    def has_room(self, connections: int, wake: Callable[[], None], *, is_first: bool) -> bool:
        """Some places are only for a handler's first slow call. `wake` is called in its turn."""
        left_free = max(connections // (8 if is_first else 4), 1)
        room = len(self.taken) < max(connections - left_free, is_first)
        if is_first and not room:
            self._refused[wake] = None
        return room

    def leave(self, slot: Slot) -> None:
        if slot in self.taken:
            self.taken.remove(slot)
            if wake := next(iter(self._refused), None):
                del self._refused[wake]
                wake()


class Slots:
    """Owns the slots in use. Slow calls never get the last one, so other logs always go on."""

    def __init__(
        self,
        sizing: Sizing,
        put_off: PutOff,
        slow_places: SlowPlaces,
        shared_connections: Callable[[], int | None],
        wake: Callable[[], None],
        places: Places | None,
    ) -> None:
        self.to_try_alone: deque[int] = deque()
        """The logs of a batch that hung. Which of them is the cause is not known."""
        self.turns = FairTurns()
        self._sizing = sizing
        self._put_off = put_off
        self._slow_places = slow_places
        self._shared_connections = shared_connections
        self._wake = wake
        self._places = places
        self._in_use: set[Slot] = set()
        self._claiming: Slot | None = None
        self._taken = 0

    def take(self, now: float) -> Slot | None:
        """A slot with what it may claim, or None if the handler may start nothing now."""
        if not self._places and self._is_full(now):
            return None
        # One claim at a time, so that each knows which logs the others hold.
        if self._claiming:
            return None
        logs = self._places.plan_claim(now) if self._places else GROUP_LOGS
        if not logs:
            return None
        held = [log for slot in self._in_use for log in slot.logs]
        scope = Scope(self._sizing.size(now), logs=logs, mix_failing=self._sizing.mixes_failing)
        if self._put_off.has_ready:
            log, memory = self._put_off.next_ready()
            scope = scope._replace(take_slow=self._has_slow_room(), only=[log])
            # A handler's cursor is locked while it is in use. A listener could claim its own again.
            slot = Slot(scope._replace(excluding=held if self._places else ()), memory)
        else:
            slot = Slot(self._next_scope(scope, held, now), self._put_off.new_hold())
        self._in_use.add(slot)
        self._claiming = slot
        return slot

    def _is_full(self, now: float) -> bool:
        return (
            len(self._in_use) >= self._sizing.concurrency
            or sum(not slot.slow for slot in self._in_use) >= self._sizing.width(now)
            or sum(slot.noted for slot in self._in_use) >= self._sizing.most_noted(now) / 2
        )

    def note_claim(self, scope: Scope, groups: Sequence[Group], now: float) -> None:
        """Tell `turns` what a slot's first claim took, and what it found no work in."""
        if not self.turns.in_use:
            return
        for group in groups:
            self.turns.claimed(group.shares(), now)
        # A listener's claim does not say whether it stopped at a bound.
        if any(group.full or group.alone or group.is_listeners for group in groups):
            if scope.only:  # A log that had no Event for this handler must not come up again.
                self.turns.passed_over([log for group in groups for log in group.logs])
        elif scope.only:
            self.turns.passed_over(scope.only)
        elif scope.live_first or not groups or groups[0].live:
            self.turns.queue_drained()

    def hold(self, slot: Slot, group: Group) -> bool:
        """False if the log is slow, and another handler has just taken the last place for that."""
        self._end_claim(slot)
        slot.claims += 1
        slot.logs |= group.logs
        slot.noted = len(group.events) if group.noted else 0
        asked_for = slot.scope.only is not None or slot.claims > 1
        return not group.slow or self._begin_slow(slot) or asked_for

    def end_call(self, slot: Slot) -> None:
        """Another slow call may now start."""
        slot.slow = False
        self._slow_places.leave(slot)

    def release(self, slot: Slot) -> None:
        slot.memory.release()
        self.end_call(slot)
        self._end_claim(slot)
        self._in_use.remove(slot)

    def _end_claim(self, slot: Slot) -> None:
        if self._claiming is slot:
            self._claiming = None

    def allow_slow(self, slot: Slot, group: Group, handled: int) -> bool:
        """Let a call run until its timeout, if it holds up nothing but its own log."""
        alone = len(slot.logs) == 1 and handled == 0
        splitting = slot.claims > 1 and len(group.events) > 1
        if not alone or splitting:
            return False
        return slot.slow or self._begin_slow(slot)

    def _begin_slow(self, slot: Slot) -> bool:
        slot.slow = self._has_slow_room()
        if slot.slow and self._shared_connections():
            self._slow_places.taken.add(slot)
        return slot.slow

    def _next_scope(self, scope: Scope, held: list[int], now: float) -> Scope:
        if self.to_try_alone:
            return scope._replace(take_slow=True, only=[self.to_try_alone.popleft()])
        held += self._put_off.logs
        if turn := self.turns.next_turn(held, now):
            return scope._replace(only=turn)
        self._taken += 1
        live_first = self._taken % _BACKFILL_EVERY != 0
        return scope._replace(
            live_first=live_first, take_slow=self._has_slow_room(), excluding=held
        )

    def _has_slow_room(self) -> bool:
        slow = sum(slot.slow for slot in self._in_use)
        if slow >= max(self._sizing.concurrency - 1, 1):
            return False
        shared = self._shared_connections()
        return not shared or self._slow_places.has_room(shared, self._wake, is_first=not slow)
