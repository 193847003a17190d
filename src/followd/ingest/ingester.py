"""Ingesting one installation for as long as this replica holds its lease."""

import asyncio
import math
import time
from contextlib import suppress
from typing import NoReturn, cast

from followd.backoff import backoff
from followd.errors import first_error
from followd.ingest.budget import Budget
from followd.ingest.leader import Leader
from followd.ingest.proof import Proof, TokenReplaced, Unproven
from followd.ingest.resources import Resources, Shared
from followd.installation import DEFAULT
from followd.observe.faults import same_cause
from followd.observe.logs import log
from followd.postgres.database import DatabaseUnavailable
from followd.sources.source import Source, SourceError
from followd.store.fence import Fence
from followd.store.leases import Listing
from followd.store.logs import AnothersLog
from followd.store.waits import Known
from followd.text import locate
from followd.waking import Bell

_LOOK_AGAIN = 2.0
_SETTLED_AFTER = 2.0
_AFTER_A_CRASH = 30.0
_UNWILLING_FOR, _UNFIT_FOR = 30.0, 35.0
"""If no other replica does better, the lease is back before this one seems to have recovered."""


class Ingester:
    """Owns an installation's budget and proof, and runs a new `Leader` with each lease."""

    def __init__(self, source: Source, shared: Shared) -> None:
        self.source = source
        self.leads = False
        self.budget = budget = Budget(source.rate, shared.settings.rate_reserve, time.monotonic())
        source.on_quota = lambda quota: budget.observe(quota, time.monotonic())
        self._shared = shared
        self._named = {"source": source.name, "installation": source.installation}
        self._proof = Proof(
            source,
            shared.database,
            pay=lambda: budget.spend(time.monotonic()),
            on_refusal=self._refuse,
            on_new_fence=self._stop_leader,
        )
        self._obstacle: SourceError | None = None
        """Why no leader can start."""
        self._store_failures = _StoreFailures()
        self._leader: Leader | None = None
        self._running: asyncio.Task[None] | None = None
        self._nudges: int | None = None
        self._starts_at = 0.0
        self._elected = Bell()

    def lead(self, nudges: int | None, delay: float = 0) -> None:
        """`nudges` counts commands, and is None without the lease. A new lease waits `delay`."""
        before, self._nudges = self._nudges, nudges
        if self.leads != (nudges is not None):
            self.leads, self._starts_at = not self.leads, time.monotonic() + delay
            log.info("lease_taken" if self.leads else "lease_lost", **self._named)
            self._elected.ring()
            if not self.leads:
                self._stop_leader()
        elif nudges != before and self._leader:
            self._leader.nudge()

    def load_soon(self) -> None:
        if self._leader:
            self._leader.load_soon()

    async def run(self) -> NoReturn:
        while True:
            try:
                await self._follow()
            except Exception as error:
                # With one token, a restart may help. With many, it would stop every other customer.
                if self.source.installation == DEFAULT:
                    raise
                failure = SourceError(f"stopped by an unexpected {locate(error)}")
                log.error("source_unavailable", **self._named, error=str(failure))
                self._obstacle = failure
            # A task group that fails while it is being cancelled raises only the failure.
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError
            await asyncio.sleep(_AFTER_A_CRASH)

    async def _follow(self) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            while True:
                await self._wait_while_refused()
                while not self.leads or self._starts_at > time.monotonic():
                    await self._elected.wait(
                        self._starts_at - time.monotonic() if self.leads else None
                    )
                self._running = tasks.create_task(self._run_leader())
                await asyncio.wait([self._running])
                if not self._running.cancelled():
                    await asyncio.sleep(backoff(self._store_failures.count, first=0.5, cap=5))

    def _refuse(self, refusal: Unproven) -> None:
        if not (isinstance(self._obstacle, Unproven) and same_cause(self._obstacle, refusal)):
            log.error("installation_unproven", **self._named, error=str(refusal))
        self._obstacle = refusal
        self._stop_leader()

    def _stop_leader(self) -> None:
        if self._running:
            self._running.cancel()

    async def _wait_while_refused(self) -> None:
        """Leave the lease to others until the token is right, or its installation is accepted."""
        tries = 0
        while isinstance(self._obstacle, Unproven):
            with suppress(SourceError, DatabaseUnavailable):
                await self._shared.await_turn_to_start()
                await self._proof.establish()
                self._obstacle = None
                return
            tries += 1
            await asyncio.sleep(backoff(tries, first=_LOOK_AGAIN / 4, cap=_LOOK_AGAIN * 5))

    async def _await_proof(self) -> Fence:
        failures = 0
        while True:
            try:
                fence = await self._proof.establish()
            except Unproven:
                raise
            except SourceError as error:
                if not same_cause(self._obstacle, error):
                    log.error("source_unavailable", **self._named, error=str(error))
                self._obstacle, failures = error, failures + 1
                await asyncio.sleep(max(error.retry_after or 0, backoff(failures, first=1, cap=15)))
            else:
                self._obstacle = None
                return fence

    async def _run_leader(self) -> None:
        self._store_failures.started_at = time.monotonic()
        try:
            await self._lead_until_refused()
        except* (Unproven, TokenReplaced):
            pass  # The token is proven afresh before another leader starts.
        except* DatabaseUnavailable as errors:
            self._store_failures.add(cast(DatabaseUnavailable, first_error(errors)))
        finally:
            self._leader = None

    async def _lead_until_refused(self) -> None:
        await self._shared.await_turn_to_start()
        fence = await self._await_proof()
        try:
            resources = Resources(self._proof.source, self.budget, fence, self._shared)
            self._leader = Leader(resources, self._proof.require_shown)
            await self._leader.run()
        except* AnothersLog as errors:
            self._leader = None
            await self._proof.disprove(cast(AnothersLog, first_error(errors)))

    @property
    def connected(self) -> bool:
        return bool(self._leader and self._leader.connected and not self._leader.error)

    @property
    def known(self) -> Known | None:
        return self._leader.known if self._leader and self.leads else None

    @property
    def store_error(self) -> Exception | None:
        """What Postgres said, if one leader after another has failed to store."""
        return self._store_failures.lasting(self._leader)

    @property
    def shortcomings(self) -> list[str]:
        return self._leader.shortcomings if self._leader else []

    @property
    def is_involved(self) -> bool:
        """Whether it has the lease, or has only just given it up for failing to store."""
        return self.leads or time.monotonic() < self._store_failures.lasted_until + _UNFIT_FOR

    def stream_limit(self, now: float) -> int:
        return self._leader.jobs.streams.limit(now) if self._leader else 0

    def listing(self) -> Listing:
        leader, unproven = self._leader, isinstance(self._obstacle, Unproven)
        error = self.store_error or (leader.error if leader else self._obstacle)
        may_store = time.monotonic() > self._store_failures.lasted_until + _UNWILLING_FOR
        return Listing(
            self.source.name,
            self.source.installation,
            willing=may_store and not unproven and not self._shared.last_resort,
            connected=self.connected and not error,
            sweeping=leader.awaits_heads if leader else True,
            unproven=unproven,
            error=str(error) if error and (self.leads or unproven) else None,
        )


class _StoreFailures:
    """The run of leaders that Postgres has ended. The heartbeat may notice none of them."""

    def __init__(self) -> None:
        self.count = 0
        self.started_at = 0.0
        self.lasted_until = -math.inf
        self._error: Exception | None = None
        self._lifetime = 0.0

    def add(self, error: Exception) -> None:
        now = time.monotonic()
        self.count, self._error = self.count + 1, error
        self._lifetime = min(now - self.started_at, 120)
        if self.count > 2:
            self.lasted_until = now

    def lasting(self, leader: Leader | None) -> Exception | None:
        """The run is over once a leader has stored all that it knows of, or outlived the last."""
        if self.count and leader:
            age = time.monotonic() - self.started_at
            if age > _SETTLED_AFTER and (leader.caught_up or age > 2 * self._lifetime + 5):
                self.count = 0
        return self._error if self.count > 1 else None
