"""Trials with no rate limit, in which the follower reaches Postgres over a network."""

import asyncio
import base64
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from pathlib import Path

import msgspec
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from .effects import CALLS_VARIABLE, Calls
from .follower import Entrant, running
from .ledger import open_ledger
from .load import UNLIMITED, Backlog, FreshBacklog, simulate
from .measurement import Measurement
from .relay import delayed
from .trials import CATCH_UP_SECONDS, PER_EVENT, heads_of, measure, throughput

ROUND_TRIP = 0.002
_SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()


async def handler(entrant: Entrant, backlog: Backlog) -> Measurement:
    async with delayed(entrant.dsn, ROUND_TRIP) as far:
        entrant = entrant.given(FOLLOWD_DATABASE_URL=far)
        return await throughput(entrant, UNLIMITED, backlog, PER_EVENT)


async def listener(entrant: Entrant, backlog: FreshBacklog, webhook: bool = False) -> Measurement:
    """Calls a second, from the first request to the last call."""
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        calls = stack.enter_context(closing(Calls(Path(folder, "calls"))))
        if webhook:
            url = await stack.enter_async_context(_receiver(calls))
            entrant = entrant.given(FOLLOWD_WEBHOOK_URL=url, FOLLOWD_WEBHOOK_SECRET=_SECRET)
        else:
            entrant = entrant.given(**{CALLS_VARIABLE: str(calls.path)})
        far = await stack.enter_async_context(delayed(entrant.dsn, ROUND_TRIP))
        cloud = await stack.enter_async_context(simulate(UNLIMITED, backlog))
        async with (
            running(entrant.given(FOLLOWD_DATABASE_URL=far), cloud, []) as follower,
            asyncio.timeout(CATCH_UP_SECONDS),
        ):
            while calls.count() < backlog.sessions * backlog.events:
                await asyncio.sleep(1)
        rows, last_call_at = calls.read()
        async with open_ledger(entrant.dsn, PER_EVENT) as ledger:
            await ledger.enter(rows)
            await ledger.verify(heads_of([cloud]))
        rate = len(rows) / (last_call_at - follower.first_request_at)
        return measure({"rate": rate}, [cloud], follower)


@asynccontextmanager
async def _receiver(calls: Calls) -> AsyncIterator[str]:
    async def receive(request: web.BaseRequest) -> web.Response:
        event = msgspec.json.decode(await request.read())
        calls.note(event["subject"], int(event["sequence"]), event["type"])
        return web.Response(status=204)

    async with RawTestServer(receive) as server:
        yield str(server.make_url("/"))
