"""The notice stream: watermarks, sweeps and reconnecting."""

import asyncio
import time
from typing import NoReturn

from followd.backoff import backoff
from followd.event import Notice
from followd.sources.envelope import JSON_ERRORS
from followd.sources.http import Api, MessageStream
from followd.sources.source import Buffered, Feed, SourceError, TooLarge
from followd.sources.sse import Message
from followd.sources.wamp import wire
from followd.sources.wamp.reannouncement import Reannouncement

_MAX_NOTICE_BYTES = 4 * 2**20
_RECENT = 120.0
"""A Session that is re-announced counts as live if it moved within this many seconds."""
_SHORT_LIVED = 0.25
_PROMPT_TRIES = 2


class NoticeReader:
    """Owns the connection, and decides whether each one resumes or sweeps."""

    def __init__(self, api: Api, feed: Feed) -> None:
        self._api = api
        self._feed = feed
        self._sweeps_tried = 0
        self._next_sweep = 0.0
        self._silences = 0
        """How many streams in a row have fallen silent."""
        self._buffered: Buffered | None = None
        """While this is set, a stream counts as connected only once a whole message has come."""
        self._told_of_delay = False

    async def run(self) -> NoReturn:
        failures = short_lived = 0
        while True:
            sweeping = self._begin_sweep()
            # Never Last-Event-ID, which would override the `after=0` of a sweep.
            path = f"/v1/sessions/stream?after={0 if sweeping else self._feed.watermark}"
            try:
                async with self._api.stream(path, _MAX_NOTICE_BYTES) as stream:
                    failures, opened_at = 0, time.monotonic()
                    if not self._buffered:
                        self._feed.connected()
                    wait = await self._read(stream, _Connection(self._feed, sweeping))
                self._note_end(stream)
                self._feed.disconnected(self._buffered)
                short_lived = short_lived + 1 if time.monotonic() - opened_at < _SHORT_LIVED else 0
                if short_lived > _PROMPT_TRIES:  # Each open costs a request.
                    wait = max(wait, backoff(short_lived - _PROMPT_TRIES, first=0.25, cap=5))
            except SourceError as error:
                failures += 1
                self._feed.disconnected(_with_remedy(error))
                wait = max(error.retry_after or 0, backoff(failures, first=1, cap=15))
            await asyncio.sleep(wait)

    def _note_end(self, stream: MessageStream) -> None:
        """One silence may be a dead connection. Two, or one within a message, suggest a proxy."""
        self._silences = self._silences + 1 if stream.fell_silent else 0
        if self._silences > 1 or (stream.fell_silent and stream.mid_message):
            self._buffered = Buffered("the notice stream opens and then stalls")

    def _note_flow(self, stream: MessageStream) -> None:
        if self._buffered and not stream.mid_message:
            self._buffered = None
            self._feed.connected()
        if stream.held_back and not self._told_of_delay:
            self._told_of_delay = True
            self._feed.falls_short([str(Buffered("the notice stream comes late and in pieces"))])

    def _begin_sweep(self) -> bool:
        """Sweeps that keep failing, or keep being needed, are spaced out. Following goes on."""
        if self._feed.watermark is not None and not self._may_sweep():
            return False
        now = time.monotonic()
        self._sweeps_tried = 1 if now > self._next_sweep + 3600 else self._sweeps_tried + 1
        spacing = backoff(self._sweeps_tried - _PROMPT_TRIES, first=10, cap=3600)
        self._next_sweep = now + (spacing if self._sweeps_tried > _PROMPT_TRIES else 0)
        return True

    def _may_sweep(self) -> bool:
        return self._feed.sweep_due and time.monotonic() >= self._next_sweep

    async def _read(self, stream: MessageStream, connection: "_Connection") -> float:
        """Read until the stream ends or a sweep is due. Returns the wait before the next."""
        try:
            async for messages in stream:
                self._note_flow(stream)
                for message in messages:
                    connection.take(message)
                if not stream.mid_message:
                    connection.bytes_arrived(held_back=stream.held_back)
                if not connection.sweeping and self._may_sweep():
                    return 0
        except TooLarge:
            self._feed.malformed()
        return stream.reopen_after


class _Connection:
    """Where one connection stands: at its opening, in the re-announcement, or live."""

    def __init__(self, feed: Feed, is_sweep: bool) -> None:
        self._feed = feed
        self._is_sweep = is_sweep
        self._reannouncement = Reannouncement(time.monotonic())
        self._resumed_from = feed.watermark
        self._watermark: str | None = None
        self._opening = True
        self._spoiled = False
        self._opened_at = time.time()
        self._clock_ahead = self._opened_at - time.monotonic()
        """What to add to the monotonic clock to get the Cloud's."""
        self._sent_at: float | None = None
        """When the Cloud sent the bytes that have just come, if an id among them says."""

    @property
    def sweeping(self) -> bool:
        """Whether this is an unfinished sweep that no malformed notice has made useless."""
        given_up = self._spoiled and self._reannouncement.has_part
        return self._is_sweep and not (self._reannouncement.over or given_up)

    def take(self, message: Message) -> None:
        watermark = message.id.decode() if message.id and _is_watermark(message.id) else None
        opening, self._opening = self._opening, False
        if message.data:
            self._announce(message.data)
        if not watermark:
            return
        if opening and not message.data:
            # This id may be ahead of the re-announcement that follows, so it is never saved.
            self._opened_at = int(watermark) / 1000
            self._clock_ahead = self._opened_at - time.monotonic()
        else:
            self._sent_at = int(watermark) / 1000
            self._watermark = watermark
            self._reannouncement.part_ended(time.monotonic())
            # A first sweep may save ids early: it has no other, and is repeated if it is cut.
            if self._reannouncement.over or self._resumed_from is None:
                self._feed.mark(watermark)
        self._tell_of_sweep(paused=True)

    def bytes_arrived(self, *, held_back: bool = False) -> None:
        now, sent_at, self._sent_at = time.monotonic(), self._sent_at, None
        if self._reannouncement.bytes_arrived(now) and self._watermark:
            self._feed.mark(self._watermark)
            if self._is_sweep and not self._spoiled:
                self._feed.swept()
        # A keep-alive does not say when it was sent, so one that a proxy may have kept is no use.
        if self._reannouncement.none_pending(now) and (sent_at or not held_back):
            late = max(now + self._clock_ahead - sent_at, 0) if sent_at else 0
            self._feed.heard(now - late, now - late + self._clock_ahead)

    def _announce(self, text: bytes) -> None:
        try:
            change = wire.notice(text)
        except JSON_ERRORS:
            self._spoiled = True
            self._feed.malformed()
            return
        if not change:
            return
        session, head, moved_at = change
        age = self._opened_at - moved_at.timestamp() if moved_at else 0
        was_over, first_part = self._reannouncement.over, not self._reannouncement.has_part
        self._reannouncement.notice(time.monotonic(), old=age > 0)
        if was_over and age > 0 and self._resumed_from:
            self._feed.mark(self._resumed_from)  # The re-announcement had only paused.
        if first_part or age > 0:
            self._tell_of_sweep(paused=False)
        swept_up = self._is_sweep and (first_part or age > 0)
        history = age >= _RECENT or (swept_up and self._resumed_from is None)
        self._feed.announce(Notice(session, head, moved_at, live=not history, exact=swept_up))

    def _tell_of_sweep(self, *, paused: bool) -> None:
        if self._is_sweep and not self._reannouncement.over:
            self._feed.sweeping(paused=paused)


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
