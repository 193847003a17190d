"""What ingest reads and writes: heads, pages and the state of each log."""

import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

import asyncpg

from followd.event import Notice, Record, pack, unpack
from followd.postgres.database import Database
from followd.store.fence import Fence, fetch_fenced

PAGE_BYTES = 256 * 1024
"""Dispatch reads whole pages, so a larger fetch is stored as several."""

NOTHING_THERE = ""
"""The `last_id` of a log that went past Events which the source did not show. If it ever shows
one there, it has lost them and is using their numbers again."""
LOGS_A_STORE = 1000
"""Their tokens must fit the 8,000 bytes of one NOTIFY."""

_LOG = (
    "key, address, head, stored, last_id, live, must_reread, check_due, accepted, trouble,"
    " log_id <> address AND stored = base"
)
_SAVE_WATERMARK = """
WITH saved AS (
    UPDATE @schema.installations SET
        watermark = coalesce($6, CASE WHEN origin = $5 THEN watermark END),
        swept_at = CASE WHEN $7 THEN now() WHEN $7 IS NULL AND origin = $5 THEN swept_at END,
        origin = $5
    WHERE source = $1 AND name = $2 AND @fenced AND EXISTS (
        SELECT FROM @schema.leases WHERE source = $1 AND installation = $2 AND leader = $4))
"""


class AnothersLog(Exception):
    """A log was announced that belongs to another installation."""

    def __init__(self, address: str, owner: str) -> None:
        self.address = address
        self.owner = owner


class StoredLog(NamedTuple):
    """A row of `logs`, whose columns `schema.sql` explains."""

    key: int
    address: str
    head: int
    stored: int
    last_id: str | None
    live: bool
    must_reread: bool
    check_due: bool
    accepted: bool
    set_aside_for: str | None
    just_rewound: bool = False
    """A rewind began it, and it has no Event of its own yet."""


class NewPage(NamedTuple):
    log: int
    after: int
    upto: int
    events: int
    last_id: str | None
    oldest: datetime
    newest: datetime
    types: list[str]
    live: bool
    asks: bool
    ends_run: bool
    lost: int
    more: bool
    body: bytes


class Stored(NamedTuple):
    grown: set[int]
    """The logs that took their pages. One that is closed or has moved meanwhile does not."""
    to_check: set[int]
    woken: list[int]
    at: datetime
    """The pages' `stored_at`."""


class Checkpoint(NamedTuple):
    """How far an installation's notices have been saved."""

    watermark: str | None
    sweep_age: float | None
    """Seconds since the last whole sweep; None if one is owed."""
    has_neighbours: bool
    """Whether the store knows another installation of the source."""
    has_logs: bool


def notify_token(log_id: str) -> str:
    """A log's short name in a NOTIFY. A collision is harmless: it only causes a query."""
    address = log_id.partition("#")[0]
    return f"{zlib.crc32(address.encode()) & 0xFFFFFF:x}"


def split_by_size(records: Sequence[Record]) -> Iterator[Sequence[Record]]:
    start = size = 0
    for end, record in enumerate(records, 1):
        size += len(record.envelope)
        if size >= PAGE_BYTES or end == len(records):
            yield records[start:end]
            start, size = end, 0


def new_page(
    log: int, after: int, records: Sequence[Record], live: bool, interaction_type: str | None
) -> NewPage:
    """A page of the records that follow `after`. Its first may stand for Events that are lost."""
    first, last = records[0], records[-1]
    types = {record.type for record in records}
    times = [record.time for record in records]
    return NewPage(
        log=log,
        after=after,
        upto=last.sequence,
        events=len(records),
        last_id=last.id,
        oldest=min(times),
        newest=max(times),
        types=list(types),
        live=live,
        asks=interaction_type in types,
        ends_run=any(record.outcome for record in records),
        lost=first.sequence - after if first.marks_loss else 0,
        more=False,
        body=pack(records),
    )


async def with_pending_logs(database: Database, source: str) -> list[str]:
    """The installations that have a log which is due for a request."""
    rows = await database.fetch(
        "SELECT DISTINCT installation FROM @schema.logs"
        " WHERE pending AND source = $1 AND coalesce(retry_at <= now(), true)",
        source,
    )
    return [row[0] for row in rows]


