"""A thread that stands in for the replica while user code blocks the event loop."""

import asyncio
import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import asyncpg

from followd.dispatch.calls import Calls
from followd.dispatch.gate import Gate
from followd.dispatch.suspicion import LoopBlocked
from followd.errors import FollowdError
from followd.handler import BUILTIN_PREFIX, Handler
from followd.observe.logs import log
from followd.postgres.connecting import Password
from followd.postgres.database import Database
from followd.settings import Settings
from followd.store import replicas
from followd.store.suspects import Suspects
from followd.text import describe, printable

_TICK = 0.2
_LONGEST_TICK = 2.0
"""A longer gap means that the whole process was stopped, which is no call's doing."""
_LEAST_TIMEOUT = 2.0
"""Ending the process costs more than a short block does, whatever the handler's `timeout`."""
_RECORDING_TIMEOUT = 5.0
_CALLERS = (Calls.__module__, "asyncio.events", "asyncio.runners", "followd.cli.common")
"""The modules that run user code. A reported stack begins below them."""

_owns_process = False


def own_process() -> None:
    """Let watchdogs end this process, and have a crash print where it was. `followd run` does."""
    global _owns_process
    _owns_process = True
    faulthandler.enable()
    faulthandler.register(signal.SIGVTALRM, chain=True)  # See `_reset_kill_timer`.


class _Blocker(NamedTuple):
    """The call that has the loop. `calls` is None if that is a task of the user's own."""

    calls: Calls | None
    event_index: int


