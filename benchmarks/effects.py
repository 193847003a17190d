"""The work that every follower does for an Event: insert one row, or note one call."""

import asyncio
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Protocol, Self

import asyncpg
import msgspec

HANDLERS_VARIABLE = "BENCH_HANDLERS"
CALLS_VARIABLE = "BENCH_CALLS"
STARTED_FILE = Path("started")
"""In followd's working folder: the time at which its lifespan began."""


class Event(Protocol):
    log_id: str
    sequence: int
    type: str
    installation: str
    data: Any


@dataclass(frozen=True)
class Handler:
    name: str = "rows"
    batch: bool = False
    wait: float = 0.0
    """Seconds spent on each Event, as if on a slow network call."""
    concurrency: int | None = None
    names_installation: bool = False
    """Whether `write_one` also writes the Event's installation."""
    after: str | None = None
    types: str | None = None
    delay: float | None = None
    replayable: bool = False
    style: Literal["plain", "data", "sqlalchemy", "broken"] = "plain"
    """How a handler of single Events writes its row."""

    @property
    def table(self) -> str:
        return f"public.effects_{self.name}"

    @property
    def create_table(self) -> str:
        return f"""
            CREATE TABLE IF NOT EXISTS {self.table} (
                position bigint GENERATED ALWAYS AS IDENTITY,
                log_id text NOT NULL,
                sequence bigint NOT NULL,
                type text NOT NULL
                {", installation text NOT NULL" if self.names_installation else ""}
            )"""

    @cached_property
    def _insert(self) -> str:
        if self.names_installation:
            columns = "log_id, sequence, type, installation"
            return f"INSERT INTO {self.table} ({columns}) VALUES ($1, $2, $3, $4)"
        return f"INSERT INTO {self.table} (log_id, sequence, type) VALUES ($1, $2, $3)"

    async def write_one(self, event: Event, tx: asyncpg.Connection) -> None:
        if self.wait:
            await asyncio.sleep(self.wait)
        if self.names_installation:
            row = event.log_id, event.sequence, event.type, event.installation
            await tx.execute(self._insert, *row)
        else:
            await tx.execute(self._insert, event.log_id, event.sequence, event.type)

    async def write_after_reading(self, event: Event, tx: asyncpg.Connection) -> None:
        if event.data["text"]:
            await self.write_one(event, tx)

    async def fail(self, event: Event, tx: asyncpg.Connection) -> None:
        await self.write_one(event, tx)
        raise KeyError("price")

    async def undo(self, tx: asyncpg.Connection, scope: Any) -> None:
        await tx.execute(
            f"""
            DELETE FROM {self.table} e USING unnest($1::text[], $2::bigint[]) scope (log_id, after)
            WHERE e.log_id = scope.log_id AND e.sequence > scope.after""",
            list(scope.after),
            list(scope.after.values()),
        )

    async def write_each(self, events: Sequence[Event], tx: asyncpg.Connection) -> None:
        for event in events:
            await self.write_one(event, tx)

    async def write_many(self, events: Sequence[Event], tx: asyncpg.Connection) -> None:
        await tx.executemany(self._insert, [(e.log_id, e.sequence, e.type) for e in events])


class Calls:
    """A file with a line for each call, so that an effect outside Postgres can be checked."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("ab", buffering=0)

    @classmethod
    def from_environment(cls) -> Self:
        return cls(Path(os.environ[CALLS_VARIABLE]))

    def note(self, log_id: str, sequence: int, type: str) -> None:
        self._file.write(f"{log_id} {sequence} {type} {time.time()}\n".encode())

    async def listen(self, event: Event) -> None:
        self.note(event.log_id, event.sequence, event.type)

    def count(self) -> int:
        return self.path.read_bytes().count(b"\n")

    def read(self) -> tuple[list[tuple[str, int, str]], float]:
        """Each call as the row that a handler would have written, and the time of the last."""
        lines = [line.split() for line in self.path.read_text().splitlines()]
        rows = [(log_id, int(sequence), type) for log_id, sequence, type, _ in lines]
        return rows, float(lines[-1][-1])

    def close(self) -> None:
        self._file.close()


def handlers_from_environment() -> list[Handler]:
    return msgspec.json.decode(os.environ[HANDLERS_VARIABLE], type=list[Handler])
