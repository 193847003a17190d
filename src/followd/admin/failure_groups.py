"""Failures whose errors are alike, and repairing them together."""

from datetime import datetime
from typing import NamedTuple

from followd.admin import failures
from followd.admin.failures import FAILING, Failing, describe_failing
from followd.admin.wording import counted
from followd.errors import FollowdError
from followd.postgres.database import Database, DatabaseUnavailable

_GROUP_ID = "to_hex(hashtextextended(kind, 0))"
_MEMBERS = f"({FAILING}) failing WHERE handler = $1 AND {_GROUP_ID} = $2"


class Group(NamedTuple):
    """The logs in which one handler fails alike. `log_id` and what follows are the oldest's."""

    handler: str
    id: str
    """A digest, so that a URL or a log entry can name the group without quoting an error."""
    logs: int
    groups: int
    """How many groups there are in all."""
    log_id: str
    sequence: int
    error: str
    traceback: str | None
    since: datetime


class Seen(NamedTuple):
    """When an operator looked at a group, and how many logs it had then."""

    at: datetime
    logs: int


async def list_groups(database: Database, limit: int, offset: int = 0) -> list[Group]:
    """The largest first."""
    rows = await database.fetch(
        f"""
        WITH groups AS (
            SELECT handler, key, kind, count(*) AS logs, count(*) OVER () AS groups,
                   (min(ARRAY[date_part('epoch', failing_since), log]))[2]::bigint AS oldest
            FROM ({FAILING}) failing GROUP BY handler, key, kind
            ORDER BY logs DESC, handler, kind LIMIT $1 OFFSET $2)
        SELECT g.handler, {_GROUP_ID}, g.logs, g.groups, l.log_id,
               c.failed_sequence, c.error, c.traceback, c.failing_since
        FROM groups g JOIN @schema.cursors c ON c.log = g.oldest AND c.handler = g.key
        JOIN @schema.logs l ON l.key = g.oldest ORDER BY g.logs DESC, g.handler, g.kind
        """,
        limit,
        offset,
    )
    return [Group(*row) for row in rows]


async def list_members(
    database: Database, handler: str, group: str, limit: int | None = None, offset: int = 0
) -> list[Failing]:
    """The oldest first."""
    chosen = (
        f"SELECT *, count(*) OVER () AS total FROM {_MEMBERS}"
        " ORDER BY failing_since, log LIMIT $3 OFFSET $4"
    )
    return await describe_failing(database, chosen, handler, group, limit, offset)


async def retry_group(database: Database, handler: str, group: str) -> int:
    """Returns how many logs are due now."""
    logs = await database.fetch(f"SELECT log FROM {_MEMBERS}", handler, group)
    return await failures.retry(database, handler, among=[row[0] for row in logs])


async def look_before_skipping(
    database: Database, handler: str, group: str, limit: int
) -> tuple[list[Failing], Seen]:
    """The first few members, and what `skip_group` needs in order to keep to those of now."""
    members = await list_members(database, handler, group, limit)
    return members, Seen(await database.value("SELECT now()"), members[0].total if members else 0)


async def skip_group(database: Database, handler: str, group: str, seen: Seen, by: str) -> int:
    """Skip the Events that were already failing when the operator saw the group."""
    members = [
        each for each in await list_members(database, handler, group) if each.since <= seen.at
    ]
    # A log keeps its `since` when its error changes, so an old failure can join the group.
    if len(members) > seen.logs:
        raise FollowdError(
            f"{handler} now fails like this in {counted(len(members), 'log')}, and not in "
            f"{seen.logs:,}, so nothing was skipped; look at the group again"
        )
    skipped = 0
    for each in members:
        try:
            await failures.skip(database, handler, each.log_id, by, only=each.sequence)
            skipped += 1
        except DatabaseUnavailable:
            raise
        except FollowdError:
            pass  # It has been handled meanwhile.
    return skipped
