"""The notice stream: watermarks, sweeps and reconnecting."""

import asyncio
import time
from datetime import datetime
from typing import NoReturn

from followd.backoff import backoff
from followd.event import Notice
from followd.sources.envelope import JSON_ERRORS
from followd.sources.http import Api, MessageStream
from followd.sources.source import Feed, SourceError, TooLarge
from followd.sources.sse import Message
from followd.sources.wamp import wire

_MAX_NOTICE_BYTES = 4 * 2**20
_RECENT = 120.0
"""A Session that is re-announced counts as live if it moved within this many seconds."""


class NoticeReader:
    def __init__(self, api: Api, feed: Feed) -> None:
        self._api = api
        self._feed = feed
        self._spoiled_sweeps = 0
        self._next_sweep = 0.0

    async def run(self) -> NoReturn:
        failures = 0
        while True:
            sweeping = self._feed.watermark is None or self._feed.sweep_due
            # Never Last-Event-ID, which would override the `after=0` of a sweep.
            path = f"/v1/sessions/stream?after={0 if sweeping else self._feed.watermark}"
            try:
                async with self._api.stream(path, _MAX_NOTICE_BYTES) as stream:
                    failures = 0
                    self._feed.connected()
                    wait = await self._read(stream, _Connection(self._feed, sweeping))
                self._feed.disconnected(None)
            except SourceError as error:
                failures += 1
                self._feed.disconnected(_with_remedy(error))
                wait = max(error.retry_after or 0, backoff(failures, first=1, cap=15))
            await asyncio.sleep(wait)

    async def _read(self, stream: MessageStream, connection: "_Connection") -> float:
        """Read until the stream ends or a sweep is due. Returns the wait before the next."""
        try:
            async for messages in stream:
                for message in messages:
                    connection.take(message)
                if self._time_to_sweep(connection):
                    return 0
        except TooLarge:
            self._feed.malformed()
        return stream.reopen_after

    def _time_to_sweep(self, connection: "_Connection") -> bool:
        if connection.mid_sweep or not self._feed.sweep_due:
            return False
        now = time.monotonic()
        if now < self._next_sweep or (connection.sweeping and not connection.spoiled):
            return False
        # A Cloud that keeps sending what we cannot read must not be swept without pause.
        self._spoiled_sweeps = self._spoiled_sweeps + 1 if connection.spoiled else 0
        self._next_sweep = now + backoff(self._spoiled_sweeps, first=10, cap=3600)
        return True


class _Connection:
    """Where one connection stands: at its opening, in the re-announcement, or live."""

    def __init__(self, feed: Feed, sweeping: bool) -> None:
        self.sweeping = sweeping
        self.mid_sweep = False
        self.spoiled = False
        self._feed = feed
        self._opening = True
        self._reannouncing = True
        self._opened_at = time.time()

    def take(self, message: Message) -> None:
        watermark = message.id.decode() if message.id and _is_watermark(message.id) else None
        opening, self._opening = self._opening, False
        if message.data:
            self.mid_sweep = self.sweeping
            self._announce(message.data)
        elif opening:
            # This id may be ahead of the re-announcement that follows, so it is never saved.
            if watermark:
                self._opened_at = int(watermark) / 1000
            return
        if watermark:
            self._feed.mark(watermark)
            if self.sweeping and not self.spoiled:
                self._feed.swept()
            self.sweeping = self.mid_sweep = self._reannouncing = False

    def _announce(self, text: bytes) -> None:
        try:
            change = wire.notice(text)
        except JSON_ERRORS:
            self.spoiled = True
            self._feed.malformed()
            return
        if change:
            session, head, moved_at = change
            live = self._is_live(moved_at)
            self._feed.announce(Notice(session, head, moved_at, live, exact=self.sweeping))

    def _is_live(self, moved_at: datetime | None) -> bool:
        if self.sweeping:
            return False
        recent = moved_at is None or moved_at.timestamp() > self._opened_at - _RECENT
        return recent or not self._reannouncing


def _is_watermark(id: bytes) -> bool:
    return id.isdigit() and len(id) < 20


def _with_remedy(error: SourceError) -> SourceError:
    remedies = {
        403: "use an App installation's credential that has wamp.cloud.sessions:read",
        404: "set WAMP_API to the Cloud API's origin, without /v1",
    }
    if remedy := remedies.get(error.status or 0):
        return type(error)(f"{error}; {remedy}", error.status, error.retry_after)
    return error
