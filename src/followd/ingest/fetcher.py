"""Carrying out the scheduler's jobs: a page, a stream, or a look at the open Interactions."""

import time
from collections.abc import Callable

from followd.backoff import backoff
from followd.ingest.continuity import Trouble, follow_on, unreadable
from followd.ingest.scheduler import Job, Scheduler
from followd.ingest.tracked import TrackedLog
from followd.ingest.troubles import Troubles
from followd.ingest.writer import Writer
from followd.observe.logs import log as logger
from followd.observe.metrics import SourceMetrics
from followd.sources.source import (
    Page,
    Refused,
    Source,
    SourceError,
    TooLarge,
    Unavailable,
    Unreadable,
)
from followd.store import interactions
from followd.store.database import Database
from followd.store.logs import Logs

_REST_AFTER_A_FLAW = 30.0
_SLOWEST_CHECK = 8.0
_OUTAGE_AFTER = 3
"""This many different logs failing in a row is an outage, not their own trouble."""
_AWAY_TOO_LONG = 8


class Fetcher:
    def __init__(
        self,
        source: Source,
        database: Database,
        scheduler: Scheduler,
        writer: Writer,
        metrics: SourceMetrics,
        wake: Callable[[], None],
    ) -> None:
        self.page_bytes = 2.0**21
        """The size of recent pages, starting high and quick to rise."""
        self._source = source
        self._database = database
        self._logs = Logs(database, source.name)
        self._scheduler = scheduler
        self._writer = writer
        self._metrics = metrics
        self._wake = wake
        self._troubles = Troubles(
            source, self._logs, lambda: scheduler.budget.spend(time.monotonic())
        )
        self._failing: set[int] = set()

    async def run(self, job: Job) -> float:
        """Returns the seconds to wait before the log's next request."""
        try:
            if job.kind == "page":
                return await self._page(job.log)
            await (self._stream if job.kind == "stream" else self._check)(job.log)
        except SourceError as error:
            return self._outage(job.log, error)
        return 0

    async def _page(self, log: TrackedLog) -> float:
        # Asking for the last stored Event again costs no request, and proves it is the same log.
        overlap = log.last_id is not None and not log.more
        if log.trouble:
            log.narrowed_to, log.narrowed_until = 1, log.stored + 1
        limit = log.narrowed_to if log.stored < log.narrowed_until else self._source.page_size
        owed, in_doubt = log.head > log.stored, log.doubted or log.trouble is not None
        doubted, log.doubted = log.doubted, False
        try:
            page = await self._source.page(log.address, log.stored - overlap, limit)
            self._succeeded(page)
            trouble = await self._take(log, page, overlap=overlap, owed=owed)
        except SourceError as error:
            self._count(error)
            log.doubted |= doubted
            if isinstance(error, Unavailable):
                raise
            if isinstance(error, Unreadable) and limit > 1:
                return self._narrow(log, limit, error)
            trouble = _trouble_of(log, error, owed=owed)
            log.doubted = log.more = False
        if trouble:
            log.more, log.doubted = False, log.doubted or doubted
            return await self._troubles.meet(log, trouble)
        if log.more:
            return 0
        log.failures = 0
        if in_doubt and log.stored >= log.head and not log.doubted:
            log.trouble = None
            await self._logs.confirm(log.key)
        return 0

    async def _take(
        self, log: TrackedLog, page: Page, *, overlap: bool, owed: bool
    ) -> Trouble | None:
        records, trouble = follow_on(log.stored, log.last_id, page)
        if records and records[0].marks_loss and overlap:
            # Its own words would count the repeated Event as lost. Ask again without it.
            log.more = True
            return None
        if log.reborn and await self._logs.last_held(log.address, records):
            summary = "the source shows Events of an earlier log again"
            return Trouble("differs", summary, "it was restored")
        log.more = page.more
        if records:
            if records[0].marks_loss and log.stored:
                first, last = log.stored + 1, records[0].sequence
                logger.error("events_lost", log_id=log.address, first=first, last=last)
            await self._writer.store(log, records)
        if records or trouble or (overlap and page.records and page.more):
            return None if log.stale else trouble
        if overlap and not page.records:
            summary = f"the source's log is shorter than the {log.stored} Events stored"
            certain = self._source.renumbers
            return Trouble("differs", summary, "it was rewound or replaced", certain=certain)
        if owed or page.more:
            summary = f"gap after {log.stored}"
            detail = "the source announced more Events than it shows"
            return Trouble("missing", summary, detail, certain=False)
        return None

    def _narrow(self, log: TrackedLog, limit: int, error: Unreadable) -> float:
        """Close in on the Event that spoils a page, so that those before it are stored."""
        log.failures += 1
        if log.failures > 1 or isinstance(error, TooLarge):
            log.narrowed_to, log.narrowed_until = max(limit // 10, 1), log.stored + limit
            return 0
        return backoff(log.failures, first=0.25, cap=5)

    async def _stream(self, log: TrackedLog) -> None:
        """Anything amiss just ends the stream: the page that follows will say what it is."""
        assert self._source.stream
        borrowing = self._scheduler.borrowing
        overlap = log.last_id is not None and not log.more
        log.more, opened, rest = False, False, _REST_AFTER_A_FLAW
        try:
            async with self._source.stream(log.address, log.stored - overlap) as stream:
                opened = True
                self._succeeded(None)
                borrowing.opened(log)
                self._wake()
                async for page in stream:
                    records, trouble = follow_on(log.stored, log.last_id, page)
                    if records:
                        is_news = log.live and records[-1].sequence > log.head
                        await self._writer.store(log, records)
                        self._scheduler.streamed(log, is_news, time.monotonic())
                    if trouble or log.stale:
                        log.doubted = True
                        break
                    if not (log.live or log.behind):
                        return
                    if log.check_due:
                        self._wake()
                else:
                    rest = stream.reopen_after
        except SourceError as error:
            if not opened:
                self._count(error)
            if not opened and error.status not in (None, 401, 403, 404):
                self._metrics.stream_refusals.inc()
                borrowing.refused(time.monotonic(), error.retry_after or 0)
        log.stream_after = time.monotonic() + rest

    async def _check(self, log: TrackedLog) -> None:
        started, stored = time.monotonic(), log.stored
        if self._source.interaction_type:
            # A log that keeps moving while a question stays open is asked about less often.
            log.checks += 1
            log.check_after = started + min(log.checks / 2, _SLOWEST_CHECK)
        try:
            still_open = await self._source.interactions(log.address)
            self._succeeded(None)
        except SourceError as error:
            self._count(error)
            if error.status != 404:
                log.check_after = started + max(
                    error.retry_after or 0, backoff(log.checks, first=1, cap=300)
                )
                if log.checks == 1:
                    logger.warning("interactions_unavailable", log_id=log.address, error=str(error))
                return
            still_open = {}
        log.check_due = await interactions.save_check(
            self._database, log.key, stored, still_open, time.monotonic() - started
        )

    def _outage(self, log: TrackedLog, error: SourceError) -> float:
        now = time.monotonic()
        log.failures += 1
        log.more, log.doubted = False, log.doubted or log.more
        self._failing.add(log.key)
        budget = self._scheduler.budget
        if error.status == 429:
            budget.throttled(error.retry_after or 1, now)
        elif error.retry_after:
            budget.pause(error.retry_after, now)
        elif len(self._failing) >= _OUTAGE_AFTER:
            budget.pause(backoff(len(self._failing) - _OUTAGE_AFTER + 1, first=0.25, cap=3), now)
        if log.failures == _AWAY_TOO_LONG:
            logger.warning("page_failing", log_id=log.address, error=str(error))
        return backoff(log.failures, first=0.25, cap=15)

    def _succeeded(self, page: Page | None) -> None:
        self._metrics.requests["ok"].inc()
        self._failing.clear()
        if page:
            size = sum(len(record.envelope) for record in page.records)
            self.page_bytes = max(size, self.page_bytes * 0.8, 1)

    def _count(self, error: SourceError) -> None:
        if isinstance(error, TooLarge):
            self.page_bytes = 2.0**25
        kinds = {Unreadable: "unreadable", Refused: "refused", SourceError: "unavailable"}
        result = next(name for kind, name in kinds.items() if isinstance(error, kind))
        self._metrics.requests["throttled" if error.status == 429 else result].inc()


def _trouble_of(log: TrackedLog, error: SourceError, *, owed: bool) -> Trouble | None:
    if isinstance(error, Unreadable):
        return unreadable(log.stored + 1, str(error), certain=isinstance(error, TooLarge))
    gone = isinstance(error, Refused) and error.gone
    if gone and not owed:
        return None  # All that it ever announced is stored.
    summary, _, detail = str(error).partition(": ")
    return Trouble("error", f"cannot be read after {log.stored} ({summary})", detail, certain=False)
