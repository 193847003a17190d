"""Finding the Events that a source still shows, past those that are missing or broken.

The search is right whether `limit` counts Events or sequences, and even if the source serves less
than is asked for. A sequence counts as missing only when two replies agree.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress

from followd.backoff import backoff
from followd.event import Record
from followd.sources.source import Page, Source, SourceError, Unavailable

_TRIES = 3


class LogRefused(SourceError):
    """A read of the log failed. It escapes a search only if no part of the log can be read."""


class Search:
    def __init__(self, source: Source, address: str, pay: Callable[[], Awaitable[None]]) -> None:
        self.ended_empty = False
        """The source showed nothing at the last sequence looked at, not even a broken Event."""
        self._source = source
        self._address = address
        self._pay = pay
        self._reach = 1
        """The most sequences that one page has covered. An empty page rules out only so many."""
        self._measured = False

    async def next_event(self, after: int, head: int) -> Record | None:
        async for records in self.pages(after, head):
            return records[0]
        return None

    async def pages(self, after: int, upto: int) -> AsyncIterator[list[Record]]:
        """Every readable Event from `after` to `upto`, in order. The last page may go further."""
        narrow_until = after
        while after < upto:
            limit = 1 if after < narrow_until else self._source.page_size
            try:
                page = await self._confirmed(after, limit)
            except LogRefused:
                if limit > 1:
                    narrow_until = after + limit
                    continue
                page = await self._retried(after, upto)
            records = [
                r for r in sorted(page.records, key=lambda r: r.sequence) if r.sequence > after
            ]
            self.ended_empty = not (page.records or page.flaw)
            if records:
                yield records
                after = records[-1].sequence
            elif not self.ended_empty:
                after += 1
            elif page.more:
                await self._measure(after, upto)
                after += min(limit, self._reach)
            else:
                return

    async def _confirmed(self, after: int, limit: int) -> Page:
        page = await self._read(after, limit)
        return page if page.records else await self._read(after, limit)

    async def _retried(self, after: int, upto: int) -> Page:
        """Blame one Event for an error only if it recurs while other pages of the log load."""
        for failures in range(1, _TRIES + 1):
            await asyncio.sleep(backoff(failures, first=0.05, cap=1))
            with suppress(LogRefused):
                return await self._confirmed(after, 1)
            await self._require_answer(upto)
        return Page([], flaw="every request for it fails")

    async def _require_answer(self, upto: int) -> None:
        for after in (upto, 0, upto):
            try:
                await self._read(after, 1)
            except LogRefused as error:
                refusal = error
            else:
                return
        raise refusal

    async def _measure(self, after: int, upto: int) -> None:
        """Learn `_reach` by reading a full page on each side of the gap."""
        if not self._measured:
            self._measured, size = True, self._source.page_size
            for end in (after, upto):
                with suppress(SourceError):
                    await self._read(max(end - size, 0), size)

    async def _read(self, after: int, limit: int) -> Page:
        while True:
            await self._pay()
            try:
                page = await self._source.page(self._address, after, limit)
            except SourceError as error:
                if isinstance(error, Unavailable) and error.status in (None, 401):
                    raise  # An outage says nothing about this log.
                if error.status != 429:
                    raise LogRefused(str(error), error.status) from None
                await asyncio.sleep(error.retry_after or 1)
            else:
                if page.records:
                    self._reach = max(self._reach, page.records[-1].sequence - after)
                return page
