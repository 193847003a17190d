"""What follows from an attempt, with no database."""

import pytest

from followd import Skip
from followd.dispatch.decision import MOST_INTERRUPTIONS, Rerun, decide
from followd.dispatch.ending import Attempt, Ending
from followd.dispatch.group import Group
from followd.event import pack, record_of
from followd.handler import Handler
from followd.store.claims import ClaimedPage
from followd.testing import make_event
from tests.support.database import record


def group_of(*lengths):
    """A group with a log of each length, whose keys count from 1."""
    pages = []
    for log, length in enumerate(lengths, 1):
        body = pack([record_of(make_event(sequence=n + 1)) for n in range(length)])
        known = {"log": log, "position": 0, "after": 0, "upto": length, "attempts": 0, "body": body}
        pages.append(ClaimedPage(**dict.fromkeys(ClaimedPage._fields) | known))
    return Group(Handler("effects", "handler", record), pages, 100)


def steps(lengths, ending, handled=0, *, error=None, in_call=False, interruptions=0):
    """A rerun as its number of Events and its logs, and any other step by name."""
    attempt = Attempt(group_of(*lengths), ending, handled, 0, error or ValueError(), in_call)
    return [
        (step.scope.events, step.scope.only) if isinstance(step, Rerun) else type(step).__name__
        for step in decide(attempt, interruptions)
    ]


def test_only_the_first_call_of_a_transaction_is_blamed():
    assert steps([2, 2], Ending.FAILED, 0, in_call=True) == ["FailEvent"]
    assert steps([2, 2], Ending.FAILED, 2, in_call=True) == [(2, [1]), (1, [2])]
    assert steps([2, 2], Ending.FAILED, 0, in_call=True, error=Skip()) == ["SkipEvent"]
    assert steps([2, 2], Ending.FAILED, 1, in_call=True, error=Skip()) == [(1, [1]), (1, [1])]


def test_a_batch_or_a_commit_that_fails_is_halved_down_to_one_event():
    assert steps([3, 2], Ending.FAILED) == [(2, [1]), (3, [1, 2])]
    assert steps([3, 2], Ending.FAILED, handled=2) == [(1, [1]), (1, [1])]
    assert steps([1], Ending.FAILED) == ["FailEvent"]
    assert steps([0], Ending.FAILED) == ["Abort"]


def test_a_hanging_call_is_parted_from_the_other_logs():
    assert steps([2, 2], Ending.HUNG, 2, in_call=True) == ["ShareSlowCall", (2, [1]), "MarkSlow"]
    assert steps([2, 2], Ending.HUNG) == ["TryAlone"]
    assert steps([4], Ending.HUNG) == [(2, [1]), (2, [1])]


@pytest.mark.parametrize("ending", [Ending.DEADLOCKED, Ending.DISCONNECTED])
def test_an_interruption_fails_an_event_only_if_it_keeps_happening_and_never_skips(ending):
    assert steps([1], ending, error=Skip(), interruptions=MOST_INTERRUPTIONS - 1) == []
    assert steps([1], ending, error=Skip(), interruptions=MOST_INTERRUPTIONS) == ["FailEvent"]
