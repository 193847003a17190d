"""What an operator does about a failing handler."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from followd.admin.logs import find_log
from followd.admin.names import require_installation
from followd.admin.stored_event import NotStored, find_event
from followd.errors import FollowdError
from followd.event import Event
from followd.postgres import locks
from followd.postgres.database import Database
from followd.store import cursors, registry
from followd.store.replicas import announce

# Alike errors have the same `kind`: their class and place, as `text.explain` writes them.
FAILING = """
SELECT h.name AS handler, h.key, c.log, c.failed_sequence, c.attempts, c.failing_since,
       c.retry_at,
       CASE WHEN c.error LIKE '% (at %)'
            THEN split_part(split_part(c.error, ':', 1), ' (at ', 1)
                 || ' (at ' || split_part(c.error, ' (at ', -1)
            ELSE split_part(c.error, ':', 1) END COLLATE "C" AS kind
FROM @schema.cursors c JOIN @schema.handlers h ON h.key = c.handler
WHERE c.retry_at IS NOT NULL AND c.attempts > 0
"""


class Skipped(NamedTuple):
    sequence: int
    error: str


class Failing(NamedTuple):
    handler: str
    log_id: str
    installation: str
    sequence: int
    error: str
    attempts: int
    since: datetime
    retry_at: datetime
    total: int
    """The logs in which this handler fails, of those that were asked about."""


class FailureDetail(NamedTuple):
    failing: Failing
    event: Event | None
    traceback: str | None
    """None if the try that failed has left none, as when the process ended."""


async def narrow_to(database: Database, log_id: str | None, installation: str | None) -> int | None:
    """The key of the log, if one is named. Refuses a log or an installation that is unknown."""
    await require_installation(database, installation)
    if log_id is None:
        return None
    return int((await find_log(database, log_id, installation=installation))["key"])


async def list_failing(
    database: Database, name: str | None, limit: int, *, installation: str | None = None
) -> list[Failing]:
    """Up to `limit` for each handler, oldest first. A common error crowds out no rare one."""
    key = None if name is None else (await registry.find_undropped(database, name))["key"]
    await require_installation(database, installation)
    return await describe_failing(
        database,
        f"""
        SELECT * FROM (
            SELECT *, count(*) OVER (PARTITION BY key) AS total, row_number() OVER (
                PARTITION BY key ORDER BY among_alike, failing_since, log) AS place
            FROM (SELECT *, row_number() OVER (
                      PARTITION BY key, kind ORDER BY failing_since, log) AS among_alike
                  FROM ({FAILING}) failing
                  WHERE coalesce(key = $1, true) AND (
                      $3::text IS NULL OR $3 = (SELECT installation FROM @fn.current_log(log)))
            ) asked) ranked
        WHERE place <= $2
        """,
        key,
        limit,
        installation,
    )


async def describe_failing(database: Database, chosen: str, *args: object) -> list[Failing]:
    """`chosen` is a query for some rows of `FAILING`, each with its `total`."""
    rows = await database.fetch(
        f"""
        SELECT f.handler, l.log_id, l.installation, f.failed_sequence, c.error, f.attempts,
               f.failing_since, f.retry_at, f.total
        FROM ({chosen}) f JOIN @schema.cursors c ON (c.log, c.handler) = (f.log, f.key)
        JOIN @schema.logs l ON l.key = f.log ORDER BY f.handler, f.failing_since, f.log
        """,
        *args,
    )
    return [Failing(*row) for row in rows]


async def read_failure(
    database: Database, name: str, log_id: str, *, installation: str | None = None
) -> FailureDetail | None:
    """None if the handler is not failing in that log."""
    rows = await database.fetch(
        """
        SELECT installation, failed_sequence, error, attempts, failing_since, c.retry_at, traceback
        FROM @schema.cursors c JOIN @schema.logs l ON l.key = c.log
        WHERE handler = $1 AND log = $2 AND attempts > 0
        """,
        (await registry.find_undropped(database, name))["key"],
        await narrow_to(database, log_id, installation),
    )
    for owner, sequence, error, attempts, since, retry_at, traceback in rows:
        try:
            event = await find_event(database, log_id, sequence)
        except NotStored:
            event = None
        failing = Failing(name, log_id, owner, sequence, error, attempts, since, retry_at, total=1)
        return FailureDetail(failing, event, traceback)
    return None


async def retry(
    database: Database,
    name: str,
    log_id: str | None = None,
    *,
    installation: str | None = None,
    among: Sequence[int] | None = None,
) -> int:
    """Make the handler's failing logs due now, or those `among` these keys. Returns their count."""
    key = (await registry.find_undropped(database, name))["key"]
    log = await narrow_to(database, log_id, installation)
    failing: int = await database.value(
        """
        WITH failing AS (
            SELECT log FROM @schema.cursors
            WHERE handler = $1 AND retry_at IS NOT NULL AND coalesce(log = $2, true)
              AND ($3::text IS NULL OR $3 = (SELECT installation FROM @fn.current_log(log)))
              AND ($4::bigint[] IS NULL OR log IN (SELECT unnest($4)))),
        -- A locked one is being tried at this moment.
        idle AS (
            SELECT log FROM @schema.cursors
            WHERE handler = $1 AND log IN (SELECT log FROM failing) AND retry_at > now()
            FOR UPDATE SKIP LOCKED),
        due AS (
            UPDATE @schema.cursors SET retry_at = now()
            WHERE handler = $1 AND log IN (SELECT log FROM idle) RETURNING log, position)
        SELECT (SELECT count(*) FROM failing),
               count(@fn.requeue($1, log, position, now())::text)
        FROM due
        """,
        key,
        log,
        installation,
        among,
    )
    await announce(database)
    return failing


async def skip(
    database: Database,
    name: str,
    log_id: str,
    by: str,
    *,
    installation: str | None = None,
    only: int | None = None,
) -> Skipped:
    """Pass over the one Event on which the handler fails in this log.

    `only` is the sequence that the operator saw: by now the handler may fail on a later one.
    """
    key = (await registry.find_undropped(database, name))["key"]
    log = await narrow_to(database, log_id, installation)
    async with database.transaction(timeout=None) as tx:
        # A replay between reading and skipping could put a new cursor at the same position.
        await tx.fetch(locks.KEEP_HANDLER, key)
        for *seen, sequence, error in await tx.fetch(
            """
            SELECT @fn.epoch(), h.generation, log, position, failed_sequence, error
            FROM @schema.cursors JOIN @schema.handlers h ON h.key = handler
            WHERE log = $1 AND handler = $2 AND attempts > 0
              AND coalesce(failed_sequence = $3, true)
            """,
            log,
            key,
            only,
        ):
            cursor, reason = cursors.Cursor(*seen), f"by {by}: {error}"
            if await cursors.skip(tx, name, cursor, sequence, reason, wait=True):
                await announce(tx)
                return Skipped(sequence, error)
    if only is not None:
        raise FollowdError(f"{name} no longer fails on Event {only}, so nothing was skipped")
    raise FollowdError(f"{name!r} is not failing in that log, so there is nothing to skip")