class Watchdog:
    """Owns the thread and its connection, which is opened only when the loop is blocked."""

    def __init__(
        self,
        settings: Settings,
        replica: str,
        gate: Gate,
        handlers: Sequence[Handler],
        password: Password | None = None,
    ) -> None:
        self._password = password and password.in_a_hurry()
        self._settings = settings
        self._replica = replica
        self._gate = gate
        timeouts = (each.timeout for each in handlers if not each.name.startswith(BUILTIN_PREFIX))
        self._longest_timeout = max(timeouts, default=Handler.timeout)
        self._interval = min(settings.lease.total_seconds() / 5, 1)
        self._loop_thread = threading.get_ident()
        self._stopped = threading.Event()
        self._database: Database | None = None
        self._blocked_by = ""

    def start(self) -> None:
        self._reset_kill_timer()  # The first call may block before the thread's first tick.
        threading.Thread(target=self._watch, name="followd-watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        while not self._stopped.wait(_TICK):
            self._reset_kill_timer()
            if self._gate.clock.is_blocked:
                asyncio.run(self._stand_in())
        self._reset_kill_timer()

    def _reset_kill_timer(self) -> None:
        """Code that never lets go of the GIL, such as a runaway regex, stops this thread too.

        This timer then ends the process, and the Event is found as after any crash. It counts CPU
        time, so it spares a process that is merely frozen. A container's first process cannot be
        ended by that timer's signal, and so has one that goes by the clock.
        """
        if not _owns_process:
            return
        seconds = 0 if self._stopped.is_set() else self._longest_timeout + _LEAST_TIMEOUT
        if os.getpid() != 1:
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
        elif seconds:
            faulthandler.dump_traceback_later(seconds, exit=True)
        else:
            faulthandler.cancel_dump_traceback_later()

    async def _stand_in(self) -> None:
        """Returns once the loop runs again."""
        blocked: defaultdict[_Blocker, float] = defaultdict(float)
        reported: set[_Blocker] = set()
        keeping_alive = None
        try:
            while seconds := await self._blocked_tick():
                blocker = self._blocker()
                blocked[blocker] += seconds
                if blocker.calls:
                    blocker.calls.blocked_seconds += seconds
                if sum(blocked.values()) < self._interval:
                    continue
                # Several calls may block in turn. After the first, only a long one is reported.
                if blocker not in reported and (not reported or blocked[blocker] >= self._interval):
                    reported.add(blocker)
                    self._report(blocker)
                keeping_alive = keeping_alive or asyncio.create_task(self._keep_alive())
                if blocked[blocker] >= max(self._timeout_of(blocker), _LEAST_TIMEOUT):
                    keeping_alive.cancel()
                    await self._give_up(blocker)
                    while await self._blocked_tick():
                        pass  # The process is not ours to end, so wait for the call to return.
        finally:
            if keeping_alive:
                keeping_alive.cancel()
            if self._database:
                await self._database.close()
                self._database = None

    async def _blocked_tick(self) -> float:
        """Wait a moment. Returns for how long, or 0 if the loop is no longer blocked."""
        started = time.monotonic()
        await asyncio.sleep(_TICK)
        self._reset_kill_timer()
        if self._stopped.is_set() or not self._gate.clock.is_blocked:
            return 0
        return min(time.monotonic() - started, _LONGEST_TICK)

    def _blocker(self) -> _Blocker:
        task = asyncio.current_task(self._gate.clock.loop)
        for calls in list(self._gate.running):
            if task and calls.task is task:
                return _Blocker(calls, calls.handled)
        return _Blocker(None, 0)

    def _timeout_of(self, blocker: _Blocker) -> float:
        """A task of the user's own may belong to any running call, or to none."""
        running = [blocker.calls] if blocker.calls else list(self._gate.running)
        return max((calls.handler.timeout for calls in running), default=Handler.timeout)

    def _report(self, blocker: _Blocker) -> None:
        # The innermost frame is often a library's. The outermost are the handler's own.
        stack = self._stack()
        where = " < ".join([stack[-1], *reversed(stack[:-1][:2])])
        name = blocker.calls.handler.name if blocker.calls else "a task"
        self._blocked_by = f"{name} at {where}"
        remedy = "move blocking work to asyncio.to_thread"
        log.warning("event_loop_blocked", **_about(blocker), at=where, remedy=remedy)

    async def _keep_alive(self) -> None:
        began, lease = time.monotonic() - self._interval, self._settings.lease
        while True:
            with suppress(FollowdError, asyncpg.PostgresError):
                database, seconds = await self._connected(), time.monotonic() - began
                await replicas.keep_alive(database, lease, self._blocked_by, seconds)
            await asyncio.sleep(self._interval)

    async def _give_up(self, blocker: _Blocker) -> None:
        """If the call is not known or cannot be recorded, it is found as after any crash."""
        if blocker.calls:
            with suppress(Exception):
                async with asyncio.timeout(_RECORDING_TIMEOUT):
                    await self._record(blocker.calls, blocker.event_index)
        remedy = "`followd failures` names the Event once another replica, or a restart, has run"
        log.error("event_loop_stuck", **_about(blocker), exiting=_owns_process, remedy=remedy)
        if _owns_process:
            os._exit(1)

    async def _record(self, calls: Calls, index: int) -> None:
        """Mark the Event, and then free all that this replica holds."""
        database, group, stack = await self._connected(), calls.group, "\n".join(self._stack())
        suspects = Suspects(database, calls.handler)
        if not (event := calls.event_at(index)):  # Any Event of the batch may be the cause.
            await suspects.suspect(group.ranges(), group.cursor_of(0).epoch)
            await replicas.leave(database)
            return
        cursor = group.cursor_of(index)
        await suspects.convict(cursor, event.sequence, stack)
        await replicas.leave(database)
        # The next claim records the failure in full. Show it now too, but only if this is its log's
        # first Event in the group: the earlier ones have rolled back, and `skip` would drop them.
        if not index or group.cursor_of(index - 1) != cursor:
            error = describe(LoopBlocked(stack))
            await suspects.show_failure(cursor, event.sequence, error)

    async def _connected(self) -> Database:
        """A pool of this thread's own, since asyncpg's belong to one event loop."""
        url, schema = self._settings.required_database_url, self._settings.database_schema
        if not self._database:
            self._database = await Database.open(
                url, schema, tag=self._replica, size=1, password=self._password
            )
        return self._database

    def _stack(self) -> list[str]:
        """The frames of the task that has the loop, the innermost last. No variable is shown."""
        frames = traceback.walk_stack(sys._current_frames()[self._loop_thread])
        inner = takewhile(lambda each: each[0].f_globals.get("__name__") not in _CALLERS, frames)
        places = [
            printable(f"{Path(frame.f_code.co_filename).name}:{line} in {frame.f_code.co_name}")
            for frame, line in inner
        ]
        return places[::-1] or ["compiled code"]


def _about(blocker: _Blocker) -> dict[str, object]:
    if not blocker.calls:
        return {}
    event = blocker.calls.event_at(blocker.event_index)
    place = {"log_id": event.log_id, "sequence": event.sequence} if event else {}
    return {"handler": blocker.calls.handler.name, **place}
