"""Watching as many agents as fit one request line."""

import asyncio
import math
import random
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn
from urllib.parse import quote

from followd.backoff import backoff
from followd.event import Notice
from followd.sources.http import MAX_REPLY_BYTES, Api
from followd.sources.source import Feed, Refused, SourceError, Unreadable
from followd.sources.wardrik import wire
from followd.sources.wardrik.addresses import Conversation
from followd.text import printable
from followd.waking import Bell

_QUERY_BYTES = 7000
_AGENTS = 100  # Every frame repeats the position of each log that the stream covers.
_POLL = 15.0
_POLL_WHEN_FAILING = 2.0
_STREAM_TRIES = 3
_NOBODY = "followd-probe"


class AgentGroup:
    """Owns its agents' stream and heads. It polls the heads for whatever the stream misses."""

    def __init__(self, api: Api, feed: Feed, on_change: Callable[[], None], *, live: bool) -> None:
        self.heads: dict[Conversation, int] = {}
        self.agents_read: set[str] = set()
        """The agents whose logs `heads` covers."""
        self.error: SourceError | None = None
        """Why some heads could not be read, the last time."""
        self.stream_error: SourceError | None = None
        """Why no stream works, once several in a row have failed."""
        self.heard_at = -math.inf
        """Every move up to then, by `time.monotonic`, has been announced. Only a poll shows that,
        since a stream is just as silent about a log that has been forbidden or rewound."""
        self._api = api
        self._feed = feed
        self._on_change = on_change
        self._live = live
        self._agents: list[str] = []
        self._query_bytes = 0
        self._agents_swept = 0
        """The heads of this many agents have been announced since the last `reread_all`."""
        self._broken: set[str] = set()
        self._reread = True
        self._streaming = self._just_opened = False
        self._stream_failures = 0
        self._refusal: SourceError | None = None
        """Why the last stream did not open, if it did not."""
        self._poll_now = Bell()
        self._reopen = Bell()

    @property
    def swept(self) -> bool:
        return self._agents_swept == len(self._agents)

    @property
    def stream_in_doubt(self) -> bool:
        """A stream was refused, but too few have been tried to tell whether that lasts."""
        return self._refusal is not None and self.stream_error is None

    def add(self, agent: str) -> bool:
        """Take the agent if there is room."""
        query_bytes = self._query_bytes + len(_query([agent])) + 1
        if self._agents and (len(self._agents) >= _AGENTS or query_bytes > _QUERY_BYTES):
            return False
        self._agents.append(agent)
        self._query_bytes = query_bytes
        self.reopen()
        return True

    def reopen(self) -> None:
        """A stream covers only the agents that were there, and permitted, when it opened."""
        self._reopen.ring()

    def reread_all(self) -> None:
        """Have every log checked for a rewind, which its head does not always show."""
        self._reread, self._agents_swept = True, 0
        self._poll_now.ring()

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._poll())
            await self._reopen.wait()
            while True:
                listening = tasks.create_task(self._listen())
                await self._reopen.wait()
                listening.cancel()

    async def _listen(self) -> None:
        while query := _query(agent for agent in self._agents if agent not in self._broken):
            cause = await self._read_stream(query)
            self._stream_failures += 1
            if self._stream_failures >= _STREAM_TRIES:
                self.stream_error = cause
            if self._streaming:
                self.reread_all()  # The server may have restarted, on a wiped or restored store.
            self._streaming = False
            self._poll_now.ring()
            await asyncio.sleep(backoff(self._stream_failures, first=0.5, cap=10))

    async def _read_stream(self, query: str) -> SourceError:
        """Returns why the stream ended, or did not open."""
        opened = False
        try:
            async with self._api.stream(f"/v1/events?{query}", MAX_REPLY_BYTES) as stream:
                opened = self._streaming = self._just_opened = True
                if self._refusal:
                    self._stream_works()
                self._poll_now.ring()
                async for messages in stream:
                    self._stream_works()
                    for message in messages:
                        self._take_frame(message.data)
        except SourceError as error:
            self._refusal = None if opened else error
            return error
        return SourceError("each one ends or falls silent before it has sent anything")

    def _stream_works(self) -> None:
        self._stream_failures, self._refusal, self.stream_error = 0, None, None

    def _take_frame(self, data: bytes | None) -> None:
        try:
            if data and (moved := wire.frame(data)):
                self._announce(*moved, live=True, reread=False)
        except Unreadable:
            self._poll_now.ring()

    def _announce(self, conversation: Conversation, head: int, *, live: bool, reread: bool) -> None:
        # A log may have been rewound unless we saw its head rise from one that we knew.
        reread = reread or head <= self.heads.get(conversation, head)
        self.heads[conversation] = head
        self._feed.announce(Notice(conversation.address, head, live=live, must_reread=reread))

    async def _poll(self) -> NoReturn:
        while True:
            healthy = self._streaming and not self.error
            interval = (_POLL if healthy else _POLL_WHEN_FAILING) * random.uniform(0.8, 1)
            await self._poll_now.wait(interval)
            try:
                await self._announce_heads()
            except SourceError as error:
                self.error, self._reread = error, True
            self._on_change()

    async def _announce_heads(self) -> None:
        began = time.monotonic()
        agents, known = list(self._agents), dict(self.heads)
        reread, self._reread = self._reread, False
        stream_was_open, self._just_opened = self._streaming and not self._just_opened, False
        broken: dict[str, Refused] = {}
        heads = await self._read_heads(agents, broken)
        for conversation, head in heads.items():
            # The stream may have overtaken this reply, so compare with before and after it.
            moved = head not in (known.get(conversation), self.heads.get(conversation))
            if moved or reread:
                self._announce(conversation, head, live=self._live and moved, reread=reread)
            # A stream says nothing of an agent that was forbidden when it opened, nor of a
            # rewound log until that has regrown.
            if moved and stream_was_open:
                self.reopen()
        # Wardrik leaves out both wiped and forbidden logs. Only reading one tells which it is.
        for conversation in known.keys() - heads.keys():
            del self.heads[conversation]
            self._feed.announce(Notice(conversation.address, 0, live=False, must_reread=True))
        if self.error and not broken and self._refusal:
            # An outage has ended, so the streams that it refused are no fault of their own.
            self._stream_failures, self.stream_error = 0, None
            self.reopen()
        if self._broken != broken.keys():
            self._broken = set(broken)
            self.reopen()
        self.agents_read = set(agents) - self._broken
        self.error = next(iter(broken.values()), None)
        self._agents_swept = 0 if self._reread else len(agents)
        self._live = self._live or self.swept
        if self.swept and not broken:
            self.heard_at = began

    async def _read_heads(
        self, agents: Sequence[str], broken: dict[str, Refused]
    ) -> dict[Conversation, int]:
        """One broken agent makes the whole request fail, so halve the list to find it."""
        try:
            return await ask_heads(self._api, agents)
        except Refused as error:
            if error.status != 500:
                raise
            await ask_heads(self._api, [_NOBODY])  # Raises if the fault is not some agent's.
            if len(agents) == 1:
                message = f"the agent {printable(agents[0])!r} cannot be read ({error})"
                broken[agents[0]] = Refused(message, error.status)
                return {}
        half = len(agents) // 2
        heads = await self._read_heads(agents[:half], broken)
        return heads | await self._read_heads(agents[half:], broken)


async def ask_heads(api: Api, agents: Sequence[str]) -> dict[Conversation, int]:
    return wire.heads(await api.request(f"/v1/events/head?{_query(agents)}"))


def _query(agents: Iterable[str]) -> str:
    return "&".join(f"agents={quote(agent, safe='')}" for agent in agents)
