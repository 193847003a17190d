"""`verify --deep`: reading a log again at its source, and comparing every stored Event."""

import asyncio
import time
from bisect import bisect_left
from typing import Literal, NamedTuple

from followd.client import reads
from followd.event import Record, record_of
from followd.ingest.budget import Budget
from followd.postgres.database import Database
from followd.sources.envelope import decode_any
from followd.sources.source import Page, Source, SourceError, Unavailable

_TRIES = 6
_MOST_UNCHECKED_IN_A_ROW = 3


class Mismatch(NamedTuple):
    log_id: str
    kind: Literal["behind", "differs", "gone", "set aside", "not checked"]
    detail: str
    """What is wrong and, where there is one, the remedy."""


class DeepComparison:
    """Owns the budget for one installation's pages, and gives up on a source that stays away."""

    def __init__(self, source: Source, database: Database, reserve: float) -> None:
        self._source = source
        self._database = database
        self._budget = Budget(source.rate, reserve, time.monotonic())
        self._unchecked_in_a_row = 0
        source.on_quota = lambda quota: self._budget.observe(quota, time.monotonic())

    async def difference(self, address: str, log_id: str, stored: int) -> Mismatch | None:
        """The first stored Event that the source shows differently, or not at all."""
        position = 0
        page = Page([])
        while position < stored:
            events, position, _ = await reads.read(self._database, log_id, position)
            for event in events:
                try:
                    if not page.records or page.records[-1].sequence < event.sequence:
                        page = await self._page(address, event.sequence - 1)
                except SourceError as error:
                    return self._unread(log_id, event.sequence, error)
                if not _shows(page, record_of(event)):
                    detail = f"Event {event.sequence} is not the same at the source"
                    return Mismatch(log_id, "differs", detail)
            if not events:
                break
        return None

    def _unread(self, log_id: str, sequence: int, error: SourceError) -> Mismatch:
        """A source that fails says nothing of the Event. If it keeps failing, this raises."""
        detail = f"Event {sequence} cannot be read again: {error}"
        if not (isinstance(error, Unavailable) or error.is_server_error):
            return Mismatch(log_id, "differs", detail)
        self._unchecked_in_a_row += isinstance(error, Unavailable)
        if self._unchecked_in_a_row > _MOST_UNCHECKED_IN_A_ROW:
            raise error
        return Mismatch(log_id, "not checked", detail)

    async def _page(self, address: str, after: int) -> Page:
        limit = self._source.page_size
        for _ in range(1, _TRIES):
            try:
                return await self._paid_page(address, after, limit)
            except SourceError as error:
                if isinstance(error, Unavailable) and (limit == 1 or error.retry_after):
                    raise  # The request has waited for the source already.
            limit = 1  # A later Event, which was never stored, may be what spoils the page.
        return await self._paid_page(address, after, limit)

    async def _paid_page(self, address: str, after: int, limit: int) -> Page:
        await asyncio.sleep(self._budget.delay(time.monotonic(), backfill=True))
        self._budget.spend(time.monotonic())
        page = await self._source.page(address, after, limit)
        self._unchecked_in_a_row = 0
        return page


def _shows(page: Page, stored: Record) -> bool:
    """Whether the page has this Event unchanged, or says that it has been dropped."""
    index = bisect_left(page.records, stored.sequence, key=lambda record: record.sequence)
    if stored.marks_loss or index == len(page.records):
        return stored.marks_loss
    shown = page.records[index]
    return (
        shown.marks_loss
        or shown.envelope == stored.envelope
        or decode_any(bytes(shown.envelope)) == decode_any(bytes(stored.envelope))
    )
