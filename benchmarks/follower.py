"""Running a follower in a process of its own."""

import asyncio
import os
import re
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Self

import aiohttp
import msgspec
import psutil
from aiohttp.test_utils import unused_port

from followd.testing import WampSimulator, WardrikSimulator

from .effects import HANDLERS_VARIABLE, STARTED_FILE, Handler
from .load import alongside

FOLLOWD = "followd"
RELEASE = "v0.1"
RELEASES = (FOLLOWD, RELEASE)
FOLLOWERS = (*RELEASES, "guide", "pool", "pool-batch", "pool-archive", "pool-notify", "pool-fleet")

_EXECUTABLE = str(Path(sys.executable).with_name(FOLLOWD))
# An installed followd has its bytecode cached, and would take thrice as long to start without it.
_SETTINGS = ("FOLLOWD_", "WAMP_", "WARDRIK_", "DATABASE_URL", "PYTHONDONTWRITEBYTECODE")
_START_AND_STOP_SECONDS = 60


@dataclass(frozen=True)
class Entrant:
    """Which follower a trial runs, and on which fresh database."""

    name: str
    dsn: str
    settings: Mapping[str, str] = field(default_factory=dict)
    """Variables that the follower gets on top of the usual ones."""

    def given(self, **settings: str) -> Self:
        return replace(self, settings={**self.settings, **settings})


class Follower:
    def __init__(
        self, pid: int, folder: Path, environment: dict[str, str], output: IO[bytes]
    ) -> None:
        self.first_request_at = 0.0
        self.peak_rss_mb = 0.0
        """Known once the process has been stopped."""
        self.killed = False
        self._pid = pid
        self._folder = folder
        self._environment = environment
        self._output = output

    def lifespan_started_at(self) -> float:
        return float((self._folder / STARTED_FILE).read_text())

    def log_lines(self) -> int:
        file = self._output.fileno()  # The process shares its offset, so that must not move.
        return os.pread(file, os.fstat(file).st_size, 0).count(b"\n")

    def cpu_seconds(self) -> float:
        times = psutil.Process(self._pid).cpu_times()
        return times.user + times.system

    def note_peak_rss(self) -> None:
        # Not getrusage, whose peak starts from that of the parent, which holds the simulator.
        status = Path(f"/proc/{self._pid}/status").read_text()
        (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", status)
        self.peak_rss_mb = int(kilobytes) * 1024 / 1e6

    def open_files(self) -> int:
        return psutil.Process(self._pid).num_fds()

    def kill(self) -> None:
        self.note_peak_rss()
        self.killed = True
        psutil.Process(self._pid).kill()

    def rss_mb(self) -> float:
        return psutil.Process(self._pid).memory_info().rss / 1e6

    @property
    def url(self) -> str:
        return f"http://{self._environment['FOLLOWD_LISTEN']}"

    async def get(self, path: str) -> str:
        async with aiohttp.request("GET", self.url + path, raise_for_status=True) as response:
            return await response.text()

    async def wait_until_ready(self) -> None:
        async with asyncio.timeout(_START_AND_STOP_SECONDS):
            while True:
                with suppress(aiohttp.ClientError):
                    await self.get("/readyz")
                    return
                await asyncio.sleep(0.1)

    async def spawn(self, *command: str, stdout: IO[bytes] | int) -> asyncio.subprocess.Process:
        """Start another program with the follower's settings, and so on the same release."""
        return await asyncio.create_subprocess_exec(
            *command,
            cwd=self._folder,
            env=self._environment,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=stdout,
        )

    async def time_command(
        self, *arguments: str, stdout: IO[bytes] | int = asyncio.subprocess.DEVNULL
    ) -> float:
        """How long `followd ARGUMENTS` takes, start-up included."""
        began = time.monotonic()
        process = await self.spawn(_EXECUTABLE, *arguments, stdout=stdout)
        if status := await process.wait():
            raise RuntimeError(f"`followd {' '.join(arguments)}` exited with status {status}")
        return time.monotonic() - began


@asynccontextmanager
async def running(
    entrant: Entrant,
    cloud: WampSimulator | WardrikSimulator,
    handlers: Sequence[Handler],
    requests: Callable[[], int] | None = None,
) -> AsyncIterator[Follower]:
    """Enter at the first request. The block fails if the follower dies, unless it is killed.

    `requests` counts them where they are made for other installations than the simulator's own.
    """
    if entrant.name in RELEASES:
        command = [_EXECUTABLE, "run", "benchmarks.app:app"]
    else:
        command = [sys.executable, "-m", "benchmarks.baselines", entrant.name]
    environment = _environment(entrant, cloud, handlers)
    # An empty working folder, so that no `.env` changes the default settings.
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        process = await asyncio.create_subprocess_exec(
            *command, cwd=folder, env=environment, stdout=output, stderr=output
        )
        follower = Follower(process.pid, Path(folder), environment, output)
        try:
            async with alongside(_fail_on_exit(process, follower)):
                async with asyncio.timeout(_START_AND_STOP_SECONDS):
                    await cloud.until(requests or (lambda: cloud.stats.requests))
                follower.first_request_at = time.time()
                yield follower
                if not follower.killed:
                    follower.note_peak_rss()
        except Exception as error:
            output.seek(0)
            last_words = output.read()[-3000:].decode(errors="replace")
            error.add_note(f"{entrant.name} said:\n{last_words}")
            raise
        finally:
            await _stop(process)


def _environment(
    entrant: Entrant, cloud: WampSimulator | WardrikSimulator, handlers: Sequence[Handler]
) -> dict[str, str]:
    inherited = {name: text for name, text in os.environ.items() if not name.startswith(_SETTINGS)}
    source = "WAMP" if isinstance(cloud, WampSimulator) else "WARDRIK"
    token = {} if "WAMP_TOKEN_DIR" in entrant.settings else {f"{source}_TOKEN": cloud.token}
    paths = entrant.settings.get("PYTHONPATH"), str(Path(__file__).parent.parent)
    return inherited | {
        f"{source}_API": cloud.url,
        **token,
        "FOLLOWD_DATABASE_URL": entrant.dsn,
        "FOLLOWD_LISTEN": f"127.0.0.1:{unused_port()}",
        HANDLERS_VARIABLE: msgspec.json.encode(handlers).decode(),
        **entrant.settings,
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }


async def _fail_on_exit(process: asyncio.subprocess.Process, follower: Follower) -> None:
    status = await process.wait()
    if not follower.killed:
        raise RuntimeError(f"the follower exited with status {status}")


async def _stop(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        process.terminate()
    try:
        await asyncio.wait_for(process.wait(), _START_AND_STOP_SECONDS)
    except TimeoutError:
        process.kill()
        raise
