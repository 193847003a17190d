import asyncio
import gc
import logging
import os
import signal
import uuid
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from hypothesis import settings as hypothesis_settings

import followd
from followd import App, Client, Settings
from followd.postgres.database import Database
from followd.testing import Limits, WampSimulator, WardrikSimulator
from followd.testing.pytest_plugin import fresh_database
from tests.support import processes
from tests.support.brisk import brisk as brisk
from tests.support.brisk import brisk_installations as brisk_installations
from tests.support.brisk import brisk_tokens as brisk_tokens
from tests.support.database import Db, as_role, prepare, record
from tests.support.effects import check_exactly_once
from tests.support.logs import Entries
from tests.support.pgbouncer import pgbouncer
from tests.support.postgres_proxy import Proxy

PACKAGE = Path(followd.__file__).parent

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")


def pytest_configure(config):
    # A shell starts a background job with SIGINT ignored, which the tests' processes would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for marker in (
        "long: `make test-long` runs it, and `make test` does not",
        "many_cases: `make test` runs its first case, and `make test-long` the others",
        "repeats_effects: the test means to repeat effects, so they are not checked at its end",
        "console_script: `cli` and `launch` start the installed script, and do not fork",
    ):
        config.addinivalue_line("markers", marker)


@pytest.hookimpl(tryfirst=True)  # It must come before pytest picks tests by their marks.
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("many_cases") and any(item.callspec.indices.values()):
            item.add_marker("long")


def pytest_collection_finish():
    # The modules and tests live to the end, so the collector need not look at them again.
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_settings(monkeypatch, tmp_path):
    """Neither the developer's environment nor their .env reaches a test."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        ours = name.startswith(("FOLLOWD_", "WAMP_", "WARDRIK_", "DATABASE_URL"))
        if ours and name not in ("FOLLOWD_POSTGRES_BIN", "FOLLOWD_TEST_DATABASE_URL"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def template(followd_postgres):
    with fresh_database(followd_postgres) as url:
        asyncio.run(prepare(url))
        yield urlsplit(url).path[1:]


@pytest.fixture
def dsn(followd_postgres, template):
    """A migrated database with an `effects` table."""
    with fresh_database(followd_postgres, template) as url:
        yield url


@pytest.fixture
def db_url(dsn):
    """Override this where the test must reach the database by another way than followd does."""
    return dsn


@pytest.fixture
async def db(db_url, request):
    """Checks the effects at the end. Fixtures that run replicas ask for it, so they stop first."""
    with closing(Db(db_url)) as db:
        yield db
        # A new connection has none of the test's settings, locks or open transactions.
        db.close()
        if not request.node.get_closest_marker("repeats_effects"):
            # A test may end with its server down.
            with suppress(ConnectionRefusedError):
                await check_exactly_once(db)


@pytest.fixture
async def store(dsn):
    """The database as followd's own modules take it."""
    database = await Database.open(dsn)
    yield database
    await database.close()


@pytest.fixture
async def proxy(dsn):
    """A network to the database that the test can break."""
    async with Proxy(dsn) as proxy:
        yield proxy


@pytest.fixture
async def pooled(dsn):
    """The database's URL through PgBouncer."""
    async with pgbouncer(dsn) as url:
        yield url


@pytest.fixture
async def new_role(db):
    """`await new_role()` gives the name and the URL of a role that may only log in.

    Fixtures that run replicas ask for it, so they stop first. Dropping a role could otherwise
    deadlock with a replica's queries.
    """
    names = []

    async def create():
        names.append(name := f"role_{uuid.uuid4().hex}")
        await db.execute(f"CREATE ROLE {name} LOGIN PASSWORD '{name}'")
        return name, as_role(db.url, name, name)

    yield create
    for name in names:
        # What it owns is kept, since the check of the effects is still to come.
        await db.execute(
            f"REASSIGN OWNED BY {name} TO CURRENT_USER; DROP OWNED BY {name}; DROP ROLE {name}"
        )


@pytest.fixture
def limits():
    """Override or parametrize this for another Cloud."""
    return Limits.unlimited(notice_interval=0.01)


