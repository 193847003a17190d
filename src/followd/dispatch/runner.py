"""Keeping one handler busy while it has work, and idle while it has none."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import asyncpg

from followd.dispatch import decision
from followd.dispatch.attempts import Attempts
from followd.dispatch.ending import Attempt, Ending
from followd.dispatch.group import Group
from followd.dispatch.places import Places
from followd.dispatch.put_off import Need, PutOff
from followd.dispatch.recorder import Recorder
from followd.dispatch.shared import Shared
from followd.dispatch.sizing import Sizing
from followd.dispatch.skip_runner import SkipRunner
from followd.dispatch.slots import Slot, Slots
from followd.dispatch.suspicion import Fatal
from followd.errors import FollowdError
from followd.handler import Handler
from followd.observe.faults import ErrorStreak
from followd.observe.metrics import HandlerMetrics
from followd.postgres.database import DatabaseUnavailable, outages
from followd.store.claims import Scope
from followd.store.cursors import Cursor
from followd.text import locate

_EXACT_TIMERS_BELOW = 5.0
"""A longer wait is left to the heartbeat, which finds due work every second."""


class Runner(ABC):
    """Owns one handler's worker tasks. Each makes an attempt, and takes the steps that follow."""

    def __init__(
        self,
        handler: Handler,
        shared: Shared,
        attempts: Attempts,
        *,
        shared_connections: Callable[[], int | None] = lambda: None,
        places: Places | None = None,
    ) -> None:
        self.handler = handler
        self.enabled = False
        self.workers: set[asyncio.Task[None]] = set()
        self.put_off = PutOff(shared.memory, shared.gate, shared.tasks, self.wake)
        self.errors = ErrorStreak()
        """Those of followd's own queries."""
        self._shared = shared
        self._attempts = attempts
        metrics = HandlerMetrics(shared.metrics, handler.name)
        self._recorder = Recorder(
            handler.name, attempts.cursors, metrics, shared.retry_cap, shared.on_failure
        )
        self._sizing = Sizing(handler)
        self._slots = Slots(
            self._sizing, self.put_off, shared.slow_places, shared_connections, self.wake, places
        )
        self.turns = self._slots.turns
        self._skips = SkipRunner(handler, shared, attempts, self._recorder, self._slots, self.wake)
        self._interruptions: Counter[Cursor] = Counter()
        self._may_have_work = self._queue_is_next = False

    @abstractmethod
    async def _serve_queue(self, slot: Slot, scope: Scope) -> list[decision.Step]:
        """Claim work and make its calls. Returns the steps that are left to take."""

    def close(self) -> None:
        self.enabled = False

    def offer_skips(self, logs: list[int]) -> None:
        """Skips are asked for in these logs. One that is busy has to be offered again."""
        self._skips.asked = deque(logs)
        self.wake()

    def wake(self) -> None:
        self._may_have_work = True
        self._start_worker()

    def _start_worker(self) -> None:
        if self.enabled and self._may_have_work and (slot := self._slots.take(time.monotonic())):
            self._may_have_work = False
            task = self._shared.tasks.create_task(self._work(slot))
            self.workers.add(task)
            task.add_done_callback(self.workers.discard)

    async def _work(self, slot: Slot) -> None:
        try:
            with self._holding_off_on_errors():
                await self._take_steps(slot, await self._attempt(slot, slot.scope))
                # Having claimed something, or looked at only one log, it may have left work behind.
                # A listener's turns have each seen to this, and have left the slot no logs.
                if slot.logs or slot.scope.only:
                    self._made_progress()
                self.errors.succeeded(time.monotonic(), did_work=bool(slot.logs))
        finally:
            self._slots.release(slot)
        self._start_worker()

    async def _attempt(self, slot: Slot, scope: Scope) -> list[decision.Step]:
        """While skips are asked for, they and the queue take turns."""
        if self._queue_is_next:
            self._queue_is_next, self._may_have_work = False, True
        elif self._skips.asked and await self._skips.run_next(slot, scope, lambda: self.enabled):
            self._queue_is_next = True
            return []
        return await self._serve_queue(slot, scope)

    def _note_claim(
        self, slot: Slot, groups: list[Group], ask_again: bool, need: Need | None
    ) -> None:
        self._may_have_work |= ask_again
        if need:
            self.put_off.add(need)
        if not slot.claims:
            self._slots.note_claim(slot.scope, groups, time.monotonic())

    def _made_progress(self) -> None:
        self._may_have_work = True
        self._shared.on_progress(self.handler.name)

    async def _take_steps(self, slot: Slot, first: list[decision.Step]) -> None:
        steps = deque(first)
        while steps:
            steps.extendleft(reversed(await self._take_step(slot, steps.popleft())))

    async def _take_step(self, slot: Slot, step: decision.Step) -> list[decision.Step]:
        """Returns the further steps that follow from it."""
        match step:
            case decision.Rerun(scope) if self.enabled:  # Otherwise it stays in the queue.
                return await self._attempt(slot, scope)
            case decision.TryAlone(logs):
                self._slots.to_try_alone.extend(logs)
            case decision.MarkSlow():
                await self._recorder.mark_slow(step)
            case decision.ShareSlowCall(seconds):
                await self._attempts.share_slow_call(seconds)
            case decision.SkipEvent():
                await self._recorder.skip(step)
            case decision.FailEvent():
                wait = await self._recorder.fail(step)
                if wait is not None and isinstance(step.error, Fatal):
                    await self._attempts.suspects.allow_one_more_try(step.cursor.log)
                if wait is not None and wait < _EXACT_TIMERS_BELOW:
                    asyncio.get_running_loop().call_later(wait + 0.005, self.wake)
            case decision.Leave():
                await self._recorder.leave(step)
            case decision.Park():
                await self._recorder.park(step)
            case decision.Abort(error):
                with outages():  # Turns a lost connection into DatabaseUnavailable.
                    raise error
        return []

    def _count_interruption(self, attempt: Attempt) -> int:
        """How often the attempt's Event has been interrupted, if it had only one."""
        interrupted = attempt.ending in (Ending.DEADLOCKED, Ending.DISCONNECTED)
        if not interrupted or len(attempt.group.events) != 1:
            return 0
        if len(self._interruptions) > 1000:
            self._interruptions.clear()
        self._interruptions[cursor := attempt.group.cursor_of(0)] += 1
        if self._interruptions[cursor] >= decision.MOST_INTERRUPTIONS:
            self._sizing.forget_deadlocks()  # They were this Event's doing, not the groups'.
        return self._interruptions[cursor]

    @contextmanager
    def _holding_off_on_errors(self) -> Iterator[None]:
        try:
            yield
        except DatabaseUnavailable as error:
            self._hold_off(error)
        except asyncpg.PostgresError as error:
            self._hold_off(FollowdError(locate(error)))

    def _hold_off(self, error: FollowdError) -> None:
        """Leave the next try to the heartbeat, which also reports the errors if they last."""
        self._may_have_work = False
        self.errors.add(error, time.monotonic())
