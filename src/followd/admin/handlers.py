"""What an operator does to a handler: pause, resume, replay and drop."""

import asyncio
from contextlib import AsyncExitStack

from followd.admin.replay_plan import find_replayable
from followd.app import ReplayScope, Reset, takes_scope
from followd.errors import FollowdError
from followd.handler import RUNS_HANDLER, Handler
from followd.postgres import locks, search_path
from followd.postgres.database import NO_DAWDLING, NO_TIMEOUTS, Database, Queries
from followd.postgres.transaction import HandlerPool
from followd.postgres.unavailable import DatabaseUnavailable, outages
from followd.store import registry, replays
from followd.store.replays import Part
from followd.store.replicas import announce

_LISTENER_POLL = 0.1


async def set_paused(database: Database, name: str, paused: bool) -> bool:
    """Returns whether that changed anything. Pausing waits for its open transactions."""
    async with database.transaction(timeout=None) as tx:
        key = (await registry.find_undropped(tx, name))["key"]
        if paused:
            await tx.fetch(locks.STOP_HANDLER, key)
        changed = await tx.value(
            "UPDATE @schema.handlers SET state = $2"
            " WHERE key = $1 AND state NOT IN ($2, 'dropped') RETURNING true",
            key,
            "paused" if paused else "active",
        )
        await announce(tx)
    return bool(changed)


async def drop(database: Database, name: str) -> None:
    if name == RUNS_HANDLER:
        raise FollowdError(f"{name!r} cannot be dropped: `Client` and the `runs` view rely on it")
    async with database.transaction(timeout=None) as tx:
        key = (await registry.find_undropped(tx, name))["key"]
        await tx.fetch(locks.STOP_HANDLER, key)
        await tx.fetch(locks.STOP_QUEUEING)  # No handler can be registered after it from here on.
        if downstream := await tx.value(
            "SELECT name FROM @schema.handlers WHERE upstream = $1 AND state <> 'dropped'", name
        ):
            raise FollowdError(
                f"{downstream!r} runs after {name!r}; drop it first, or deploy it without `after`"
            )
        await _clear(tx, key, "dropped")


async def replay(
    database: Database, handler: Handler, reset: Reset | None, part: Part | None = None
) -> int:
    """Run `reset` and put the cursors back, in one transaction. Returns how many logs to rerun."""
    if reset:
        await search_path.refuse_hiding(database.fetch, database.schema)
    pool = HandlerPool(database, 1)
    async with AsyncExitStack() as stack:
        stack.callback(pool.close)
        transaction = await stack.enter_async_context(pool.transaction())
        tx = Queries(transaction.connection, database.schema, timeout=None)
        await tx.script(f"{NO_TIMEOUTS}; SET LOCAL jit = off")
        key = (await registry.find(tx, handler.name))["key"]
        await tx.fetch(locks.STOP_HANDLER, key)
        await _stop_downstream(tx, key)
        await tx.fetch(locks.STOP_PRUNING)
        await find_replayable(tx, handler.name, part)
        restarts = await replays.find_restarts(tx, handler, part)
        if part and not restarts:
            await transaction.rollback()
            return 0
        if part:
            await replays.add_cursors(database, key, restarts)
        if reset:
            scope = ReplayScope({each.log_id: each.after for each in restarts})
            await reset(transaction.connection, *([scope] if takes_scope(reset) else []))
            await tx.script("RESET ROLE")
        await tx.script(NO_DAWDLING)
        if part:
            await replays.move_back(tx, key, restarts)
            logs = len(restarts)
        else:
            # This lock stops ingest, so it is taken only after the reset, which may be slow.
            await tx.fetch(locks.STOP_QUEUEING)
            paused = (await registry.find(tx, handler.name))["state"] == "paused"
            await _clear(tx, key, "paused" if paused else "active")
            registry.check_upstreams([handler], await registry.read_all(tx))
            await registry.save_definition(tx, handler)
            logs = await registry.queue_stored_logs(tx, handler)
            await replays.settle_all_skips(tx, handler.name)
        await announce(tx)
        try:
            with outages():
                await transaction.commit()
        except DatabaseUnavailable as error:
            raise FollowdError(
                f"{error}. The replay may have begun, so see `followd status` before you repeat it"
            ) from None
    return logs


async def _stop_downstream(tx: Queries, key: int) -> None:
    """Return once no call is under way that may be reading what this handler wrote."""
    await tx.fetch(locks.STOP_DOWNSTREAM, key)
    # While a deploy takes `after` away, the store has no upstream for calls that still have one.
    listeners = await tx.value(
        """
        SELECT array_agg(key) FROM @schema.handlers h WHERE kind = 'listener' AND (
            upstream IS NOT NULL OR EXISTS (
                SELECT FROM @fn.current_replicas()
                WHERE versions -> h.name ->> 'after' IS NOT NULL))
        """
    )
    # A listener's call holds no lock, only a mark on its cursor. If a call has outlived its
    # timeout or its replica, taking the mark away means that the call cannot be recorded.
    while listeners and await tx.value(
        """
        -- Only a log with work, or with a skip that is asked for, can be in a call.
        WITH busy AS (
            SELECT log, handler FROM @schema.work WHERE handler = ANY ($2)
            UNION
            SELECT o.log, h.key FROM @schema.omissions o
            JOIN @schema.handlers h ON h.name = o.handler
            WHERE o.kind = 'skip' AND o.retry_asked_at IS NOT NULL AND h.key = ANY ($2)),
        held AS (
            SELECT log, handler, held_until > clock_timestamp()
                   AND holder IN (SELECT id FROM @schema.replicas) AS in_call
            FROM busy JOIN @schema.cursors USING (log, handler)
            WHERE holder IS NOT NULL AND $1 = ANY (held_after)),
        released AS (
            UPDATE @schema.cursors c SET holder = NULL FROM held
            WHERE c.log = held.log AND c.handler = held.handler AND NOT in_call)
        SELECT bool_or(in_call) FROM held
        """,
        key,
        listeners,
    ):
        await asyncio.sleep(_LISTENER_POLL)


async def _clear(tx: Queries, key: int, state: str) -> None:
    # Delete the cursors first: every other writer locks a cursor first, so this cannot deadlock.
    await tx.fetch("DELETE FROM @schema.cursors WHERE handler = $1", key)
    await tx.fetch("DELETE FROM @schema.work WHERE handler = $1", key)
    await tx.fetch("DELETE FROM @schema.suspects WHERE handler = $1", key)
    await tx.fetch(
        """
        UPDATE @schema.omissions SET retry_asked_at = NULL, latest_try = '{"outcome": "ahead"}'
        WHERE kind = 'skip' AND retry_asked_at IS NOT NULL
          AND handler = (SELECT name FROM @schema.handlers WHERE key = $1)
        """,
        key,
    )
    await tx.fetch(
        "UPDATE @schema.handlers SET state = $2, generation = generation + 1 WHERE key = $1",
        key,
        state,
    )
