"""Every use of asyncpg's private parts. Check this file when asyncpg is upgraded.

Most of it serves `HandlerConnection`, which checks a handler's SQL, and `Loan`, the handler's `tx`.
A cached statement keeps the parameter types that it was parsed with, so after an ALTER Postgres
would cast values through the old types. Each statement is therefore parsed once in each
transaction, and the cached one serves only if the two agree. The parse locks the statement's tables
until the transaction ends. Functions and types have no such lock, and are compared before COMMIT.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import asyncpg

from followd.errors import FollowdError
from followd.postgres import search_path
from followd.postgres.definitions import Catalog, Definitions, Uses, changeable
from followd.postgres.sql_text import Analysis, analyse, unqualified_tables

_Base: Any = asyncpg.Connection
_Statement: Any = asyncpg.prepared_stmt.PreparedStatement
_Proxy: Any = asyncpg.connection._ConnectionProxy
_MOST_UNNAMED = 200


def _is_asyncpgs(method: object) -> bool:
    """False once a tracer, such as Sentry's or OpenTelemetry's, has wrapped the method."""
    return type(method) is FunctionType and method.__globals__ is vars(asyncpg.connection)


class TransactionEnded(asyncpg.InterfaceError, ValueError):
    """Also a `ValueError`, so that `outages` does not mistake it for a lost connection."""

    def __init__(self) -> None:
        super().__init__(
            "the handler ended followd's transaction; "
            "use `async with tx.transaction()` for a savepoint instead of COMMIT or ROLLBACK"
        )


class HandlerConnection(_Base):  # type: ignore[misc]
    """Owns what a handler has done to its transaction. Only SQL sent via a `Loan` is checked."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.schema_on_path: str | None = None
        """followd's schema, if unqualified names can reach it."""
        self.operations = 0
        """How many of a loan's methods are running."""
        self.fault: Exception | None = None
        """Why the transaction must not commit, even if the handler has swallowed the error."""
        self.has_settings = self.has_temporaries = False
        self.gives_way = False
        """The claim may have set a short `lock_timeout` for this transaction."""
        self.rollbacks = 0
        """Counts the rollbacks to a savepoint."""
        self._catalog = Catalog(self._look_up)
        self._parsed: set[object] = set()
        self._unnamed: dict[object, Any] = {}
        """Behind a pooler, what each of `_parsed` takes and returns. Its SQL goes with each run."""
        self._relied_on: dict[Uses, Definitions] = {}
        self._redefined = self._is_traced = False

    def note_begin(self) -> None:
        self.fault = None
        self._is_traced = not (_is_asyncpgs(_Base.execute) and _is_asyncpgs(_Base._execute))
        self.has_settings = self.has_temporaries = self.gives_way = self._redefined = False
        self._parsed.clear()
        self._unnamed.clear()
        self._relied_on.clear()
        # asyncpg makes savepoints and SQL cursors only inside a transaction that it knows of.
        self._top_xact: object = self.transaction()

    def note_end(self, *, failed: bool) -> None:
        self._top_xact = None
        if failed:
            self._catalog.forget_names()  # A function that was missing may be there next time.

    def note_error(self, error: asyncpg.PostgresError) -> None:
        # The timeout is followd's, so a handler that swallowed it would lose its effect.
        # NOWAIT raises the same error from another function, and is the handler's own affair.
        if isinstance(error, asyncpg.InvalidCachedStatementError) or (
            isinstance(error, asyncpg.LockNotAvailableError)
            and self.gives_way
            and error.as_dict()["server_source_function"] == "ProcessInterrupts"
        ):
            self.fault = error

    def checked_statement(self, query: str) -> Any:
        """The prepared statement, if this transaction has checked it and nobody traces it."""
        if (query, None) not in self._parsed or self._is_traced or self._query_loggers:
            return None
        if self.fault or not self._protocol.is_in_transaction() or self.is_closed():
            return None
        if not self._stmt_cache_enabled:
            return self._described(query, None)
        return self._stmt_cache.get((query, self._protocol.get_record_class(), False))

    def _described(self, query: str, record_class: Any) -> Any:
        """Saves a pooled statement's round trip to be described, unless a setting may change it."""
        return None if self.has_settings else self._unnamed.get((query, record_class))

    def require_idle(self) -> None:
        if self.operations:
            raise asyncpg.InterfaceError(
                "another operation is in progress on `tx`; await every query before returning"
            )

    async def require_committable(self) -> None:
        self.require_idle()
        if self.fault:
            raise self.fault
        await self._confirm_definitions()

    async def _confirm_definitions(self) -> None:
        for uses, definitions in self._relied_on.items():
            if await self._catalog.read(uses) != definitions:
                raise asyncpg.InvalidCachedStatementError(
                    "a function or type changed while the transaction was using it"
                )
        self._relied_on.clear()

    def _check_open(self) -> None:
        _Base._check_open(self)
        if self._top_xact is not None and not self._protocol.is_in_transaction():
            raise TransactionEnded

    def execute(self, query: str, *args: object, timeout: float | None = None) -> Any:
        # Neither this nor `_get_statement` is a coroutine, since each would slow every query.
        if self.operations and not args:
            return self._execute_script(query, timeout)
        return _Base.execute(self, query, *args, timeout=timeout)

    async def _execute_script(self, query: str, timeout: float | None) -> Any:
        await self._admit_script(query)
        return await super().execute(query, timeout=timeout)

    async def _copy_in(self, query: str, *args: object) -> Any:
        await self._admit_script(query)
        return await super()._copy_in(query, *args)

    async def _copy_out(self, query: str, *args: object) -> Any:
        await self._admit_script(query)
        return await super()._copy_out(query, *args)

    async def _admit_script(self, query: str) -> None:
        """SQL with no parameters is parsed as it runs, so it cannot be stale."""
        self._check_open()
        analysis = analyse(query)
        await self._admit(analysis)
        if not analysis.calls or analysis.rolls_back or self.has_settings:
            return
        functions = await self._catalog.functions_among(analysis.calls)
        if functions and functions not in self._parsed:
            self._parsed.add(functions)
            self.has_settings = (await self._catalog.read(Uses(functions))).sets

    async def _admit(self, analysis: Analysis) -> None:
        if analysis.ends_transaction:
            self.fault = TransactionEnded()
            raise self.fault
        if self.schema_on_path:
            await self._refuse_own_tables(self.schema_on_path, analysis.code)
        if analysis.rolls_back:
            self.rollbacks += 1
            self._parsed.clear()
            if self._redefined or analysis.redefines:
                self._relied_on.clear()
        elif analysis.redefines:
            # From here on, a changed definition may be the handler's own doing.
            await self._confirm_definitions()
            self._parsed.clear()
        self._redefined |= analysis.redefines
        self.has_settings |= analysis.sets
        self.has_temporaries |= analysis.temporary

    async def _refuse_own_tables(self, schema: str, code: str) -> None:
        own = search_path.own_tables()
        if any(name in code for name in own) and (names := unqualified_tables(code) & own):
            try:
                await search_path.refuse_reaching(self._look_up, schema, names)
            except FollowdError as error:
                self.fault = error
                raise

    def _get_statement(self, query: str, timeout: float | None, **options: Any) -> Any:
        is_parsed = (query, options.get("record_class")) in self._parsed
        # `ignore_custom_codec` marks a look-up in the catalog, which is not the handler's SQL.
        if not self.operations or options.get("ignore_custom_codec"):
            return _Base._get_statement(self, query, timeout, **options)
        if not is_parsed:
            return self._get_fresh_statement(query, timeout, **options)
        if self._stmt_cache_enabled or options.get("named"):
            return _Base._get_statement(self, query, timeout, **options)
        return self._get_unnamed_statement(query, timeout, **options)

    async def _get_unnamed_statement(
        self, query: str, timeout: float | None, **options: Any
    ) -> Any:
        described = self._described(query, options.get("record_class"))
        return described or await super()._get_statement(query, timeout, **options)

    async def _get_fresh_statement(self, query: str, timeout: float | None, **options: Any) -> Any:
        parsed = await self._parse_afresh(query, timeout, options.get("record_class"))
        if not (self._stmt_cache_enabled or options.get("named")):
            if len(self._unnamed) >= _MOST_UNNAMED:
                self._unnamed.clear()
            self._unnamed[query, options.get("record_class")] = parsed
            return parsed
        return await super()._get_statement(query, timeout, **options)

    async def _parse_afresh(self, query: str, timeout: float | None, record_class: Any) -> Any:
        analysis = analyse(query)
        self._unnamed.pop((query, record_class), None)
        await self._admit(analysis)
        while True:
            parsed = await super()._get_statement(
                query, timeout, use_cache=False, record_class=record_class
            )
            parameters, columns = parsed._get_parameters(), parsed._get_attributes()
            types = changeable([*parameters, *(column.type for column in columns)])
            functions = await self._catalog.functions_among(analysis.calls)
            if not (functions or types) or await self._rely_on(Uses(functions, types)):
                break
        cached = self._stmt_cache.get((query, parsed.record_class, False))
        if cached and (cached._get_parameters(), cached._get_attributes()) != (parameters, columns):
            self._drop_local_statement_cache()
        if analysis.redefines:
            self._relied_on.clear()
        elif not analysis.rolls_back:
            self._parsed.add((query, record_class))
        return parsed

    async def _rely_on(self, uses: Uses) -> bool:
        """Note definitions to check at COMMIT. False if they may be newer than the parse."""
        if uses in self._relied_on:
            return True
        definitions = await self._catalog.read(uses)
        if self._catalog.is_as_last_seen(uses, definitions):
            self._relied_on[uses] = definitions
            self.has_settings |= definitions.sets
            return True
        if uses.types:
            self._drop_local_type_cache()
            self._drop_local_statement_cache()
        return False

    async def _look_up(self, query: str, *args: object) -> Sequence[Any]:
        """Unlike `fetch`, this can run while asyncpg is preparing another statement."""
        statement = await super()._get_statement(query, None, ignore_custom_codec=True)
        rows: Sequence[Any] = await self._protocol.bind_execute(statement, args, "", 0, False, None)
        return rows


