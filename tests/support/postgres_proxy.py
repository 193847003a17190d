"""A network between followd and Postgres that a test can break."""

import asyncio
import socket
from contextlib import suppress
from urllib.parse import urlsplit


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def address_of(url):
    return urlsplit(url).netloc.rpartition("@")[2]


def moved_to(url, *addresses):
    """The URL with other hosts."""
    return url.replace(address_of(url), ",".join(addresses))


class Link:
    """One connection. Once it is silent, neither end hears of the other, not even of its close."""

    def __init__(self, client, server):
        self.client, self.server = client, server
        self.silent = False

    def cut(self):
        self.client.transport.abort()
        self.server.transport.abort()


class Proxy:
    def __init__(self, url):
        self._target = urlsplit(url)
        self._links = []
        self._traps = []
        self._silent = False
        self._listener = None
        self._port = 0

    async def __aenter__(self):
        await self.restore()
        self.address = f"127.0.0.1:{self._port}"
        self.url = moved_to(self._target.geturl(), self.address)
        return self

    async def __aexit__(self, *_):
        self.refuse()

    def refuse(self):
        """Cut every connection, and refuse new ones."""
        if self._listener:
            self._listener.close()
            self._listener = None
        for link in self._links:
            link.cut()

    def silence(self):
        """Lose every byte, of new connections too."""
        self._silent = True
        for link in self._links:
            link.silent = True

    async def restore(self):
        """Serve new connections. Those that went silent stay so."""
        self._silent = False
        if not self._listener:
            self._listener = await asyncio.start_server(self._serve, "127.0.0.1", self._port)
            self._port = self._listener.sockets[0].getsockname()[1]

    def trap(self, marker, *, delivered):
        """A future of the link that next sends `marker`, which is silent from then on."""
        caught = asyncio.get_running_loop().create_future()
        self._traps.append((marker, delivered, caught))
        return caught

    async def _serve(self, from_client, client):
        try:
            from_server, server = await asyncio.open_connection(
                self._target.hostname, self._target.port
            )
        except OSError:
            client.transport.abort()
            return
        link = Link(client, server)
        link.silent = self._silent
        self._links.append(link)
        await asyncio.gather(
            self._carry(link, from_client, server), self._carry(link, from_server, client)
        )

    async def _carry(self, link, reader, writer):
        with suppress(OSError):
            while data := await reader.read(2**16):
                if not link.silent and (writer is link.client or self._passes_traps(link, data)):
                    writer.write(data)
                    await writer.drain()
        if not link.silent:
            writer.close()

    def _passes_traps(self, link, data):
        for trap in self._traps:
            marker, delivered, caught = trap
            if marker in data:
                self._traps.remove(trap)
                link.silent = True
                caught.set_result(link)
                return delivered
        return True
