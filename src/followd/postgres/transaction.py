"""The transaction that a handler writes in, and cannot end."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import asyncpg

from followd.postgres import search_path
from followd.postgres.asyncpg_internals import (
    HandlerConnection,
    Loan,
    TransactionEnded,
    declare_arrays,
)
from followd.postgres.budget import Use
from followd.postgres.codecs import set_codecs
from followd.postgres.database import QUERY_TIMEOUT, Database, Queries
from followd.postgres.lending import take_back
from followd.postgres.unavailable import TRANSIENT

# COMMIT runs a held SQL cursor's query, and this one raises. Only `commit` closes it first.
_GUARD = "DECLARE followd_guard NO SCROLL CURSOR WITH HOLD FOR SELECT @fn.refuse_commit()"
# followd never sends a handler's ROLLBACK. Should one get through, this stops any later write.
_READ_ONLY_OUTSIDE = "SET default_transaction_read_only = on"
# Each commit resets settings and roles. DISCARD ALL would also drop asyncpg's prepared statements,
# so the last statement only looks for any that a handler has named.
_CLEAR_SESSION = """
BEGIN READ WRITE; RESET SESSION AUTHORIZATION; CLOSE ALL; UNLISTEN *; DISCARD TEMP;
DISCARD SEQUENCES; SELECT pg_catalog.pg_advisory_unlock_all(); COMMIT;
SELECT FROM pg_catalog.pg_prepared_statements WHERE NOT starts_with(name, '__asyncpg_')
"""


class HandlerTransaction(Queries):
    """Owns one open transaction of a handler. It rolls back unless `commit` is called."""

    def __init__(self, connection: Any, database: Database) -> None:
        super().__init__(connection, database.schema, QUERY_TIMEOUT)
        self._raw: HandlerConnection = connection
        self._database = database
        self.connection = Loan(self._raw)
        """For user code, whose SQL it checks. `fetch` and `script` bypass those checks."""
        self.round_trip = 0.0
        """How many seconds BEGIN took, with any wait for the network, a CPU or the event loop."""

    async def begin(self) -> None:
        sent = time.monotonic()
        await self.script(f"{self._database.begin}; {_GUARD}")
        self.round_trip = time.monotonic() - sent
        self._raw.note_begin()

    def expect_lock_timeouts(self) -> None:
        """From now on a lock timeout spoils the transaction, even if the handler catches it."""
        self._raw.gives_way = True

    async def commit(self, last_statement: str = "") -> None:
        """Commit in one round trip, with `last_statement` run under followd's own settings.

        Each step fails in a transaction that the handler has aborted or replaced, where a bare
        COMMIT would roll back in silence.
        """
        async with asyncio.timeout(QUERY_TIMEOUT):
            await self._raw.require_committable()
        self._raw.note_end(failed=False)
        session = "CLOSE ALL; RESET SESSION AUTHORIZATION;" if self._raw.has_settings else ""
        temporaries = "DISCARD TEMP;" if self._raw.has_temporaries else ""
        sealed = "" if self._database.pooled else _READ_ONLY_OUTSIDE
        try:
            await self.script(
                "CLOSE followd_guard; SET CONSTRAINTS ALL IMMEDIATE;"
                f" {session} {temporaries}"
                f" RESET ROLE; RESET ALL; {sealed}; {last_statement}; COMMIT"
            )
        except asyncpg.InvalidCursorNameError:
            raise TransactionEnded from None

    async def rollback(self) -> None:
        # A task of the handler's that is between two round trips would go on after the ROLLBACK.
        self._raw.require_idle()
        self._raw.note_end(failed=True)
        if self._raw.is_in_transaction():
            await self.script("ROLLBACK")

    @property
    def lost(self) -> bool:
        return bool(self._raw.is_closed())

    def abandon(self) -> None:
        """Drop the connection, whatever the handler is doing with it."""
        self._raw.terminate()


class _SharedConnection(HandlerConnection):
    is_personal = False
    """A handler has given it a codec or a callback, so it can serve no other."""


def _making_personal(name: str) -> Callable[..., Any]:
    def method(connection: _SharedConnection, /, *args: object, **kwargs: object) -> Any:
        connection.is_personal = True
        return getattr(HandlerConnection, name)(connection, *args, **kwargs)

    return method


for _name in dir(asyncpg.Connection):
    if _name.startswith("add_") or (_name.endswith("_type_codec") and _name[0] != "_"):
        setattr(_SharedConnection, _name, _making_personal(_name))


class HandlerPool:
    """Owns one handler's connections. An idle one passes to another handler only once cleared."""

    def __init__(self, database: Database, size: int, *, shares: bool = False) -> None:
        self._database = database
        self.distance = math.inf
        """The seconds of the quickest round trip so far, which load cannot have lengthened."""
        use = Use.SHARING if shares else Use.ON_TOP
        self._pool = database.create_pool(use, size, self._prepare, _SharedConnection, self._adopt)

    def close(self) -> None:
        self._database.close_pool(self._pool)

    @property
    def shared_among(self) -> int | None:
        """How many connections it shares with other handlers, unless it has its own."""
        budget = self._database.pools.budget
        return budget.for_handlers if budget.shares(self._pool) else None

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[HandlerTransaction]:
        async with self._database.acquire(self._pool) as connection:
            transaction = HandlerTransaction(connection, self._database)
            await transaction.begin()
            self.distance = min(self.distance, transaction.round_trip)
            try:
                yield transaction
            finally:
                take_back(transaction.connection)

    async def _prepare(self, connection: Any) -> None:
        schema = self._database.schema
        await set_codecs(connection)
        declare_arrays(connection)
        connection.is_personal = False
        if await search_path.is_on_path(Queries(connection, schema, QUERY_TIMEOUT).fetch, schema):
            connection.schema_on_path = schema
        # Behind a pooler the session is not ours to set, so this only measures the distance.
        sent, sql = time.monotonic(), "SELECT" if self._database.pooled else _READ_ONLY_OUTSIDE
        await connection.execute(sql, timeout=QUERY_TIMEOUT)
        self.distance = min(self.distance, time.monotonic() - sent)

    async def _adopt(self, connection: Any) -> bool:
        if connection.is_personal or connection.is_closed():
            return False
        if self._database.pooled:  # The session is the pooler's.
            return True
        try:
            status = await connection.execute(_CLEAR_SESSION, timeout=QUERY_TIMEOUT)
        except (*TRANSIENT, asyncpg.PostgresError):
            return False
        return bool(status == "SELECT 0")
