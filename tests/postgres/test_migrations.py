"""Migrating: who may, what it waits for, and which releases the schema serves afterwards."""

import asyncio
import itertools
import re

import asyncpg
import pytest

from followd import App, Client, FollowdError
from followd.postgres.database import Database
from followd.postgres.migrate import migrate
from followd.postgres.release import FUNCTION_SET, SCHEMA_VERSION
from tests.support.database import PATIENCE, record, upto
from tests.support.releases import make_successor, running
from tests.support.replicas import authors, start_leader

FUNCTION_SETS = r"""
SELECT array_agg(DISTINCT substring(name FROM '_([0-9a-f]{8})$')) FROM (
    SELECT proname FROM pg_proc WHERE pronamespace = 'followd'::regnamespace AND NOT prosecdef
    UNION ALL
    SELECT relname FROM pg_class WHERE relnamespace = 'followd'::regnamespace AND relkind = 'c'
) objects (name)
"""


@pytest.fixture(scope="module")
def successors(tmp_path_factory):
    """The settings that run the next release, and the one after it."""
    folders = [tmp_path_factory.mktemp("release") for _ in range(2)]
    for steps, folder in enumerate(folders, 1):
        make_successor(folder, steps)
    return [running(folder) for folder in folders]


@pytest.mark.console_script
@pytest.mark.long
async def test_migrating_can_be_left_to_the_command(cloud, db, cli, follow, app):
    settings = {"FOLLOWD_SCHEMA": "later", "FOLLOWD_MIGRATE": "false"}
    result = await cli("run", **settings)
    assert (result.status, await db.value("SELECT to_regnamespace('later')")) == (1, None)
    assert "run `followd migrate`" in result.err
    assert (await cli("migrate", **settings)).status == 0
    cloud.append("s")
    await follow(app, **settings)
    assert await db.effects(1) == {"s": [1]}


@pytest.mark.long
async def test_this_release_works_on_the_next_ones_schema(
    cloud, db, cli, launch, client, successors
):
    async def follow_a_run(number):
        cloud.open_interaction("s", f"q{number}")
        cloud.append("s", "wamp.run.completed", run_id=f"r{number}")
        await client.wait_for_run("s", f"r{number}", after="effects", timeout=PATIENCE)
        assert await client.is_open("s", f"q{number}", timeout=PATIENCE)
        assert (await anext(client.events("s", after=2 * number - 1))).run_id == f"r{number}"
        await db.drained()

    handlers = {"effects": {}, "listener": {"after": "effects"}}
    old = await start_leader(launch, handlers, NAME="old")
    await follow_a_run(1)
    assert "_next.sql" in (await cli("migrate", **successors[0])).out
    await follow_a_run(2)
    assert await old.stop() == 0
    assert [entry for entry in old.logs if entry["level"] != "info"] == []

    new = await start_leader(launch, handlers, NAME="new", **successors[0])
    await follow_a_run(3)
    assert await new.stop() == 0
    rolled_back = await start_leader(launch, handlers, NAME="rolled back")
    await follow_a_run(4)
    assert rolled_back.logs.named("migrated") == []
    assert await db.effects() == {"s": upto(8)}
    assert await authors(db) == ["old"] * 4 + ["new"] * 2 + ["rolled back"] * 2

    replay = ("replay", "tests.support.replica_app:app", "effects")
    for command in (["status"], ["doctor"], ["verify", "--deep"], replay, ["erase", "s"]):
        result = await cli(*command)
        assert result.status == 0, result


@pytest.mark.long
async def test_a_release_two_behind_is_refused_with_the_reason(cloud, db, cli, client, successors):
    assert await client.erase("connects") == 0
    for successor in successors:
        assert (await cli("migrate", **successor)).status == 0
    sets = await db.value(FUNCTION_SETS)
    assert len(sets) == 2
    assert FUNCTION_SET not in sets
    reason = f"is at version {SCHEMA_VERSION + 2} and serves only followd .*; upgrade followd"
    for command in ("run", "migrate", "status"):
        result = await cli(command)
        assert result.status == 1
        assert re.search(reason, result.err)
    with pytest.raises(FollowdError, match="upgrade followd"):
        await client.wait_for_run("s", "r", timeout=PATIENCE)
    async with Client(db.url) as fresh:
        with pytest.raises(FollowdError, match=reason):
            await fresh.wait_for_run("s", "r", timeout=PATIENCE)


@pytest.mark.long
async def test_the_release_that_was_rolled_back_to_survives_the_next_upgrade(
    cloud, db, cli, launch, successors
):
    assert (await cli("migrate", **successors[0])).status == 0
    await start_leader(launch)
    assert (await cli("migrate", **successors[1])).status == 0
    cloud.append("s")
    assert await db.effects(1) == {"s": [1]}


@pytest.mark.long
async def test_a_migration_that_meets_a_lock_holds_nothing_up(cloud, db, launch, successors):
    await start_leader(launch)
    reader = await asyncpg.connect(db.url, server_settings={"application_name": "a-report"})
    await reader.execute("BEGIN; SELECT FROM followd.events")
    new = await launch("tests.support.replica_app:app", **successors[0])
    waiting = await new.logs.seen("migration_waiting")
    assert "a-report" in waiting["lock_held_by"]
    cloud.append("s")
    assert await db.effects(1) == {"s": [1]}
    assert new.logs.named("migrated") == []
    await reader.close()
    await new.logs.seen("started")


@pytest.mark.long
async def test_a_migration_of_every_table_gets_through_steady_work(
    cloud, db, cli, follow, successors
):
    async def keep_appending():
        for tick in itertools.count():
            cloud.append(f"s{tick % 20}")
            await asyncio.sleep(0.005)

    async def slowly(events, tx):
        for event in events:
            await record(event, tx)
        await asyncio.sleep(0.7)

    app = App()
    app.batch_handler("effects")(slowly)
    await follow(app)
    load = asyncio.create_task(keep_appending())
    await db.effects(20)
    assert "_next.sql" in (await cli("migrate", **successors[0])).out
    load.cancel()
    expected = {log: upto(cloud.head(log)) for log in cloud.sessions}
    assert await db.effects(sum(map(len, expected.values()))) == expected


async def test_the_functions_that_run_as_the_owner_are_closed_by_default(db):
    assert await db.rows(
        "SELECT proname, proconfig[:1], has_function_privilege('public', oid, 'EXECUTE')"
        " FROM pg_proc WHERE pronamespace = 'followd'::regnamespace AND prosecdef ORDER BY 1"
    ) == [
        ("client_erase", ["search_path=pg_catalog, pg_temp"], False),
        ("client_read", ["search_path=pg_catalog, pg_temp"], False),
        ("find_events", ["search_path=pg_catalog, pg_temp"], False),
    ]


@pytest.mark.parametrize("column", ["name text", "version text", "version bigint DEFAULT 20240101"])
async def test_another_programs_migrations_are_not_taken_for_the_ledger(dsn, db, column):
    await db.execute(
        f"CREATE SCHEMA theirs; CREATE TABLE theirs.migrations ({column});"
        " INSERT INTO theirs.migrations DEFAULT VALUES"
    )
    database = await Database.open(dsn, "theirs")
    try:
        with pytest.raises(FollowdError, match="holds other things"):
            await migrate(database)
    finally:
        await database.close()
