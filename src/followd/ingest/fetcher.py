"""Reading a log's Events, by the page or from a stream, and acting on what comes."""

import time
from collections.abc import Callable, Sequence

from followd.backoff import backoff
from followd.event import Record
from followd.ingest.continuity import follow_on, is_gap
from followd.ingest.decision import MOST_OUTAGES, Action, Decider, Decision, Request, next_request
from followd.ingest.log_state import LogState
from followd.ingest.recovery import Recovery
from followd.ingest.requests import Requests, size_of
from followd.ingest.resources import Resources
from followd.ingest.scheduler import Scheduler
from followd.ingest.writer import Writer
from followd.observe.logs import log as logger
from followd.sources.arrivals import metered
from followd.sources.source import SourceError
from followd.store.memory import Hold, Owner


class Fetcher:
    """Owns each log's `paging`. A log has one page or stream at a time."""

    def __init__(
        self, resources: Resources, scheduler: Scheduler, writer: Writer, wake: Callable[[], None]
    ) -> None:
        self.requests = Requests(resources)
        self.owner = Owner()
        self._memory = resources.shared.memory
        self._source = resources.source
        self._logs = resources.logs
        self._scheduler = scheduler
        self._writer = writer
        self._wake = wake
        self._recovery = Recovery(self._source, self._logs, self.requests.pay)

    async def read_page(self, log: LogState) -> float:
        """Returns the seconds to wait before the log's next request."""
        stored, was_set_aside = log.stored, log.set_aside_for is not None
        if was_set_aside and not is_gap(log.set_aside_for):
            _narrow(log, 1)  # Whatever stopped the log is at its very next Event.
        request = next_request(log, self._source.page_size)
        log.begin_read()
        with self._memory.for_ingest(self.owner, live=log.live) as hold:
            decision = await self._fetch(Decider(log, request, self._source), hold)
        if decision.narrow:
            _narrow(log, request.limit)
        if decision.action is Action.AWAIT_SOURCE and decision.error:
            return _await_source(log, request, decision.error)
        try:
            wait = await self._carry_out(log, decision, request.is_reread or was_set_aside)
        except SourceError as error:  # Recovery makes requests of its own.
            return _await_source(log, request, error)
        # A page that only repeats the last stored Event does not show that the next can be read.
        if log.stored > stored or not log.paging.more:
            log.paging.outages = 0
        if request.is_reread and log.paging.failures:
            log.request_reread()
        return wait

    async def _fetch(self, decider: Decider, hold: Hold) -> Decision:
        """Get the page and store its new Events. Returns what is to follow."""
        log, request = decider.log, decider.request
        try:
            page = await self.requests.page(log, request.after, request.limit, hold)
        except SourceError as error:
            return decider.after_error(error, is_outage=self.requests.is_outage(log, error))
        seen = log.just_rewound and await self._logs.last_held(
            log.address, follow_on(log.stored, log.last_id, page)[0]
        )
        decision = decider.after_page(page, seen_before_rewind=bool(seen))
        if decision.action is not Action.STORE:
            return decision
        await self._store(log, decision.records, more=decision.more)
        return decider.after_reading(decision.problem, more=decision.more)

    async def _store(self, log: LogState, records: Sequence[Record], *, more: bool) -> None:
        if records[0].marks_loss and log.stored:
            first, last = log.stored + 1, records[0].sequence
            logger.error("events_lost", log_id=log.address, first=first, last=last)
        # No notice may ever tell of the rest, so the row itself must say that it is to be read.
        unannounced = more and records[-1].sequence >= log.head
        await self._writer.store(log, records, more=unannounced)
        if unannounced:
            log.request_reread()
        log.paging.failures = 0

    async def _carry_out(self, log: LogState, decision: Decision, row_is_flagged: bool) -> float:
        """`row_is_flagged` if the log's row stays pending until a read finds nothing wrong."""
        action, paging, problem = decision.action, log.paging, decision.problem
        paging.more = decision.more
        if action is Action.CAUGHT_UP:
            paging.failures = 0
            if row_is_flagged and log.stored >= log.head and not log.must_reread:
                log.clear_set_aside()
                await self._logs.confirm(log.key)
        elif action is Action.RETRY:
            paging.failures += 1
            wait = 0 if decision.narrow else backoff(paging.failures, first=0.25, cap=5)
            return max(wait, (decision.error and decision.error.retry_after) or 0)
        elif problem:
            paging.failures += 1
            if action is Action.REWIND:
                await self._recovery.rewind(log)
            elif action is Action.PASS_OVER:
                await self._recovery.pass_over(log, problem)
            elif action is Action.MUTE:
                await self._logs.mute(log.key, log.stored)
            else:
                await self._recovery.set_aside(log, problem)
            log.mark_stale()
        return 0

    async def read_stream(self, log: LogState) -> None:
        """Any problem just ends the stream, and is left to the page that follows."""
        with self._memory.for_ingest(self.owner, live=log.live) as hold, metered(hold.grow):
            await self._read_stream(log, hold)

    async def _read_stream(self, log: LogState, hold: Hold) -> None:
        assert self._source.stream
        streams = self._scheduler.streams
        after = next_request(log, self._source.page_size).after
        log.paging.more, opened, reopen_after = False, False, None
        try:
            async with self._source.stream(log.address, after) as stream:
                opened = True
                self.requests.succeeded()
                streams.opened(log)
                self._wake()
                async for page in stream:
                    records, problem = follow_on(log.stored, log.last_id, page)
                    if records:
                        unannounced = log.live and records[-1].sequence > log.head
                        await hold.grow(size_of(records))
                        await self._writer.store(log, records)
                        self._scheduler.streamed(log, unannounced, time.monotonic())
                    del page, records  # The stream may now be silent for long.
                    hold.release()
                    if problem or log.stale:
                        log.request_reread()
                        break
                    if log in streams.recalled or not (log.live or log.needs_reading):
                        return
                    if log.checks.due:
                        self._wake()
                else:
                    reopen_after = stream.reopen_after
        except SourceError as error:
            if not opened and self.requests.stream_failed(error):
                streams.refused(time.monotonic(), error.retry_after or 0)
        streams.hold_back(log, time.monotonic(), reopen_after)


def _narrow(log: LogState, limit: int) -> None:
    """Read the next `limit` Events in pages a tenth of that size."""
    log.paging.narrowed_to, log.paging.narrowed_until = max(limit // 10, 1), log.stored + limit


def _await_source(log: LogState, request: Request, error: SourceError) -> float:
    paging = log.paging
    if paging.more or request.is_reread:
        log.request_reread()
    paging.more = False  # The next page must overlap, because the source may have been restored.
    paging.outages += 1
    if paging.outages == MOST_OUTAGES:
        logger.warning("page_failing", log_id=log.address, error=str(error))
    return max(error.retry_after or 0, backoff(paging.outages, first=0.25, cap=15))
