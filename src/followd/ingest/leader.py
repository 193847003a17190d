"""The work of the replica that holds an installation's lease: saving notices, and loading logs."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext, suppress
from typing import NoReturn

from followd.ingest.inbox import Inbox
from followd.ingest.jobs import Jobs
from followd.ingest.log_state import Phase
from followd.ingest.resources import Resources
from followd.ingest.writer import Writer
from followd.observe.faults import same_cause
from followd.observe.logs import log as logger
from followd.sources.source import SourceError
from followd.store.logs import StoredLog
from followd.store.waits import Known
from followd.waking import Bell

_LOAD = 1000
"""Pending logs are read this many at a time, so that a backfill of any size fits in memory."""
_FEW_NOTICES = 20
_TIDY_INTERVAL = _TOKEN_INTERVAL = 30.0
_EAGER_REFUSALS, _THEN_EVERY = 6, 40
"""The other installations give way to a notice stream at its first refusals, and then rarely:
this installation's own streams may all be in use by other clients."""


class Leader:
    """Owns the state of the notice stream, and decides when pending logs are loaded.

    It starts from the store alone, so it may be cancelled at any moment.
    """

    def __init__(
        self, resources: Resources, require_shown: Callable[[str], Awaitable[None]]
    ) -> None:
        self.connected = False
        self._stream_error: SourceError | None = None
        self._refusals = 0
        self._has_connected = False
        self.writer = Writer(resources, self._on_queued)
        self.jobs = Jobs(resources, self.writer, self.load_soon)
        self._resources = resources
        self._source, self._logs = resources.source, resources.logs
        self._scheduler = self.jobs.scheduler
        self._shared = resources.shared
        self._inbox: Inbox | None = None
        self._may_write = Bell()
        self._must_load = True
        self._may_be_anothers = False
        """The name has no watermark yet, so its token may be of another name's installation."""
        self._require_shown = require_shown
        self._has_saved_a_notice = False
        self._more_backfill = self._nudged = False

    @property
    def awaits_heads(self) -> bool:
        return self._inbox is None or self._inbox.awaits_heads

    @property
    def known(self) -> Known | None:
        return None if self._inbox is None else self._inbox.known

    @property
    def error(self) -> SourceError | None:
        unreadable = None if self._inbox is None else self._inbox.error
        return self._stream_error or self.jobs.requests.lasting_outage or unreadable

    @property
    def caught_up(self) -> bool:
        """Whether all that the source has told of is stored."""
        unread = any(log.needs_reading for log in self._scheduler.logs.values())
        return self.connected and not (self._inbox or self._must_load or unread)

    def load_soon(self) -> None:
        self._must_load = True
        self._may_write.ring()

    @property
    def shortcomings(self) -> list[str]:
        return [] if self._inbox is None else self._inbox.shortcomings

    def nudge(self) -> None:
        """A command has changed some log's row."""
        self._nudged = True
        self._may_write.ring()

    async def run(self) -> NoReturn:
        checkpoint = await self._logs.checkpoint(self._source.origin)
        inbox = Inbox(self._resources, checkpoint, self._may_write.ring, self._on_connection)
        self._inbox = inbox
        self._may_be_anothers = checkpoint.has_neighbours and checkpoint.watermark is None
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._source.watch(inbox))
            tasks.create_task(self._write_forever(inbox))
            if not checkpoint.has_logs:
                tasks.create_task(self._watch_token())
            while True:
                delay = self._start_jobs(tasks)
                # An idle installation sets no timer, so thousands of them cost nothing.
                idle = delay == math.inf and not self._scheduler.logs
                await self.jobs.may_start.wait(None if idle else min(delay, _TIDY_INTERVAL))

    async def _watch_token(self) -> None:
        """A name with no logs makes no request, so nothing else would notice a corrected token.

        Asking for the token has it proven, and a new one ends this leader with its notice stream.
        """
        while not self._has_saved_a_notice:
            await asyncio.sleep(_TOKEN_INTERVAL)
            with suppress(SourceError):
                await self._source.credential.token(fresh=False)

    def _on_connection(self, connected: bool, error: SourceError | None) -> None:
        named = {"source": self._source.name, "installation": self._source.installation}
        if error and not same_cause(self._stream_error, error):
            logger.error("source_unavailable", **named, error=str(error))
        elif connected and not self.connected:
            if self._stream_error or not self._has_connected:  # The Cloud ends streams routinely.
                logger.info("source_connected", **named)
            self._has_connected, self._refusals = True, 0
        if error and error.status in (429, 503):
            self._make_room_for_notices()
        if (connected, error) != (self.connected, self._stream_error):
            self.jobs.may_start.ring()
        self.connected = self.jobs.streams.allowed = connected
        self._stream_error = error

    def _make_room_for_notices(self) -> None:
        self._refusals += 1
        if self.jobs.streams.holders:
            self.jobs.streams.refused(time.monotonic())
        elif self._refusals <= _EAGER_REFUSALS or not self._refusals % _THEN_EVERY:
            self._shared.stream_places.make_room(time.monotonic())

    def _on_queued(self) -> None:
        self._may_write.ring()
        self.jobs.may_start.ring()

    def _start_jobs(self, tasks: asyncio.TaskGroup) -> float:
        """Returns the seconds until there may be more to start."""
        if self._stream_error and self._stream_error.status in (401, 403):
            self.jobs.close_streams()
            return 1
        delay = self.jobs.start(tasks)
        if self._needs_backfill():
            self._may_write.ring()
        return delay

    async def _write_forever(self, inbox: Inbox) -> NoReturn:
        """No other task locks several logs at once, so ingest cannot deadlock with itself."""
        while True:
            with self._shared.stalls.watch(f"{self._source.name} writer"):
                if not self.writer.due_in(time.monotonic()):
                    await self.writer.flush()
                if self._may_save(inbox):
                    await self._save_notices(inbox)
                await self._load()
            idle = self.writer.due_in(time.monotonic())
            if idle and not (self._may_save(inbox) or self._must_load):
                await self._may_write.wait(None if idle == math.inf else idle)

    def _may_save(self, inbox: Inbox) -> bool:
        """A first sweep is heard out, since any of its notices may show whose token this is."""
        return bool(inbox) and not (self._may_be_anothers and inbox.watermark is None)

    async def _save_notices(self, inbox: Inbox) -> None:
        if self._may_be_anothers:
            await self._logs.require_own(inbox.unsaved_addresses)
            self._may_be_anothers = False
        notices, watermark, swept = inbox.take()
        if notices and not self._has_saved_a_notice:
            await self._require_shown(notices[0].address)
            self._has_saved_a_notice = True
        is_bulk = len(notices) > _FEW_NOTICES and not notices[0].live
        turn = self._shared.bulk_writes.turn(self._source.installation)
        async with turn if is_bulk else nullcontext():
            rows = await self._logs.note_heads(notices, self._source.origin, watermark, swept)
        inbox.saved()
        at_once = [row for row in rows if row.live or row.key in self._scheduler.logs]
        self._more_backfill |= len(at_once) < len(rows)
        self._learn(at_once)

    async def _load(self) -> None:
        """Give the scheduler pending logs from the store, which holds the whole queue."""
        in_memory = self._scheduler.logs
        if self._nudged:
            self._nudged, self._must_load = False, True
            for key in await self._logs.closed(list(in_memory)):
                if key in in_memory:
                    self._scheduler.forget(in_memory[key])
            self._learn(await self._logs.pending(live=True, excluding=[], limit=_LOAD))
        if self._must_load:
            self._must_load, self._more_backfill = False, True
            if await self._load_lane(live=True):
                self._must_load = True
        if self._needs_backfill():
            self._more_backfill = await self._load_lane(live=False)

    async def _load_lane(self, *, live: bool) -> bool:
        """Returns whether there may be more."""
        in_hand = [key for key, log in self._scheduler.logs.items() if log.phase is not Phase.IDLE]
        rows = await self._logs.pending(live=live, excluding=in_hand, limit=_LOAD)
        self._learn(rows)
        return len(rows) == _LOAD

    def _needs_backfill(self) -> bool:
        return self._more_backfill and self._scheduler.backfill_waiting < _LOAD // 4

    def _learn(self, rows: Sequence[StoredLog]) -> None:
        now = time.monotonic()
        for row in rows:
            # If the source has no list of Interactions, a check must read the log to its end.
            reread = row.check_due and self._source.interaction_type is None
            self._scheduler.learn(row._replace(must_reread=True) if reread else row, now)
        if rows:
            self.jobs.may_start.ring()
