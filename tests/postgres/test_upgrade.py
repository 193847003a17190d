"""What the first release stored opens whole. That release is installed from git and run."""

import asyncio
import itertools
from datetime import UTC, datetime, timedelta

import asyncpg
import pytest

from followd import Client
from tests.support.database import PATIENCE, TEST_TABLES, upto
from tests.support.releases import FIRST_RELEASE, install_from_git, running

pytestmark = pytest.mark.long

APP = """
import os
from followd import App, Skip

app = App()
RECORD = "INSERT INTO effects (handler, log_id, sequence, data) VALUES ($1, $2, $3, $4)"

@app.handler("effects")
async def keep(event, tx):
    if event.type == "skipped":
        raise Skip("not wanted")
    if event.type == "failing" and not os.path.exists("mended"):
        raise ValueError("not mended yet")
    await tx.execute(RECORD, "effects", event.log_id, event.sequence, event.data)

@app.batch_handler("second")
async def keep_all(events, tx):
    await tx.executemany(RECORD, [("second", e.log_id, e.sequence, e.data) for e in events])
"""
DEFINITIONS = """
WITH ours AS (SELECT * FROM pg_class WHERE relnamespace = to_regnamespace($1) AND relkind <> 'c')
SELECT replace(line, $1::text, '') FROM (
    SELECT concat_ws(' ', relname, relkind, reloptions, relacl, pg_get_viewdef(oid),
                     pg_get_indexdef(oid)) FROM ours
    UNION ALL
    SELECT concat_ws(' ', relname, attnum, attname, format_type(atttypid, atttypmod), attnotnull,
                     attidentity, attgenerated, attstorage, attcompression,
                     pg_get_expr(adbin, adrelid))
    FROM ours JOIN pg_attribute ON attrelid = ours.oid AND attnum > 0
    LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    UNION ALL
    SELECT conname || pg_get_constraintdef(oid) FROM pg_constraint
    WHERE connamespace = to_regnamespace($1)
      AND contype <> 'n'  -- Postgres 18 names each NOT NULL, by its column's first name.
    UNION ALL
    SELECT concat(pg_get_functiondef(oid), proacl) FROM pg_proc
    WHERE pronamespace = to_regnamespace($1)
    UNION ALL
    SELECT typname FROM pg_type WHERE typnamespace = to_regnamespace($1)
) lines (line) ORDER BY 1
"""
STORED = ("logs", "pages", "pruned", "omissions", "handlers", "cursors", "work")
PUBLIC = ("followd.events", "followd.runs", "followd.interactions", "public.mine")


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """The settings that run the first release."""
    folder = tmp_path_factory.mktemp("first-release")
    install_from_git(FIRST_RELEASE, folder)
    return running(folder)


@pytest.fixture
def dsn(followd_dsn):
    return followd_dsn


@pytest.fixture
async def old_store(first, cli, db, tmp_path):
    (tmp_path / "handlers.py").write_text(APP)
    assert "at version 6" in (await cli("migrate", **first)).out
    await db.execute(TEST_TABLES)


@pytest.fixture
async def web_url(db, old_store, new_role):
    """A role with a view of the user's own, and the grants that the first release asked for."""
    role, url = await new_role()
    await db.execute(
        f"""
        CREATE VIEW mine AS SELECT e.*, r.status FROM followd.events e
            LEFT JOIN followd.runs r USING (log_id, run_id);
        GRANT USAGE ON SCHEMA followd TO {role};
        GRANT SELECT ON mine, followd.runs, followd.migrations, followd.logs, followd.pages,
            followd.pruned, followd.handlers, followd.work, followd.run_states TO {role}
        """
    )
    return url


async def test_the_migrations_end_at_the_checked_in_schema(first, cli, db):
    await cli("migrate", FOLLOWD_SCHEMA="schema_a", **first)
    assert "0007_" in (await cli("migrate", FOLLOWD_SCHEMA="schema_a")).out
    assert "schema.sql" in (await cli("migrate", FOLLOWD_SCHEMA="schema_b")).out
    assert await db.rows(DEFINITIONS, "schema_a") == await db.rows(DEFINITIONS, "schema_b")
    for schema in ("schema_a", "schema_b"):
        refused = await cli("migrate", FOLLOWD_SCHEMA=schema, **first)
        assert "upgrade followd" in refused.err


