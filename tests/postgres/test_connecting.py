"""Connection strings, PG* variables and TLS, against a server that insists on TLS and SCRAM."""

import asyncio
import os
import re
import resource
import shutil
import socket
import tempfile
from contextlib import asynccontextmanager
from urllib.parse import quote

import asyncpg
import pytest
import uvloop
from hypothesis import given
from hypothesis import strategies as st

from followd import App, FollowdError, Settings
from followd.admin.opening import open_database
from followd.dsn import postgres_url, read_url, write_url
from followd.postgres.connecting import Connector
from followd.postgres.database import Database, DatabaseUnavailable
from followd.postgres.password import with_password
from tests.support.pgbouncer import pgbouncer
from tests.support.postgres_proxy import address_of, free_port, moved_to
from tests.support.programs import program
from tests.support.tls_postgres import tls_postgres

PASSWORD = "p+s/w?r#d 100%"
URL = "postgresql://app:{password}@localhost:{port}/{database}"
BY_ADDRESS = URL.replace("localhost", "127.0.0.1")
BY_CERTIFICATE = "postgresql://by_certificate@localhost:{port}/{database}?sslmode=require"
PAIRS = f"user=app password = '{PASSWORD}' dbname={{database}} port={{port}}"
TRUSTED = {"SSL_CERT_FILE": "{folder}/ca.crt"}
ENCRYPTED = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"


