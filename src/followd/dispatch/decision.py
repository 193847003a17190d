"""What follows from an attempt. Pure: `runner.py` carries the steps out, in order."""

from itertools import pairwise
from typing import NamedTuple

from followd.dispatch.ending import Attempt, Ending
from followd.dispatch.group import Group
from followd.dispatch.sizing import SLOW_CALL
from followd.errors import Skip
from followd.event import Event
from followd.event_filter import EventFilter
from followd.store.claims import Scope
from followd.store.cursors import Cursor, Wait

MOST_INTERRUPTIONS = 8
"""An Event that is interrupted this often, alone in its transaction, must be the cause."""


class Rerun(NamedTuple):
    """Claim a part of the group again."""

    scope: Scope


class TryAlone(NamedTuple):
    """Claim each of these logs by itself, as slots become free."""

    logs: list[int]


class MarkSlow(NamedTuple):
    """Have this log claimed alone, so that its call may run until the timeout."""

    cursor: Cursor
    event: Event


class ShareSlowCall(NamedTuple):
    """Have every replica keep this handler's calls apart for a while, and wait longer for them."""

    seconds: float


class SkipEvent(NamedTuple):
    cursor: Cursor
    event: Event
    reason: str


class FailEvent(NamedTuple):
    cursor: Cursor
    event: Event
    error: BaseException
    attempts: int


class Leave(NamedTuple):
    """Hand these logs to the deployments that alone want their next Events."""

    stops: list[tuple[Cursor, EventFilter]]


class Park(NamedTuple):
    """Take these logs out of the queue until their next Events are due."""

    waits: list[tuple[Cursor, Wait]]


class Abort(NamedTuple):
    """The transaction failed with no call made, so no Event is the cause."""

    error: BaseException


Step = Rerun | TryAlone | MarkSlow | ShareSlowCall | SkipEvent | FailEvent | Leave | Park | Abort


def decide(attempt: Attempt, interruptions: int) -> list[Step]:
    """`interruptions` counts the attempts at this one Event that were interrupted, this one too."""
    group, error = attempt.group, attempt.error
    if error is None:
        stops = group.stops(attempt.handled)
        steps: list[Step] = [Leave(stops)] if stops else []
        if waits := group.waits(attempt.handled):
            steps.append(Park(waits))
        is_slow = attempt.longest_call > SLOW_CALL
        return [*steps, ShareSlowCall(attempt.longest_call)] if is_slow else steps
    if attempt.ending is Ending.HUNG:
        # A batch has to prove itself slow by returning, or one hanging log would stall many others.
        shared: list[Step] = [ShareSlowCall(SLOW_CALL)] if attempt.in_call else []
        return shared + _after_hanging(attempt)
    if attempt.ending is Ending.LOCK_TIMEOUT and len(group.events) == 1:
        return _reruns(group, 0, 1)  # Claimed as one Event, it waits for as long as it takes.
    if attempt.ending is Ending.FAILED:
        return _after_failing(attempt, error)
    # The next claim runs an interrupted group again. A Skip that a deadlock caused is not meant.
    return [_fail(group, error)] if interruptions >= MOST_INTERRUPTIONS else []


def _after_failing(attempt: Attempt, error: BaseException) -> list[Step]:
    """An Event is blamed only for failing with nothing before it in its transaction.

    An earlier call may have spoiled the transaction, so where it raised is only a hint.
    """
    group, index = attempt.group, attempt.handled
    if group.is_listeners:  # Its calls share no transaction.
        return [_blame(group, index, error)]
    if attempt.in_call and index:
        return _reruns(group, 0, index, index + 1)
    called = 1 if attempt.in_call else index or len(group.events)
    if called > 1:
        return _reruns(group, 0, called // 2, called)
    if not called:
        return [Abort(error)]
    return [_blame(group, 0, error)]


def _blame(group: Group, index: int, error: BaseException) -> Step:
    if isinstance(error, Skip):
        return SkipEvent(group.cursor_of(index), group.events[index], str(error.reason))
    return _fail(group, error, index)


def _after_hanging(attempt: Attempt) -> list[Step]:
    group, index, count = attempt.group, attempt.handled, len(attempt.group.events)
    if attempt.in_call or count == 1:
        return [*_reruns(group, 0, index), MarkSlow(group.cursor_of(index), group.events[index])]
    if len(group.logs) > 1:
        return [TryAlone(group.logs_between(0, count))]
    return _reruns(group, 0, count // 2, count)


def _fail(group: Group, error: BaseException, index: int = 0) -> FailEvent:
    attempts = 1 if index else group.past_failures + 1
    return FailEvent(group.cursor_of(index), group.events[index], error, attempts)


def _reruns(group: Group, *cuts: int) -> list[Step]:
    return [Rerun(group.part(start, end)) for start, end in pairwise(cuts) if start < end]
