"""Calling a handler on one stored Event, in a transaction that never commits.

A trial takes no cursor and is no replica, so the service neither waits for it nor evicts it.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

import asyncpg

from followd.admin.giving_way import giving_way
from followd.admin.opening import open_database
from followd.admin.stored_event import find_event
from followd.errors import FollowdError
from followd.event import Event
from followd.handler import RUNS_HANDLER, Handler
from followd.postgres import search_path
from followd.postgres.database import Database, DatabaseUnavailable
from followd.postgres.lending import Loan
from followd.postgres.transaction import HandlerPool, HandlerTransaction
from followd.settings import Settings
from followd.text import printable

# This frees the locks of a process that is suspended, where the server has no limit of its own.
_LIMIT_IDLING = """
SELECT set_config(name, '30min', true)
FROM pg_settings WHERE name = 'idle_in_transaction_session_timeout' AND setting = '0'
"""
_MARK = "SAVEPOINT followd_try"
_STATEMENTS = ("execute", "executemany", "fetch", "fetchmany", "fetchrow", "fetchval")
_COPIES = ("copy_records_to_table", "copy_to_table")


async def find_wanted(database: Database, handler: Handler, log_id: str, sequence: int) -> Event:
    event = await find_event(database, log_id, sequence)
    if not handler.filter.wants(event):
        option = "types" if handler.source in (None, event.source) else "source"
        raise FollowdError(
            f"{handler.name!r} never gets that Event, a {printable(event.type)!r} from "
            f"{event.source}: its `{option}` is {getattr(handler, option)!r}"
        )
    return event


class Trial:
    """One call. Its transaction stays open afterwards, to be looked at."""

    def __init__(self, handler: Handler, transaction: HandlerTransaction | None) -> None:
        self._handler = handler
        self._transaction = transaction

    @property
    def tx(self) -> asyncpg.Connection | None:
        return self._transaction.connection if self._transaction else None

    async def call(self, event: Event) -> BaseException | None:
        """Returns what the call raised, or why Postgres would have refused the commit."""
        given = [event] if self._handler.kind == "batch_handler" else event
        try:
            if self._transaction is None:
                await self._handler.function(given)
            else:
                tx = self._transaction.connection
                await self._handler.function(given, tx)
                await _rehearse_commit(self._transaction)
        except BaseException as error:
            task = asyncio.current_task()
            if isinstance(error, KeyboardInterrupt) or (task and task.cancelling()):
                raise
            return error
        return None

    async def keep_progress(self) -> None:
        """From now on, make a savepoint after each statement, for `recover` to return to."""
        if not (transaction := self._transaction):
            return

        def marking(name: str) -> Callable[..., Any]:
            async def run(tx: Loan, /, *args: object, **kwargs: object) -> Any:
                result = await getattr(Loan, name)(tx, *args, **kwargs)
                await transaction.script(_MARK)
                return result

            return run

        methods = {name: marking(name) for name in (*_STATEMENTS, *_COPIES)}
        transaction.connection.__class__ = type("Loan", (Loan,), {"__slots__": (), **methods})
        await transaction.script(_MARK)

    async def recover(self) -> None:
        """If a statement has aborted the transaction, undo just that statement."""
        if not self._transaction or self._transaction.lost:
            return
        with suppress(asyncpg.InterfaceError, asyncpg.PostgresError, OSError):
            try:
                await self._transaction.script("SELECT")
            except asyncpg.InFailedSQLTransactionError:
                await self._transaction.script(f"ROLLBACK TO {_MARK}")


@asynccontextmanager
async def open_trial(
    settings: Settings, handler: Handler, on_giving_way: Callable[[], None]
) -> AsyncIterator[Trial]:
    """`on_giving_way` is called, in another thread, if the transaction is ended early."""
    if handler.kind == "listener":
        yield Trial(handler, None)
        return
    connect = partial(open_database, settings, f"followd-try-{secrets.token_hex(6)}", size=1)
    async with AsyncExitStack() as stack:
        database = await connect()
        stack.push_async_callback(database.close)
        if handler.name != RUNS_HANDLER:
            await search_path.refuse_hiding(database.fetch, database.schema)
        pool = HandlerPool(database, 1)
        stack.callback(pool.close)
        transaction = await stack.enter_async_context(pool.transaction())
        backend = await transaction.value("SELECT pg_backend_pid()")
        stack.push_async_callback(_end, transaction, database, backend)
        await transaction.fetch(_LIMIT_IDLING)
        stack.enter_context(giving_way(connect, backend, handler.timeout, on_giving_way))
        yield Trial(handler, transaction)


async def _rehearse_commit(transaction: HandlerTransaction) -> None:
    """Take every step of a commit, with a statement that always fails just before the COMMIT."""
    with suppress(asyncpg.InvalidTransactionTerminationError):
        await transaction.commit("SELECT @fn.refuse_commit()")


async def _end(transaction: HandlerTransaction, database: Database, backend: int) -> None:
    try:
        await transaction.rollback()
    except Exception:
        # A query may still be running, and would keep its locks if we only hung up.
        transaction.abandon()
        with suppress(DatabaseUnavailable):
            await database.end_backend(backend)
