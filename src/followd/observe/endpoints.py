"""/metrics, /healthz and /readyz."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, REGISTRY, generate_latest

from followd.environment import Address
from followd.errors import FollowdError
from followd.observe.logs import log
from followd.observe.metrics import Metrics
from followd.observe.stalls import StallDetector
from followd.observe.store_metrics import StoreMetrics
from followd.postgres.forking import close_in_children
from followd.store.summary import Summary
from followd.text import locate

_SUMMARY_KEPT = 1.0
_SUMMARY_TIMEOUT = 2.0


class Endpoints:
    """Owns the HTTP server, and the cached summary of the store that /metrics reports."""

    def __init__(
        self,
        metrics: Metrics,
        stalls: StallDetector,
        why_not_ready: Callable[[], str | None],
        read_summary: Callable[[], Awaitable[Summary | None]],
    ) -> None:
        self._registry = metrics.registry
        self._stalls = stalls
        self._why_not_ready = why_not_ready
        self._read_summary = read_summary
        self._store = StoreMetrics()
        self._registry.register(self._store)
        self._fresh_until = 0.0
        self._reading = asyncio.Lock()

    @asynccontextmanager
    async def serving(self, listen: str) -> AsyncIterator[str]:
        """Yields the address that was bound."""
        application = web.Application()
        application.router.add_get("/metrics", self._metrics)
        application.router.add_get("/healthz", self._healthz)
        application.router.add_get("/readyz", self._readyz)
        application.on_response_prepare.append(_keep_from_children)
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
        await runner.setup()
        host, port = Address.parse(listen)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(runner.cleanup)
            assert runner.server
            try:
                # Not aiohttp's `TCPSite`, which does not show its sockets.
                server = await asyncio.get_running_loop().create_server(
                    runner.server, host or None, port
                )
            except OSError as error:
                raise FollowdError(
                    f"FOLLOWD_LISTEN is {listen}, which cannot be used ({error.strerror}); "
                    "give this replica another port"
                ) from None
            stack.callback(server.close)
            for sock in server.sockets:
                close_in_children(sock)
            yield str(Address(host, server.sockets[0].getsockname()[1]))

    async def _metrics(self, _: web.Request) -> web.Response:
        await self._refresh_summary()
        # The default registry has the process's own metrics, and any that handlers keep.
        body = generate_latest(self._registry) + generate_latest(REGISTRY)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _refresh_summary(self) -> None:
        """The store is read only on a scrape, so an unwatched replica makes no such queries."""
        async with self._reading:
            if time.monotonic() < self._fresh_until:
                return
            try:
                async with asyncio.timeout(_SUMMARY_TIMEOUT):
                    self._store.summary = await self._read_summary()
            except Exception as error:  # A scrape is answered whatever Postgres does.
                self._store.summary = None
                log.debug("store_figures_unavailable", error=locate(error))
            self._fresh_until = time.monotonic() + _SUMMARY_KEPT

    async def _healthz(self, _: web.Request) -> web.Response:
        if stalled := self._stalls.stalled():
            return web.Response(status=503, text=f"stalled: {', '.join(stalled)}\n")
        return web.Response(text="ok\n")

    async def _readyz(self, _: web.Request) -> web.Response:
        if reason := self._why_not_ready():
            return web.Response(status=503, text=f"{reason}\n")
        return web.Response(text="ok\n")


async def _keep_from_children(request: web.Request, _: object) -> None:
    """A scraper keeps its connection open, and must see it close when this replica dies."""
    close_in_children(request.get_extra_info("socket"))
