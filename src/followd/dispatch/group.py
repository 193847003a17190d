"""The Events of one claim, and where the cursors go once some of them are handled. Pure."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import dropwhile, takewhile

import msgspec

from followd.dispatch import timing
from followd.event import Event
from followd.event_filter import EventFilter
from followd.handler import Handler
from followd.store.claims import GROUP_BYTES, GROUP_LOGS, NOTED_EVENTS, ClaimedPage, Scope
from followd.store.cursors import Cursor, Wait
from followd.store.waits import PageTimes

_decode_filter = msgspec.json.Decoder(EventFilter).decode


@dataclass(slots=True)
class _Span:
    """One log's part of the group: `events[start:end]`, and all it passes up to `upto`."""

    cursor: Cursor
    after: int
    upto: int
    start: int
    end: int
    left_for: EventFilter | None = None
    """Set if only another deployment of the handler wants the Event after `upto`."""
    wait: Wait | None = None
    """Set if the Event after `upto` is not due yet."""

    def at_end(self) -> Cursor:
        """The cursor once all of the span is handled."""
        return self.cursor._replace(position=self.upto) if self.upto > self.after else self.cursor


class Group:
    """Owns the Events that one transaction, or one turn of a listener in a log, is to handle."""

    def __init__(
        self,
        handler: Handler,
        pages: Sequence[ClaimedPage],
        limit: int,
        most_noted: float = NOTED_EVENTS,
        times: Sequence[PageTimes] = (),
        claimed_at: float = 0,
    ) -> None:
        """`times` has an entry for each page, if the handler has a timing."""
        first = pages[0]
        self.live, self.slow, self.past_failures = first.live, first.slow, first.attempts
        self.backend = first.backend
        self.failing = {page.log_id for page in pages if page.attempts}
        """The ids of the logs whose first Event has failed before."""
        self.logs = {page.log for page in pages}
        """Every log that the claim locked."""
        # In a group with suspects, the others would be called singly too, and so be suspected next.
        claimed = len(pages)
        pages = list(takewhile(lambda page: bool(page.suspected) == bool(first.suspected), pages))
        self.ages = [page.age for page in pages if page.size]
        if times:
            wait = max(handler.timing.values())
            self.ages = [max(age - wait, 0) for age in self.ages]
        self.bytes = sum(page.size for page in pages)
        self.claimed_at = claimed_at
        self.is_listeners = handler.kind == "listener"
        self.events: list[Event] = []
        self._page_ends: list[int] = []
        self._spans: list[_Span] = []
        self.alone, self.slow_call = first.alone, first.slow_call
        self.noted = any(page.noted for page in pages)
        self.suspected = any(page.suspected for page in pages)
        self.fatal = {
            (page.log, page.fatal): (page.deaths, page.blocked_at)
            for page in pages
            if page.deaths and page.after < (page.fatal or 0) <= page.upto
        }
        """By log and sequence: how often a process died in that call, and where it was blocked."""
        limit = int(min(limit, most_noted, NOTED_EVENTS)) if self.noted else limit
        self.limit = 1 if self.alone else limit
        self.full = (
            sum(page.upto - page.after for page in pages if page.size) >= limit
            or self.bytes >= GROUP_BYTES
            or len(self.logs) >= GROUP_LOGS
            or len(pages) < claimed
        )
        """Whether the claim stopped at a bound, rather than at the end of the queue."""
        self._handler, self._filter = handler, handler.filter
        self._other_filters = [_decode_filter(each) for each in first.other_filters or ()]
        for place, page in enumerate(pages):
            if not self._add(page, times[place] if times else None):
                break
            if page.size:
                self._page_ends.append(len(self.events))

    def _add(self, page: ClaimedPage, times: PageTimes | None) -> bool:
        """Returns whether there is room for more."""
        span = self._spans[-1] if self._spans and self._spans[-1].cursor.log == page.log else None
        if span and (span.left_for or span.wait):
            return True
        whole = page.events()
        events, upto, left_for = self._before_any_others(_claimed(page, whole), page.upto)
        wanted, wait = self._filter.select(events), None
        if times:
            wanted, held = timing.sift(self._handler, wanted, whole, times)
            if held:
                upto, left_for, wait = held.sequence - 1, None, held.wait
        room = self.limit - len(self.events)
        if wanted and not room:
            return False
        if span is None:
            cursor = Cursor(page.epoch, page.generation, page.log, page.position)
            self._spans.append(span := _Span(cursor, page.after, page.after, len(self.events), 0))
        fits = len(wanted) <= room
        span.upto, span.left_for = (upto, left_for) if fits else (wanted[room].sequence - 1, None)
        span.wait = wait if fits else None
        self.events += wanted[:room]
        span.end = len(self.events)
        return fits

    def _before_any_others(
        self, events: list[Event], upto: int
    ) -> tuple[list[Event], int, EventFilter | None]:
        """Cut a page short at the first Event that only another deployment's filter wants."""
        for index, event in enumerate(events if self._other_filters else ()):
            if not self._filter.wants(event):
                for other in self._other_filters:
                    if other.wants(event):
                        return events[:index], event.sequence - 1, other
        return events, upto, None

    def moves(self, handled: int) -> list[tuple[Cursor, int]]:
        """Each cursor's new position once the first `handled` Events are done."""
        return [
            (span.cursor, span.upto if span.end <= handled else self.events[handled].sequence - 1)
            for span in self._spans
            if (span.end <= handled or span.start < handled) and span.upto > span.after
        ]

    def stops(self, handled: int) -> list[tuple[Cursor, EventFilter]]:
        """The cursors that then stand before another deployment's Event, each with its filter."""
        return [
            (span.at_end(), other)
            for span in self._spans
            if (other := span.left_for) and span.end <= handled
        ]

    def waits(self, handled: int) -> list[tuple[Cursor, Wait]]:
        """The cursors that then stand before an Event that is not due yet."""
        return [
            (span.at_end(), span.wait) for span in self._spans if span.wait and span.end <= handled
        ]

    def shares(self) -> dict[int, tuple[str, int]]:
        """Each log that has Events in the group, with its installation and their number."""
        return {
            span.cursor.log: (self.events[span.start].installation, span.end - span.start)
            for span in self._spans
            if span.end > span.start
        }

    def ranges(self) -> dict[int, int]:
        """The last sequence that the group may reach in each log."""
        return {span.cursor.log: span.upto for span in self._spans}

    def age_of(self, index: int) -> float:
        """For how long the Event had been stored when it was claimed."""
        return self.ages[bisect_right(self._page_ends, index)]

    @property
    def cursors(self) -> list[Cursor]:
        return [span.cursor for span in self._spans]

    def cursor_of(self, index: int) -> Cursor:
        """As it stands during the Event's call. A listener's has moved with each earlier call."""
        cursor = next(span.cursor for span in self._spans if index < span.end)
        if self.is_listeners and index:
            return cursor._replace(position=self.events[index].sequence - 1)
        return cursor

    def logs_between(self, start: int, end: int) -> list[int]:
        """The logs of `events[start:end]`, in order."""
        return [s.cursor.log for s in self._spans if max(s.start, start) < min(s.end, end)]

    def part(self, start: int, end: int) -> Scope:
        """Claims `events[start:end]` again, once those before them have been settled."""
        return Scope(end - start, self.live, take_slow=True, only=self.logs_between(start, end))


def _claimed(page: ClaimedPage, events: list[Event]) -> list[Event]:
    """Those in the claimed range, from the handler's `start` on."""
    if start_at := page.start_at:
        events = list(dropwhile(lambda event: event.time < start_at, events))
    if events and (events[0].sequence <= page.after or events[-1].sequence > page.upto):
        events = [event for event in events if page.after < event.sequence <= page.upto]
    return events
