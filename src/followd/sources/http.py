"""Requests and streams, with each way of failing turned into a `SourceError`."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from copy import copy
from typing import NamedTuple, Self, TypeVar
from urllib.parse import quote

import aiohttp
from yarl import URL

from followd.installation import DEFAULT
from followd.sources import replies
from followd.sources.arrivals import arrived
from followd.sources.client import NETWORK_ERRORS, HttpClient, asked_wait
from followd.sources.envelope import MAX_EVENT_BYTES
from followd.sources.patience import Patience
from followd.sources.source import (
    Buffered,
    NotTaken,
    Outage,
    Quota,
    Silent,
    SourceError,
    Tokens,
    TooLarge,
    Unavailable,
)
from followd.sources.sse import Message, Parser
from followd.text import printable

T = TypeVar("T")

MAX_REPLY_BYTES = MAX_EVENT_BYTES + 2**16
_CONNECT_TIMEOUT = 10.0
_REQUEST_TIMEOUT = 120.0
_LONGEST_RETRY = 60.0
_SHORTEST_RETRY = 0.1
_MOST_REDIRECTS = 5
_LONGEST_PAUSE_IN_MESSAGE = 5.0
_WHOLLY_DOWN_AFTER = 20.0
"""Longer than between keep-alives, and shorter than it takes ingest to give up on a log."""


class Timing(NamedTuple):
    silence: float
    """Seconds without a byte after which a connection counts as dead."""
    reconnect_spread: float
    """A cut stream is opened again at a random moment within this many seconds."""


def segment(text: str) -> str:
    """Text as exactly one segment of a path."""
    return text.replace(".", "%2E") if text in (".", "..") else quote(text, safe="")


async def _read(response: aiohttp.ClientResponse, silence: float) -> bytes:
    """The body's next chunk, or nothing at its end.

    After broken chunk framing aiohttp drops its own timeout, and then hangs or raises RuntimeError.
    """
    try:
        if (chunk := response.content.read_nowait()) or response.content.at_eof():
            return chunk
        async with asyncio.timeout(silence):
            return await response.content.readany()
    except RuntimeError:
        raise ConnectionResetError from None


class _Pulse:
    """Tells a source that is down from one that fails for a single log."""

    def __init__(self) -> None:
        self._failing_since: float | None = None

    def heard(self) -> None:
        self._failing_since = None

    def missed(self) -> bool:
        """Returns whether there have been only failures for so long that no log is the cause."""
        if self._failing_since is None:
            self._failing_since = time.monotonic()
            return False
        return time.monotonic() - self._failing_since >= _WHOLLY_DOWN_AFTER


class MessageStream:
    """The messages of an open stream, as many at a time as have arrived."""

    def __init__(
        self, response: aiohttp.ClientResponse, max_message: int, timing: Timing, pulse: _Pulse
    ) -> None:
        self._pulse = pulse
        self._response = response
        self._parser = Parser(max_message)
        self._timing = timing
        self.fell_silent = False
        self.held_back = False
        """A message stopped halfway for seconds. A source writes each in one piece."""

    async def __aiter__(self) -> AsyncIterator[list[Message]]:
        """Also yields an empty list for a keep-alive."""
        unfinished = 0
        while chunk := await self._read():
            self._pulse.heard()
            messages = self._parser.feed(chunk)
            unfinished = unfinished + len(chunk) if self.mid_message and not messages else 0
            await arrived(unfinished)
            yield messages

    async def _read(self) -> bytes:
        since = time.monotonic()
        try:
            chunk = await _read(self._response, self._timing.silence)
        except NETWORK_ERRORS as error:
            self.fell_silent = isinstance(error, TimeoutError)
            return b""
        if self.mid_message and time.monotonic() - since > _LONGEST_PAUSE_IN_MESSAGE:
            self.held_back = True
        return chunk

    @property
    def mid_message(self) -> bool:
        return self._parser.mid_message

    @property
    def reopen_after(self) -> float:
        if self._parser.retry is not None:
            return min(max(self._parser.retry, _SHORTEST_RETRY), _LONGEST_RETRY)
        return 0.0 if self.fell_silent else random.uniform(0, self._timing.reconnect_spread)


class Api:
    """One source's URL and token. Its copies share one `HttpClient`."""

    def __init__(
        self,
        base: str,
        credential: Tokens,
        timing: Timing,
        on_headers: Callable[[Mapping[str, str]], None],
    ) -> None:
        self._base = str(URL(base)).rstrip("/")
        self.credential = credential
        self._timing = timing
        self._on_headers = on_headers
        self.patience: Patience | None = None
        self._client = HttpClient(URL(base))
        self._pulse = _Pulse()
        self.unanswered_stream: str | None = None
        """The path of the last stream that was given up while it waited for its reply."""

    def using(self, credential: Tokens, on_headers: Callable[[Mapping[str, str]], None]) -> Self:
        other = copy(self)
        other.credential, other._on_headers = credential, on_headers
        return other

    async def close(self) -> None:
        await self._client.close()

    async def request(self, path: str, method: str = "GET", json: str | None = None) -> bytes:
        """The body of a successful reply. `path` is already percent-encoded."""
        through = Outage if method == "GET" else NotTaken
        return await self._tried(lambda: self._request(path, method, json), through)

    @asynccontextmanager
    async def stream(
        self, path: str, max_message: int, *, fresh_token: bool = True
    ) -> AsyncIterator[MessageStream]:
        response = await self._tried(lambda: self._open_stream(path, fresh_token), Outage)
        async with response:
            yield MessageStream(response, max_message, self._timing, self._pulse)

    def _tried(self, request: Callable[[], Awaitable[T]], through: type[Outage]) -> Awaitable[T]:
        return self.patience.keep_trying(request, through) if self.patience else request()

    async def _request(self, path: str, method: str, json: str | None) -> bytes:
        headers = {"Accept": "application/json", **await self._authorization(fresh=False)}
        if json is not None:
            headers["Content-Type"] = "application/json"
        chunks, size = [], 0
        async with await self._open(path, headers, method, json, _REQUEST_TIMEOUT) as response:
            try:
                while chunk := await _read(response, self._timing.silence):
                    chunks.append(chunk)
                    if (size := size + len(chunk)) > MAX_REPLY_BYTES:
                        raise TooLarge(f"it is larger than {MAX_EVENT_BYTES >> 20} MiB")
                    await arrived(size)
            except NETWORK_ERRORS as error:
                raise Outage(f"a reply was cut short ({type(error).__name__})") from None
        body = b"".join(chunks)
        start = body[:64].decode("utf-8-sig", "replace").lstrip()
        is_json = "json" in response.content_type or start.startswith(("{", "["))
        if start.startswith("<") or (method == "GET" and not is_json):
            what = "a web page" if replies.is_html(response, start) else "something else"
            raise Outage(f"{what} came instead of JSON; check the API's URL and proxy")
        return body

    async def _open_stream(self, path: str, fresh_token: bool) -> aiohttp.ClientResponse:
        headers = {"Accept": "text/event-stream", "Accept-Encoding": "identity"}
        headers |= await self._authorization(fresh=fresh_token)
        try:
            response = await self._open(path, headers)
        except Silent:
            raise Buffered(f"a stream sent nothing for {self._timing.silence:g} s") from None
        except asyncio.CancelledError:
            self.unanswered_stream = path
            raise
        if response.content_type != "text/event-stream":
            response.close()
            raise Outage(
                f"{printable(response.content_type)} came instead of an event stream; "
                "check the API's URL and proxy"
            )
        return response

    async def _authorization(self, *, fresh: bool) -> dict[str, str]:
        return {"Authorization": f"Bearer {await self.credential.token(fresh=fresh)}"}

    async def _open(
        self,
        path: str,
        headers: dict[str, str],
        method: str = "GET",
        body: str | None = None,
        total: float | None = None,
    ) -> aiohttp.ClientResponse:
        """A successful reply, which the caller must release."""
        url, redirects = URL(self._base + path, encoded=True), 0
        timeout = aiohttp.ClientTimeout(total, _CONNECT_TIMEOUT, sock_read=self._timing.silence)
        while True:
            response = await self._client.send(
                method, url, headers, body, timeout, repeatable=method == "GET"
            )
            self._on_headers(response.headers)
            if 200 <= response.status < 300:
                self._pulse.heard()
                return response
            async with response:
                target = replies.redirect_target(response, URL(path, encoded=True))
                if not target or redirects == _MOST_REDIRECTS:
                    raise await self._failure(response, redirected=redirects > 0)
            url, redirects = target, redirects + 1
            await asyncio.sleep(asked_wait(response) or 0)

    async def _failure(self, response: aiohttp.ClientResponse, *, redirected: bool) -> SourceError:
        try:
            body = (await _read(response, self._timing.silence))[:2048].decode(errors="replace")
        except NETWORK_ERRORS:
            body = ""
        error = replies.failure(response, body, self._client, redirected=redirected)
        if isinstance(error, Outage) and error.is_server_error and self._pulse.missed():
            return type(error)(str(error), retry_after=error.retry_after)
        if error.status != 401:
            return error
        self.credential.forget()
        remedy = f"put a valid token in {self.credential.name}"
        return Unavailable(f"{error}; {remedy}", error.status, error.retry_after)


class HttpSource:
    """The part of `Source` that is the same for every source."""

    def __init__(self, api: str, credential: Tokens, timing: Timing) -> None:
        self.origin = api
        self.installation = DEFAULT
        self._patience: dict[Callable[[str], None], Patience] = {}
        """Shared by all copies, so an outage is waited out once and not for each installation."""
        self.credential = credential
        self.on_quota: Callable[[Quota], None] = lambda _: None
        self._api = Api(api, credential, timing, self._on_headers)

    def using(self, credential: Tokens) -> Self:
        other = copy(self)
        other.credential, other._api = credential, self._api.using(credential, other._on_headers)
        return other

    def patient(self, on_wait: Callable[[str], None] = lambda _: None) -> Self:
        if self._api.patience:
            return self
        other = self.using(self.credential)
        other._api.patience = self._patience.setdefault(on_wait, Patience(on_wait))
        return other

    async def reopen_unanswered_stream(self) -> None:
        if path := self._api.unanswered_stream:
            async with self._api.stream(path, MAX_REPLY_BYTES):
                pass

    async def close(self) -> None:
        await self._api.close()

    def _on_headers(self, headers: Mapping[str, str]) -> None:
        """Called for every reply."""
