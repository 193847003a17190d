"""A handler's attempt at a group: claim it, call, and move the cursors, in one transaction."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import NamedTuple

import asyncpg

from followd.dispatch.attempts import Attempts
from followd.dispatch.calls import CallHung, Calls
from followd.dispatch.ending import Attempt, Ending
from followd.dispatch.group import Group
from followd.dispatch.put_off import Need
from followd.dispatch.shared import Shared
from followd.dispatch.sizing import least_slice, most_connections
from followd.dispatch.suspicion import NoteNotWritten, isolation_for
from followd.handler import BUILTIN_PREFIX, Handler
from followd.postgres.transaction import HandlerPool, HandlerTransaction
from followd.store.claims import Scope
from followd.store.memory import Hold


class ConnectionLost(Exception):
    """Whether the transaction committed is for the next claim to find out."""

    def __init__(self) -> None:
        super().__init__("the connection to Postgres was lost during the call")


class Claim(NamedTuple):
    calls: Calls | None
    transaction: HandlerTransaction
    """Holds the cursors' locks."""
    ask_again: bool
    """Nothing was claimed, but the search stopped before the end of the queue."""
    need: Need | None = None
    """Why the claim was given back."""


class TransactionAttempts(Attempts):
    """Owns one handler's connections."""

    def __init__(self, handler: Handler, shared: Shared) -> None:
        super().__init__(handler, shared)
        shares = handler.shares or handler.name.startswith(BUILTIN_PREFIX)
        self.pool = HandlerPool(shared.database, most_connections(handler), shares=shares)

    def transaction(self) -> AbstractAsyncContextManager[HandlerTransaction]:
        return self.pool.transaction()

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
                yield Claim(None, transaction, ask_again=True, need=need)

    async def give_back(self, claim: Claim) -> None:
        """End a claim whose calls have not started."""
        if claim.calls:
            self.gate.leave(claim.calls)
        await claim.transaction.commit()

    async def run_alone(self, calls: Calls, transaction: HandlerTransaction | None) -> Attempt:
        assert transaction
        claim = Claim(calls, transaction, ask_again=False)
        return await self.run(claim, self._handler.timeout, lambda _: True)

    async def run(
        self, claim: Claim, patience: float, allow_slow: Callable[[int], bool]
    ) -> Attempt:
        """A call that outlasts `patience` is given up, unless `allow_slow(calls returned)`."""
        calls, transaction = claim.calls, claim.transaction
        assert calls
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
            await transaction.commit(self.cursors.advance(group.moves(handled)))
        except Exception as error:
            return error
        return None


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
