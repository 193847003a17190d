"""A database password that changes while followd runs."""

import asyncio
import re
import secrets
import threading
from contextlib import asynccontextmanager

import aiohttp
import asyncpg
import pytest

from followd import App, Client, FollowdError
from followd.testing import deliver, make_event
from followd.text import printable
from tests.support.database import PATIENCE, record
from tests.support.postgres_proxy import address_of
from tests.support.replicas import SHORT_LEASE

HANDLERS = """
import asyncio, pathlib, time
from followd import App

loops = []

async def password():
    loops.append(asyncio.get_running_loop())
    if loops[-1] is not loops[0]:
        await asyncio.Event().wait()  # As if it needed an HTTP session of the first loop.
    return pathlib.Path("password").read_text()

app = App(database_password=password)

@app.handler("blocks")
async def blocks(event, tx):
    while event.data.get("block"):
        time.sleep(0.05)

@app.on_reset("blocks")
async def forget(tx): ...
"""


class Login:
    """A role whose password is in a file, and not in its URL."""

    def __init__(self, db, name, file):
        self._db, self.name, self.file = db, name, file
        self.url = f"postgresql://{name}@{address_of(db.url)}/{db.url.rpartition('/')[2]}"

    async def rotate(self, *, tell=True):
        """Also ends the role's connections, as two idle minutes would."""
        self.password = f' "{secrets.token_hex(8)}" #@/'
        await self._db.execute(f"ALTER ROLE {self.name} PASSWORD '{self.password}'")
        if tell:
            self.tell()
        await self._db.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = $1",
            self.name,
        )

    def tell(self):
        self.file.write_bytes(f"\ufeff{self.password}\r\n".encode())

    async def provider(self):
        return self.password


@pytest.fixture
async def login(db, new_role, tmp_path):
    name, _ = await new_role()
    await db.execute(f"ALTER ROLE {name} SUPERUSER")
    login = Login(db, name, tmp_path / "secret")
    await login.rotate()
    return login


@pytest.fixture
def env(env, login):
    return env | {"FOLLOWD_DATABASE_URL": login.url}


@pytest.mark.parametrize("way", ["file", "async def", "def"])
@pytest.mark.long
async def test_the_service_its_client_and_its_url_follow_a_rotation(login, cloud, db, follow, way):
    async def use_the_url():
        await (await asyncpg.connect(app.database_url)).close()

    @asynccontextmanager
    async def lifespan():
        await use_the_url()
        yield

    def blocking():
        assert threading.current_thread() is not threading.main_thread()
        return login.password

    provider = {"async def": login.provider, "def": blocking}.get(way)
    app = App(lifespan=lifespan, database_password=provider)
    app.handler("effects")(record)
    file = None if provider else login.file
    stale = f"{login.url}?password=stale"
    await follow(app, FOLLOWD_DATABASE_PASSWORD_FILE=file, FOLLOWD_DATABASE_URL=stale)
    for count in (1, 2):
        cloud.append("s", "wamp.run.completed", run_id=f"r{count}")
        await app.client.wait_for_run("s", f"r{count}", after="effects", timeout=PATIENCE)
        await use_the_url()
        assert printable(f"<{login.password}>") == "<***>"
        await login.rotate()
    assert await db.effects(2) == {"s": [1, 2]}


async def test_a_refused_password_is_named_and_waited_out(login, cloud, db, follow, app):
    follower = await follow(app, FOLLOWD_DATABASE_PASSWORD_FILE=login.file)
    await login.rotate(tell=False)

    async def is_named():
        async with aiohttp.request("GET", f"{follower.url}/readyz") as reply:
            words = r"Postgres at \S+ refused the password.*FOLLOWD_DATABASE_PASSWORD_FILE"
            return reply.status == 503 and re.search(words, await reply.text())

    await db.until(is_named)
    cloud.append("s")
    login.tell()
    assert await db.effects(1) == {"s": [1]}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "cannot be read"),
        ("\n", "one line"),
        ("a\nb", "one line"),
        ("no", "refused the pass"),
    ],
)
async def test_a_wrong_file_stops_the_start(login, cloud, follow, tmp_path, content, words):
    if content:
        (tmp_path / "wrong").write_text(content)
    with pytest.raises(FollowdError, match=words) as raised:
        await follow(App(), FOLLOWD_DATABASE_PASSWORD_FILE=tmp_path / "wrong")
    assert "FOLLOWD_DATABASE_PASSWORD_FILE" in str(raised.value)


