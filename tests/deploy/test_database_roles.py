"""Runs the SQL of docs/database.md, and has each role do its job and no more.

The administrator is a managed service's: it owns the database and has CREATEROLE, and no more.
"""

import re
import uuid
from contextlib import aclosing, closing

import asyncpg
import pytest

from followd import App, Client, FollowdError
from tests.deploy.shipped import code_blocks
from tests.support.database import PATIENCE, Db, as_role

ROLE = re.compile(r"\bfollowd_(?:owner|service|web|analyst)\b")
BLOCKS = {
    block.partition("\n")[0].removeprefix("-- "): block
    for block in code_blocks("database.md", "sql")
}


class Roles:
    """Roles belong to the whole server, so each test has its own under a suffix."""

    def __init__(self, db):
        self._db = db
        self._suffix = f"_{uuid.uuid4().hex[:12]}"

    async def run(self, *titles):
        for title in titles:
            await self.administer(ROLE.sub(rf"\g<0>{self._suffix}", BLOCKS[title]))

    async def add_administrator(self):
        name = f"followd_admin{self._suffix}"
        database = await self._db.value("SELECT current_database()")
        await self._db.execute(
            f"CREATE ROLE {name} LOGIN CREATEROLE PASSWORD 'change-me';"
            f"ALTER DATABASE {database} OWNER TO {name}"
        )

    async def administer(self, sql):
        with closing(Db(self.url("admin"))) as administrator:
            await administrator.execute(sql)

    def url(self, role):
        return as_role(self._db.url, f"followd_{role}{self._suffix}", "change-me")

    async def value(self, role, sql):
        connection = await asyncpg.connect(self.url(role))
        try:
            return await connection.fetchval(sql)
        finally:
            await connection.close()

    async def refused(self, role, sql):
        with pytest.raises(asyncpg.InsufficientPrivilegeError):
            await self.value(role, sql)

    async def drop(self):
        found = "SELECT rolname FROM pg_roles WHERE rolname LIKE '%' || $1 ORDER BY oid DESC"
        await self._db.execute(f"REASSIGN OWNED BY followd_admin{self._suffix} TO CURRENT_USER")
        for (name,) in await self._db.rows(found, self._suffix):
            await self._db.execute(f"DROP OWNED BY {name} CASCADE; DROP ROLE {name}")


@pytest.fixture
def dsn(followd_dsn):
    return followd_dsn


@pytest.fixture
async def roles(db):
    roles = Roles(db)
    await roles.add_administrator()
    await roles.administer("CREATE TABLE transcript (n serial, log_id text, sequence bigint)")
    yield roles
    await roles.drop()


@pytest.fixture
def app():
    app = App()

    @app.handler("transcript")
    async def keep(event, tx):
        await tx.execute("INSERT INTO transcript VALUES (DEFAULT, $1, $2)", "s", event.sequence)

    return app


@pytest.fixture
async def running(roles, cloud, cli, follow, app, request):
    """A service that has handled one Run, by default with a separate owner."""
    cloud.append("s", "wamp.run.started", run_id="r")
    cloud.open_interaction("s", "question")
    cloud.append("s", "wamp.run.completed", run_id="r")
    separate = getattr(request, "param", "A separate owner") == "A separate owner"
    await roles.run("A separate owner" if separate else "One role", "Your handlers' tables")
    if separate:
        migrated = await cli("migrate", FOLLOWD_DATABASE_URL=roles.url("owner"))
        assert migrated.status == 0, migrated.err
    service = roles.url("service")
    await follow(
        app, FOLLOWD_DATABASE_URL=service, FOLLOWD_MIGRATE=not separate, FOLLOWD_RETENTION="90d"
    )
    async with Client(service) as client:
        for handler in ("transcript", "followd.runs"):
            await client.wait_for_run("s", "r", after=handler, timeout=PATIENCE)


@pytest.mark.parametrize("running", ["One role", "A separate owner"], indirect=True)
@pytest.mark.many_cases
async def test_the_service_handles_events_and_runs_commands(running, roles, cli):
    assert await roles.value("service", "SELECT count(*) FROM transcript") == 3
    for command in (["status"], ["pause", "transcript"], ["erase", "s"]):
        result = await cli(*command, FOLLOWD_DATABASE_URL=roles.url("service"))
        assert result.status == 0, result.err


async def test_with_a_separate_owner_the_service_cannot_change_the_schema(running, roles):
    await roles.refused("service", "CREATE TABLE followd.extra ()")
    await roles.refused("service", "DROP TABLE followd.pages CASCADE")


async def test_a_web_app_gets_each_right_only_with_its_block(running, roles):
    await roles.run("A web app")
    async with Client(roles.url("web")) as client:
        ending = await client.wait_for_run("s", "r", after="transcript", timeout=PATIENCE)
        assert ending.outcome == "completed"
        async with aclosing(client.events("s")) as events:
            assert (await anext(events)).type == "wamp.run.started"
        assert await client.is_open("s", "question", timeout=PATIENCE)
        await roles.refused("web", "SELECT FROM followd.pages")
        with pytest.raises(FollowdError, match=r"GRANT EXECUTE ON FUNCTION .*client_erase"):
            await client.erase("s")

        await roles.run("To call erase")
        assert await client.erase("s") == 3
        assert await client.erase("not-seen-yet") == 0


async def test_analysts_read_the_three_views_and_nothing_else(running, roles):
    async with Client(roles.url("service")) as client:
        await client.open_interactions("s", timeout=PATIENCE)
    await roles.run("Analysts")
    for view, rows in {"events": 3, "runs": 1, "interactions": 1}.items():
        assert await roles.value("analyst", f"SELECT count(v.data) FROM followd.{view} v") == rows
    await roles.refused("analyst", "SELECT FROM followd.pages")
    await roles.refused("analyst", "SELECT followd.client_read('', NULL)")
    await roles.refused("analyst", "DELETE FROM followd.run_states")
