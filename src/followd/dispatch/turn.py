"""A listener's turn in one log: call, record, call, record, until it lets the log go.

Each call is recorded before the next begins, so a crash repeats at most one. The write that records
it also says whether the log may go on, and is shared with the listener's other logs.
"""

import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import NamedTuple

import asyncpg

from followd.dispatch.ending import Attempt
from followd.dispatch.group import Group
from followd.dispatch.listener_attempts import ListenerAttempts, listener_attempt
from followd.dispatch.suspicion import isolation_for

_FRESH = 0.5
"""A call starts within this many seconds of the write that allowed it, or not at all."""
_LONGEST = 0.5
"""A turn ends once its calls have taken this long together."""


class Hooks(NamedTuple):
    """How a turn reaches its runner."""

    is_enabled: Callable[[], bool]
    on_place_free: Callable[[], None]
    on_recorded: Callable[[Group, int, float], None]
    """Is given the Event's index, and the seconds that its call took."""


class Turn:
    """Owns the hold on one log. Only during a call does it have a place, and count in the gate."""

    def __init__(
        self, group: Group, attempts: ListenerAttempts, hooks: Hooks, *, is_first: bool
    ) -> None:
        self.turned_away = False
        """Its call needs the process to itself, and could not have it."""
        self.group, self._attempts, self._hooks = group, attempts, hooks
        self._places = attempts.places
        self._calls = attempts.calls_for(group, between=self._go_on)
        self._cursor = group.cursors[0]
        self._allowed_at: float | None = group.claimed_at
        """When the last write that kept the log was sent. None once the log is let go."""
        self._is_first = is_first
        self._has_place = False
        self._call_began: float | None = None
        self._last_call = self._seconds = 0.0
        self._recorded = 0

    async def run(self) -> Attempt:
        """After a failed call the log is still held, for the write that records the failure."""
        calls = self._calls
        async with AsyncExitStack() as stack:
            await self._attempts.note(stack, calls)
            try:
                # However slow the replica is, each claim makes at least one call.
                if self.group.events and await self._begin_call(even_if_late=self._is_first):
                    # Never given up early: a call that is cut short may have had its effect.
                    await calls.run(calls.handler.timeout, lambda: False)
                # A call may have arranged for its task to be cancelled after it has returned.
                error = calls.error if self._call_began is not None else None
            finally:
                self._end_call()
            if not error and self._allowed_at is not None:
                await self._record(keep=False)
        del self._calls  # It refers to this turn, and a cycle would keep the page in memory.
        return listener_attempt(calls, self._recorded, error)

    async def _go_on(self) -> bool:
        """Between two calls: record the one, and return whether to make the other."""
        self._end_call()
        if self._seconds > _LONGEST or not self._places.may_stay(self.group):
            return False
        try:
            await self._record(keep=True)
        except asyncpg.PostgresError:  # It is no Event's failure. `run` tries once more.
            return False
        return await self._begin_call(even_if_late=False)

    async def _begin_call(self, *, even_if_late: bool) -> bool:
        if self._allowed_at is None:
            return False
        deadline = self._allowed_at + _FRESH
        self._has_place = await self._places.take(deadline - time.monotonic())
        if not self._has_place:
            return False
        self.turned_away = not await self._attempts.gate.enter(
            self._calls, isolation_for(self.group)
        )
        now = time.monotonic()
        # A suspect has to wait at the gate, however long that takes.
        in_time = now < deadline or even_if_late or self.group.suspected
        if in_time and not self.turned_away and self._hooks.is_enabled():
            self._call_began = now
        return self._call_began is not None

    def _end_call(self) -> None:
        began, self._call_began = self._call_began, None
        if began is not None:
            self._last_call = time.monotonic() - began
            self._seconds += self._last_call
        if self._has_place:
            self._has_place = False
            self._attempts.gate.leave(self._calls)
            self._places.leave(called=began is not None)
            self._hooks.on_place_free()

    async def _record(self, *, keep: bool) -> None:
        handled, cursor = self._calls.handled, self._cursor
        moves = self.group.moves(handled)
        to = moves[0][1] if moves else cursor.position
        self._allowed_at = await self._attempts.record(cursor, to, keep=keep)
        self._cursor = cursor._replace(position=to)
        if handled > self._recorded:
            self._recorded = handled
            self._hooks.on_recorded(self.group, handled - 1, self._last_call)
