import os
import signal
import socket
import stat
import subprocess
import sys
from pathlib import Path

import asyncpg
import psutil
import pytest

from followd.errors import FollowdError
from followd.postgres.embedded import binaries
from followd.postgres.embedded.server import EmbeddedPostgres, default_folder, temporary

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root switches to another account")


@pytest.fixture(scope="module")
def shared_server():
    with temporary({"work_mem": "7MB"}) as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.start()
    return shared_server


async def query(url, sql):
    connection = await asyncpg.connect(url)
    try:
        return await connection.fetchval(sql)
    finally:
        await connection.close()


def postmaster(server):
    return psutil.Process(int((server.folder / "data/postmaster.pid").read_text().split()[0]))


def refusal(server):
    with pytest.raises(FollowdError) as caught:
        server.start()
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("listen_addresses", "127.0.0.1"),
        ("unix_socket_directories", ""),
        ("server_encoding", "UTF8"),
        ("fsync", "on"),
        ("work_mem", "7MB"),
    ],
)
async def test_settings(server, setting, value):
    assert await query(server.url, f"SHOW {setting}") == value


async def test_only_the_private_password_gets_in(server):
    assert stat.S_IMODE((server.folder / "password").stat().st_mode) == 0o600
    with pytest.raises(asyncpg.InvalidPasswordError):
        await query(f"postgresql://postgres:wrong@127.0.0.1:{server.port}/postgres", "SELECT 1")


@pytest.mark.parametrize(("ending", "recovers"), [("stop", False), ("crash", True)])
async def test_data_and_url_survive(server, ending, recovers):
    url = server.url
    log = server.folder / "postgres.log"
    await query(url, f"CREATE TABLE before_{ending} AS SELECT 7")
    getattr(server, ending)()
    assert EmbeddedPostgres.running_url(server.folder) is None
    log.write_text("")

    with EmbeddedPostgres(server.folder) as again:
        assert again.url == url == EmbeddedPostgres.running_url(server.folder)
        assert await query(url, f"TABLE before_{ending}") == 7
    assert ("automatic recovery" in log.read_text()) == recovers


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_server_outlives_a_signal_to_its_starters_group_and_is_adopted(server, ending):
    server.stop()
    program = (
        "import os, pathlib, sys; from followd.postgres.embedded.server import EmbeddedPostgres\n"
        "server = EmbeddedPostgres(pathlib.Path(sys.argv[1])); server.start()\n"
        "os.killpg(0, int(sys.argv[2]))"
    )
    command = [sys.executable, "-c", program, server.folder, str(ending.value)]
    subprocess.run(command, start_new_session=True, capture_output=True)
    orphan = postmaster(server)

    with EmbeddedPostgres(server.folder):
        assert postmaster(server) == orphan
    assert EmbeddedPostgres.running_url(server.folder) is None


async def test_second_user_leaves_the_server_to_the_first(server):
    with EmbeddedPostgres(server.folder) as second:
        assert second.url == server.url
    assert await query(server.url, "SELECT 1") == 1


def test_pid_file_naming_an_unrelated_process_is_no_obstacle(server):
    pid_file = server.folder / "data/postmaster.pid"
    owner = pid_file.stat()
    _, *rest = pid_file.read_text().splitlines()
    server.crash()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=owner.st_uid) as bystander:
        pid_file.write_text("\n".join([str(bystander.pid), *rest]))
        os.chown(pid_file, owner.st_uid, owner.st_gid)
        assert EmbeddedPostgres.running_url(server.folder) is None
        server.start()
        assert bystander.poll() is None
    assert EmbeddedPostgres.running_url(server.folder) == server.url


def test_starts_after_the_postmaster_was_killed(server):
    killed = postmaster(server)
    killed.kill()
    os.waitid(os.P_PID, killed.pid, os.WEXITED | os.WNOWAIT)
    server.start()
    assert postmaster(server) != killed


def test_taken_port_is_replaced_unless_its_url_was_handed_out(server):
    server.stop()
    with socket.create_server(("127.0.0.1", server.port)):
        assert f"port {server.port}" in refusal(server)
        with EmbeddedPostgres(server.folder) as fresh:
            assert fresh.port != server.port


def test_bad_setting_is_named(server):
    server.stop()
    assert "wrok_mem" in refusal(EmbeddedPostgres(server.folder, settings={"wrok_mem": "1MB"}))


def test_data_of_another_version_is_refused(server):
    binaries = Path(postmaster(server).cmdline()[0]).parent
    old = server.folder / "old"
    (old / "data").mkdir(parents=True)
    old.chmod(0o711)
    (old / "data/PG_VERSION").write_text("14\n")
    assert "Postgres 14" in refusal(EmbeddedPostgres(old, binaries=binaries))


def test_wrong_binaries_variable_is_named(server, monkeypatch):
    monkeypatch.setenv("FOLLOWD_POSTGRES_BIN", str(server.folder / "nowhere"))
    assert "nowhere holds no" in refusal(EmbeddedPostgres(server.folder / "new"))


def test_machine_without_postgres_is_told_the_remedy(server, monkeypatch):
    monkeypatch.delenv("FOLLOWD_POSTGRES_BIN", raising=False)
    monkeypatch.setattr(binaries, "_on_this_machine", list)
    monkeypatch.setitem(sys.modules, "rattler", None)
    assert "`embedded` extra" in refusal(EmbeddedPostgres(server.folder / "new"))


def test_file_in_place_of_the_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    assert "choose another folder" in refusal(EmbeddedPostgres(tmp_path / "file"))


@as_root
def test_private_parent_is_refused_and_stays_private(tmp_path):
    tmp_path.chmod(0o700)
    assert "cannot reach" in refusal(EmbeddedPostgres(tmp_path / "server"))
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o700


@pytest.mark.long
def test_temporary_server_leaves_nothing():
    with temporary({"fsync": "off"}) as server:
        process = postmaster(server)
    assert not process.is_running()
    assert not server.folder.exists()


@pytest.mark.parametrize(("uid", "folder"), [(0, "/var/lib/followd"), (1000, "/data/followd")])
def test_default_folder(monkeypatch, uid, folder):
    monkeypatch.setattr(os, "geteuid", lambda: uid)
    monkeypatch.setenv("XDG_DATA_HOME", "/data")
    assert default_folder() == Path(folder)