class Loan(_Proxy):  # type: ignore[misc]
    """The `tx` of one call. It passes for an asyncpg connection until the call ends."""

    __slots__ = ("_ended", "_lent")

    def __init__(self, connection: HandlerConnection) -> None:
        self._lent = connection
        self._ended = False

    @property
    def _con(self) -> HandlerConnection:
        if self._ended:
            raise asyncpg.InterfaceError("`tx` was used after the call that it was given to")
        return self._lent

    def __getattr__(self, name: str) -> Any:
        return getattr(self._con, name)

    # With the loan for `self`, the savepoints, SQL cursors and statements made end with the loan.
    transaction = _Base.transaction
    cursor = _Base.cursor
    _prepare = _Base._prepare

    async def execute(self, query: str, *args: object, timeout: float | None = None) -> Any:
        """Most handlers repeat one statement, and asyncpg's layers cost as much as sending it."""
        connection = self._con
        if not (args and (statement := connection.checked_statement(query))):
            return await _execute(self, query, *args, timeout=timeout)
        connection.operations += 1
        try:
            with connection._stmt_exclusive_section:
                reply = await connection._protocol.bind_execute(
                    statement, args, "", 0, True, timeout
                )
        except asyncpg.OutdatedSchemaCacheError:
            await connection.reload_schema_state()
            raise
        except asyncpg.PostgresError as error:
            if isinstance(error, asyncpg.InvalidCachedStatementError):
                connection._drop_local_statement_cache()
            connection.note_error(error)
            raise
        finally:
            connection.operations -= 1
        return reply[1].decode()

    async def prepare(self, query: str, **options: Any) -> Any:
        prepared = await _Base.prepare(self, query, **options)
        return _Prepared(self, query, prepared._state)

    def _maybe_gc_stmt(self, statement: object) -> None:
        self._lent._maybe_gc_stmt(statement)

    async def _get_statement(self, query: str, timeout: float | None, **options: Any) -> Any:
        # An SQL cursor asks for a named statement, and would not evict a stale one from the cache.
        if options.get("named"):
            options["use_cache"] = False
        return await _get_statement(self, query, timeout, **options)


