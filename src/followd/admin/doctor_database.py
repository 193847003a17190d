"""What `followd doctor` checks of the database."""

import time
from collections.abc import AsyncIterator

from followd.admin.check_result import CheckResult, fail, ok, warn
from followd.admin.health import faults_of
from followd.errors import FollowdError
from followd.postgres import search_path
from followd.postgres.database import Database
from followd.postgres.ledger import read_ledger, require_current
from followd.store.summary import read_summary

_FACTS = """
SELECT current_setting('server_version') AS version,
       current_setting('fsync') = 'on'
           AND current_setting('synchronous_commit') <> 'off' AS durable,
       current_setting('autovacuum') = 'on' AS autovacuum,
       current_setting('max_connections')::integer AS max_connections,
       coalesce((SELECT has_schema_privilege(oid, 'CREATE') FROM pg_namespace WHERE nspname = $1),
                has_database_privilege(current_database(), 'CREATE')) AS may_migrate,
       abs(date_part('epoch', clock_timestamp()) - $2) AS skew
"""


async def check_database(
    database: Database, connections: int, *, migrates: bool, writes: bool = True
) -> AsyncIterator[CheckResult]:
    """`writes` if the app has a handler that gets a transaction."""
    await database.fetch("SELECT")  # Connect first, so that only the query is timed.
    (facts,) = await database.fetch(_FACTS, database.schema, time.time())
    pooled = "through a pooler, so other replicas hear of work by polling"
    route = pooled if database.pooled else "directly"
    yield ok(f"Postgres {facts['version'].split()[0]} is writable, and reached {route}")

    if not facts["durable"]:
        yield warn("fsync or synchronous_commit is off, so a crash can undo commits; turn both on")
    if not facts["autovacuum"]:
        yield warn("autovacuum is off, so followd's queue will bloat; turn it on")
    if 2 * connections > facts["max_connections"] and not database.pooled:
        yield warn(
            f"a replica may open {connections} connections, and max_connections is "
            f"{facts['max_connections']}; raise it, or lower FOLLOWD_MAX_CONNECTIONS"
        )
    if facts["skew"] > 5:
        yield warn(f"this clock and Postgres's differ by {facts['skew']:.0f} s; run NTP on both")

    if writes:
        await search_path.refuse_hiding(database.fetch, database.schema)
    if await search_path.is_on_path(database.fetch, database.schema):
        yield warn(
            f"the schema {database.schema!r} is on this role's search_path, so a handler fails if "
            "an unqualified name such as `runs` or `events` would mean followd's; "
            f"{await search_path.remedy(database.fetch, database.schema)}",
        )

    ledger = await read_ledger(database)
    ledger.refuse_if_outgrown()
    if migrates and not ledger.serves_this_release:
        if not facts["may_migrate"]:
            raise FollowdError(
                "this role may not create followd's schema; have an administrator run: "
                f'CREATE SCHEMA "{database.schema}" AUTHORIZATION <this role>'
            )
        yield ok(f"`followd run` will create or upgrade the schema {database.schema!r}")
        return
    await require_current(database)
    yield ok(f"the schema {database.schema!r} is up to date")
    summary = await read_summary(database)
    # These checks write nothing, so only a running replica can tell of a full disk.
    for replica in summary.replicas:
        for fault in faults_of(replica):
            yield fail(fault)
    stuck = sum(s.set_aside for s in summary.sources) + sum(h.failing for h in summary.handlers)
    if stuck:
        yield warn(f"logs that are set aside or failing: {stuck}; see `followd status`")
