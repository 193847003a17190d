"""Watching as many agents as fit one request line."""

import asyncio
import random
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn
from urllib.parse import quote

from followd.backoff import backoff
from followd.event import Notice
from followd.sources.http import MAX_REPLY_BYTES, Api
from followd.sources.source import Feed, SourceError, Unreadable
from followd.sources.wardrik import wire
from followd.sources.wardrik.addresses import Conversation
from followd.waking import Bell

_QUERY_BYTES = 7000
_AGENTS = 100  # Every frame repeats the position of each log that the stream covers.
_POLL = 30.0
_POLL_WITHOUT_STREAM = 2.0


class Batch:
    """A stream tells of new events at once; reading the heads covers whatever it misses."""

    def __init__(self, api: Api, feed: Feed, on_change: Callable[[], None], *, live: bool) -> None:
        self.error: SourceError | None = None
        """Why the heads could not be read, the last time."""
        self.surveyed = False
        self._api = api
        self._feed = feed
        self._on_change = on_change
        self._live = live
        self._query = ""
        self._size = 0
        self._heads: dict[Conversation, int] = {}
        self._doubt = True
        self._streaming = False
        self._poll_now = Bell()
        self._reopen = Bell()

    def add(self, agent: str) -> bool:
        """Take the agent if there is room."""
        query = f"{self._query}&agents={quote(agent, safe='')}".lstrip("&")
        if self._size and (self._size >= _AGENTS or len(query) > _QUERY_BYTES):
            return False
        self._query, self._size = query, self._size + 1
        self.surveyed = False
        self.reopen()
        return True

    def reopen(self) -> None:
        """A stream covers only the agents that were there, and permitted, when it opened."""
        self._reopen.ring()

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._poll())
            await self._reopen.wait()
            while True:
                listening = tasks.create_task(self._listen())
                await self._reopen.wait()
                listening.cancel()

    async def _listen(self) -> NoReturn:
        failures = 0
        while True:
            with suppress(SourceError):
                async with self._api.stream(f"/v1/events?{self._query}", MAX_REPLY_BYTES) as stream:
                    self._streaming = True
                    self._poll_now.ring()
                    async for messages in stream:
                        failures = 0
                        for message in messages:
                            self._take(message.data)
            if self._streaming:
                # The server may have restarted, on a store that was wiped or restored.
                self._doubt = True
            self._streaming = False
            self._poll_now.ring()
            failures += 1
            await asyncio.sleep(backoff(failures, first=0.5, cap=10))

    def _take(self, data: bytes | None) -> None:
        try:
            moved = wire.frame(data) if data else None
        except Unreadable:
            self._poll_now.ring()
            return
        if moved:
            conversation, sequence = moved
            went_back = sequence <= self._heads.get(conversation, 0)
            self._heads[conversation] = sequence
            self._feed.announce(Notice(conversation.address, sequence, doubt=went_back))

    async def _poll(self) -> NoReturn:
        loop = asyncio.get_running_loop()
        while True:
            healthy = self._streaming and not self.error
            interval = (_POLL if healthy else _POLL_WITHOUT_STREAM) * random.uniform(0.8, 1)
            routine_at = loop.time() + interval - 0.01
            await self._poll_now.wait(interval)
            routine = healthy and loop.time() >= routine_at
            size = self._size
            try:
                news = await self._read_heads()
            except SourceError as error:
                self.error, self._doubt = error, True
            else:
                self.error, self.surveyed = None, size == self._size
                self._live = self._live or self.surveyed
                if routine and news:
                    self.reopen()
            self._on_change()

    async def _read_heads(self) -> bool:
        """Returns whether they told of something that the stream had not."""
        doubt, self._doubt = self._doubt, False
        heads = wire.heads(await self._api.request(f"/v1/events/head?{self._query}"))
        news = False
        for conversation, head in heads.items():
            known = self._heads.get(conversation, 0)
            if doubt or head != known:
                news = news or head > known
                self._heads[conversation] = head
                live = self._live and head != known
                self._feed.announce(
                    Notice(conversation.address, head, live=live, exact=True, doubt=doubt)
                )
        return news
