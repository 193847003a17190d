"""Trials of a handler's options and of recovery, with no rate limit and in one of three set-ups."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from datetime import UTC, datetime
from functools import partial
from statistics import median

import asyncpg

from .effects import Handler
from .far_trials import ROUND_TRIP
from .follower import Entrant, running
from .ledger import open_ledger
from .load import RARE, UNLIMITED, Backlog, MixedBacklog, simulate
from .measurement import Measurement
from .pooler import pooled
from .relay import delayed
from .trials import CATCH_UP_SECONDS, PER_EVENT, heads_of

SET_UPS = {"near": nullcontext, "far": partial(delayed, round_trip=ROUND_TRIP), "pgbouncer": pooled}
CHAIN = (Handler(), Handler("second", after="rows"), Handler("third", after="second"))

_LIVE_EVENTS, _LIVE_GAP, _LIVE_DELAY = 10, 0.1, 0.5


@asynccontextmanager
async def placed(entrant: Entrant, set_up: str) -> AsyncIterator[Entrant]:
    """The entrant, with its way to Postgres."""
    async with SET_UPS[set_up](entrant.dsn) as url:
        yield entrant.given(FOLLOWD_DATABASE_URL=url)


async def handling(
    entrant: Entrant,
    set_up: str,
    backlog: MixedBacklog,
    handlers: Sequence[Handler],
    seconds: float,
) -> Measurement:
    """Events a second through every handler, counting those that a filter passes over.

    A trial that outlasts `seconds` is stopped, and judged on what it did.
    """
    is_filtered = handlers[0].types == RARE
    async with (
        placed(entrant, set_up) as entrant,
        simulate(UNLIMITED, backlog) as cloud,
        open_ledger(entrant.dsn, handlers) as ledger,
    ):
        rare, events = backlog.rare_events(cloud), backlog.sessions * backlog.events
        rows = sum(map(len, rare.values())) if is_filtered else events
        async with running(entrant, cloud, handlers) as follower:
            patience = CATCH_UP_SECONDS if is_filtered else seconds
            with suppress(TimeoutError):
                await asyncio.wait_for(ledger.wait_for_rows(rows), patience)
            now = time.time()
        stopped_at = None if await ledger.has_rows(rows) else now
        if is_filtered:
            await ledger.verify_sequences(rare)
        else:
            await ledger.verify(heads_of([cloud]), complete=not stopped_at)
        rate = await ledger.events_per_second(follower.first_request_at, stopped_at) * events / rows
        return Measurement({"rate": rate}, 0, follower.peak_rss_mb, stopped_early=bool(stopped_at))


async def live(entrant: Entrant, set_up: str) -> Measurement:
    """How long a live Event takes to the end of a chain, and how late a delayed one is."""
    handlers = (*CHAIN, Handler("delayed", delay=_LIVE_DELAY))
    async with (
        placed(entrant, set_up) as entrant,
        simulate(UNLIMITED, Backlog()) as cloud,
        open_ledger(entrant.dsn, handlers) as ledger,
    ):
        appended_at = {}
        async with running(entrant, cloud, handlers) as follower, asyncio.timeout(CATCH_UP_SECONDS):
            # The log goes on past the last timed Event's due moment, as a busy Session would.
            for number in range(2 * _LIVE_EVENTS):
                await asyncio.sleep(_LIVE_GAP)
                now = datetime.now(UTC)
                sequence = cloud.append("session", time=now)["sequence"]
                if 3 <= number < 3 + _LIVE_EVENTS:  # By then the log has a stream.
                    appended_at["session", sequence] = now.timestamp()
            await ledger.wait_for_rows(max(appended_at)[1])
        await ledger.verify(heads_of([cloud]), complete=False)
        first, _, third, late = (
            median(commits[event] - at for event, at in appended_at.items())
            for commits in await ledger.commit_times()
        )
        figures = {
            "p50": first,
            "after, the third's p50": third,
            "delay, lateness p50": late - _LIVE_DELAY,
        }
        return Measurement(figures, 0, follower.peak_rss_mb)


async def recovery(entrant: Entrant, set_up: str, backlog: MixedBacklog) -> Measurement:
    """A deploy fails in every log. Then comes the fix, and `followd retry` as the docs advise."""
    async with (
        placed(entrant, set_up) as entrant,
        simulate(UNLIMITED, backlog) as cloud,
        open_ledger(entrant.dsn, PER_EVENT) as ledger,
        asyncio.timeout(CATCH_UP_SECONDS),
    ):
        async with running(entrant, cloud, [Handler(style="broken")]) as bad:
            await _wait_for_failures(entrant.dsn, backlog.sessions)
            failing = time.time() - bad.first_request_at
            figures = {"until all fail": failing, "log lines": bad.log_lines() / failing}
        before = cloud.stats.requests
        async with running(
            entrant, cloud, PER_EVENT, lambda: cloud.stats.requests - before
        ) as good:
            await good.time_command("retry", "rows")
            await ledger.wait_for_rows(backlog.sessions * backlog.events)
            started_at = good.lifespan_started_at()
        await ledger.verify(heads_of([cloud]))
        rate = await ledger.events_per_second(since=started_at)
        figures |= {"recovery": backlog.sessions * backlog.events / rate, "recovery rate": rate}
        return Measurement(figures, 0, max(bad.peak_rss_mb, good.peak_rss_mb))


async def _wait_for_failures(dsn: str, logs: int) -> None:
    db = await asyncpg.connect(dsn)
    try:
        while await db.fetchval("SELECT count(*) FROM followd.cursors WHERE attempts > 0") < logs:
            await asyncio.sleep(0.25)
    finally:
        await db.close()
