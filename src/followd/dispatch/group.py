"""The Events of one claim, and where the cursors go once some of them are handled. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import dropwhile

from followd.event import Event, unpack
from followd.handler import Handler
from followd.store.cursors import GROUP_BYTES, GROUP_LOGS, ClaimedPage, Cursor, Scope


@dataclass(slots=True)
class _Span:
    """One log's part of the group: `events[start:end]`, and all it passes up to `upto`."""

    cursor: Cursor
    upto: int
    start: int
    end: int


class Group:
    def __init__(self, handler: Handler, pages: Sequence[ClaimedPage], limit: int) -> None:
        first = pages[0]
        self.live, self.slow, self.attempts = first.live, first.slow, first.attempts
        self.backend = first.backend
        self.logs = {page.log for page in pages}
        """Every log that the claim locked."""
        self.ages = [page.age for page in pages if page.body]
        self.events: list[Event] = []
        self._spans: list[_Span] = []
        self.lone = bool(first.slow or first.attempts or handler.kind == "listener")
        self.full = (
            sum(page.upto - page.after for page in pages if page.body) >= limit
            or sum(len(page.body) for page in pages if page.body) >= GROUP_BYTES
            or len(self.logs) >= GROUP_LOGS
        )
        """Whether the claim stopped at a bound, rather than at the end of the queue."""
        for page in pages:
            if not self._add(handler, page, 1 if self.lone else limit):
                break

    def _add(self, handler: Handler, page: ClaimedPage, limit: int) -> bool:
        """Returns whether all of the page fitted."""
        wanted = _wanted(handler, page)
        room = limit - len(self.events)
        if wanted and not room:
            return False
        if not self._spans or self._spans[-1].cursor.log != page.log:
            cursor = Cursor(page.generation, page.log, page.position)
            self._spans.append(_Span(cursor, page.after, len(self.events), 0))
        span = self._spans[-1]
        span.upto = page.upto if len(wanted) <= room else wanted[room].sequence - 1
        self.events += wanted[:room]
        span.end = len(self.events)
        return len(wanted) <= room

    def moves(self, handled: int) -> list[tuple[Cursor, int]]:
        """Each cursor's new position once the first `handled` Events are done."""
        return [
            (span.cursor, span.upto if span.end <= handled else self.events[handled].sequence - 1)
            for span in self._spans
            if span.end <= handled or span.start < handled
        ]

    def cursor_of(self, index: int) -> Cursor:
        return next(span.cursor for span in self._spans if index < span.end)

    def logs_between(self, start: int, end: int) -> list[int]:
        """The logs of `events[start:end]`, in order."""
        return [s.cursor.log for s in self._spans if max(s.start, start) < min(s.end, end)]

    def part(self, start: int, end: int) -> Scope:
        """Claims `events[start:end]` again, once those before them have been settled."""
        return Scope(end - start, self.live, take_slow=True, only=self.logs_between(start, end))


def _wanted(handler: Handler, page: ClaimedPage) -> list[Event]:
    if page.body is None or handler.source not in (None, page.source):
        return []
    events = unpack(page.source, page.log_id, page.body)
    if start_at := page.start_at:
        events = list(dropwhile(lambda event: event.time < start_at, events))
    if events and (events[0].sequence <= page.after or events[-1].sequence > page.upto):
        events = [event for event in events if page.after < event.sequence <= page.upto]
    if handler.globs != ["*"]:
        events = [event for event in events if handler.wants_type(event.type)]
    return events
