"""Keeping a handler's unqualified names away from followd's tables.

The search path itself is left alone. The user's other connections share it, and may have made
tables in followd's schema that the handlers must go on finding.
"""

import re
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from typing import Any

from followd.errors import FollowdError
from followd.postgres.release import MIGRATIONS, SCHEMA

Fetch = Callable[..., Awaitable[Sequence[Any]]]

# Before the first migration the schema is missing from `current_schemas`, so the setting is read.
_PATH = """
WITH path AS (
    SELECT place, entry, CASE name WHEN '$user' THEN current_user::text ELSE name END AS name
    FROM regexp_matches(current_setting('search_path'), '(?:"(?:[^"]|"")*"|[^,\\s])+', 'g')
             WITH ORDINALITY AS found(parts, place),
         LATERAL (SELECT parts[1]) AS whole(entry),
         LATERAL (SELECT CASE WHEN entry LIKE '"%' THEN replace(btrim(entry, '"'), '""', '"')
                              ELSE lower(entry) END) AS plain(name)
)
"""
_ON_PATH = f"{_PATH} SELECT FROM path WHERE name = $1"
_HIDDEN = f"""{_PATH}
SELECT format('%I.%I', nspname, relname)
FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace JOIN path ON name = nspname
WHERE relname = ANY ($2::text[]) AND relkind IN ('r', 'p', 'v', 'm', 'f') AND nspname <> $1
GROUP BY nspname, relname
HAVING min(place) > (SELECT min(place) FROM path WHERE name = $1)
   AND NOT EXISTS (
       SELECT FROM pg_class c JOIN pg_namespace s ON s.oid = c.relnamespace
       JOIN path earlier ON earlier.name = s.nspname
       WHERE c.relname = pg_class.relname
         AND earlier.place < (SELECT min(place) FROM path WHERE name = $1))
ORDER BY 1
"""
_REACHED = """
SELECT relname::text FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
WHERE nspname = $1 AND relname = ANY ($2::text[]) AND pg_table_is_visible(pg_class.oid)
"""
_REMEDY = f"""{_PATH}
SELECT format('ALTER ROLE %I IN DATABASE %I SET search_path = ', session_user, current_database()),
       (SELECT string_agg(entry, ', ' ORDER BY place) FROM path WHERE name <> $1),
       (SELECT quote_ident(name) FROM path JOIN pg_namespace ON nspname = name
        WHERE name <> $1 ORDER BY place LIMIT 1),
       ARRAY(SELECT format('%I.%I', nspname, relname)
             FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
             WHERE nspname = $1 AND relname <> ALL ($2::text[])
               AND relkind IN ('r', 'p', 'v', 'm', 'f') ORDER BY 1),
       (SELECT source = 'client' FROM pg_settings WHERE name = 'search_path')
"""


@cache
def own_tables() -> frozenset[str]:
    """The names of followd's tables and views. The catalog cannot tell them from the user's."""
    return frozenset(re.findall(r"CREATE (?:UNLOGGED )?(?:TABLE|VIEW) @schema\.(\w+)", SCHEMA))


async def is_on_path(fetch: Fetch, schema: str) -> bool:
    return bool(await fetch(_ON_PATH, schema))


async def refuse_hiding(fetch: Fetch, schema: str) -> None:
    """Raise if a table of the user's is behind one of followd's on the search path."""
    if hidden := await fetch(_HIDDEN, schema, list(own_tables())):
        raise FollowdError(
            f"followd's schema {schema!r} is on this role's search_path, and hides "
            f"{', '.join(row[0] for row in hidden)} from handlers; {await remedy(fetch, schema)}"
        )


async def refuse_reaching(fetch: Fetch, schema: str, names: set[str]) -> None:
    """Raise if one of these unqualified names means a table of followd's."""
    if reached := await fetch(_REACHED, schema, list(names)):
        name = reached[0][0]
        raise FollowdError(
            f"`{name}` would mean followd's own {schema}.{name}, whose schema is on this role's "
            f"search_path; write the schema that you mean, or {await remedy(fetch, schema)}"
        )


async def remedy(fetch: Fetch, schema: str) -> str:
    # Until a migration has run, what it drops is still followd's, and must not be moved.
    migrations = "".join(sql for _, sql in MIGRATIONS.values())
    ours = [*own_tables(), *re.findall(r"DROP (?:TABLE|VIEW) @schema\.(\w+)", migrations)]
    ((alter_role, rest, home, theirs, from_url),) = await fetch(_REMEDY, schema, ours)
    if schema == "public" and not home:
        return "make a schema for your own tables, and put it first on the search_path"
    moves = [f"ALTER TABLE {table} SET SCHEMA {home or 'public'};" for table in theirs]
    steps = " ".join([f"{alter_role}{rest or 'public'};", *moves])
    return f"{'take search_path out of FOLLOWD_DATABASE_URL, and ' if from_url else ''}run: {steps}"
