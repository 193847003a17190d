"""All of a replica's handlers."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime

import asyncpg
import msgspec

from followd.dispatch.code_digest import code_digests
from followd.dispatch.gate import Gate
from followd.dispatch.listener_runner import ListenerRunner
from followd.dispatch.recorder import OnFailure
from followd.dispatch.runner import Runner
from followd.dispatch.shared import Shared
from followd.dispatch.slots import SlowPlaces
from followd.dispatch.transaction_runner import TransactionRunner
from followd.handler import Handler
from followd.observe.faults import Faults
from followd.observe.logs import log
from followd.observe.metrics import Metrics
from followd.observe.stalls import StallDetector
from followd.postgres.database import Database, DatabaseUnavailable
from followd.store import registry, skips
from followd.store.memory import Memory

_LOOK_FOR_SKIPS = 5.0
"""The seconds between looks for skips that are asked for, which a pooler leaves unannounced."""


class Dispatcher:
    """Owns a Runner for each handler, and wakes, drains and closes them."""

    def __init__(
        self,
        handlers: Sequence[Handler],
        database: Database,
        metrics: Metrics,
        stalls: StallDetector,
        retry_cap: float,
        tasks: asyncio.TaskGroup,
        on_failure: OnFailure,
        memory: Memory,
    ) -> None:
        code = code_digests(handlers)
        self.versions = {each.name: _deployment(each, code[each.name]) for each in handlers}
        self.gate = Gate()
        self._database = database
        shared = Shared(
            database=database,
            memory=memory,
            tasks=tasks,
            metrics=metrics,
            stalls=stalls,
            gate=self.gate,
            slow_places=SlowPlaces(),
            retry_cap=retry_cap,
            on_failure=on_failure,
            on_progress=self._wake_followers,
        )
        self._runners: list[Runner] = [
            (ListenerRunner if each.kind == "listener" else TransactionRunner)(each, shared)
            for each in handlers
        ]
        self._registered: dict[int, Runner] = {}
        self._registered_at: dict[str, datetime] = {}
        self._stopping = False
        self._tasks = tasks
        self._looking: asyncio.Task[None] | None = None
        self._next_look = 0.0

    async def register(self) -> None:
        """No handler runs before this. It is done again whenever commits may have been lost."""
        handlers = [runner.handler for runner in self._runners]
        rows = await registry.register(self._database, handlers, self._registered_at)
        self._registered_at = {row.name: row.at for row in rows}
        self._registered = {}
        for runner, (key, name, state, _) in zip(self._runners, rows, strict=True):
            if state != "active":
                command = "resume" if state == "paused" else "replay MODULE:APP"
                remedy = f"`followd {command} {name}` starts it"
                log.warning("handler_idle", handler=name, state=state, remedy=remedy)
            self._registered[key] = runner
        self.wake(self._registered)

    def enable(self) -> None:
        for runner in self._runners:
            runner.enabled = not self._stopping
            if runner.put_off.has_ready:  # It holds memory, even if its work has since been done.
                runner.wake()

    def disable(self) -> None:
        for runner in self._runners:
            runner.enabled = False

    def wake(self, handlers: Iterable[int]) -> None:
        for key in handlers:
            if runner := self._registered.get(key):
                runner.wake()
            elif key == skips.WAKE_KEY:
                self._next_look = 0
        is_time = time.monotonic() >= self._next_look and not self._looking
        if is_time and any(runner.enabled for runner in self._registered.values()):
            self._looking = self._tasks.create_task(self._look_for_skips())

    async def _look_for_skips(self) -> None:
        self._next_look = time.monotonic() + _LOOK_FOR_SKIPS
        try:
            with suppress(DatabaseUnavailable, asyncpg.PostgresError):
                asked = await skips.find_asked(self._database, self.versions)
                for runner in self._runners:
                    if logs := asked.get(runner.handler.name):
                        runner.offer_skips(logs)
                        self._next_look = min(self._next_look, time.monotonic() + 0.5)
        finally:
            self._looking = None

    def wake_for(self, handlers: Sequence[int], installation: str, logs: Sequence[int]) -> None:
        """`wake`, for Events that were just stored. These `logs` may be served out of turn."""
        for key in handlers if logs else ():
            if runner := self._registered.get(key):
                runner.turns.stored(installation, logs, time.monotonic())
        self.wake(handlers)

    def report_faults(self, faults: Faults) -> None:
        """Call it regularly: it also has a handler that met an error try again."""
        for runner in self._registered.values():
            name, error = runner.handler.name, runner.errors.lasting
            if error is None:
                faults.clear(name)
            elif faults.report(name, error):
                log.error("dispatch_interrupted", handler=name, error=str(error))
            if runner.errors.latest:
                runner.wake()

    async def settle(self) -> None:
        """Look for work, and return once no handler finds any that is due."""
        self.wake(self._registered)
        while workers := self._workers() + self._waiters():
            await asyncio.wait(workers)

    async def drain(self, seconds: float) -> None:
        """Let open transactions finish for that long, then roll back the rest."""
        self._stopping = True
        self.disable()
        if workers := self._workers():
            await asyncio.wait(workers, timeout=seconds)
            for task in workers:
                task.cancel()
            await asyncio.wait(workers)
        for task in self._waiters():
            task.cancel()

    def close(self) -> None:
        self.disable()
        if self._looking:
            self._looking.cancel()
        self.gate.clock.close()
        for runner in self._registered.values():
            runner.close()

    def _workers(self) -> list[asyncio.Task[None]]:
        return [task for runner in self._runners for task in runner.workers]

    def _waiters(self) -> list[asyncio.Task[None]]:
        return [task for runner in self._runners for task in runner.put_off.waiters]

    def _wake_followers(self, name: str) -> None:
        for runner in self._registered.values():
            if runner.handler.after == name:
                runner.wake()
                self._wake_followers(runner.handler.name)


def _deployment(handler: Handler, code: str | None) -> dict[str, object]:
    """How this replica runs the handler, as its heartbeat tells the others."""
    return {
        "version": handler.version,
        "filter": msgspec.to_builtins(handler.filter),
        "after": handler.after,
        "code": code,
        **({"timing": handler.timing} if handler.timing else {}),
    }
