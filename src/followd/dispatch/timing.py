"""Which Events a handler's `delay` and `quiet_for` let through, pass over or hold back. Pure."""

from bisect import bisect_right
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from followd.event import Event, record_of
from followd.handler import Handler
from followd.store.cursors import Wait
from followd.store.waits import PageTimes


class Held(NamedTuple):
    """The Event at which a log waits."""

    sequence: int
    wait: Wait


def sift(
    handler: Handler, wanted: list[Event], page: Sequence[Event], times: PageTimes
) -> tuple[list[Event], Held | None]:
    """Those of `wanted` to handle now, up to the first that must wait. `page` has all its page."""
    ready: list[Event] = []
    for event in wanted:
        began = _dated(handler, event.time, times.stored_at)
        must_prove_silence = False
        if handler.quiet_for:
            next_at, missing = _next_after(handler, event, page, times)
            # Events that followd will never see may have come at any time, so they are no silence.
            if missing or (next_at and next_at - began < handler.quiet_for):
                continue
            silence = (times.heard_until or began) - began
            must_prove_silence = not next_at and silence < handler.quiet_for
        if handler.waits and (wait := _wait(handler, began, times, must_prove_silence)):
            return ready, Held(event.sequence, wait)
        ready.append(event)
    return ready, None


def _wait(
    handler: Handler, began: datetime, times: PageTimes, must_prove_silence: bool
) -> Wait | None:
    if must_prove_silence:
        assert handler.quiet_for
        return Wait(began + handler.quiet_for, "return" if times.gone else "silence")
    known_until = times.at if times.ended or times.gone else times.known_until
    if not handler.delay or known_until - began >= handler.delay:
        return None
    return Wait(began + handler.delay, "clock" if times.ended else "source")


def _next_after(
    handler: Handler, event: Event, page: Sequence[Event], times: PageTimes
) -> tuple[datetime | None, bool]:
    """When the log's next Event came, if it is stored, and whether it never will be."""
    place = bisect_right(page, event.sequence, key=lambda each: each.sequence)
    if place < len(page):
        following = page[place]
        return _dated(handler, following.time, times.stored_at), record_of(following).marks_loss
    next_at = times.next_time and _dated(handler, times.next_time, times.next_stored_at)
    return next_at, times.missing_next


def _dated(handler: Handler, time: datetime, stored_at: datetime | None) -> datetime:
    """An Event dated in the future counts from when it was stored, except in a unit test."""
    return min(time, stored_at) if handler.waits and stored_at else time
