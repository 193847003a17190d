"""Keeping one handler busy while it has work, and idle while it has none."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import asyncpg

from followd.dispatch import decision
from followd.dispatch.attempts import Attempt, Attempts, Claim, Ending
from followd.dispatch.group import Group
from followd.dispatch.put_off import Need, PutOff
from followd.dispatch.recorder import Recorder
from followd.dispatch.sizing import NARROW_AFTER_DEADLOCK, NARROW_AFTER_GIVING_WAY, Sizing
from followd.dispatch.slots import Slot, Slots, SlowPlaces
from followd.dispatch.suspicion import Fatal
from followd.dispatch.turn import Hooks, Turn
from followd.errors import FollowdError
from followd.handler import Handler
from followd.observe.faults import ErrorStreak
from followd.observe.stalls import StallDetector
from followd.postgres.database import DatabaseUnavailable, outages
from followd.store.claims import Scope
from followd.store.cursors import Cursor
from followd.store.memory import Hold, Memory
from followd.text import locate

_EXACT_TIMERS_BELOW = 5.0
"""A longer wait is left to the heartbeat, which finds due work every second."""


class Runner:
    """Owns one handler's worker tasks. Each makes an attempt, and takes the steps that follow."""

    def __init__(
        self,
        handler: Handler,
        attempts: Attempts,
        recorder: Recorder,
        stalls: StallDetector,
        tasks: asyncio.TaskGroup,
        on_progress: Callable[[], None],
        memory: Memory,
        slow_places: SlowPlaces,
    ) -> None:
        self.handler = handler
        self.attempts = attempts
        self.enabled = False
        self.workers: set[asyncio.Task[None]] = set()
        self._recorder = recorder
        self._stalls = stalls
        self._tasks = tasks
        self._on_progress = on_progress
        self._sizing = Sizing(handler)
        self.put_off = PutOff(memory, attempts.gate, tasks, self.wake)
        self._slots = Slots(
            self._sizing,
            self.put_off,
            slow_places,
            attempts.shared_connections,
            self.wake,
            attempts.places,
        )
        self._hooks = Hooks(lambda: self.enabled, self._start_worker, self._count_call)
        self.turns = self._slots.turns
        self._interruptions: Counter[Cursor] = Counter()
        self._may_have_work = False
        self.errors = ErrorStreak()
        """Those of followd's own queries."""

    def wake(self) -> None:
        self._may_have_work = True
        self._start_worker()

    def _start_worker(self) -> None:
        if self.enabled and self._may_have_work and (slot := self._slots.take(time.monotonic())):
            self._may_have_work = False
            task = self._tasks.create_task(self._work(slot))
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
        if self.handler.kind == "listener":
            await self._take_turns(slot)
            return []
        most_noted = self._sizing.most_noted(time.monotonic())
        async with self.attempts.claim(scope, slot.memory, most_noted) as claim:
            self._note_claim(slot, claim, [claim.calls.group] if claim.calls else [])
            if not claim.calls:
                return []
            group = claim.calls.group
            if not self._slots.hold(slot, group):
                await self.attempts.give_back(claim)
                return []
            if group.noted:
                self._sizing.noted(time.monotonic())
            if slot.claims == 1:
                # Not a rerun. If it left work behind, another worker can take that at once.
                self._may_have_work |= group.full or group.alone or bool(self._slots.to_try_alone)
                self._may_have_work |= self.put_off.has_ready
                self._start_worker()
            allow_slow = partial(self._slots.allow_slow, slot, group)
            patience = self._sizing.patience(group.slow_call)
            with self._stalls.watch(f"handler {self.handler.name}", self.handler.timeout):
                attempt = await self.attempts.run(claim, patience, allow_slow)
        self._slots.end_call(slot)
        self._recorder.count(attempt)
        self._resize(attempt)
        return decision.decide(attempt, self._count_interruption(attempt))

    def _note_claim(self, slot: Slot, claim: Claim, groups: list[Group]) -> None:
        self._may_have_work |= claim.ask_again
        if claim.need:
            self.put_off.add(claim.need)
        if not slot.claims:
            self._slots.note_claim(slot.scope, groups, time.monotonic())

    async def _take_turns(self, slot: Slot) -> None:
        """Claim logs for a listener, and give each a task of its own.

        None counts as stalled. It may be waiting out an outage to record a call, and a restart
        would repeat that call.
        """
        assert self.attempts.places
        groups, claim = await self.attempts.claim_logs(slot.scope, slot.memory)
        self._note_claim(slot, claim, groups)
        if not groups:
            return
        self.attempts.places.hold(groups, time.monotonic())
        async with asyncio.TaskGroup() as turns:
            for index, group in enumerate(groups):
                self._slots.hold(slot, group)
                turn = Turn(group, self.attempts, self._hooks, is_first=not index)
                # Only a claim's last page can be large.
                memory = slot.memory if group is groups[-1] else None
                turns.create_task(self._take_turn(slot, turn, memory))
            del groups, group, turn  # A long turn must not keep the others' Events in memory.
            self.wake()

    async def _take_turn(self, slot: Slot, turn: Turn, memory: Hold | None) -> None:
        assert self.attempts.places
        try:
            with self._holding_off_on_errors():
                attempt = await turn.run()
                if attempt.error:
                    self._recorder.count(attempt)
                steps = decision.decide(attempt, self._count_interruption(attempt))
                await self._take_steps(slot, steps)
                self._made_progress()
                self.errors.succeeded(time.monotonic(), did_work=True)
        finally:
            slot.logs -= turn.group.logs
            self.attempts.places.release(turn.group)
            if memory:
                memory.release()
        if turn.turned_away:
            self.put_off.add(Need(turn.group.logs))
        self._start_worker()

    def _count_call(self, group: Group, index: int, seconds: float) -> None:
        self._recorder.count_call(group, index, seconds)
        self._on_progress()

    def _made_progress(self) -> None:
        self._may_have_work = True
        self._on_progress()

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
                await self.attempts.share_slow_call(seconds)
            case decision.SkipEvent():
                await self._recorder.skip(step)
            case decision.FailEvent():
                wait = await self._recorder.fail(step)
                if wait is not None and isinstance(step.error, Fatal):
                    await self.attempts.suspects.allow_one_more_try(step.cursor.log)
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

    def _resize(self, attempt: Attempt) -> None:
        group, sizing = attempt.group, self._sizing
        sizing.note_distance(self.attempts.pool.distance)
        if group.failing:
            sizing.retried(recovered=attempt.ending is Ending.COMMITTED)
        if attempt.ending is Ending.COMMITTED:
            if attempt.seconds > sizing.patience(None):
                # A slow batch has returned, so the one that was given up had no hanging log.
                self._slots.to_try_alone.clear()
            sizing.succeeded(
                attempt.handled, attempt.seconds, full=group.full, at_least=attempt.least_slice
            )
            return
        sizing.failed(len(group.events))
        if attempt.ending is Ending.DEADLOCKED and not group.past_failures:
            sizing.narrow(time.monotonic(), NARROW_AFTER_DEADLOCK)
        elif attempt.ending is Ending.LOCK_TIMEOUT:
            sizing.narrow(time.monotonic(), NARROW_AFTER_GIVING_WAY)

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
