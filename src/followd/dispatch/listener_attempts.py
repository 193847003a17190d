"""A listener's claims and records, which commit apart from its calls. `turn.py` makes the calls."""

import asyncio
import time
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from itertools import groupby
from typing import NamedTuple

from followd.dispatch.attempts import Attempts
from followd.dispatch.calls import Calls
from followd.dispatch.ending import Attempt, Ending
from followd.dispatch.group import Group
from followd.dispatch.places import Places
from followd.dispatch.put_off import Need
from followd.dispatch.shared import Shared
from followd.dispatch.suspicion import NoteNotWritten
from followd.handler import Handler
from followd.postgres.database import DatabaseUnavailable
from followd.postgres.transaction import HandlerTransaction
from followd.store.claims import Scope
from followd.store.cursors import Cursor
from followd.store.memory import Hold

_RETRY_WRITE = 0.25
_MOST_IN_A_TURN = 5000


class HeldLogs(NamedTuple):
    groups: list[Group]
    """One for each log that the listener now holds."""
    ask_again: bool
    need: Need | None


class ListenerAttempts(Attempts):
    """Owns one listener's places."""

    def __init__(self, handler: Handler, shared: Shared) -> None:
        super().__init__(handler, shared)
        self.places = Places(handler.concurrency)

    def transaction(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    async def claim(self, scope: Scope, memory: Hold) -> HeldLogs:
        began = time.monotonic()
        pages, times, ask_again, need, unused = await self._find(self._database, scope, memory)
        groups, start = [], 0
        for _, of_log in groupby(pages, lambda page: page.log):
            end = start + len(own := list(of_log))
            groups.append(
                Group(self._handler, own, _MOST_IN_A_TURN, times=times[start:end], claimed_at=began)
            )
            start = end
        if unused and not (pages and pages[-1].log == unused[0].log):
            page = unused[0]
            cursor = Cursor(page.epoch, page.generation, page.log, page.position)
            await self.record(cursor, page.position)
        return HeldLogs(groups, ask_again, need)

    async def run_alone(self, calls: Calls, transaction: HandlerTransaction | None) -> Attempt:
        await self.places.take()
        try:
            await calls.run(self._handler.timeout, lambda: False)
        finally:
            self.places.leave(called=True)
        self.gate.leave(calls)
        handled = 0 if calls.error else calls.handled
        for cursor, to in calls.group.moves(handled):
            await self.record(cursor, to)
        return listener_attempt(calls, handled, calls.error)

    async def record(self, cursor: Cursor, to: int, *, keep: bool = False) -> float | None:
        """Record a listener's call, through any outage. Otherwise it would be made again."""
        while True:
            with suppress(DatabaseUnavailable):
                if keep:
                    can_wait = self.places.has_queue
                    return await self.cursors.move_and_keep(cursor, to, can_wait=can_wait)
                await self.cursors.move(cursor, to)
                return None
            await asyncio.sleep(_RETRY_WRITE)


def listener_attempt(calls: Calls, handled: int, error: BaseException | None) -> Attempt:
    if error is None:
        return Attempt(calls.group, Ending.COMMITTED, handled, calls.seconds)
    ending = Ending.DISCONNECTED if isinstance(error, NoteNotWritten) else Ending.FAILED
    return Attempt(calls.group, ending, handled, calls.seconds, error, in_call=True)
