"""Erasing all that is held of one installation."""

from collections.abc import AsyncIterator
from typing import NamedTuple

from followd.admin.names import is_held, is_listed, require_installation
from followd.admin.wording import counted, some_of
from followd.errors import FollowdError
from followd.postgres.database import Database

_LOGS_AT_ONCE, _PAGES_AT_ONCE = 500, 2000
# Erased logs count, so that running the command a second time cannot turn it on Wardrik.
_ONLY_WARDRIK = """
SELECT NOT EXISTS (
    SELECT FROM @schema.sources WHERE name = 'wamp'
    UNION ALL SELECT FROM @schema.installations WHERE source = 'wamp'
    UNION ALL SELECT FROM @schema.logs WHERE source = 'wamp')
"""
_UNFINISHED = """
WITH own AS MATERIALIZED (
    SELECT key, head, stored FROM @schema.logs
    WHERE source = $1 AND installation = $2 AND state <> 'erased')
SELECT (SELECT sum(head - stored)::bigint FROM own WHERE head > stored),
       ARRAY(SELECT name FROM @schema.handlers WHERE key IN (
                 SELECT handler FROM @schema.work JOIN own ON own.key = log) ORDER BY name),
       (SELECT count(*) FROM @schema.omissions o JOIN own ON own.key = o.log
        JOIN @schema.handlers h ON h.name = o.handler AND h.state <> 'dropped'
        WHERE o.kind = 'skip' AND o.settled_at IS NULL)
"""


class Erased(NamedTuple):
    logs: int = 0
    events: int = 0


async def source_to_erase(database: Database, name: str, asked_for: str | None) -> str:
    """Wardrik is named `default` too, and is meant only if it is asked for or the only source."""
    await require_installation(database, name)
    source = asked_for or ("wardrik" if await database.value(_ONLY_WARDRIK) else "wamp")
    if not await is_held(database, source, name):
        other = "wamp" if source == "wardrik" else "wardrik"
        hint = f"; for {other}'s, add --source {other}"
        raise FollowdError(
            f"nothing of {source} is held under the name {name}"
            + (hint if await is_held(database, other, name) else "")
        )
    return source


async def risk_of_erasing(database: Database, source: str, name: str) -> str | None:
    """Why erasing now would give up effects for good, if it would."""
    async with database.transaction(timeout=None) as tx:
        ((unfetched, behind, skips),) = await tx.fetch(_UNFINISHED, source, name)
    reasons = []
    if await is_listed(database, source, name):
        reasons.append("it is still listed, so its logs may still be in use")
    if unfetched:
        reasons.append(f"followd has yet to fetch {counted(unfetched, 'Event')} of it")
    if behind:
        reasons.append(f"some of its Events still wait for {some_of(behind[:10], len(behind))}")
    if skips:
        reasons.append(f"it has {counted(skips, 'skipped Event')} that nothing has made up for")
    if not reasons:
        return None
    return f"erasing {name} now may leave Events unhandled for good: {'; '.join(reasons)}"


async def erase_installation(database: Database, source: str, name: str) -> AsyncIterator[Erased]:
    """Gives the running total after each transaction. Another call goes on from any of them."""
    total, finished = Erased(), False
    while not finished:
        async with database.transaction(timeout=None) as tx:
            ((logs, events, finished),) = await tx.fetch(
                "SELECT * FROM @fn.erase_part_of($1, $2, $3, $4)",
                *(source, name, _LOGS_AT_ONCE, _PAGES_AT_ONCE),
            )
        total = Erased(total.logs + logs, total.events + events)
        yield total
