"""Who is alive."""

import json
import socket
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

from followd.postgres.database import Database, Queries
from followd.postgres.release import FUNCTION_SET
from followd.store.lookout import lookout_of

_UNSURE_AFTER_A_STEP = 600.0


class Beat(NamedTuple):
    due: list[int]
    """The keys of the handlers that have work."""
    evicted: list[str]
    outranked: list[str]
    """The handlers whose work is left to another replica."""
    epoch: str


async def add_sources(database: Database, names: Sequence[str]) -> None:
    await database.fetch(
        "INSERT INTO @schema.sources (name)"
        " SELECT unnest($1::text[]) EXCEPT SELECT name FROM @schema.sources ON CONFLICT DO NOTHING",
        names,
    )


async def heartbeat(
    queries: Database | Queries,
    database: Database,
    *,
    versions: Mapping[str, Mapping[str, object]],
    report: Mapping[str, object],
    lease: timedelta,
    faults: Sequence[str],
    evict: bool,
) -> Beat:
    lookout = lookout_of(database)
    # This goes first: after a step of the clock, the leases must move before any is judged.
    due = await lookout.find_due(queries, versions)
    # Across a step, a transaction's start says nothing about whether it has lost its connection.
    just_stepped = time.monotonic() < lookout.clock.stepped_at + _UNSURE_AFTER_A_STEP
    ((evicted, outranked, database.server_time, epoch),) = await queries.fetch(
        "SELECT * FROM @fn.heartbeat($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)",
        database.tag,
        socket.gethostname(),
        database.pooled,
        json.dumps(versions),
        json.dumps(report),
        FUNCTION_SET,
        lease,
        faults,
        evict,
        None if just_stepped else database.oldest_use,
    )
    keys = [key for name, key in due.items() if name not in outranked]
    return Beat(keys, evicted, outranked, epoch)


async def leave(database: Database) -> None:
    """End what handlers have left running, free our leases, and tell the others to take them."""
    async with database.transaction() as tx:
        # Idle backends too: a heartbeat that is still on its way would bring the row back.
        await tx.fetch(
            "SELECT @fn.end_backends($1, 'infinity', $2)", database.tag, not database.pooled
        )
        await tx.fetch(
            """
            WITH gone AS (DELETE FROM @schema.replicas WHERE id = $1),
                 unnoted AS (
                     UPDATE @schema.suspects SET replica = NULL, calling = NULL WHERE replica = $1)
            SELECT @fn.notify('@schema.control', '')
            """,
            database.tag,
        )


async def keep_alive(database: Database, lease: timedelta, blocked_by: str, seconds: float) -> None:
    """Stay a live replica without a heartbeat, and let the others take over our leases.

    Moving a lease takes about 2 ms, so many are given up only once the block has lasted as long.
    """
    await database.fetch(
        """
        WITH renewed AS (
            UPDATE @schema.replicas SET expires_at = now() + $2, beat_at = now(), blocked_by = (
                SELECT $3::text FROM @schema.leases WHERE leader = $1
                HAVING (count(*) - 1) * 0.002 <= $4::float8)
            WHERE id = $1 RETURNING blocked_by)
        SELECT @fn.notify('@schema.control', '') FROM renewed WHERE blocked_by IS NOT NULL
        """,
        database.tag,
        lease,
        blocked_by,
        seconds,
    )


async def announce(queries: Database | Queries) -> None:
    """Have every replica look at once for what a command has changed."""
    await queries.fetch("SELECT @fn.notify('@schema.control', '')")
