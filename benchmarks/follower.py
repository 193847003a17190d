"""Running a follower in a process of its own."""

import asyncio
import os
import re
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil
from aiohttp.test_utils import unused_port

from followd.testing import WampSimulator, WardrikSimulator

from .effects import HANDLERS_VARIABLE, STARTED_FILE, Handler
from .load import alongside

FOLLOWD = "followd"
FOLLOWERS = (FOLLOWD, "guide", "pool", "pool-batch")

_EXECUTABLE = str(Path(sys.executable).with_name(FOLLOWD))
_SETTINGS = ("FOLLOWD_", "WAMP_", "WARDRIK_", "DATABASE_URL")
_START_AND_STOP_SECONDS = 60


@dataclass(frozen=True)
class Entrant:
    """Which follower a trial runs, and on which fresh database."""

    name: str
    dsn: str


class Follower:
    def __init__(self, pid: int, folder: Path, environment: dict[str, str]) -> None:
        self.first_request_at = 0.0
        self.peak_rss_mb = 0.0
        """Known once the process has been stopped."""
        self._pid = pid
        self._folder = folder
        self._environment = environment

    def lifespan_started_at(self) -> float:
        return float((self._folder / STARTED_FILE).read_text())

    def cpu_seconds(self) -> float:
        times = psutil.Process(self._pid).cpu_times()
        return times.user + times.system

    def note_peak_rss(self) -> None:
        # Not getrusage, whose peak starts from that of the parent, which holds the simulator.
        status = Path(f"/proc/{self._pid}/status").read_text()
        (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", status)
        self.peak_rss_mb = int(kilobytes) * 1024 / 1e6

    def rss_mb(self) -> float:
        return psutil.Process(self._pid).memory_info().rss / 1e6

    @property
    def url(self) -> str:
        return f"http://{self._environment['FOLLOWD_LISTEN']}"

    async def time_command(self, *arguments: str) -> float:
        """How long `followd ARGUMENTS` takes, start-up included."""
        began = time.monotonic()
        process = await asyncio.create_subprocess_exec(
            _EXECUTABLE,
            *arguments,
            cwd=self._folder,
            env=self._environment,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.DEVNULL,
        )
        if status := await process.wait():
            raise RuntimeError(f"`followd {' '.join(arguments)}` exited with status {status}")
        return time.monotonic() - began


@asynccontextmanager
async def running(
    entrant: Entrant, cloud: WampSimulator | WardrikSimulator, handlers: Sequence[Handler]
) -> AsyncIterator[Follower]:
    """Enter at the follower's first request. The block fails if the follower dies."""
    if entrant.name == FOLLOWD:
        command = [_EXECUTABLE, "run", "benchmarks.app:app"]
    else:
        command = [sys.executable, "-m", "benchmarks.baselines", entrant.name]
    environment = _environment(entrant, cloud, handlers)
    # An empty working folder, so that no `.env` changes the default settings.
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        process = await asyncio.create_subprocess_exec(
            *command, cwd=folder, env=environment, stdout=output, stderr=output
        )
        follower = Follower(process.pid, Path(folder), environment)
        try:
            async with alongside(_fail_on_exit(process)):
                async with asyncio.timeout(_START_AND_STOP_SECONDS):
                    await cloud.until(lambda: cloud.stats.requests)
                follower.first_request_at = time.time()
                yield follower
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
    return inherited | {
        "PYTHONPATH": str(Path(__file__).parent.parent),
        f"{source}_API": cloud.url,
        f"{source}_TOKEN": cloud.token,
        "FOLLOWD_DATABASE_URL": entrant.dsn,
        "FOLLOWD_LISTEN": f"127.0.0.1:{unused_port()}",
        HANDLERS_VARIABLE: msgspec.json.encode(handlers).decode(),
    }


async def _fail_on_exit(process: asyncio.subprocess.Process) -> None:
    raise RuntimeError(f"the follower exited with status {await process.wait()}")


async def _stop(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        process.terminate()
    try:
        await asyncio.wait_for(process.wait(), _START_AND_STOP_SECONDS)
    except TimeoutError:
        process.kill()
        raise
