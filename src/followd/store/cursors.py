"""Writing to a handler's cursors: moves, skips and failures."""

import asyncio
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

import msgspec

from followd.event_filter import EventFilter
from followd.handler import Handler
from followd.postgres.database import Database, Queries
from followd.store.call_records import CallRecords


class Cursor(NamedTuple):
    """A cursor as a claim saw it. A write to it takes effect only if it is still so."""

    epoch: str
    generation: int
    log: int
    position: int


class Wait(NamedTuple):
    """Why a log's next Event is not handled yet. `park` in waits.sql explains the fields."""

    until: datetime
    awaits: Literal["source", "clock", "silence", "return"]


class Cursors:
    """The cursors of one handler."""

    def __init__(self, database: Database, handler: Handler) -> None:
        self._db = database
        self._handler = handler
        self._holder = database.tag if handler.kind == "listener" else None
        """A listener's claim outlasts its transaction, as this replica's name on the cursor."""
        # These writes wait while a replay or an erase has the cursor, and ingest shares their pool.
        self._turn = asyncio.Semaphore(2)
        self._records = CallRecords(database, handler)

    def advance(self, moves: Sequence[tuple[Cursor, int]]) -> str:
        """The statement that moves each cursor to its new position, or raises.

        It has no parameters, so that it can travel in one message with COMMIT.
        """
        if not moves:
            return ""
        columns = zip(*((cursor.log, cursor.position, to) for cursor, to in moves), strict=True)
        arrays = ", ".join(f"'{{{','.join(map(str, column))}}}'" for column in columns)
        name = "".join(f"\\+{ord(character):06x}" for character in self._handler.name)
        return f"SELECT @fn.advance(U&'{name}', {moves[0][0].generation}, {arrays})"

    async def move(self, cursor: Cursor, to: int) -> None:
        """Record a listener's call and let the log go, unless its cursor has changed."""
        await self._records.write(cursor, to, keep=False)

    async def move_and_keep(self, cursor: Cursor, to: int, *, can_wait: bool) -> float | None:
        """As `move`, but keep the log if its next call may be made. If so, returns as of when."""
        return await self._records.write(cursor, to, keep=True, can_wait=can_wait)

    async def leave(self, stops: Sequence[tuple[Cursor, EventFilter]]) -> None:
        """Hand each log to the replicas whose filter alone wants its next Event, and wake them."""
        first = stops[0][0]
        await self._write(
            """
            WITH locked AS MATERIALIZED (
                SELECT log, filter, @fn.reclaim($1, $2, $3, log, position, NULL, false) AS handler
                FROM unnest($4::bigint[], $5::bigint[], $6::jsonb[]) stop (log, position, filter)),
            marked AS (
                UPDATE @schema.cursors c SET left_for = locked.filter, holder = nullif(holder, $7)
                FROM locked WHERE c.log = locked.log AND c.handler = locked.handler)
            SELECT @fn.notify('@schema.work', $7 || ' ' || key)
            FROM @schema.handlers WHERE name = $1
            """,
            self._handler.name,
            first.epoch,
            first.generation,
            [cursor.log for cursor, _ in stops],
            [cursor.position for cursor, _ in stops],
            [msgspec.json.encode(other).decode() for _, other in stops],
            self._db.tag,
        )

    async def park(self, waits: Sequence[tuple[Cursor, Wait]]) -> None:
        """Take these logs out of the queue until their waits are over."""
        first = waits[0][0]
        await self._write(
            "SELECT @fn.park($1, $2, $3, $4, $5, $6, $7, $8, $9)",
            self._handler.name,
            first.epoch,
            first.generation,
            self._db.tag,
            msgspec.json.encode(self._handler.timing).decode(),
            [cursor.log for cursor, _ in waits],
            [cursor.position for cursor, _ in waits],
            [wait.until for _, wait in waits],
            [wait.awaits for _, wait in waits],
        )

    async def skip(self, cursor: Cursor, sequence: int, reason: str) -> bool:
        name = self._handler.name
        async with self._turn:
            return await skip(self._db, name, cursor, sequence, reason, self._waits, self._holder)

    async def fail(
        self,
        cursor: Cursor,
        sequence: int,
        error: str,
        wait: float,
        *,
        slow: bool,
        traceback: str | None = None,
    ) -> bool:
        """Record a failure and set the log back. Returns whether the cursor was still there."""
        return bool(
            await self._write(
                """
                WITH failed AS (
                    UPDATE @schema.cursors SET
                        attempts = attempts + 1, slow = $11, holder = NULL, failed_sequence = $8,
                        error = $9, failing_since = coalesce(failing_since, now()),
                        retry_at = now() + $10, traceback = $12
                    WHERE log = $4 AND handler = (SELECT @fn.reclaim($1, $2, $3, $4, $5, $6, $7))
                    RETURNING handler, retry_at)
                SELECT true, @fn.requeue(handler, $4, $5, retry_at) FROM failed
                """,
                self._handler.name,
                *cursor,
                self._holder,
                self._waits,
                sequence,
                error,
                timedelta(seconds=wait),
                slow,
                traceback,
            )
        )

    async def mark_slow(self, cursor: Cursor) -> None:
        await self._write(
            """
            UPDATE @schema.cursors SET slow = true WHERE log = $2 AND handler = (
                SELECT handler FROM @schema.cursors
                WHERE log = $2 AND handler = (SELECT key FROM @schema.handlers WHERE name = $1)
                  AND @fn.epoch() = $3
                FOR UPDATE SKIP LOCKED)
            """,
            self._handler.name,
            cursor.log,
            cursor.epoch,
        )

    async def _write(self, sql: str, *args: object) -> object:
        async with self._turn:
            return await self._db.value(sql, *args)

    @property
    def _waits(self) -> bool:
        # A lock on a handler's cursor means that another attempt is under way, and will tell.
        # A listener's log is still ours.
        return self._handler.kind == "listener"


async def skip(
    queries: Database | Queries,
    name: str,
    cursor: Cursor,
    sequence: int,
    reason: str,
    wait: bool,
    holder: str | None = None,
) -> bool:
    """Pass over one Event, on record. Returns whether the cursor was still there."""
    return bool(
        await queries.value(
            """
            WITH recorded AS (
                INSERT INTO @schema.omissions (log, kind, handler, after, upto, reason)
                SELECT $4, 'skip', $1, $8::bigint - 1, $8, $9
                WHERE @fn.reclaim($1, $2, $3, $4, $5, $6, $7) IS NOT NULL
                RETURNING upto)
            SELECT true, @fn.advance($1, $3, ARRAY[$4::bigint], ARRAY[$5::bigint], ARRAY[upto])
            FROM recorded
            """,
            name,
            *cursor,
            holder,
            wait,
            sequence,
            reason,
        )
    )
