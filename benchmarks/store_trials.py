"""A trial of what users do with stored Events: the Client, `export` and a partial replay."""

import asyncio
import tempfile
import time
from collections.abc import Awaitable, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from statistics import median

import msgspec

from followd import Client
from followd.testing import WampSimulator

from .effects import Handler
from .feature_trials import placed
from .follower import Entrant, Follower, running
from .ledger import Ledger, open_ledger, require_sequences
from .load import RARE, TERMINAL, UNLIMITED, MixedBacklog, simulate
from .measurement import Measurement
from .trials import CATCH_UP_SECONDS, heads_of

_HANDLERS = (Handler(batch=True, replayable=True),)
_MOST_LOGS_READ = 100
_SAMPLES = 3


@dataclass(frozen=True)
class _Scene:
    """A running service whose batch handler has handled the backlog."""

    backlog: MixedBacklog
    cloud: WampSimulator
    follower: Follower
    ledger: Ledger
    url: str

    def sequences(self, logs: Iterable[str]) -> dict[str, list[int]]:
        return {log_id: [*range(1, self.cloud.head(log_id) + 1)] for log_id in logs}


async def use(
    entrant: Entrant, set_up: str, backlog: MixedBacklog, steps: Sequence[str]
) -> Measurement:
    async with (
        placed(entrant, set_up) as entrant,
        simulate(UNLIMITED, backlog) as cloud,
        open_ledger(entrant.dsn, _HANDLERS) as ledger,
    ):
        async with (
            running(entrant, cloud, _HANDLERS) as follower,
            asyncio.timeout(CATCH_UP_SECONDS),
        ):
            await ledger.wait_for_rows(backlog.sessions * backlog.events)
            figures = {"rate": await ledger.events_per_second(since=follower.first_request_at)}
            url = entrant.settings["FOLLOWD_DATABASE_URL"]
            for step in steps:
                figures |= await STEPS[step](_Scene(backlog, cloud, follower, ledger, url))
        await ledger.verify(heads_of([cloud]))
        return Measurement(figures, 0, follower.peak_rss_mb)


async def _replay(scene: _Scene) -> dict[str, float]:
    """The later half of each log, from the command's launch to the last commit."""
    events, began = scene.backlog.sessions * scene.backlog.events, time.time()
    command = "replay", "benchmarks.app:app", "rows", "--since", "36h"
    figures = {"replay, the command": await scene.follower.time_command(*command)}
    await scene.ledger.wait_for_rows(events)
    (commits,) = await scene.ledger.commit_times()
    if (again := sum(at > began for at in commits.values())) != events // 2:
        raise RuntimeError(f"the replay handled {again} Events, not {events // 2}")
    return figures | {"replay rate": again / (max(commits.values()) - began)}


async def _export(scene: _Scene) -> dict[str, float]:
    """Stored Events a second, counting those that are passed over, and Python's start."""
    figures = {}
    for measure, options, wanted in (
        ("export rate", (), scene.sequences(scene.cloud.sessions)),
        ("export --types rate", ("--types", RARE), scene.backlog.rare_events(scene.cloud)),
    ):
        with tempfile.TemporaryFile() as file:
            seconds = await scene.follower.time_command("export", *options, stdout=file)
            file.seek(0)
            events = map(msgspec.json.decode, file)
            require_sequences(measure, ((e["log_id"], e["sequence"]) for e in events), wanted)
        figures[measure] = scene.backlog.sessions * scene.backlog.events / seconds
    return figures


async def _client(scene: _Scene) -> dict[str, float]:
    """One call at a time, as one request of a web app would make them."""
    cloud, logs = scene.cloud, scene.cloud.sessions[:_MOST_LOGS_READ]
    waits: dict[str, list[float]] = {}

    async def timed(measure: str, call: Awaitable[object]) -> object:
        began = time.monotonic()
        result = await call
        waits.setdefault(measure, []).append(time.monotonic() - began)
        return result

    async with Client(scene.url) as client:
        await client.wait_for_run(logs[0], scene.backlog.RUN_ID)  # It connects on first use.
        began = time.monotonic()
        read = [(log, e.sequence) for log in logs async for e in client.events(log, follow=False)]
        rate = len(read) / (time.monotonic() - began)
        require_sequences("Client.events", read, scene.sequences(logs))
        appended_at = {}
        for log in logs[:_SAMPLES]:
            await timed("wait_for_run, long over", client.wait_for_run(log, scene.backlog.RUN_ID))
            async with aclosing(client.events(log, after=cloud.head(log))) as events:
                at, opened = time.time(), cloud.open_interaction(log, "question")
                appended_at[log, opened["sequence"]] = at
                await timed("events, live p50", anext(events))
            if len(await timed("open_interactions", client.open_interactions(log))) != 1:
                raise RuntimeError("the question was not listed as open")
            cloud.append(log, TERMINAL, run_id="next")
            await timed("wait_for_run, live p50", client.wait_for_run(log, "next", after="rows"))
    (commits,) = await scene.ledger.commit_times()
    waits["p50"] = [commits[event] - at for event, at in appended_at.items()]
    return {"events rate": rate} | {measure: median(each) for measure, each in waits.items()}


STEPS = {"replay": _replay, "export": _export, "client": _client}
"""In this order, since the last appends to the logs."""
