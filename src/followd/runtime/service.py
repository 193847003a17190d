"""Starts the parts in order, and stops them in order."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext, suppress
from datetime import timedelta
from functools import partial
from typing import NoReturn, TypeVar

from followd.dispatch.dispatcher import Dispatcher
from followd.dispatch.recorder import OnFailure
from followd.errors import first_error
from followd.handler import Handler
from followd.ingest.resources import Shared
from followd.ingest.source_ingest import SourceIngest
from followd.observe.endpoints import Endpoints
from followd.observe.faults import Faults
from followd.observe.logs import log
from followd.observe.metrics import Metrics, SourceMetrics
from followd.observe.stalls import StallDetector
from followd.postgres.connecting import Password
from followd.postgres.database import Database, DatabaseUnavailable
from followd.postgres.ledger import require_current
from followd.postgres.migrate import migrate
from followd.runtime.headroom import Headroom
from followd.runtime.heartbeat import Heartbeat, Outages
from followd.runtime.watchdog import Watchdog
from followd.settings import Settings
from followd.sources.installation_list import InstallationList
from followd.store import replicas
from followd.store.memory import Memory
from followd.store.registry import refuse_hidden_tables
from followd.store.retention import prune
from followd.store.summary import Summary, read_summary
from followd.waking import Bell

T = TypeVar("T")

_LEAVE_TIMEOUT = 2.0


class Service:
    """One replica. Cancelling `run` is the way to stop it."""

    def __init__(
        self,
        settings: Settings,
        sources: Mapping[str, InstallationList],
        handlers: Sequence[Handler],
        on_failure: OnFailure = lambda *_: None,
        password: Password | None = None,
    ) -> None:
        self._password = password
        self._settings = settings
        self._sources = sources
        self._handlers = handlers
        self._on_failure = on_failure
        self._metrics = Metrics()
        self._stalls = StallDetector()
        self._outages = Outages()
        self._faults = Faults()
        self._is_stand_in = False
        self._address: str | None = None
        self._database: Database | None = None
        self._replica: Heartbeat | None = None
        self._metrics.database_up.set_function(lambda: not self._why_not_ready())

    async def run(
        self, lifespan: AbstractAsyncContextManager[object] | None = None, *, stand_in: bool = False
    ) -> NoReturn:
        """If a background task dies, so does this: a replica is never quietly idle.

        A `stand_in` serves no endpoints, and ingests only what no other replica can.
        """
        self._is_stand_in = stand_in
        async with AsyncExitStack() as stack:
            if not stand_in:
                endpoints = Endpoints(
                    self._metrics, self._stalls, self._why_not_ready, self._summary
                )
                serving = endpoints.serving(self._settings.listen)
                self._address = await stack.enter_async_context(serving)
            database = await self._patiently(self._open_database)
            stack.push_async_callback(database.close)
            await self._patiently(lambda: self._prepare_schema(database))
            stack.enter_context(database.sharing_budget(self._settings.required_database_url))
            await stack.enter_async_context(lifespan or nullcontext())
            stack.push_async_callback(self._leave, database)
            # A task of its own, so that cancelling us does not cancel transactions in flight.
            stop = asyncio.Event()
            parts = asyncio.create_task(self._run_parts(database, stop))
            try:
                await asyncio.shield(parts)
            finally:
                self._replica = None
                stop.set()
                await _unwrapped(parts)
        raise AssertionError("the parts end only when they are stopped")

    async def _run_parts(self, database: Database, stop: asyncio.Event) -> None:
        settings, metrics, stalls = self._settings, self._metrics, self._stalls
        async with asyncio.TaskGroup() as tasks:
            memory = Memory()
            retry_cap = settings.retry_cap.total_seconds()
            dispatcher = Dispatcher(
                self._handlers,
                database,
                metrics,
                stalls,
                retry_cap,
                tasks,
                self._on_failure,
                memory,
            )
            beat_now, has_beaten, ingesters = Bell(), asyncio.Event(), {}
            for name, listed in self._sources.items():
                counts = SourceMetrics(metrics, name)
                shared = Shared(
                    database,
                    settings,
                    counts,
                    stalls,
                    dispatcher.wake_for,
                    memory,
                    last_resort=self._is_stand_in,
                    blocked_seconds=lambda: time.monotonic() - dispatcher.gate.clock.now(),
                )
                ingesters[name] = SourceIngest(name, listed, shared, self._faults, beat_now)
            replica = Heartbeat(
                database, dispatcher, settings.lease, stalls, self._outages, self._faults, beat_now
            )
            loops: list[Callable[[], Awaitable[NoReturn]]] = [
                replica.run,
                partial(_after, has_beaten, Headroom(database).run),
                *(ingester.run for ingester in ingesters.values()),
            ]
            if settings.retention:
                loops.append(partial(_keep_pruning, database, settings.retention))
            running = [tasks.create_task(_vital(loop, stop)) for loop in loops]
            registering = tasks.create_task(
                self._register(database, dispatcher, replica, ingesters, has_beaten)
            )
            watchdog = Watchdog(
                settings, database.tag, dispatcher.gate, self._handlers, self._password
            )
            watchdog.start()
            try:
                await stop.wait()
                log.info("stopping")
                registering.cancel()
                replica.stand_for({})
                await dispatcher.drain(settings.shutdown_timeout.total_seconds())
            finally:
                stop.set()
                for task in running:
                    task.cancel()
                watchdog.stop()
                dispatcher.close()

    async def _register(
        self,
        database: Database,
        dispatcher: Dispatcher,
        replica: Heartbeat,
        ingesters: Mapping[str, SourceIngest],
        has_beaten: asyncio.Event,
    ) -> NoReturn:
        """Make the sources and handlers known: at the start, and after any failover or restore."""
        started = False
        while True:
            # Registering holds up ingest, so it comes after a heartbeat: if we freeze in it, the
            # others can then evict us.
            await replica.new_epoch.wait()
            has_beaten.set()
            epoch = replica.epoch
            await self._patiently(lambda: replicas.add_sources(database, list(ingesters)))
            await self._patiently(dispatcher.register)
            replica.stand_for(ingesters, epoch)
            if not started:
                started, self._replica = True, replica
                handlers = list(dispatcher.versions)
                log.info(
                    "started", sources=list(ingesters), handlers=handlers, listen=self._address
                )

    async def _open_database(self) -> Database:
        self._database = await Database.open(
            self._settings.required_database_url,
            self._settings.database_schema,
            tag=f"followd-{secrets.token_hex(6)}",
            password=self._password,
            limit=self._settings.max_connections,
        )
        return self._database

    async def _prepare_schema(self, database: Database) -> None:
        # A migration may add the table that hides the user's, and cannot be undone.
        await refuse_hidden_tables(database, self._handlers)
        if self._settings.migrate and (applied := await migrate(database, _log_wait)):
            log.info("migrated", applied=len(applied))
        await require_current(database)

    async def _patiently(self, step: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                result = await step()
            except DatabaseUnavailable as error:
                await self._outages.sit_out(error)
            else:
                self._outages.end()
                return result

    async def _leave(self, database: Database) -> None:
        with suppress(DatabaseUnavailable, TimeoutError):
            async with asyncio.timeout(_LEAVE_TIMEOUT):
                await replicas.leave(database)

    def _why_not_ready(self) -> str | None:
        if self._outages.error:
            return str(self._outages.error)
        if not (self._replica and self._replica.up):
            return "starting or stopping"
        return "\n".join(self._faults.causes()) or None

    async def _summary(self) -> Summary | None:
        is_up = self._replica and self._replica.up
        return await read_summary(self._database) if self._database and is_up else None


def _log_wait(holder: str) -> None:
    remedy = "it is tried again; end that transaction, or pause its handler"
    log.warning("migration_waiting", lock_held_by=holder, remedy=remedy)


async def _after(has_beaten: asyncio.Event, loop: Callable[[], Awaitable[NoReturn]]) -> NoReturn:
    """Where Postgres has room for just one connection, the heartbeat must be the one to get it."""
    await has_beaten.wait()
    await loop()


async def _vital(loop: Callable[[], Awaitable[NoReturn]], stop: asyncio.Event) -> None:
    """A task group overlooks a task that ends by being cancelled."""
    try:
        await loop()
    except asyncio.CancelledError:
        if not stop.is_set():
            raise RuntimeError("a background task was cancelled") from None
        raise


async def _unwrapped(task: asyncio.Task[None]) -> None:
    """Wait for a task, and raise its first error without the task groups' wrapping."""
    try:
        await task
    except BaseExceptionGroup as group:
        raise first_error(group) from None


async def _keep_pruning(database: Database, retention: timedelta) -> NoReturn:
    interval = min(max(retention.total_seconds() / 10, 1), 600)
    await asyncio.sleep(min(interval, 5))
    while True:
        try:
            if events := await prune(database, retention):
                log.info("pruned", events=events)
        except DatabaseUnavailable as error:
            log.warning("pruning_interrupted", error=str(error))
        await asyncio.sleep(interval)
