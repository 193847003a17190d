"""A loopback HTTP server that a test can stop, start again and wait on."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

from aiohttp import web

_HOST = "127.0.0.1"
_MAX_LINE_BYTES = 2**22  # Far past any simulated limit, so that the simulator is what refuses.


class SimulatedServer(ABC):
    def __init__(self, port: int) -> None:
        self.port = port
        self._runner: web.ServerRunner | None = None
        self._changed = asyncio.Event()

    @property
    def origin(self) -> str:
        return f"http://{_HOST}:{self.port}"

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def start(self) -> None:
        """Listen; after `stop()`, on the same port and with the same data."""
        if self._runner:
            return
        server = web.Server(
            self._handle,
            handler_cancellation=True,
            access_log=None,
            max_line_size=_MAX_LINE_BYTES,
            max_field_size=_MAX_LINE_BYTES,
        )
        runner = web.ServerRunner(server)
        await runner.setup()
        await web.TCPSite(runner, _HOST, self.port).start()
        self._runner, self.port = runner, runner.addresses[0][1]

    async def stop(self) -> None:
        """Go down as a killed process does: connections break, and new ones are refused."""
        runner, self._runner = self._runner, None
        if runner and runner.server:
            for site in runner.sites:
                await site.stop()
            for connection in runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await runner.cleanup()

    async def until(self, predicate: Callable[[], object], timeout: float | None = 30) -> None:
        """Wait for `predicate`, which is tried after each request and as streams open and close."""
        async with asyncio.timeout(timeout):
            while not predicate():
                await self._changed.wait()

    def _wake_waiters(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            return await self._respond(request)
        finally:
            self._wake_waiters()

    @abstractmethod
    async def _respond(self, request: web.BaseRequest) -> web.StreamResponse: ...
