"""The runner of a listener, whose every slot claims several logs and takes a turn in each."""

import asyncio
import time

from followd.dispatch import decision
from followd.dispatch.group import Group
from followd.dispatch.listener_attempts import ListenerAttempts
from followd.dispatch.put_off import Need
from followd.dispatch.runner import Runner
from followd.dispatch.shared import Shared
from followd.dispatch.slots import Slot
from followd.dispatch.turn import Hooks, Turn
from followd.handler import Handler
from followd.store.claims import Scope
from followd.store.memory import Hold


class ListenerRunner(Runner):
    _attempts: ListenerAttempts

    def __init__(self, handler: Handler, shared: Shared) -> None:
        attempts = ListenerAttempts(handler, shared)
        super().__init__(handler, shared, attempts, places=attempts.places)
        self._hooks = Hooks(lambda: self.enabled, self._start_worker, self._count_call)

    async def _serve_queue(self, slot: Slot, scope: Scope) -> list[decision.Step]:
        """Claim logs, and give each a task that takes its own steps.

        None counts as stalled. It may be waiting out an outage to record a call, and a restart
        would repeat that call.
        """
        groups, ask_again, need = await self._attempts.claim(scope, slot.memory)
        self._note_claim(slot, groups, ask_again, need)
        if not groups:
            return []
        self._attempts.places.hold(groups, time.monotonic())
        async with asyncio.TaskGroup() as turns:
            for index, group in enumerate(groups):
                self._slots.hold(slot, group)
                turn = Turn(group, self._attempts, self._hooks, is_first=not index)
                # Only a claim's last page can be large.
                memory = slot.memory if group is groups[-1] else None
                turns.create_task(self._take_turn(slot, turn, memory))
            del groups, group, turn  # A long turn must not keep the others' Events in memory.
            self.wake()
        return []

    async def _take_turn(self, slot: Slot, turn: Turn, memory: Hold | None) -> None:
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
            self._attempts.places.release(turn.group)
            if memory:
                memory.release()
        if turn.turned_away:
            self.put_off.add(Need(turn.group.logs))
        self._start_worker()

    def _count_call(self, group: Group, index: int, seconds: float) -> None:
        self._recorder.count_call(group, index, seconds)
        self._shared.on_progress(self.handler.name)
