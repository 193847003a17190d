"""The work that every follower does for an Event: insert one row."""

import asyncio
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

import asyncpg
import msgspec

HANDLERS_VARIABLE = "BENCH_HANDLERS"
STARTED_FILE = Path("started")
"""In followd's working folder: the time at which its lifespan began."""


class Event(Protocol):
    log_id: str
    sequence: int
    type: str


@dataclass(frozen=True)
class Handler:
    name: str = "rows"
    batch: bool = False
    wait: float = 0.0
    """Seconds spent on each Event, as if on a slow network call."""
    concurrency: int | None = None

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
            )"""

    @cached_property
    def _insert(self) -> str:
        return f"INSERT INTO {self.table} (log_id, sequence, type) VALUES ($1, $2, $3)"

    async def write_one(self, event: Event, tx: asyncpg.Connection) -> None:
        if self.wait:
            await asyncio.sleep(self.wait)
        await tx.execute(self._insert, event.log_id, event.sequence, event.type)

    async def write_many(self, events: Sequence[Event], tx: asyncpg.Connection) -> None:
        await tx.executemany(self._insert, [(e.log_id, e.sequence, e.type) for e in events])


def handlers_from_environment() -> list[Handler]:
    return msgspec.json.decode(os.environ[HANDLERS_VARIABLE], type=list[Handler])
