"""Keeping one handler busy while it has work, and still while it has none."""

import asyncio
import time
from collections.abc import Callable

import asyncpg

from followd.dispatch.attempts import Attempts
from followd.dispatch.group import Group
from followd.dispatch.pace import Pace
from followd.dispatch.slots import Slots
from followd.dispatch.worker import Shared, Worker
from followd.handler import Handler
from followd.observe.health import Watchdog
from followd.observe.logs import log
from followd.observe.metrics import HandlerMetrics
from followd.store.cursors import Cursors
from followd.store.database import Database, DatabaseUnavailable
from followd.store.transaction import HandlerPool
from followd.text import locate

_SETBACKS_WORTH_A_WORD = 10
_EXACT_TIMERS_BELOW = 5.0
"""A longer wait is left to the heartbeat, which finds due work every second."""


class Runner:
    def __init__(
        self,
        handler: Handler,
        database: Database,
        metrics: HandlerMetrics,
        watchdog: Watchdog,
        retry_cap: float,
        tasks: asyncio.TaskGroup,
        on_progress: Callable[[], None],
        on_failure: Callable[[BaseException], None],
    ) -> None:
        self.handler = handler
        self.pool = pool = HandlerPool(database, handler.concurrency)
        self.enabled = False
        self.workers: set[asyncio.Task[None]] = set()
        self._tasks = tasks
        self._on_progress = on_progress
        self._wanted = self._claiming = False
        self._setbacks = 0
        pace, cursors = Pace(handler), Cursors(database, handler, self.wake)
        self._slots = Slots(handler, pace)
        self._shared = Shared(
            handler=handler,
            attempts=Attempts(handler, database, pool, cursors),
            cursors=cursors,
            pace=pace,
            slots=self._slots,
            metrics=metrics,
            watchdog=watchdog,
            retry_cap=retry_cap,
            wake_in=self._wake_in,
            is_stopping=lambda: not self.enabled,
            on_failure=on_failure,
        )

    def wake(self) -> None:
        """There may be work."""
        self._wanted = True
        self._start_worker()

    def _wake_in(self, seconds: float) -> None:
        if seconds < _EXACT_TIMERS_BELOW:
            asyncio.get_running_loop().call_later(seconds + 0.005, self.wake)

    def _start_worker(self) -> None:
        # One claim at a time, so that each knows which logs the others hold.
        ready = self.enabled and self._wanted and not self._claiming
        if ready and self._slots.has_room(time.monotonic()):
            self._wanted, self._claiming = False, True
            self._slots.workers += 1
            task = self._tasks.create_task(self._work())
            self.workers.add(task)
            task.add_done_callback(self.workers.discard)

    async def _work(self) -> None:
        claiming = True

        def on_claim(group: Group) -> None:
            nonlocal claiming
            claiming = self._claiming = False
            self._wanted |= group.full or group.lone or bool(self._slots.suspects)
            self._start_worker()

        try:
            scope = self._slots.next_scope(time.monotonic())
            if await Worker(self._shared, on_claim).work(scope) or scope.only:
                self._wanted, self._setbacks = True, 0
                self._on_progress()
        except DatabaseUnavailable as error:
            self._hold_off(str(error))
        except asyncpg.PostgresError as error:
            self._hold_off(locate(error))
        finally:
            self._slots.workers -= 1
            if claiming:
                self._claiming = False
        self._start_worker()

    def _hold_off(self, error: str) -> None:
        """Leave the next try to the heartbeat, which also reports any outage that it sees."""
        self._wanted = False
        self._setbacks += 1
        if self._setbacks == _SETBACKS_WORTH_A_WORD:
            log.error("dispatch_interrupted", handler=self.handler.name, error=error)
