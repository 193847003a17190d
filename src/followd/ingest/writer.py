"""Storing fetched Events. One transaction takes the pages of all the logs that are ready."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from followd.event import Record
from followd.ingest.log_state import LogState
from followd.ingest.resources import Resources
from followd.store.claims import LARGE_PAGE
from followd.store.logs import LOGS_A_STORE, NewPage, Stored, new_page, split_by_size
from followd.store.page_cache import CachedPage

_BYTES_A_WRITE = 2 * 2**20
_SMALL, _BULK = 2**14, 2**17
_LULL, _LONGEST_GATHER, _ENOUGH_LOGS = 0.005, 0.05, 128
"""A write has a cost of its own, and so has each claim that it causes. So backfill gathers until
its pages stop coming, or one of these limits is reached."""


class _Write(NamedTuple):
    log: LogState
    pages: list[NewPage]
    records: list[Sequence[Record]]
    """Those of each page."""
    size: int
    queued_at: float
    done: asyncio.Future[None]


class Writer:
    """Owns the queue of Events that are fetched but not stored. The leader calls `flush`."""

    def __init__(self, resources: Resources, on_queued: Callable[[], None]) -> None:
        self.unstored = 0
        """Writes that are queued or in flight."""
        self._queued_bytes = 0
        self._logs = resources.logs
        self._interaction_type = resources.source.interaction_type
        self._installation = resources.source.installation
        self._shared = resources.shared
        self._metrics = resources.shared.metrics
        self._on_queued = on_queued
        self._queue: deque[_Write] = deque()

    def due_in(self, now: float) -> float:
        """Seconds until `flush` should run. Backfill gathers for a moment; live Events do not."""
        if not self._queue:
            return math.inf
        first, last = self._queue[0], self._queue[-1]
        is_enough = self._queued_bytes >= _BYTES_A_WRITE or len(self._queue) >= _ENOUGH_LOGS
        if first.log.live or is_enough:
            return 0
        return max(min(last.queued_at + _LULL, first.queued_at + _LONGEST_GATHER) - now, 0)

    def store(
        self, log: LogState, records: Sequence[Record], *, more: bool = False
    ) -> asyncio.Future[None]:
        """Queue the records that follow `log.stored`.

        With `more`, the log's row stays pending although it is stored up to its head.
        When the future is done, either the log has moved on or it is `stale`.
        """
        pages, parts, after = [], list(split_by_size(records)), log.stored
        for part in parts:
            pages.append(new_page(log.key, after, part, log.live, self._interaction_type))
            after = part[-1].sequence
        pages[-1] = pages[-1]._replace(more=more)
        log.storing = True
        size = sum(len(page.body) for page in pages)
        self.unstored, self._queued_bytes = self.unstored + 1, self._queued_bytes + size
        done = asyncio.get_running_loop().create_future()
        write = _Write(log, pages, parts, size, time.monotonic(), done)
        # A few live Events go first; a live log with pages to catch up waits its turn.
        if log.live and size < _SMALL:
            self._queue.appendleft(write)
        else:
            self._queue.append(write)
        self._on_queued()
        return done

    async def flush(self) -> None:
        bulk, now = self._shared.bulk_writes, time.monotonic()
        writes = self._take(bulk.most_bytes(self._installation, now))
        is_bulk = sum(write.size for write in writes) > (_BULK if writes[0].log.live else _SMALL)
        if writes[0].log.live and not is_bulk:
            bulk.saw_live(self._installation, now)
        async with bulk.turn(self._installation) if is_bulk else nullcontext():
            stored = await self._logs.store(
                [page for write in writes for page in write.pages],
                [write.log.address for write in writes],
            )
        if stored.woken:
            self._cache(writes, stored)
        live = [w.log.key for w in writes if w.log.live] if self._shared.installations > 1 else []
        self._shared.on_work(stored.woken, self._installation, live)
        self.unstored -= len(writes)
        for log, pages, *_, done in writes:
            log.storing = False
            if log.key not in stored.grown:
                log.mark_stale()
            else:
                self._advance(log, pages)
                opened_one = any(page.asks for page in pages)
                log.checks.after_store(due=log.key in stored.to_check, opened_one=opened_one)
            if not done.done():
                done.set_result(None)

    def _cache(self, writes: Sequence[_Write], stored: Stored) -> None:
        """A large page is left out, since a handler may have it only within the memory budget."""
        pages = {
            (page.log, page.upto): CachedPage(records, len(page.body))
            for write in writes
            for page, records in zip(write.pages, write.records, strict=True)
            if page.log in stored.grown and len(page.body) <= LARGE_PAGE
        }
        self._shared.memory.page_cache.add(stored.at, pages, readers=len(stored.woken))

    def _take(self, most_bytes: int) -> list[_Write]:
        writes: list[_Write] = []
        size = 0
        while self._queue and size < most_bytes and len(writes) < LOGS_A_STORE:
            writes.append(self._queue.popleft())
            size += writes[-1].size
        self._queued_bytes -= size
        return writes

    def _advance(self, log: LogState, pages: list[NewPage]) -> None:
        last = pages[-1]
        events = sum(page.events for page in pages)
        log.advance(last.upto, last.last_id)
        self._metrics.stored.inc(events)
        if log.live:
            self._metrics.latency.observe(max(time.time() - last.newest.timestamp(), 0))
        else:
            self._shared.backfilled.events += events
            self._shared.backfilled.logs += log.stored == log.head
