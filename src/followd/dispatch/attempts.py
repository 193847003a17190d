"""What every attempt at a group needs: finding its pages, and making ready its calls."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import NamedTuple

from followd.dispatch.calls import Calls
from followd.dispatch.ending import Attempt
from followd.dispatch.group import Group
from followd.dispatch.put_off import Need
from followd.dispatch.shared import Shared
from followd.dispatch.suspicion import Notes
from followd.handler import Handler
from followd.postgres.database import Database, Queries
from followd.postgres.lending import Loan
from followd.postgres.transaction import HandlerTransaction
from followd.store import claims, registry, waits
from followd.store.claims import ClaimedPage, Scope
from followd.store.memory import Hold
from followd.store.skips import CursorsAndSkips
from followd.store.suspects import Suspects


class Found(NamedTuple):
    """What a claim's query gave."""

    pages: list[ClaimedPage]
    times: Sequence[waits.PageTimes]
    ask_again: bool
    need: Need | None
    unused: list[ClaimedPage]
    """These were claimed too, but there is no memory for the first of them."""


class Attempts(ABC):
    """One handler's attempts. The subclasses differ in what holds a log during its calls."""

    def __init__(self, handler: Handler, shared: Shared) -> None:
        self.cursors = CursorsAndSkips(shared.database, handler)
        self.suspects = Suspects(shared.database, handler)
        self.gate = shared.gate
        self._handler = handler
        self._database = shared.database
        self._cache = shared.memory.page_cache
        self._timed = bool(handler.timing)

    @abstractmethod
    def transaction(self) -> AbstractAsyncContextManager[HandlerTransaction | None]:
        """The transaction for a claim and its calls. A listener has none."""

    @abstractmethod
    async def run_alone(self, calls: Calls, transaction: HandlerTransaction | None) -> Attempt:
        """Make and record the one call of these, which may take all of its `timeout`."""

    async def _find(self, queries: Database | Queries, scope: Scope, memory: Hold) -> Found:
        handler = self._handler
        claimed = await claims.claim(
            queries, self._database.tag, handler, scope, self._cache.writes
        )
        pages, need = claimed or [], None
        if size := sum(page.unread or 0 for page in pages):
            if size <= memory.size or memory.try_reserve(size):
                pages = await claims.read_large(queries, pages)
            else:
                first, pages = pages[0], claims.before_large(pages)
                need = None if pages else Need([first.log], size)
        times = await waits.page_times(queries, handler, pages) if pages and self._timed else ()
        unused = (claimed or [])[len(pages) :]
        return Found(pages, times, claimed is None or bool(need), need, unused)

    def calls_for(
        self,
        group: Group,
        tx: Loan | None = None,
        between: Callable[[], Awaitable[bool]] | None = None,
    ) -> Calls:
        before_call = Notes(self.suspects, group).before_call if group.suspected else None
        return Calls(self._handler, group, self.gate.clock, tx, before_call, between)

    async def note(self, stack: AsyncExitStack, calls: Calls) -> None:
        """If a death has to leave a trace of these calls, keep one until `stack` ends."""
        if calls.group.noted:
            await stack.enter_async_context(Notes(self.suspects, calls.group).in_flight())

    async def share_slow_call(self, seconds: float) -> None:
        await registry.share_slow_call(self._database, self._handler.name, seconds)
