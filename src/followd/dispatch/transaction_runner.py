"""The runner of a handler or a batch handler, whose every slot is one transaction at a time."""

import time
from functools import partial

from followd.dispatch import decision
from followd.dispatch.ending import Attempt, Ending
from followd.dispatch.runner import Runner
from followd.dispatch.shared import Shared
from followd.dispatch.sizing import NARROW_AFTER_DEADLOCK, NARROW_AFTER_GIVING_WAY
from followd.dispatch.slots import Slot
from followd.dispatch.transaction_attempts import TransactionAttempts
from followd.handler import Handler
from followd.store.claims import Scope


class TransactionRunner(Runner):
    _attempts: TransactionAttempts

    def __init__(self, handler: Handler, shared: Shared) -> None:
        attempts = TransactionAttempts(handler, shared)
        pool = attempts.pool
        super().__init__(handler, shared, attempts, shared_connections=lambda: pool.shared_among)

    def close(self) -> None:
        super().close()
        self._attempts.pool.close()

    async def _serve_queue(self, slot: Slot, scope: Scope) -> list[decision.Step]:
        most_noted = self._sizing.most_noted(time.monotonic())
        async with self._attempts.claim(scope, slot.memory, most_noted) as claim:
            groups = [claim.calls.group] if claim.calls else []
            self._note_claim(slot, groups, claim.ask_again, claim.need)
            if not claim.calls:
                return []
            group = claim.calls.group
            if not self._slots.hold(slot, group):
                await self._attempts.give_back(claim)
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
            with self._shared.stalls.watch(f"handler {self.handler.name}", self.handler.timeout):
                attempt = await self._attempts.run(claim, patience, allow_slow)
        self._slots.end_call(slot)
        self._recorder.count(attempt)
        self._resize(attempt)
        return decision.decide(attempt, self._count_interruption(attempt))

    def _resize(self, attempt: Attempt) -> None:
        group, sizing = attempt.group, self._sizing
        sizing.note_distance(self._attempts.pool.distance)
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