@pytest.fixture
async def cloud(limits):
    async with WampSimulator(limits=limits) as simulator:
        yield simulator


@pytest.fixture
async def wardrik():
    async with WardrikSimulator() as simulator:
        yield simulator


@pytest.fixture
async def client(dsn):
    async with Client(dsn) as client:
        yield client


@pytest.fixture
def env(dsn, request):
    """The settings for whichever simulators the test uses, with the long waits shortened."""
    values = {
        "FOLLOWD_DATABASE_URL": dsn,
        "FOLLOWD_LISTEN": "127.0.0.1:0",
        "FOLLOWD_RECONNECT_SPREAD": "50ms",
        "FOLLOWD_RETRY_CAP": "100ms",
        "FOLLOWD_SHUTDOWN_TIMEOUT": "1s",
    }
    for fixture, prefix in (("cloud", "WAMP"), ("wardrik", "WARDRIK")):
        if fixture in request.fixturenames:
            simulator = request.getfixturevalue(fixture)
            values |= {f"{prefix}_API": simulator.url, f"{prefix}_TOKEN": simulator.token}
    return values


@pytest.fixture
def logs():
    """What services in this process log."""
    entries = Entries()

    class Capture(logging.Handler):
        def emit(self, record):
            entries.add({**record.followd, "level": record.levelname.lower()})

    logger, handler = logging.getLogger("followd"), Capture()
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    yield entries
    logger.removeHandler(handler)
    logger.setLevel(logging.NOTSET)


@pytest.fixture
def app():
    """An app whose one handler records each Event in `effects`."""
    app = App()
    app.handler("effects")(record)
    return app


class Follower:
    def __init__(self, task, url):
        self.task = task
        self.url = url

    async def stop(self):
        self.task.cancel()
        with suppress(asyncio.CancelledError):
            await self.task


@pytest.fixture
async def follow(env, db, new_role, logs, monkeypatch):
    """`await follow(app, NAME=value)` starts a replica in this process. A leaked task fails."""
    followers = []

    async def start(app, **overrides):
        with monkeypatch.context() as patch:
            for name, value in (env | overrides).items():
                if value is not None:
                    patch.setenv(name, str(value))
            settings = Settings.load()
        started = asyncio.create_task(logs.seen("started", len(logs.named("started")) + 1))
        task = asyncio.create_task(app.run(settings))
        await asyncio.wait([task, started], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            started.cancel()
            task.result()
        followers.append(Follower(task, f"http://{started.result()['listen']}"))
        return followers[-1]

    yield start
    for follower in followers:
        await follower.stop()
    leaked = [
        task
        for task in asyncio.all_tasks()
        if (file := Path(task.get_coro().cr_code.co_filename)).is_relative_to(PACKAGE)
        and not file.is_relative_to(PACKAGE / "testing")
        and not task.cancelling()
    ]
    assert leaked == []


@pytest.fixture
def start_process(request):
    real = request.node.get_closest_marker("console_script")
    return processes.spawn if real else processes.fork


@pytest.fixture
def cli(env, db, tmp_path, start_process):
    """`await cli("status", NAME=value)` runs a command to its end."""
    return lambda *args, **overrides: processes.command(
        args, env | overrides, tmp_path, start_process
    )


@pytest.fixture
def status(cli, db):
    """`await status("Caught up")` gives the command's text once it has each of the phrases."""

    async def once_it_says(*phrases):
        async def look():
            text = " ".join((await cli("status")).out.split())
            return all(phrase in text for phrase in phrases) and text

        return await db.until(look)

    return once_it_says


@pytest.fixture
async def launch(env, db, new_role, tmp_path, start_process):
    """`await launch("module:app", NAME=value)` starts `followd run` in a process."""
    replicas = []

    async def start(*args, **overrides):
        process = await start_process(["run", *args], env | overrides, tmp_path)
        replicas.append(processes.Replica(process))
        return replicas[-1]

    yield start
    for replica in replicas:
        await replica.kill()
        print("".join(replica.output[-50:]))
