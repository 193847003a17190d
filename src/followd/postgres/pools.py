"""Pools that share one budget. asyncpg's cannot give an idle connection up for another pool."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import asyncpg

from followd.postgres.budget import FEWEST, ConnectionBudget, Share, Use
from followd.postgres.unavailable import DatabaseUnavailable

_IDLE_KEPT_FOR = 120.0
_JUST_USED = 1.0
_CLOSE_TIMEOUT = 1.0
_TRIES = 5
_AFTER_REFUSAL, _AFTER_FILLING_A_POOLER = 10.0, 600.0
"""The budget does not grow again for this long."""
# PgBouncer and Supavisor refuse a client with no error code of its own.
_POOLERS_REFUSALS = ("no more connections allowed", "max client")


@dataclass(eq=False, kw_only=True)
class Pool(Share):
    """Any pool with an `adopt` may take over the idle connections of another such pool."""

    connect: Callable[[], Awaitable[Any]]
    adopt: Callable[[Any], Awaitable[bool]] | None = None
    """Clears what another pool's user has left on a connection. False if that cannot be done."""
    closed: bool = False


class _Idle(NamedTuple):
    connection: Any
    pool: Pool
    since: float


class Pools:
    """Owns the idle connections, and the queue of those who wait for one."""

    def __init__(self, budget: ConnectionBudget) -> None:
        self.budget = budget
        self.may_grow_at = self._filled_at = -math.inf
        self.had_to_wait = False
        self.opening = 0
        """How many connects are under way. They count as held, though any may yet be refused."""
        self._recount = False
        self._idle: list[_Idle] = []
        """The longest idle comes first."""
        self._lent: dict[Any, Pool] = {}
        self._waiting: dict[asyncio.Future[None], Pool] = {}
        self._expiry: asyncio.TimerHandle | None = None

    @property
    def held(self) -> int:
        return self.budget.dedicated + self.budget.in_use + len(self._idle)

    @asynccontextmanager
    async def acquire(self, pool: Pool) -> AsyncIterator[Any]:
        """A connection. It is discarded after an error, or if it is left in a transaction."""
        connection = await self._take(pool)
        self._lent[connection] = pool
        try:
            yield connection
        except BaseException:
            connection.terminate()
            raise
        else:
            if connection.is_closed() or connection.is_in_transaction() or pool.closed:
                connection.terminate()
            else:
                self._idle.append(_Idle(connection, pool, time.monotonic()))
                if not self._expiry:
                    self._expire()
        finally:
            if self._lent.pop(connection, None):
                self.budget.give_back(pool)
            self.settle()

    def settle(self) -> None:
        """Close what the budget has no room for, and serve those whom it now allows."""
        # Whoever has been served but has yet to wake counts as in use, and will take an idle one.
        served = sum(turn.done() and not turn.cancelled() for turn in self._waiting)
        while self._excess > served and (idle := self._least_needed()):
            self._remove(idle).terminate()
        if not self._waiting:
            return
        # A call may hang on for long after its connection has been lost.
        for connection in [each for each in self._lent if each.is_closed()]:
            self.budget.give_back(self._lent.pop(connection))
        for turn, pool in list(self._waiting.items()):
            if not turn.done() and self._allows(pool):
                self.budget.take(pool)
                turn.set_result(None)

    def close(self, pool: Pool) -> None:
        pool.closed = True
        for idle in [each for each in self._idle if each.pool is pool]:
            self._remove(idle).terminate()

    def note_silent_pooler(self) -> None:
        """A pooler lets clients wait in silence once our transactions have all of its backends.

        An outage looks the same, but no transaction begins during one. So this acts on a repeat.
        """
        held = sum(not each.is_closed() and each.is_in_transaction() for each in self._lent)
        if held > 1:
            now, before = time.monotonic(), self._filled_at
            self._filled_at = now
            if now - before < _AFTER_FILLING_A_POOLER:
                self._shrink(held, _AFTER_FILLING_A_POOLER)

    async def _take(self, pool: Pool) -> Any:
        refusals = 0
        while True:
            if pool.closed:
                raise asyncpg.InterfaceError("the pool is closed")
            await self._await_turn(pool)
            try:
                return await self._find_connection(pool)
            except BaseException as error:
                self.budget.give_back(pool)
                may_retry = _is_refusal(error) and self._note_refusal()
                self.settle()
                if not may_retry or (refusals := refusals + 1) == _TRIES:
                    raise
            await asyncio.sleep(0.05)  # Postgres takes a moment to see that others have closed.

    async def _await_turn(self, pool: Pool) -> None:
        # Nobody who waits is allowed one now, so this passes nobody over.
        if self._allows(pool):
            self.budget.take(pool)
            return
        self.had_to_wait |= pool.in_use < pool.most
        turn = asyncio.get_running_loop().create_future()
        self._waiting[turn] = pool
        try:
            self.settle()
            await turn
        except BaseException:
            if turn.done() and not turn.cancelled():
                self.budget.give_back(pool)
                self.settle()
            raise
        finally:
            del self._waiting[turn]

    def _allows(self, pool: Pool) -> bool:
        if not self.budget.allows(pool):
            return False
        if pool.use is not Use.OWN or self._excess < 0 or self.budget.is_owed(pool):
            return True
        # followd's queries are brief. Waiting for one costs less than closing a busy handler's.
        recently = time.monotonic() - _JUST_USED
        return any(each.pool is pool or each.since < recently for each in self._idle)

    async def _find_connection(self, pool: Pool) -> Any:
        for idle in reversed(self._idle):
            if idle.pool is pool and not self._remove(idle).is_closed():
                return idle.connection
        if self._excess > 0:
            alike = (each for each in self._idle if pool.adopt and each.pool.adopt)
            if other := next(alike, None) or self._least_needed():
                connection, adopted = self._remove(other), False
                try:
                    if pool.adopt and other.pool.adopt and await pool.adopt(connection):
                        adopted = True
                        return connection
                    with suppress(Exception):  # This waits until Postgres has freed its place.
                        await connection.close(timeout=_CLOSE_TIMEOUT)
                finally:
                    if not adopted:
                        connection.terminate()
        self.opening += 1
        try:
            connection = await pool.connect()
        finally:
            self.opening -= 1
            recount, self._recount = self._recount, self._recount and self.opening > 0
        if recount and not self.opening:
            self._note_refusal()
        return connection

    @property
    def _excess(self) -> int:
        return self.budget.in_use + len(self._idle) - self.budget.for_pools

    def _least_needed(self) -> _Idle | None:
        own = [each for each in self._idle if each.pool.use is Use.OWN]
        kept = own[-self.budget.kept_for_own :]
        return next((each for each in self._idle if each not in kept), own[0] if own else None)

    def _remove(self, idle: _Idle) -> Any:
        self._idle.remove(idle)
        return idle.connection

    def _expire(self) -> None:
        self._expiry, now = None, time.monotonic()
        while self._idle and self._idle[0].since + _IDLE_KEPT_FOR <= now:
            self._remove(self._idle[0]).terminate()
        if self._idle:
            wait = self._idle[0].since + _IDLE_KEPT_FOR - now
            self._expiry = asyncio.get_running_loop().call_later(max(wait, 1), self._expire)

    def _note_refusal(self) -> bool:
        """Leave some places to other programs. Returns whether there is a connection to share."""
        held, self._recount = self.held, bool(self.opening)  # Only the last count is exact.
        if held > self.budget.dedicated:
            self._shrink(held - max(held // 4, 2), _AFTER_REFUSAL)
        return held > self.budget.dedicated

    def _shrink(self, ceiling: int, seconds: float) -> None:
        self.budget.ceiling = max(min(self.budget.ceiling, ceiling), FEWEST)
        self.may_grow_at = max(self.may_grow_at, time.monotonic() + seconds)


def _is_refusal(error: BaseException) -> bool:
    cause = error.cause if isinstance(error, DatabaseUnavailable) else None
    return isinstance(cause, asyncpg.TooManyConnectionsError) or (
        isinstance(cause, asyncpg.PostgresError)
        and any(words in str(cause).lower() for words in _POOLERS_REFUSALS)
    )