class _Prepared(_Statement):  # type: ignore[misc]
    """A statement that is parsed again once a rollback may have released its tables' locks."""

    def __init__(self, loan: Loan, query: str, state: Any) -> None:
        super().__init__(loan, query, state)
        self._state: Any = state
        self._rollbacks = loan.rollbacks

    async def _PreparedStatement__do_execute(self, executor: object) -> Any:  # noqa: N802
        loan = self._connection
        if self._rollbacks != loan.rollbacks:
            # Swapping states leaves the old one for the other object to release.
            fresh = await _Base.prepare(loan, self._query, record_class=self._state.record_class)
            self._state, fresh._state = fresh._state, self._state
            self._rollbacks = loan.rollbacks
        return await super()._PreparedStatement__do_execute(executor)

    def cursor(self, *args: object, **options: Any) -> Any:
        loan, record_class = self._connection, self._state.record_class
        if self._rollbacks != loan.rollbacks:
            return loan.cursor(self._query, *args, record_class=record_class, **options)
        return super().cursor(*args, **options)


def _operation(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(_Base, name))
    async def operate(loan: Loan, /, *args: object, **kwargs: object) -> Any:
        # The loan is checked when the coroutine starts, since a task may start after its call.
        connection = loan._con
        if connection.fault:
            raise connection.fault
        connection.operations += 1
        try:
            return await getattr(connection, name)(*args, **kwargs)
        except asyncpg.PostgresError as error:
            connection.note_error(error)
            raise
        finally:
            connection.operations -= 1

    return operate


