"""Running `replica_app`, and looking at it from outside."""

import json
import signal
from collections import defaultdict

import aiohttp

APP = "tests.support.replica_app:app"
HOLD = {"hold": True}
RELEASE = signal.SIGUSR1
SHORT_LEASE = "2s"
ENDLESS_LEASE = "1h"
"""Whatever happens under it does not wait for a lease to expire."""


async def start(launch, handlers=None, **settings):
    replica = await launch(APP, HANDLERS=handlers and json.dumps(handlers), **settings)
    await replica.logs.seen("started")
    return replica


async def start_leader(launch, handlers=None, **settings):
    replica = await start(launch, handlers, **settings)
    await replica.logs.seen("source_connected")
    return replica


async def probes(url):
    """The statuses of /healthz, /readyz and /metrics."""
    async with aiohttp.ClientSession(url) as session:
        return [(await session.get(path)).status for path in ("/healthz", "/readyz", "/metrics")]


async def authors(db):
    """The NAME of the replica behind each effect, in order."""
    return [name for (name,) in await db.rows("SELECT data ->> 'by' FROM effects ORDER BY n")]


def heard(*replicas):
    """Each log's sequences as the listeners were called, by the clock that they share."""
    by_log = defaultdict(list)
    calls = [entry for replica in replicas for entry in replica.logs.named("heard")]
    for call in sorted(calls, key=lambda entry: entry["timestamp"]):
        by_log[call["log_id"]].append(call["sequence"])
    return dict(by_log)


async def check_takeover_from_frozen(cloud, db, launch, hold, **settings):
    settings["FOLLOWD_LEASE"] = SHORT_LEASE
    frozen = await start_leader(launch, NAME="frozen", HOLD=hold, **settings)
    cloud.append("s", data=HOLD)
    await frozen.logs.seen("holding")
    other = await start(launch, NAME="other", **settings)
    frozen.send(signal.SIGSTOP)
    cloud.append("s")
    assert await db.effects(2) == {"s": [1, 2]}

    frozen.send(RELEASE)
    frozen.send(signal.SIGCONT)
    await frozen.logs.seen("lease_lost")
    assert await other.stop() == 0
    cloud.append("s")
    assert await db.effects(3) == {"s": [1, 2, 3]}
    assert await authors(db) == ["other", "other", "frozen"]
    assert frozen.logs.named("handler_failed") == []