async def test_a_function_that_fails_is_asked_again(login, cloud, follow, logs):
    failures = [OSError("its message may hold a secret")]

    async def provider():
        if failures:
            raise failures.pop()
        return login.password

    await follow(App(database_password=provider))
    error = logs.named("database_unavailable")[0]["error"]
    assert error.startswith("App(database_password=...) gave no password: OSError at")
    assert "secret" not in error


@pytest.mark.long
async def test_the_watchdog_logs_in_though_the_function_needs_the_blocked_loop(
    login, cloud, db, launch, tmp_path
):
    (tmp_path / "handlers.py").write_text(HANDLERS)
    (tmp_path / "password").write_text(login.password)
    replica = await launch("handlers:app", FOLLOWD_LEASE=SHORT_LEASE)
    cloud.append("s", data={"block": True})
    await replica.logs.seen("event_loop_blocked")
    since = await db.value("SELECT now()")
    await db.until("SELECT expires_at > $1::timestamptz + '2s' FROM followd.replicas", since)


@pytest.mark.long
async def test_commands(login, cloud, db, follow, cli, tmp_path):
    (tmp_path / "handlers.py").write_text(HANDLERS)
    (tmp_path / "password").write_text(login.password)
    cloud.append("s", "wamp.run.completed", run_id="r")
    await follow(App(database_password=login.provider))
    await db.stored(1)
    assert "refused the password" in (await cli("status")).err
    for result in await asyncio.gather(
        cli("status", FOLLOWD_DATABASE_PASSWORD_FILE=login.file),
        cli("migrate", "--app", "handlers:app"),
        cli("verify", "--app", "handlers:app"),
        cli("doctor", "handlers:app"),
        cli("tail", "s", "--run", "r", "--app", "handlers:app"),
        cli("try", "handlers:app", "blocks", "s", "1"),
    ):
        assert result.status == 0, result.out + result.err


async def test_deliver_asks_the_app_unless_its_dsn_has_a_password(login, dsn, db):
    app = App(database_password=login.provider)
    app.handler("effects")(record)
    await deliver(app, [make_event("wamp.run.started", log_id="s", sequence=1)], login.url)
    await deliver(app, [make_event("wamp.run.started", log_id="s", sequence=2)], dsn)
    assert await db.effects(2) == {"s": [1, 2]}


async def test_a_client_by_itself(login, dsn, monkeypatch):
    monkeypatch.setenv("FOLLOWD_DATABASE_PASSWORD_FILE", str(login.file))
    async with (
        Client(login.url) as by_file,
        Client(f"{login.url}?password=stale", password=login.provider) as by_function,
        Client(dsn) as another_role,
    ):
        for _ in range(2):
            for client in (by_file, by_function, another_role):
                with pytest.raises(FollowdError, match="no handler"):
                    await client.wait_for_run("s", "r", after="nobody", timeout=PATIENCE)
            await login.rotate()


async def test_a_waiter_hears_of_a_password_that_stays_refused(login, monkeypatch):
    monkeypatch.setattr("followd.client.subscriptions._REFUSAL_PATIENCE", 0.1)
    async with Client(login.url, password=login.file.read_text) as client:
        login.file.write_text(login.password)
        await client.erase("connects")
        await login.rotate(tell=False)
        with pytest.raises(FollowdError, match=r"refused the password.*Client\(password="):
            await client.wait_for_run("s", "r", timeout=PATIENCE)