class Logs:
    """The logs of one installation. A caller that remembers keys or positions gives a `fence`."""

    def __init__(
        self, database: Database, source: str, installation: str, fence: Fence | None = None
    ) -> None:
        self._db = database
        self._owner = source, installation
        self._fence = fence

    async def _fetch(self, sql: str, *args: object) -> list[asyncpg.Record]:
        return await fetch_fenced(self._db, self._fence, sql, *args)

    async def checkpoint(self, origin: str) -> Checkpoint:
        (row,) = await self._fetch(
            """
            SELECT watermark, extract(epoch FROM now() - swept_at)::float8,
                   EXISTS (SELECT FROM @schema.installations WHERE source = $1 AND name <> $2),
                   EXISTS (SELECT FROM @schema.logs WHERE source = $1 AND installation = $2)
            FROM (SELECT) one
            LEFT JOIN @schema.installations ON source = $1 AND name = $2 AND origin = $3
            WHERE @fenced
            """,
            *self._owner,
            origin,
        )
        return Checkpoint(*row)

    async def addresses(self) -> list[str]:
        rows = await self._fetch(
            "SELECT address FROM @schema.logs"
            " WHERE source = $1 AND installation = $2 AND state <> 'rewound' AND @fenced",
            *self._owner,
        )
        return [row[0] for row in rows]

    async def require_own(self, addresses: Collection[str]) -> None:
        """Raise `AnothersLog` if any of these addresses is another installation's."""
        for row in await self._fetch(
            """
            SELECT address, installation FROM @schema.logs
            WHERE address = ANY ($3) AND state <> 'rewound'
              AND source = $1 AND installation NOT IN ($2, '') AND @fenced LIMIT 1
            """,
            *self._owner,
            list(addresses),
        ):
            raise AnothersLog(*row)

    async def note_heads(
        self,
        notices: Sequence[Notice],
        origin: str = "",
        watermark: str | None = None,
        swept: bool | None = None,
    ) -> list[StoredLog]:
        """Raise heads, given one notice a log. Returns those of the logs that need a request.

        The lease's holder saves, in the same transaction, the watermark that covers these notices.
        `swept` is True when a sweep has ended, and False when one is due.
        """
        sql = f"SELECT {_LOG} FROM @fn.note_heads($1, $2, $3) WHERE @fenced"
        args: list[object] = [*self._owner, notices]
        if watermark is not None or swept is not None:
            sql = _SAVE_WATERMARK + sql
            args += [self._db.tag, origin, watermark, swept]
        while True:
            try:
                return [StoredLog(*row) for row in await self._fetch(sql, *args)]
            except asyncpg.UniqueViolationError:
                continue  # Someone else has just added a log.
            except asyncpg.ExclusionViolationError as error:
                raise AnothersLog(str(error.detail), str(error.hint)) from None

    async def pending(self, *, live: bool, excluding: Sequence[int], limit: int) -> list[StoredLog]:
        """Logs that need a request, the most recently moved first."""
        rows = await self._fetch(
            f"""
            SELECT {_LOG} FROM @schema.logs
            WHERE pending AND source = $1 AND installation = $2 AND live = $3
              AND coalesce(retry_at <= now(), true)
              AND key NOT IN (SELECT unnest($4::bigint[])) AND @fenced
            ORDER BY moved_at DESC LIMIT $5
            """,
            *self._owner,
            live,
            excluding,
            limit,
        )
        return [StoredLog(*row) for row in rows]

    async def closed(self, logs: Sequence[int]) -> list[int]:
        """Those of the logs that have been erased or rewound."""
        rows = await self._fetch(
            "SELECT key FROM @schema.logs WHERE key = ANY ($1) AND state <> 'open' AND @fenced",
            logs,
        )
        return [row[0] for row in rows]

    async def store(self, pages: Sequence[NewPage], addresses: Iterable[str]) -> Stored:
        """Append pages to the logs at these addresses: at most `LOGS_A_STORE` of them."""
        ((grown, to_check, woken, at),) = await self._fetch(
            "SELECT *, now() FROM @fn.store_pages($1, $2, $3, $4) WHERE @fenced",
            [(*page[:-1], len(page.body)) for page in pages],
            b"".join(page.body for page in pages),
            self._db.tag,
            " ".join(map(notify_token, addresses)),
        )
        return Stored(set(grown), set(to_check), woken, at)

    async def confirm(self, log: int) -> None:
        """Record that a read found the log complete, so it is no longer pending or set aside."""
        await self._fetch(
            """
            UPDATE @schema.logs SET must_reread = false, accepted = false,
                trouble = NULL, troubled_since = NULL, retry_at = NULL
            WHERE key = $1 AND @fenced RETURNING @fn.unpark_overdue(key)
            """,
            log,
        )

    async def set_aside(self, log: int, stored: int, reason: str) -> None:
        """Leave the log alone for a while: half as long as it has been set aside so far."""
        await self._fetch(
            """
            UPDATE @schema.logs SET
                trouble = $3, accepted = accepted AND trouble = $3,
                troubled_since = coalesce(troubled_since, now()),
                retry_at = now() + least(greatest((now() - troubled_since) / 2, '5s'), '10min')
            WHERE key = $1 AND stored = $2 AND state = 'open' AND @fenced
            """,
            log,
            stored,
            reason,
        )

    async def mute(self, log: int, stored: int) -> None:
        """Stop reporting a forbidden log. It keeps its position, so no Event is given up.

        `troubled_since` stays set without a `trouble`, by which `note_heads` knows a muted log.
        """
        await self._fetch(
            """
            UPDATE @schema.logs SET head = stored, must_reread = false, check_due = false,
                accepted = false, trouble = NULL, retry_at = NULL
            WHERE key = $1 AND stored = $2 AND @fenced
            """,
            log,
            stored,
        )

    async def withdraw_acceptance(self, log: int) -> None:
        await self._fetch(
            "UPDATE @schema.logs SET accepted = false WHERE key = $1 AND @fenced", log
        )

    async def jump(self, log: int, stored: int, to: int, last_id: str | None, reason: str) -> None:
        """Move the log to `to` without the Events between, and record the omission."""
        await self._fetch(
            """
            WITH jumped AS (
                UPDATE @schema.logs SET
                    stored = $3, head = greatest(head, $3), last_id = $5, accepted = false,
                    must_reread = false, trouble = NULL, troubled_since = NULL, retry_at = NULL
                WHERE key = $1 AND stored = $2 AND state = 'open' AND @fenced RETURNING key)
            INSERT INTO @schema.omissions (log, kind, after, upto, reason)
            SELECT key, 'gap', $2, $3, $4 FROM jumped
            """,
            log,
            stored,
            to,
            reason,
            last_id,
        )

    async def restart(self, log: int, stored: int, shared: int, last_id: str | None) -> str | None:
        """End a rewound log, and begin a new one after the Events that the two share.

        Returns the new log's id.
        """
        async with self._db.transaction() as tx:
            await fetch_fenced(tx, self._fence, "SELECT @fenced")
            address = await tx.value(
                """
                UPDATE @schema.logs SET state = 'rewound', trouble = NULL, accepted = false
                WHERE key = $1 AND stored = $2 AND state = 'open' RETURNING address
                """,
                log,
                stored,
            )
            if address is None:
                return None
            log_id: str = await tx.value(
                """
                INSERT INTO @schema.logs (
                    log_id, source, installation, address, base, head, stored, last_id,
                    live, must_reread)
                SELECT $3 || '#' || count(*) + 1, $1, $2, $3, $4, $4, $4, $5, true, true
                FROM @schema.logs WHERE address = $3 AND state = 'rewound'
                RETURNING log_id
                """,
                *self._owner,
                address,
                shared,
                last_id,
            )
            await tx.fetch(
                "SELECT @fn.unpark(ARRAY("
                "SELECT ctid FROM @schema.work WHERE log = $1 AND due = '-infinity'))",
                log,
            )
            await tx.fetch(
                "INSERT INTO @schema.omissions (log, kind, after, upto, reason)"
                " VALUES ($1, 'rewind', $2, $3, 'the source was rewound; it goes on as ' || $4)",
                log,
                shared,
                stored,
                log_id,
            )
        return log_id

    async def furthest(self, address: str) -> int:
        """The highest sequence that any log at this address has reached."""
        return int(await self._db.value("SELECT max(stored) FROM @fn.logs_at($1)", address))

    async def last_held(self, address: str, records: Sequence[Record]) -> Record | None:
        """The last of these Events that a log at this address, rewound or not, has had."""
        if not records:
            return None
        rows = await self._fetch(
            """
            SELECT ARRAY(SELECT body FROM @schema.pages
                         WHERE log = l.key AND upto >= $2 AND after < $3), p.upto, p.newest
            FROM @fn.logs_at($1) l LEFT JOIN @schema.pruned p ON p.log = l.key
            WHERE @fenced
            """,
            address,
            records[0].sequence,
            records[-1].sequence,
        )
        ids = {e.id for bodies, _, _ in rows for body in bodies for e in unpack("", address, body)}
        for record in reversed(records):
            # A pruned Event's id is gone, so it is recognised by its sequence and time.
            pruned = any(
                upto and upto >= record.sequence and newest >= record.time
                for _, upto, newest in rows
            )
            if not record.marks_loss and (pruned or record.id in ids):
                return record
        return None
