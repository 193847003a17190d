"""The ledger: the tables that record which releases of followd can work on a schema."""

import re
from importlib.metadata import version
from typing import NamedTuple

import asyncpg

from followd.errors import FollowdError
from followd.postgres.database import Database, Queries
from followd.postgres.release import FUNCTION_SET, SCHEMA_VERSION
from followd.text import describe


class Release(NamedTuple):
    name: str
    schema_version: int
    function_set: str

    @property
    def age(self) -> tuple[int, ...]:
        """Sorts older releases first."""
        return (self.schema_version, *map(int, re.findall(r"\d+", self.name)[:3]))


THIS_RELEASE = Release(version("followd"), SCHEMA_VERSION, FUNCTION_SET)


class Ledger(NamedTuple):
    schema: str
    version: int
    """0 while there is no schema."""
    releases: list[Release]
    """Those whose functions are installed, the latest last."""

    @property
    def serves_this_release(self) -> bool:
        return any(release.function_set == FUNCTION_SET for release in self.releases)

    def refuse_if_outgrown(self) -> None:
        """Raise if later releases have migrated the schema so far that this one cannot use it."""
        later = [release for release in self.releases if release.age > THIS_RELEASE.age]
        if (later or self.version > SCHEMA_VERSION) and not self.serves_this_release:
            served = " and ".join(dict.fromkeys(release.name for release in self.releases))
            raise FollowdError(
                f"the schema {self.schema!r} is at version {self.version} and serves only followd "
                f"{served}, but this is {THIS_RELEASE.name}; upgrade followd"
            )


async def read_ledger(queries: Database | Queries) -> Ledger:
    # pg_tables, because a cached name look-up may predate the migration that we waited for.
    tables = await queries.value(
        "SELECT ARRAY(SELECT tablename FROM pg_tables WHERE schemaname = $1)", queries.schema
    )
    ledger = Ledger(queries.schema, 0, [])
    try:
        # Other programs keep a table named `migrations` too.
        if {"migrations", "logs", "cursors", "pages"} <= set(tables):
            reached = await queries.value("SELECT max(version) FROM @schema.migrations")
            ledger = ledger._replace(version=reached)
        if ledger.version and "releases" in tables:
            rows = await queries.fetch(
                "SELECT release, schema_version, function_set FROM @schema.releases"
                " ORDER BY installed"
            )
            ledger.releases.extend(Release(*row) for row in rows)
    except asyncpg.InsufficientPrivilegeError as error:
        raise FollowdError(
            f"this role may not use the schema {queries.schema!r} ({describe(error)}); "
            "use followd's role, or grant this one access"
        ) from None
    return ledger


async def require_current(database: Database) -> None:
    """Raise unless this release can work on the schema as it is."""
    ledger = await read_ledger(database)
    ledger.refuse_if_outgrown()
    if not ledger.serves_this_release:
        raise FollowdError(
            f"the schema {database.schema!r} is at version {ledger.version}, and has not been "
            f"migrated for followd {THIS_RELEASE.name}; run `followd migrate`, or check "
            "FOLLOWD_DATABASE_URL and FOLLOWD_SCHEMA"
        )


async def current_or_closed(database: Database) -> Database:
    """`require_current` for a database that was just opened, which is closed if that raises."""
    try:
        await require_current(database)
    except BaseException:
        await database.close()
        raise
    return database