async def fill(cloud, db, cli, launch, first):
    """Have the first release store one of everything."""

    async def command(*args):
        result = await cli(*args, **first)
        assert result.status == 0, result

    long_ago = datetime.now(UTC) - timedelta(days=400)
    cloud.append("pruned", "wamp.run.completed", run_id="old", time=long_ago)
    for log in ("gap", "rewound", "erased") * 3:
        cloud.append(log)
    cloud.faults.hide("gap", 2)
    cloud.append("skip", "skipped")
    cloud.append("run", "wamp.run.completed", {"text": "kept"}, run_id="r")
    cloud.open_interaction("run", "question")
    old = await launch("handlers:app", FOLLOWD_RETENTION="365d", **first)
    await old.logs.seen("pruned")
    cloud.faults.truncate("rewound", keep=1)
    for _ in range(3):
        cloud.append("rewound")
    await db.trouble("gap"), await db.trouble("rewound")
    await asyncio.gather(command("accept-gap", "gap"), command("accept-gap", "rewound"))
    await db.until("SELECT stored = 4 FROM followd.logs WHERE log_id = 'rewound#2'")
    await db.until("SELECT true FROM followd.interactions")
    await db.drained()
    await asyncio.gather(command("erase", "erased"), command("pause", "second"))
    for type in ("fine", "failing", "fine"):
        cloud.append("failing", type)
    await db.failure("failing")
    await db.until("SELECT stored = 3 FROM followd.logs WHERE log_id = 'failing'")
    assert await old.stop() == 0


async def test_a_store_that_the_first_release_filled(
    cloud, db, cli, launch, first, web_url, tmp_path
):
    await fill(cloud, db, cli, launch, first)
    queries = []
    for table in (*(f"followd.{name}" for name in STORED), *PUBLIC):
        width = len((await (await db.connection()).prepare(f"TABLE {table}")).get_attributes())
        columns = ", ".join(f"c{n}" for n in range(width))
        queries.append(f"SELECT ROW({columns})::text FROM {table} old ({columns}) ORDER BY 1")
    queries += [f"SELECT pg_relation_filenode('followd.{name}')" for name in STORED]
    before = [await db.rows(query) for query in queries]
    assert all(before)
    checkpoint = "SELECT origin, watermark, swept_at FROM followd."
    watermarks = await db.rows(f"{checkpoint}sources")
    assert (await cli("migrate")).status == 0
    assert [await db.rows(query) for query in queries] == before
    assert await db.rows(f"{checkpoint}installations WHERE name = 'default'") == watermarks

    status = (await cli("status", "--json")).json
    assert [(each["log_id"], each["sequence"]) for each in status["failures"]] == [("failing", 2)]
    assert sorted(each["kind"] for each in status["omissions"]) == ["gap", "rewind", "skip"]
    assert {each["name"]: each["state"] for each in status["handlers"]}["second"] == "paused"
    web = await asyncpg.connect(web_url)
    assert await web.fetchval("SELECT status FROM mine WHERE run_id = 'r'") == "completed"
    await web.close()
    async with Client(web_url) as client:
        assert (await client.wait_for_run("pruned", "old", timeout=PATIENCE)).time.year > 2000
        assert (await anext(client.events("run"))).data == {"text": "kept"}

    (tmp_path / "mended").touch()
    fetches = cloud.stats.by_route["page"] + cloud.stats.by_route["stream"]
    new = await launch("handlers:app", FOLLOWD_MAX_STREAMS=0)
    await new.logs.seen("source_connected")
    await cli("resume", "second")
    cloud.append("erased")
    cloud.append("new")
    await db.until("SELECT true FROM followd.logs WHERE log_id = 'new' AND stored = 1")
    await db.drained()
    expected = {
        "pruned": [1], "gap": [1, 3], "rewound": upto(3), "rewound#2": [2, 3, 4],
        "erased": upto(3), "run": [1, 2], "failing": upto(3), "new": [1],
    }  # fmt: skip
    assert await db.effects() == expected
    assert await db.effects(handler="second") == expected | {"skip": [1]}
    # One page of the new Session, and one request that proves whose the credential is.
    assert cloud.stats.by_route["page"] + cloud.stats.by_route["stream"] <= fetches + 2


@pytest.mark.usefixtures("old_store")
async def test_replicas_of_the_first_release_at_work_during_the_migration(cloud, db, launch, first):
    async def keep_appending():
        for tick in itertools.count():
            cloud.append(f"s{tick % 7}")
            await asyncio.sleep(0.003)

    load = asyncio.create_task(keep_appending())
    old = [await launch("handlers:app", **first) for _ in range(2)]
    for replica in old:
        await replica.logs.seen("started")
    await db.effects(100)
    new = await launch("handlers:app")
    await new.logs.seen("migrated")
    assert all([await replica.exited() for replica in old])
    await new.logs.seen("source_connected")
    load.cancel()
    expected = {log: upto(cloud.head(log)) for log in cloud.sessions}
    await db.stored(sum(map(len, expected.values())))
    await db.drained()
    assert await db.effects() == expected
    assert await db.effects(handler="second") == expected


async def test_a_hidden_table_is_refused_before_the_migration(old_store, cloud, cli, db, dsn):
    await db.execute("CREATE TABLE public.sessions ()")
    url = f"{dsn}{'&' if '?' in dsn else '?'}search_path=followd,public"
    for command in ("doctor", "run"):
        refused = await cli(command, "handlers:app", FOLLOWD_DATABASE_URL=url)
        assert "hides public.sessions" in refused.out + refused.err
        assert "SET SCHEMA" not in refused.out + refused.err
    assert await db.rows("SELECT max(version) FROM followd.migrations") == [(6,)]
