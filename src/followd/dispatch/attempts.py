"""One attempt at a group: claim it, call the user's function, and move the cursors."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from enum import Enum, auto
from itertools import groupby
from typing import NamedTuple

import asyncpg

from followd.dispatch.calls import CallHung, Calls
from followd.dispatch.gate import Gate
from followd.dispatch.group import Group
from followd.dispatch.places import Places
from followd.dispatch.put_off import Need
from followd.dispatch.sizing import least_slice, most_connections
from followd.dispatch.suspicion import NoteNotWritten, Notes, isolation_for
from followd.handler import BUILTIN_PREFIX, Handler
from followd.postgres.database import Database, DatabaseUnavailable, Queries
from followd.postgres.lending import Loan
from followd.postgres.transaction import HandlerPool, HandlerTransaction
from followd.store import claims, registry, waits
from followd.store.claims import ClaimedPage, Scope
from followd.store.cursors import Cursor, Cursors
from followd.store.lookout import lookout_of
from followd.store.memory import Hold
from followd.store.page_cache import PageCache
from followd.store.suspects import Suspects

_RETRY_WRITE = 0.25
_MOST_IN_A_TURN = 5000


class ConnectionLost(Exception):
    """Whether the transaction committed is for the next claim to find out."""

    def __init__(self) -> None:
        super().__init__("the connection to Postgres was lost during the call")


class Ending(Enum):
    COMMITTED = auto()
    FAILED = auto()  # A call raised or timed out, or Postgres refused the commit.
    HUNG = auto()  # A call was given up before its timeout, for the sake of other logs.
    DEADLOCKED = auto()
    LOCK_TIMEOUT = auto()  # A group stopped waiting for a lock, before that became a deadlock.
    DISCONNECTED = auto()


class Claim(NamedTuple):
    calls: Calls | None
    transaction: HandlerTransaction | None
    """Holds the cursors' locks. A listener has none."""
    ask_again: bool
    """Nothing was claimed, but the search stopped before the end of the queue."""
    need: Need | None = None
    """Why the claim was given back."""


class Found(NamedTuple):
    """What a claim's query gave."""

    pages: list[ClaimedPage]
    times: Sequence[waits.PageTimes]
    ask_again: bool
    need: Need | None
    unused: list[ClaimedPage]
    """These were claimed too, but there is no memory for the first of them."""


class Attempt(NamedTuple):
    group: Group
    ending: Ending
    handled: int
    """Events that committed or, after an error, whose calls had returned."""
    seconds: float
    error: BaseException | None = None
    in_call: bool = False
    """The error came from the call for `group.events[handled]`, rather than from the commit."""
    longest_call: float = 0
    least_slice: float = 0


