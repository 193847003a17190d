"""Recording a listener's calls, many logs to a write. See `record_calls` in `cursors.sql`."""

import asyncio
import time
from collections import deque
from typing import TYPE_CHECKING, NamedTuple

from followd.handler import Handler
from followd.postgres.database import Database
from followd.store.claims import deployment, hold_for

if TYPE_CHECKING:
    from followd.store.cursors import Cursor

_MOVES_A_WRITE = 128
_WRITES_AT_ONCE = 2
_GATHER = 0.01
_RETRY_LOCKED = (0.002, 0.25)
"""The first and the longest wait for a cursor that is locked, as by a replay or an erase."""


class _Answer(NamedTuple):
    kept: set[int]
    locked: set[int]
    sent_at: float


class _Move(NamedTuple):
    cursor: "Cursor"
    to: int
    keep: bool
    can_wait: bool
    answer: asyncio.Future[_Answer]


class CallRecords:
    """Owns the moves that wait for a write. Most simply gather while another write is under way."""

    def __init__(self, database: Database, handler: Handler) -> None:
        self._db = database
        self._handler = handler
        self._waiting: deque[_Move] = deque()
        self._writers: set[asyncio.Task[None]] = set()

    async def write(
        self, cursor: "Cursor", to: int, *, keep: bool, can_wait: bool = False
    ) -> float | None:
        """Move a held cursor, unless it has changed, and let its log go unless `keep`.

        Returns when the write was sent, if the log is still held and its next call may be made.
        `can_wait` says that the listener has other calls to make meanwhile.
        """
        pause, longest = _RETRY_LOCKED
        while True:
            future = asyncio.get_running_loop().create_future()
            self._waiting.append(_Move(cursor, to, keep, can_wait, future))
            writers = len(self._writers)
            if writers < _WRITES_AT_ONCE and len(self._waiting) > writers * _MOVES_A_WRITE // 2:
                self._writers.add(asyncio.create_task(self._write_all()))
            answer: _Answer = await future
            if cursor.log not in answer.locked:
                return answer.sent_at if cursor.log in answer.kept else None
            await asyncio.sleep(pause)
            pause = min(2 * pause, longest)

    async def _write_all(self) -> None:
        try:
            while moves := await self._next_moves():
                try:
                    outcome: _Answer | Exception = await self._send(moves)
                except Exception as error:
                    outcome = error
                for future in (move.answer for move in moves if not move.answer.done()):
                    if isinstance(outcome, Exception):
                        future.set_exception(outcome)
                    else:
                        future.set_result(outcome)
        finally:
            # At once, and not in a callback: a move that comes next must start a writer.
            self._writers.discard(asyncio.current_task())

    async def _next_moves(self) -> list[_Move]:
        """The first that wait, up to one from another epoch or generation."""
        # A write of a few moves costs nearly as much as one of many.
        if 0 < len(self._waiting) < _MOVES_A_WRITE // 2 and self._waiting[-1].can_wait:
            await asyncio.sleep(_GATHER)
        moves: list[_Move] = []
        while self._waiting and len(moves) < _MOVES_A_WRITE:
            if moves and self._waiting[0].cursor[:2] != moves[0].cursor[:2]:
                break
            if not (move := self._waiting.popleft()).answer.cancelled():
                moves.append(move)
        return moves

    async def _send(self, moves: list[_Move]) -> _Answer:
        sent_at = time.monotonic()
        ((kept, locked),) = await self._db.fetch(
            "SELECT kept, locked FROM @fn.record_calls("
            "$1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)",
            self._db.tag,
            *deployment(self._handler),
            hold_for(self._handler),
            moves[0].cursor.epoch,
            moves[0].cursor.generation,
            [move.cursor.log for move in moves],
            [move.cursor.position for move in moves],
            [move.to for move in moves],
            [move.keep for move in moves],
        )
        return _Answer(set(kept or ()), set(locked or ()), sent_at)
