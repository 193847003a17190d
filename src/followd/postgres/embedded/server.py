"""A real Postgres server kept in a folder, for tests and for running with no database URL."""

import fcntl
import os
import secrets
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import MappingProxyType
from typing import IO, Self

from followd.errors import FollowdError
from followd.postgres.embedded.account import Account, is_root, make_passable, own_folder
from followd.postgres.embedded.binaries import find_binaries
from followd.postgres.embedded.folder import ServerFolder, first_complaint, lock, open_private

_HOST = "127.0.0.1"
# Below the range given to outgoing connections, one of which could take a stopped server's port.
_PORTS = range(20_000, 32_000)
_TIMEOUT_SECONDS = 300  # Recovery, or the last checkpoint, can take minutes.
_NO_SETTINGS: Mapping[str, str] = MappingProxyType({})
_FAST_SHUTDOWN, _IMMEDIATE_SHUTDOWN = signal.SIGINT, signal.SIGQUIT


def default_folder() -> Path:
    """Where the embedded server of `followd run` lives."""
    return own_folder(for_root="/var/lib", variable="XDG_DATA_HOME", under_home=".local/share")


@contextmanager
def temporary(
    settings: Mapping[str, str] = _NO_SETTINGS, *, binaries: Path | None = None
) -> Iterator["EmbeddedPostgres"]:
    """A running server that is deleted afterwards."""
    # Root's TMPDIR may be private, and so closed to the server's account.
    parent = "/tmp" if is_root() else None
    with tempfile.TemporaryDirectory(prefix="followd-postgres-", dir=parent) as name:
        if is_root():
            Path(name).chmod(0o711)
        server = EmbeddedPostgres(Path(name), settings=settings, binaries=binaries)
        try:
            server.start()
            yield server
        finally:
            server.crash()


class EmbeddedPostgres:
    """A server on loopback whose data, password and (while it stays free) port persist.

    `settings` are Postgres's own, such as `{"fsync": "off"}`. `binaries` is a folder with `initdb`
    and `postgres`; by default FOLLOWD_POSTGRES_BIN, else one found on the machine, else downloaded.
    """

    temporary = staticmethod(temporary)

    def __init__(
        self,
        folder: Path,
        *,
        settings: Mapping[str, str] = _NO_SETTINGS,
        binaries: Path | None = None,
    ) -> None:
        self.folder = folder.expanduser().resolve()
        self._files = ServerFolder(self.folder)
        self._settings = dict(settings)
        self._binaries = binaries
        self._port: int | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._use: IO[str] | None = None

    @staticmethod
    def running_url(folder: Path) -> str | None:
        """The URL of the server in `folder`, whichever process started it, if it is up."""
        server = EmbeddedPostgres(folder)
        with server._plain_errors():
            port = server._serving_port()
            return None if port is None else server._files.url(port)

    @property
    def port(self) -> int:
        if self._port is None:
            raise FollowdError("the embedded Postgres has no port yet; call start() first")
        return self._port

    @property
    def url(self) -> str:
        return self._files.url(self.port)

    def binaries(self) -> Path:
        """The programs that `start` would run. This may download them."""
        account = Account.for_data(self._files.data)
        return find_binaries(self._binaries, self._files.major_version(), account)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Return once it takes connections. One already running is adopted, with its settings."""
        with self._plain_errors():
            make_passable(self.folder)
            with lock(self._files.control_lock, fcntl.LOCK_EX):
                self._port = self._settled_port() or self._launch()
                self._use = self._use or lock(self._files.users_lock, fcntl.LOCK_SH)

    def stop(self) -> None:
        """Shut down cleanly, unless someone else who started this server still uses it."""
        self._shut_down(_FAST_SHUTDOWN)

    def crash(self) -> None:
        """Stop at once with no checkpoint, as in a power cut. `start()` recovers, at `url`."""
        self._shut_down(_IMMEDIATE_SHUTDOWN)

    def _shut_down(self, mode: signal.Signals) -> None:
        if self._use:
            fcntl.flock(self._use, fcntl.LOCK_UN)  # A forked child may hold a copy of the file.
            self._use.close()
            self._use = None
        with self._plain_errors():
            if self._files.has_live_processes():
                with lock(self._files.control_lock, fcntl.LOCK_EX):
                    if mode == _FAST_SHUTDOWN and self._files.has_users():
                        return
                    if self._settled_port() and (postmaster := self._files.postmaster()):
                        with suppress(ProcessLookupError):
                            os.kill(postmaster.pid, mode)
                    self._wait("stop", lambda: not self._files.has_live_processes())
        self._reap()

    def _reap(self) -> None:
        if self._child:
            self._child.wait()
            self._child = None

    def _serving_port(self) -> int | None:
        postmaster = self._files.postmaster() if self._files.has_live_processes() else None
        if postmaster and postmaster.ready and not _is_free(postmaster.port):
            return postmaster.port
        return None

    def _settled_port(self) -> int | None:
        """Wait out a server that is on its way up or down; its port, if it ends up serving."""
        self._wait("settle", lambda: self._serving_port() or not self._files.has_live_processes())
        return self._serving_port()

    def _launch(self) -> int:
        self._reap()
        files = self._files
        account = Account.for_data(files.data)
        account.require_access(self.folder)
        major = files.major_version()
        binaries = self.binaries()
        if major is None:
            files.initialise(binaries, account, durable=self._settings.get("fsync") != "off")
        self._remove_stale_pid_file()

        port = self._choose_port()
        settings = {"unix_socket_directories": "", **self._settings}
        settings |= {"listen_addresses": _HOST, "port": str(port)}
        options = [f"--{name}={value}" for name, value in settings.items()]
        with lock(files.server_lock, fcntl.LOCK_EX) as alive, open_private(files.log, "a") as log:
            log_start = log.tell()
            child = self._child = subprocess.Popen(
                [binaries / "postgres", "-D", files.data, *options],
                stdout=log,
                stderr=log,
                pass_fds=[alive.fileno()],
                start_new_session=True,  # Out of reach of the terminal's Ctrl-C.
                **account.process_options(),
            )
        try:
            if self._settled_port() is None:
                output = files.log.read_bytes()[log_start:].decode(errors="replace")
                raise FollowdError(
                    f"Postgres did not start: {first_complaint(output)}; see {files.log}"
                )
        except BaseException:
            child.send_signal(_IMMEDIATE_SHUTDOWN)
            child.wait()
            raise
        files.remember_port(port)
        return port

    def _remove_stale_pid_file(self) -> None:
        """Postgres would take any process that has since been given that pid for a live server."""
        postmaster = self._files.postmaster()
        # A server started by hand holds no lock of ours, and its file keeps a second one out.
        if postmaster is None or _is_free(postmaster.port):
            self._files.pid_file.unlink(missing_ok=True)

    def _choose_port(self) -> int:
        if promised := self._port or int(self._settings.get("port", 0)):
            if not _is_free(promised):
                raise FollowdError(f"Postgres needs port {promised}; stop what is using it")
            return promised
        port = self._files.last_port()
        while port is None or not _is_free(port):
            port = secrets.choice(_PORTS)
        return port

    def _wait(self, goal: str, reached: Callable[[], object]) -> None:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not reached():
            if time.monotonic() > deadline:
                raise FollowdError(
                    f"Postgres did not {goal} in {_TIMEOUT_SECONDS} s; see {self._files.log}"
                )
            time.sleep(0.01)

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FollowdError(
                f"cannot use {self.folder} for Postgres ({error}); mend it or choose another folder"
            ) from error


def _is_free(port: int) -> bool:
    try:
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((_HOST, port))
    except OSError:
        return False
    return True
