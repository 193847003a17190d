"""Reading the handlers' rows: how far they are, when they committed, whether they are right."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager

import asyncpg

from .effects import Handler

Heads = Mapping[str, int]

# Times come from commit timestamps, so slow polling costs no accuracy and spares the CPU.
_POLL_SECONDS = 0.25
_COMMITTED_AT = "date_part('epoch', pg_xact_commit_timestamp(xmin))"


class WrongEffects(Exception):
    """A follower lost, repeated, reordered or invented an Event, or gave it to another owner."""


def require_sequences(
    origin: str, events: Iterable[tuple[str, int]], wanted: Mapping[str, list[int]]
) -> None:
    """Each log's Events must be just those that are wanted, in that order."""
    found: dict[str, list[int]] = {}
    for log_id, sequence in events:
        found.setdefault(log_id, []).append(sequence)
    if wrong := [each for each in {*found, *wanted} if found.get(each) != wanted.get(each)]:
        raise WrongEffects(f"{origin}: a loss, repeat, swap or stray Event in logs {wrong[:3]}")


class Ledger:
    def __init__(self, db: asyncpg.Connection, handlers: Sequence[Handler]) -> None:
        self._db = db
        self._tables = [handler.table for handler in handlers]

    async def wait_for_rows(self, rows: int) -> None:
        """Return once each table has committed this many."""
        for table in self._tables:
            # The identity runs ahead of commits, but reading it scans nothing.
            for query in (
                f"SELECT last_value FROM {table}_position_seq",
                f"SELECT count(*) FROM {table}",
            ):
                while await self._db.fetchval(query) < rows:
                    await asyncio.sleep(_POLL_SECONDS)

    async def has_rows(self, rows: int) -> bool:
        counts = [await self._db.fetchval(f"SELECT count(*) FROM {each}") for each in self._tables]
        return min(counts) >= rows

    async def wait_for_heads(self, heads: Heads) -> None:
        """Return once each table has reached these sequences. Each poll scans the table."""
        for table in self._tables:
            query = f"SELECT log_id, max(sequence) FROM {table} WHERE log_id = ANY($1) GROUP BY 1"
            while True:
                reached = dict(await self._db.fetch(query, list(heads)))
                if all(reached.get(log_id, 0) >= head for log_id, head in heads.items()):
                    break
                await asyncio.sleep(4 * _POLL_SECONDS)

    async def commit_times(self) -> list[dict[tuple[str, int], float]]:
        """For each table, when each (log, sequence) was committed."""
        return [
            {
                (log_id, sequence): at
                for log_id, sequence, at in await self._db.fetch(
                    f"SELECT log_id, sequence, {_COMMITTED_AT} FROM {table}"
                )
            }
            for table in self._tables
        ]

    async def events_per_second(self, since: float, until: float | None = None) -> float:
        """The rate of the slowest handler, up to its last commit or a later `until`."""
        query = f"SELECT count(*) / (greatest(max({_COMMITTED_AT}), $2) - $1) FROM {{}}"
        rates = [await self._db.fetchval(query.format(each), since, until) for each in self._tables]
        return min(rates)

    async def verify(self, heads: Heads, *, complete: bool = True) -> None:
        """Each log's rows must be 1, 2, 3 and so on: to its head if `complete`, never past it."""
        for table in self._tables:
            logs = await self._db.fetch(f"""
                SELECT log_id, count(*), bool_and(sequence = place)
                FROM (
                    SELECT *, row_number() OVER (PARTITION BY log_id ORDER BY position) AS place
                    FROM {table}
                ) AS numbered
                GROUP BY log_id""")
            if disordered := [log_id for log_id, _, in_order in logs if not in_order]:
                raise WrongEffects(f"{table}: a repeat, gap or swap in logs {disordered[:3]}")
            counts = {log_id: count for log_id, count, _ in logs}
            for log_id in counts.keys() | heads.keys():
                count, head = counts.get(log_id, 0), heads.get(log_id, 0)
                if count > head or (complete and count < head):
                    raise WrongEffects(f"{table}: {count} rows for the {head} Events of {log_id}")

    async def verify_sequences(self, wanted: Mapping[str, list[int]]) -> None:
        """For handlers that get only some of the Events."""
        for table in self._tables:
            rows = await self._db.fetch(f"SELECT log_id, sequence FROM {table} ORDER BY position")
            require_sequences(table, rows, wanted)

    async def verify_installations(self, owners: Mapping[str, str]) -> None:
        """Each row must name the installation that its log belongs to."""
        for table in self._tables:
            query = f"SELECT DISTINCT log_id, installation FROM {table}"
            for log_id, installation in await self._db.fetch(query):
                if installation != (owner := owners.get(log_id)):
                    raise WrongEffects(f"{table}: {log_id} of {owner} came as {installation}'s")

    async def enter(self, rows: Sequence[tuple[str, int, str]]) -> None:
        """Add effects that happened outside Postgres, in their order, for `verify` to judge."""
        for table in self._tables:
            insert = f"INSERT INTO {table} (log_id, sequence, type) VALUES ($1, $2, $3)"
            await self._db.executemany(insert, rows)

    async def empty(self) -> None:
        for table in self._tables:
            await self._db.execute(f"TRUNCATE {table} RESTART IDENTITY")


@asynccontextmanager
async def open_ledger(dsn: str, handlers: Sequence[Handler]) -> AsyncIterator[Ledger]:
    db = await asyncpg.connect(dsn)
    try:
        for handler in handlers:
            await db.execute(handler.create_table)
        yield Ledger(db, handlers)
    finally:
        await db.close()