class Attempts:
    """Owns one handler's connections."""

    def __init__(
        self, handler: Handler, database: Database, cursors: Cursors, gate: Gate, cache: PageCache
    ) -> None:
        shares = handler.shares or handler.name.startswith(BUILTIN_PREFIX)
        size = most_connections(handler)
        self.pool = HandlerPool(database, size, shares=shares and size > 0)
        self.places = Places(handler.concurrency) if handler.kind == "listener" else None
        self.suspects = Suspects(database, handler)
        self._handler = handler
        self._database = database
        self._cursors = cursors
        self._cache = cache
        self.gate = gate
        self._timed = bool(handler.timing)
        if self._timed:
            lookout_of(database).timings[handler.name] = handler.timing

    def shared_connections(self) -> int | None:
        return None if self._handler.kind == "listener" else self.pool.shared_among

    @asynccontextmanager
    async def claim(self, scope: Scope, memory: Hold, most_noted: float) -> AsyncIterator[Claim]:
        """Yields once the calls may start. If it has any, pass it to `run` inside the block."""
        async with AsyncExitStack() as stack:
            transaction = await stack.enter_async_context(self.pool.transaction())
            found = await self._find(transaction, scope, memory)
            if not found.pages:
                await transaction.commit()
                yield Claim(None, transaction, found.ask_again, found.need)
                return
            group = Group(self._handler, found.pages, scope.events, most_noted, found.times)
            del found
            calls = self.calls_for(group, transaction.connection)
            await self.note(stack, calls)
            stack.callback(self.gate.leave, calls)
            claim = Claim(calls, transaction, ask_again=False)
            if await self.gate.enter(calls, isolation_for(group)):
                yield claim
            else:
                await self.give_back(claim)
                need = Need([log for log, _ in group.fatal])
                yield Claim(None, None, ask_again=True, need=need)

    async def claim_logs(self, scope: Scope, memory: Hold) -> tuple[list[Group], Claim]:
        """A listener's claim: a group for each log that it now holds, and what else it learned."""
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
        return groups, Claim(None, None, ask_again, need)

    async def _find(self, queries: Database | Queries, scope: Scope, memory: Hold) -> Found:
        handler = self._handler
        claimed = await claims.claim(
            queries, self._database.tag, handler, scope, self._cache.writes
        )
        pages, need = claimed or [], None
        if size := sum(page.unread or 0 for page in pages):
            if size <= memory.size or memory.try_reserve(size):
                pages = await claims.read_large(queries, pages)
            else:
                first, pages = pages[0], claims.before_large(pages)
                need = None if pages else Need([first.log], size)
        times = await waits.page_times(queries, handler, pages) if pages and self._timed else ()
        unused = (claimed or [])[len(pages) :]
        return Found(pages, times, claimed is None or bool(need), need, unused)

    def calls_for(
        self,
        group: Group,
        tx: Loan | None = None,
        between: Callable[[], Awaitable[bool]] | None = None,
    ) -> Calls:
        before_call = Notes(self.suspects, group).before_call if group.suspected else None
        return Calls(self._handler, group, self.gate.clock, tx, before_call, between)

    async def note(self, stack: AsyncExitStack, calls: Calls) -> None:
        """If a death has to leave a trace of these calls, keep one until `stack` ends."""
        if calls.group.noted:
            await stack.enter_async_context(Notes(self.suspects, calls.group).in_flight())

    async def give_back(self, claim: Claim) -> None:
        """End a claim whose calls have not started."""
        if claim.calls:
            self.gate.leave(claim.calls)
        if claim.transaction:
            await claim.transaction.commit()

    async def share_slow_call(self, seconds: float) -> None:
        await registry.share_slow_call(self._database, self._handler.name, seconds)

    async def run(
        self, claim: Claim, patience: float, allow_slow: Callable[[int], bool]
    ) -> Attempt:
        """A call that outlasts `patience` is given up, unless `allow_slow(calls returned)`."""
        calls, transaction = claim.calls, claim.transaction
        assert calls
        if transaction is None:
            return await self._listen(calls)
        group = calls.group
        if group.limit > 1:
            transaction.expect_lock_timeouts()
        at_least = least_slice(transaction.round_trip)
        try:
            await calls.run(patience, lambda: allow_slow(calls.handled), at_least)
        except asyncio.CancelledError:
            transaction.abandon()
            raise
        self.gate.leave(calls)
        error = calls.error or await self._commit(transaction, group, calls.handled)
        unanswered = isinstance(error, OSError) and not calls.error
        if error and (unanswered or calls.given_up or not await _roll_back(transaction)):
            if unanswered or transaction.lost:
                error = ConnectionLost()
            transaction.abandon()
            await self._database.end_backend(group.backend)
        in_call = calls.singly and calls.error is not None and calls.handled < len(group.events)
        ending = _ending(error, group)
        return Attempt(
            group,
            ending,
            calls.handled,
            calls.seconds,
            error,
            in_call,
            calls.longest_call,
            at_least,
        )

    async def _commit(
        self, transaction: HandlerTransaction, group: Group, handled: int
    ) -> Exception | None:
        try:
            await transaction.commit(self._cursors.advance(group.moves(handled)))
        except Exception as error:
            return error
        return None

    async def _listen(self, calls: Calls) -> Attempt:
        """One call of a listener that is no part of a turn."""
        assert self.places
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
                    can_wait = bool(self.places and self.places.has_queue)
                    return await self._cursors.move_and_keep(cursor, to, can_wait=can_wait)
                await self._cursors.move(cursor, to)
                return None
            await asyncio.sleep(_RETRY_WRITE)


def listener_attempt(calls: Calls, handled: int, error: BaseException | None) -> Attempt:
    if error is None:
        return Attempt(calls.group, Ending.COMMITTED, handled, calls.seconds)
    ending = Ending.DISCONNECTED if isinstance(error, NoteNotWritten) else Ending.FAILED
    return Attempt(calls.group, ending, handled, calls.seconds, error, in_call=True)


async def _roll_back(transaction: HandlerTransaction) -> bool:
    try:
        await transaction.rollback()
    except Exception:
        return False
    return True


def _ending(error: BaseException | None, group: Group) -> Ending:
    match error:
        case None:
            return Ending.COMMITTED
        case CallHung():
            return Ending.HUNG
        case ConnectionLost() | NoteNotWritten():
            return Ending.DISCONNECTED
    if _is_caused_by(
        error, (asyncpg.TransactionRollbackError, asyncpg.InvalidCachedStatementError)
    ):
        return Ending.DEADLOCKED
    if group.limit > 1 and _is_caused_by(error, (asyncpg.LockNotAvailableError,)):
        return Ending.LOCK_TIMEOUT
    return Ending.FAILED


def _is_caused_by(error: BaseException | None, kinds: tuple[type, ...], depth: int = 8) -> bool:
    """Also looks behind whatever the handler raised on meeting the error."""
    if error is None or not depth:
        return False
    grouped = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    causes = (error.__cause__ or error.__context__, *grouped)
    return isinstance(error, kinds) or any(_is_caused_by(each, kinds, depth - 1) for each in causes)