_execute, _get_statement = _operation("execute"), _operation("_get_statement")
for _name, _ in inspect.getmembers(_Base, inspect.iscoroutinefunction):
    if (_name == "_execute" or not _name.startswith("_")) and _name not in vars(Loan):
        setattr(Loan, _name, _operation(_name))


async def describe(tx: Any, query: str, *, cached: bool) -> Any:
    """Prepare an unnamed statement, so that nothing is left on a pooler's backend."""
    return await tx._prepare(query, name=False, use_cache=cached)


async def fetch_with_status(tx: Any, query: str, args: Sequence[object]) -> tuple[list[Any], str]:
    rows, status, _ = await tx._execute(query, args, 0, None, return_status=True)
    return rows, status and status.decode()


def declare_arrays(connection: Any) -> None:
    """Describe the claim's array types, whose look-up costs more than the connection itself."""
    arrays = (
        ("bool", 16, 1000),
        ("int8", 20, 1016),
        ("jsonb", 3802, 3807),
        ("timestamptz", 1184, 1185),
    )
    common = dict.fromkeys(("range_subtype", "attrtypoids", "basetype")) | {"elemdelim": ","}
    connection._protocol.get_settings().register_data_types(
        [
            {"oid": oid, "ns": "pg_catalog", "name": f"_{name}", "elemtype": element, **common}
            for name, element, oid in arrays
        ]
    )


def unwrapped(proxy: Any) -> Any:
    """The connection behind a pool's proxy or a `Loan`."""
    return proxy._con


def transport_of(connection: Any) -> Any:
    return connection._transport


@functools.cache
def for_pooler(connection_class: type[Any]) -> type[Any]:
    class Pooled(connection_class):  # type: ignore[misc]
        __slots__ = ()

        async def _introspect_types(self, oids: object, timeout: float | None) -> Any:
            # asyncpg turns the session's JIT off, looks types up, and turns it on again. Outside
            # a transaction these reach three backends: the look-up is slow, and one stays off.
            if self.is_in_transaction():
                return await super()._introspect_types(oids, timeout)
            await self.execute("BEGIN", timeout=timeout)
            types = await super()._introspect_types(oids, timeout)
            await self.execute("COMMIT", timeout=timeout)
            return types

    return Pooled