@pytest.fixture(scope="module")
def server():
    async def add_roles(url):
        connection = await asyncpg.connect(url)
        for role in ("app", "plain_only", "by_certificate"):
            await connection.execute(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'")
        await connection.close()

    with tls_postgres() as server:
        asyncio.run(add_roles(server.admin_url))
        (server.folder / "services").write_text(
            f"\ufeff# Ours\r\n[main]\r\nhost=localhost\r\n  port={server.port}\r\nuser=app\r\n"
            f"password={PASSWORD}\r\ndbname={server.database}\r\nconnect_timeout=9\r\n"
            "[bound]\nchannel_binding=require\n"
        )
        (server.folder / "pgpass").write_text(f"*:*:*:app:{PASSWORD}\n")
        (server.folder / "pgpass").chmod(0o600)
        yield server


@pytest.fixture
def written(server, monkeypatch, tmp_path):
    """Fills the server's details into a connection string, and sets the variables."""
    monkeypatch.setenv("HOME", str(tmp_path))
    values = vars(server) | {"password": quote(PASSWORD, safe=""), "closed": free_port()}

    def write(text, variables=()):
        for name, value in dict(variables).items():
            monkeypatch.setenv(name, value.format(**values))
        return text.format(**values)

    return write


@asynccontextmanager
async def connection_to(dsn):
    connector = Connector(postgres_url(dsn), "test")
    await connector.probe()
    connection = await connector.connect(asyncpg.Connection)
    try:
        yield connection
    finally:
        connection.terminate()


async def value(dsn, query):
    async with connection_to(dsn) as connection:
        return await connection.fetchval(query)


async def complaint(dsn):
    """What followd says, which must be no outage and must hold no password."""
    with pytest.raises((FollowdError, ValueError)) as raised:
        await value(dsn, "SELECT")
    text = str(raised.value)
    assert not isinstance(raised.value, DatabaseUnavailable), text
    assert "unavailable" not in text
    assert "100%" not in text
    return text


WORKING = [
    (URL, {}),
    (URL + "?connect_timeout=10&keepalives=1&keepalives_idle=30&gssencmode=disable", {}),
    (URL + "?ssl=true&client_encoding=LATIN1&load_balance_hosts=random&", {}),
    (URL + "?sslmode=allow", {}),
    (URL + "?pgbouncer=true&connection_limit=1&schema=public&supa=base-pooler.x", {}),
    (URL.replace("postgresql", "postgresql+asyncpg") + "?prepared_statement_cache_size=0", {}),
    (URL.replace("{password}", "p+s/w?r#d%20100%25"), {}),
    ("postgres://localhost?user=app&password=p+s/w?r#d%20100%25&port={port}&dbname={database}", {}),
    (URL + "?sslmode=require&channel_binding=require", TRUSTED),
    (URL + "?channel_binding=require&sslrootcert={folder}/ca.crt", {}),
    (URL + "?sslrootcert=system", TRUSTED),
    (URL + "?sslmode=verify-full", TRUSTED),
    (URL, {"PGSSLMODE": "verify-full", "PGSSLROOTCERT": "system", **TRUSTED}),
    (BY_ADDRESS + "?sslmode=verify-ca&sslrootcert={folder}/ca.crt", {}),
    (BY_CERTIFICATE + "&sslcert={folder}/client.crt&sslkey={folder}/client.key", {}),
    (
        BY_CERTIFICATE + "&sslkey={folder}/locked.key&sslpassword=open%20sesame",
        {"PGSSLCERT": "{folder}/client.crt"},
    ),
    (PAIRS + " host=localhost sslmode=require target_session_attrs=primary", {}),
    (PAIRS + " hostaddr=127.0.0.1 sslmode=verify-ca sslrootcert={folder}/ca.crt", {}),
    (URL.replace("localhost:", "127.0.0.1:{closed},localhost:"), {}),
    (
        "postgresql://app:{password}@/{database}?host=127.0.0.1:{closed}&host=localhost:{port}",
        {},
    ),
    ("service=main", {"PGSERVICEFILE": "{folder}/services", "PGPORT": "{closed}"}),
    ("postgresql://", {"PGSERVICEFILE": "{folder}/services", "PGSERVICE": "main"}),
    (
        "postgresql://",
        {
            "PGHOST": "127.0.0.1,localhost",
            "PGPORT": "{closed},{port}",
            "PGUSER": "app",
            "PGDATABASE": "{database}",
            "PGPASSFILE": "{folder}/pgpass",
        },
    ),
]


@pytest.mark.parametrize(("dsn", "variables"), WORKING)
async def test_it_connects_and_so_does_the_url_that_an_app_is_given(written, dsn, variables):
    dsn = written(dsn, variables)
    assert await value(dsn, ENCRYPTED)

    app = App()
    async with app.running(Settings(database_url=dsn)):
        url = app.database_url
    connection = await asyncpg.connect(url)
    assert await connection.fetchval(ENCRYPTED)
    await connection.close()
    process = await asyncio.create_subprocess_exec(program("psql"), "-Xwqc", "", url)
    assert await process.wait() == 0


@pytest.mark.parametrize(
    "dsn",
    [
        URL.replace("app", "plain_only"),
        PAIRS + " host={folder} sslmode=require",
        "postgresql+pg8000://app:{password}@/{database}?unix_sock={folder}/.s.PGSQL.{port}",
    ],
)
async def test_where_there_is_no_tls_to_be_had(written, dsn):
    assert await value(written(dsn), ENCRYPTED) is False


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_with_hostaddr_the_certificate_must_have_the_hosts_name(written, run):
    dsn = written(PAIRS + " hostaddr=127.0.0.1 sslrootcert=system", TRUSTED)
    assert run(value(f"{dsn} host=db.test", ENCRYPTED))
    assert "not valid for 'other.test'" in run(complaint(f"{dsn} host=other.test"))


async def test_a_long_token_as_a_cloud_gives_it(written, server):
    token = "db.test:5432/?Action=connect&X-Signature=" + "a%2F+" * 150
    await value(server.admin_url, f"CREATE ROLE by_token LOGIN PASSWORD '{token}'")
    app = App(database_password=lambda: token)
    settings = with_password(
        Settings(database_url=written(URL.replace("app:{password}", "by_token"))),
        app.password_provider,
    )
    await (await open_database(settings, "test", size=1)).close()
    async with app.running(settings):
        await (await asyncpg.connect(app.database_url)).close()


async def test_direct_tls(written):
    if int(await value(written(URL), "SHOW server_version_num")) < 170000:
        pytest.skip("direct TLS needs Postgres 17")
    assert await value(written(URL + "?sslmode=require&sslnegotiation=direct"), ENCRYPTED)


FAULTS = [
    (URL + "?sslmode=require&channel_binding=require", {}, "not trusted.*`channel_binding`"),
    (URL, {"PGCHANNELBINDING": "require"}, "not trusted.*PGCHANNELBINDING"),
    (URL + "?service=bound", {"PGSERVICEFILE": "{folder}/services"}, "not trusted.*'bound'"),
    (BY_ADDRESS + "?channel_binding=require", TRUSTED, "not valid for '127.0.0.1'"),
    (URL + "?sslmode=verify-full", {}, "not trusted.*system's.*set sslrootcert"),
    (URL + "?sslmode=verify-full&ssl=true", {}, "not trusted"),
    (URL + "?sslmode=require&sslrootcert={folder}/other.crt", {}, "not trusted.*other.crt"),
    (URL + "?sslrootcert=system&sslcrl={folder}/revoked.crl", TRUSTED, "not trusted.*revoked"),
    (URL + "?sslmode=require&ssl_max_protocol_version=TLSv1.2", {}, "TLS versions"),
    (URL + "?sslmode=verify-ca", {}, "`sslmode`.*needs a certificate authority.*root.crt"),
    (URL + "?sslmode=verify-full&sslrootcert=/no/ca.pem", {}, "`sslrootcert`.*/no/ca.pem: No such"),
    (URL + "?sslmode=require", {"PGSSLROOTCERT": "{folder}/pgpass"}, "PGSSLROOTCERT.*not in PEM"),
    (URL + "?sslrootcert=system&sslcrl=/no/list", TRUSTED, "`sslcrl`.*/no/list"),
    (URL + "?sslmode=require&sslcrl=/no/list", {}, "`sslcrl`.*needs a certificate authority"),
    (URL + "?sslmode=disable&channel_binding=require", {}, "`channel_binding`.*needs TLS"),
    (PAIRS + " host={folder} channel_binding=require", {}, "Unix socket"),
    (URL + "?sslmode=disable", {}, "refused.*no encryption"),
    (URL + "?sslmode=required", {}, "`sslmode`.*verify-full"),
    (URL + "?sslMode=require", {}, "`sslMode`.*did you mean 'sslmode'"),
    (URL + "?gssencmode=require", {}, "cannot honour `gssencmode`"),
    (URL, {"PGREQUIREAUTH": "scram-sha-256"}, "cannot honour PGREQUIREAUTH"),
    (URL + "?requirepeer=postgres", {}, "cannot honour `requirepeer`"),
    (URL + "?target_session_attrs=standby", {}, "`target_session_attrs`.*read-write"),
    (URL + "?sslnegotiation=direct", {}, "`sslnegotiation`.*sslmode=require"),
    (URL + "?connect_timeout=soon", {}, "`connect_timeout`.*a number"),
    (URL + "?colour=red", {}, 'refused.*"colour"'),
    (URL + "?options=-c%20work_mem%3Dlots", {}, 'refused.*"work_mem"'),
    (URL + "x", {}, "refused.*does not exist"),
    (URL + "?port=70000", {}, "`port`"),
    (URL + "?port=1,2", {}, "one port for all hosts"),
    (URL.replace("{password}", "wrong"), {}, "refused the password.*`password` in the database"),
    (URL.replace(":{password}", ""), {"PGPASSWORD": "wrong"}, "refused the password.*PGPASSWORD"),
    (URL.replace("{password}", "a@b/100%"), {}, "percent-encode"),
    (BY_CERTIFICATE, {}, "refused.*client certificate"),
    (BY_CERTIFICATE + "&sslcert=/no/cert", {}, "`sslcert`.*/no/cert"),
    (BY_CERTIFICATE + "&sslcert={folder}/client.crt", {}, "sslkey.*not set"),
    (BY_CERTIFICATE + "&sslcert={folder}/client.crt&sslkey={folder}/locked.key", {}, "sslpassword"),
    ("service=absent", {"PGSERVICEFILE": "{folder}/services"}, "'absent' is not in .*services"),
    ("Server=db;Password=100%;", {}, "must look like"),
    ("host=db password='100%", {}, "must look like"),
]


@pytest.mark.parametrize(("dsn", "variables", "words"), FAULTS)
async def test_what_cannot_work_is_named(written, dsn, variables, words):
    assert re.search(words, await complaint(written(dsn, variables)))


async def test_a_client_certificate_that_the_server_does_not_trust(written):
    for _ in range(20):  # The server's alert and its reset arrive in either order.
        with pytest.raises(FollowdError, match="check sslcert"):
            await Database.open(written(BY_CERTIFICATE + "&sslcert={folder}/impostor.pem"))


async def test_tls_is_never_given_up_where_it_was_asked_for(followd_postgres):
    for asking in ("ssl=true", "requiressl=1", "channel_binding=require", "sslrootcert=system"):
        assert "offers no TLS" in await complaint(f"{followd_postgres}?{asking}")


async def test_settings_reach_the_server_and_the_socket(written):
    variables = {"PGOPTIONS": "-c work_mem=7MB -c application_name=x", "PGTZ": "Asia/Tokyo"}
    dsn = written(URL + "?search_path=a&application_name=y&keepalives_idle=33", variables)
    async with connection_to(dsn) as connection:
        names = ("work_mem", "timezone", "search_path", "application_name")
        shown = [await connection.fetchval(f"SHOW {name}") for name in names]
        assert shown == ["7MB", "Asia/Tokyo", "a", "test"]
        if hasattr(socket, "TCP_KEEPIDLE"):
            ours = connection._transport.get_extra_info("socket")
            assert ours.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 33


async def test_connect_timeout_is_kept_to(proxy):
    proxy.silence()
    with pytest.raises(DatabaseUnavailable, match=r"no answer in 0\.1 s"):
        await Database.open(f"{proxy.url}?connect_timeout=0.1")


async def test_a_replaced_authority_is_read_by_the_next_connection(written, server, tmp_path):
    root = tmp_path / ".postgresql/root.crt"
    root.parent.mkdir()
    shutil.copy(server.folder / "ca.crt", root)
    connector = Connector(written(URL + "?sslmode=verify-full"), "test")
    await connector.probe()
    shutil.copy(server.folder / "other.crt", tmp_path / "next").replace(root)
    with pytest.raises(DatabaseUnavailable, match=r"^the certificate of .* is not trusted"):
        await connector.connect(asyncpg.Connection)


async def test_a_home_folder_that_cannot_be_looked_into(written, tmp_path):
    """As when a container drops to another user, and keeps root's HOME."""
    dsn = written(URL + "?sslmode=require", {"HOME": str(tmp_path / ("x" * 300))})
    assert await value(dsn, ENCRYPTED)


async def test_running_out_of_descriptors_is_no_outage(written):
    connector = Connector(written(BY_ADDRESS), "test")
    await connector.probe()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        with pytest.raises(DatabaseUnavailable, match=r"^followd cannot open a socket.*ulimit"):
            await connector.connect(asyncpg.Connection)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


async def test_a_poolers_refusals_are_no_outage(dsn, pooled):
    assert "unsupported startup parameter" in await complaint(f"{pooled}?options=-cwork_mem%3D7MB")
    assert "refused the password" in await complaint(f"{pooled}?password=wrong")


async def test_a_pooler_that_insists_on_tls(dsn, server):
    files = dict.fromkeys(
        ("client_tls_key_file", "client_tls_cert_file"), server.folder / "server.pem"
    )
    async with pgbouncer(dsn, client_tls_sslmode="require", **files) as url:
        verified = f"?host=localhost&channel_binding=require&sslrootcert={server.folder}/ca.crt"
        assert await value(url + verified, "SELECT 1") == 1
        assert "SSL required" in await complaint(f"{url}?sslmode=disable")


async def test_a_full_server_is_told_apart_though_another_host_is_down(db, new_role):
    name, url = await new_role()
    await db.execute(f"ALTER ROLE {name} CONNECTION LIMIT 0")
    with pytest.raises(DatabaseUnavailable) as raised:
        await Database.open(moved_to(url, f"127.0.0.1:{free_port()}", address_of(url)))
    assert isinstance(raised.value.cause, asyncpg.TooManyConnectionsError)


@pytest.mark.long
async def test_the_embedded_server_takes_no_variable_or_password_meant_for_another(cli, tmp_path):
    with tempfile.TemporaryDirectory(prefix="followd-data-", dir="/tmp") as folder:
        os.chmod(folder, 0o711)  # noqa: PTH101
        result = await cli(
            "migrate",
            FOLLOWD_DATABASE_URL=None,
            FOLLOWD_EMBEDDED="true",
            FOLLOWD_DATA_DIR=folder,
            FOLLOWD_DATABASE_PASSWORD_FILE=tmp_path / "absent",
            PGCHANNELBINDING="require",
            PGSSLMODE="verify-full",
            PGSERVICE="absent",
        )
    assert result.status == 0, result.err


@given(
    st.dictionaries(
        st.sampled_from(["user", "password", "dbname", "options"]), st.text(min_size=1)
    ),
    st.sampled_from(["db", "::1", "/cloudsql/project:region:instance", "a,/run/b"]),
)
@pytest.mark.long
def test_any_text_survives_a_url(parts, host):
    assert read_url(write_url(parts | {"host": host})) == parts | {"host": host}


@pytest.mark.parametrize(
    ("dsn", "parts"),
    [
        ("postgresql:///d?host=/cloudsql/p:r:i", {"dbname": "d", "host": "/cloudsql/p:r:i"}),
        ("postgresql://me@corp.test:p@db", {"user": "me@corp.test", "password": "p", "host": "db"}),
        ("postgresql://db:1?user=me@corp", {"user": "me@corp", "host": "db", "port": "1"}),
        (
            "postgresql://[::1]:1?options=-c+a%3Db",
            {"host": "::1", "port": "1", "options": "-c a=b"},
        ),
        (r"host=db password='it\'s \\'", {"host": "db", "password": "it's \\"}),
    ],
)
def test_forms_that_providers_hand_out(dsn, parts):
    assert read_url(postgres_url(dsn)) == parts
