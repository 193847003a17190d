"""What stands between followd and a server: an edge with odd replies, or a forward proxy."""

import asyncio
import ssl
from contextlib import suppress

import pytest
import trustme
from pydantic import SecretStr

from followd.sources.credentials import Credential
from followd.sources.http import Timing
from followd.sources.wamp.source import Wamp

HOST = "cloud.test"
"""Only a `Relay` that acts as a proxy knows this name."""
HANG_UP = b""


def reply(status, *headers, body=b""):
    lines = [f"HTTP/1.1 {status} Status", f"Content-Length: {len(body)}", *headers, "", ""]
    return "\r\n".join(lines).encode("latin-1") + body


class Relay:
    """Passes each request, or CONNECT tunnel, to one local port, whatever host it names.

    `answer(target)` may give a raw reply instead. `preface` comes before the server's reply, and
    `extra` before the server's headers.
    """

    def __init__(self, upstream, tls=None, host="127.0.0.1"):
        self.heads, self.connections = [], 0
        self.answer = lambda target: None
        self.preface = self.extra = b""
        self._upstream, self._tls, self._host, self._tasks = upstream, tls, host, set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, self._host, 0, ssl=self._tls)
        self.port = self._server.sockets[0].getsockname()[1]
        host = f"[{self._host}]" if ":" in self._host else self._host
        self.url = f"{'https' if self._tls else 'http'}://{host}:{self.port}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def answer_first(self, *replies, to=""):
        left = list(replies)
        self.answer = lambda target: left.pop(0) if left and to in target else None

    def _accept(self, reader, writer):
        self.connections += 1
        self._tasks.add(asyncio.create_task(self._serve(reader, writer)))

    async def _serve(self, reader, writer):
        try:
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                self.heads.append(text := head.decode())
                length = text.partition("Content-Length: ")[2].partition("\r")[0]
                body = await reader.readexactly(int(length or 0))
                answer = self.answer(text.split()[1])
                if answer is None:
                    return await self._pass_on(head, body, reader, writer)
                if answer == HANG_UP:
                    return None
                writer.write(answer)
        finally:
            writer.close()

    async def _pass_on(self, head, body, reader, writer):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._upstream)
        try:
            if head.startswith(b"CONNECT"):
                writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            else:
                head = head.replace(b" /moved/", b" /", 1)
                to_server.write(head[:-2] + b"Connection: close\r\n\r\n" + body)
                writer.write(self.preface + await from_server.readline() + self.extra)
            await asyncio.gather(_copy(from_server, writer), _copy(reader, to_server))
        finally:
            to_server.close()


async def _copy(reader, writer):
    with suppress(OSError):
        while chunk := await reader.read(2**16):
            writer.write(chunk)
    writer.close()


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """A private authority's file, and a server's context that it signed for `HOST` and loopback."""
    authority, file = trustme.CA(), tmp_path_factory.mktemp("certificate") / "ca.pem"
    authority.cert_pem.write_to_path(file)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(HOST, "127.0.0.1").configure_cert(context)
    return file, context


@pytest.fixture
async def edge(cloud):
    async with Relay(cloud.port) as relay:
        yield relay


@pytest.fixture
async def wamp(cloud):
    """`wamp(url)` gives a source with the simulator's token."""
    sources = []

    def make(url, silence=30):
        token = Credential.configured("WAMP", SecretStr(cloud.token), None, None)
        sources.append(Wamp(url, token, Timing(silence, 0)))
        return sources[-1]

    yield make
    for source in sources:
        await source.close()
