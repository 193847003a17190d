"""The names of the installations that the store knows."""

from collections.abc import Iterable

from followd.errors import FollowdError
from followd.postgres.database import Database, Queries
from followd.text import nearest

_NAMED = """
SELECT name FROM @schema.installations UNION ALL SELECT installation FROM @schema.listings
"""


async def require_installation(database: Database, name: str | None) -> None:
    """Refuse a name that is not listed and of which nothing is held. None stands for all."""
    if name is not None and not await database.value(
        f"SELECT $1 IN ({_NAMED}) OR EXISTS (SELECT FROM @schema.logs WHERE installation = $1)",
        name,
    ):
        raise unknown_name(name, (row[0] for row in await database.fetch(_NAMED)))


def unknown_name(name: str, known: Iterable[str]) -> FollowdError:
    return FollowdError(f"no installation is named {name!r}{nearest(name, set(known))}")


async def is_held(queries: Database | Queries, source: str, name: str) -> bool:
    held = await queries.fetch(
        """
        SELECT FROM @schema.installations WHERE source = $1 AND name = $2
        UNION ALL SELECT FROM @schema.logs WHERE source = $1 AND installation = $2 LIMIT 1
        """,
        source,
        name,
    )
    return bool(held)


async def is_listed(database: Database, source: str, name: str) -> bool:
    sql = "SELECT true FROM @fn.listed() WHERE source = $1 AND installation = $2"
    return bool(await database.value(sql, source, name))


def concerning(name: str, list_problems: Iterable[str]) -> list[str]:
    """The problems of the whole list, and those of its entry with this name.

    Each begins with the list's setting. A colon follows that only if it is about one entry.
    """
    return [
        problem
        for problem in list_problems
        if name in (words := problem.split()) or not words[0].endswith(":")
    ]
