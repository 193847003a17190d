"""Trials of what only followd does: following Wardrik, and waking a Client's waiters."""

import asyncio
import json
import sys
import time
from statistics import median

import asyncpg

from followd.testing import WardrikSimulator

from .follower import Entrant, running
from .ledger import Heads, open_ledger
from .load import TERMINAL, UNLIMITED, Backlog, simulate
from .measurement import Measurement
from .trials import BATCH, PER_EVENT

_SAMPLES = 40
_IDLE_SECONDS = 30


def _heads(wardrik: WardrikSimulator) -> Heads:
    return {log_id: len(events) for log_id, events in wardrik.logs().items()}


async def wardrik_backlog(entrant: Entrant, backlog: Backlog) -> Measurement:
    async with WardrikSimulator() as wardrik, open_ledger(entrant.dsn, BATCH) as ledger:
        wardrik.fill(backlog.sessions, backlog.events, backlog.size)
        heads = _heads(wardrik)
        async with running(entrant, wardrik, BATCH) as follower:
            await ledger.wait_for_rows(sum(heads.values()))
        await ledger.verify(heads)
        rate = await ledger.events_per_second(since=follower.first_request_at)
        return Measurement({"rate": rate}, 0, follower.peak_rss_mb)


async def many_agents(entrant: Entrant, count: int) -> Measurement:
    """Idleness, then the latency of known agents' Events and of new agents' first ones."""
    async with WardrikSimulator() as wardrik, open_ledger(entrant.dsn, PER_EVENT) as ledger:
        agents = wardrik.fill(count, 2)
        appended: dict[str, dict[tuple[str, int], float]] = {"p50": {}, "new agent p50": {}}
        async with running(entrant, wardrik, PER_EVENT) as follower:
            await ledger.wait_for_rows(3 * count)
            before = follower.cpu_seconds()
            await asyncio.sleep(_IDLE_SECONDS)
            figures = {"idle CPU": 100 * (follower.cpu_seconds() - before) / _IDLE_SECONDS}
            for number, agent in enumerate(agents[:: count // _SAMPLES]):
                appended["p50"][f"agents/{agent}", 3] = time.time()
                wardrik.append(agent)
                appended["new agent p50"][f"agents/new-{number}", 1] = time.time()
                wardrik.define(f"new-{number}")
                await asyncio.sleep(0.23)
            await ledger.wait_for_heads(_heads(wardrik))
        await ledger.verify(_heads(wardrik))
        (commits,) = await ledger.commit_times()
        for measure, times in appended.items():
            figures[measure] = median(commits[event] - at for event, at in times.items())
        return Measurement(figures, 0, follower.peak_rss_mb)


async def waiters(entrant: Entrant, count: int) -> Measurement:
    """From the commit of a Run's row to its waiter's return, as all the Runs end at once."""
    logs = [f"session-{number}" for number in range(count)]
    async with simulate(UNLIMITED, Backlog()) as cloud, running(entrant, cloud, []) as follower:
        command = sys.executable, "-m", "benchmarks.waiting", *logs
        program = await follower.spawn(*command, stdout=asyncio.subprocess.PIPE)
        await program.stdout.readline()
        for log_id in logs:
            cloud.append(log_id, TERMINAL, run_id="run")
        woken_at = json.loads((await program.communicate())[0])
    db = await asyncpg.connect(entrant.dsn)
    committed = await db.fetch(
        "SELECT log_id, date_part('epoch', pg_xact_commit_timestamp(xmin)) FROM followd.run_states"
    )
    await db.close()
    waits = [woken_at[log_id] - at for log_id, at in committed]
    return Measurement({"p50": median(waits), "slowest": max(waits)}, 0, follower.peak_rss_mb)
