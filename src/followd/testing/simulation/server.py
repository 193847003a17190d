"""A loopback HTTP server that a test can stop, start again and wait on."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

from aiohttp import web

from followd.testing.simulation.watching import Watchers

_HOST = "127.0.0.1"


class SimulatedServer(ABC):
    def __init__(self, port: int, watchers: Watchers) -> None:
        self.port = port
        self._watchers = watchers
        self._runner: web.AppRunner | None = None

    @abstractmethod
    def _application(self) -> web.Application: ...

    @property
    def url(self) -> str:
        return f"http://{_HOST}:{self.port}"

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def start(self) -> None:
        """Listen. After `stop`, this resumes on the same port with the same logs."""
        if self._runner:
            return
        runner = web.AppRunner(
            self._application(),
            access_log=None,
            handler_cancellation=True,  # Frees a stream's place as soon as its reader leaves.
            shutdown_timeout=0.1,
        )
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

    async def until(self, predicate: Callable[[], object]) -> None:
        """Return once it holds, checking after each request and as streams open and close."""
        await self._watchers.until(predicate)
