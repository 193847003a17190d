"""Running the skipped Events that `retry --skipped` has asked for."""

import math
from collections import deque
from collections.abc import Callable

from followd.dispatch import decision
from followd.dispatch.attempts import Attempts
from followd.dispatch.calls import Calls
from followd.dispatch.ending import Attempt, Ending
from followd.dispatch.gate import Isolation
from followd.dispatch.group import Group
from followd.dispatch.recorder import Recorder
from followd.dispatch.shared import Shared
from followd.dispatch.slots import Slot, Slots
from followd.errors import Skip
from followd.handler import Handler
from followd.observe.logs import log
from followd.observe.tracebacks import format_traceback
from followd.postgres.transaction import HandlerTransaction
from followd.store.claims import ClaimedPage, Scope
from followd.text import explain, printable


class SkipRunner:
    """Runs one handler's skips, one at a time, each in a slot that its Runner has taken."""

    def __init__(
        self,
        handler: Handler,
        shared: Shared,
        attempts: Attempts,
        recorder: Recorder,
        slots: Slots,
        wake: Callable[[], None],
    ) -> None:
        self.asked: deque[int] = deque()
        """The logs to look for skips in."""
        self._handler = handler
        self._shared = shared
        self._attempts = attempts
        self._skips = attempts.cursors
        self._recorder = recorder
        self._slots = slots
        self._wake = wake
        self._is_running = False

    async def run_next(self, slot: Slot, scope: Scope, is_enabled: Callable[[], bool]) -> bool:
        """Returns whether it has used the slot for a skip."""
        if self._is_running or not scope.take_slow or scope.only is not None:
            return False
        self._is_running = True
        try:
            while self.asked and is_enabled():
                asked, key = self.asked, self.asked.popleft()
                if key not in scope.excluding and await self._try_skip(slot, key):
                    asked.appendleft(key)
                    return True
        finally:
            self._is_running = False
        return False

    async def _try_skip(self, slot: Slot, key: int) -> bool:
        """Returns whether the log had a skip to claim."""
        async with self._attempts.transaction() as transaction:
            page = await self._skips.claim_skip(transaction, key)
            ran = await self._call(slot, page, transaction) if page else None
            if transaction and not ran:
                await transaction.commit()
        if page is None:
            return False
        self._slots.end_call(slot)
        if ran:
            await self._record(page, *ran)
        await self._skips.let_go(page)
        return True

    async def _call(
        self, slot: Slot, page: ClaimedPage, transaction: HandlerTransaction | None
    ) -> tuple[Attempt, int] | None:
        """The attempt, and which it is since the request. None if no call was made."""
        handler, gate, group = self._handler, self._shared.gate, Group(self._handler, [page], 1)
        self._slots.hold(slot, group)
        self._wake()  # The queue must not wait for this call.
        calls = Calls(handler, group, gate.clock, transaction.connection if transaction else None)
        try:
            await gate.enter(calls, Isolation.SHARED)
            if not (number := await self._skips.note_try(page)):
                return None
            if not group.events:
                await self._skips.end_try(page, "unwanted" if page.body else "pruned")
                return None
            allowance = handler.timeout if transaction else math.inf
            with self._shared.stalls.watch(f"handler {handler.name}", allowance):
                return await self._attempts.run_alone(calls, transaction), number
        finally:
            gate.leave(calls)

    async def _record(self, page: ClaimedPage, attempt: Attempt, number: int) -> None:
        self._recorder.count(attempt)
        error, name = attempt.error, self._handler.name
        if error is None:
            outcome = "done"
        elif attempt.ending is not Ending.FAILED and number < decision.MOST_INTERRUPTIONS:
            return  # It is still asked for, so the next claim runs it again.
        elif isinstance(error, Skip):
            outcome = "skipped"
            await self._skips.end_try(page, outcome, error=printable(str(error.reason)))
        else:
            outcome, traceback = "failed", format_traceback(error)
            await self._skips.end_try(page, outcome, error=explain(error), traceback=traceback)
            self._shared.on_failure(error, attempt.group.events[0], name)
        log.info(
            "skip_retried", handler=name, log_id=page.log_id, sequence=page.upto, outcome=outcome
        )
