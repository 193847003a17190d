"""Short chaos runs, and proof that the harness can fail. `make soak` is the long one."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from tests.chaos.faults import MIX, kill
from tests.chaos.run import run
from tests.chaos.script import RESET, TIMED
from tests.chaos.verdict import (
    judge_amounts,
    judge_calls,
    judge_effects,
    judge_installations,
    judge_skips,
    judge_waits,
)

KILLS = {"seed": 1, "faults": 5, "replicas": 1, "mix": {kill: 1}}
# Longer than the harness waits, so that a stuck run says what is left.
pytestmark = pytest.mark.timeout(400)


@pytest.mark.long
async def test_every_kind_of_fault_on_three_replicas():
    report = await run(seed=1, faults=len(MIX))
    assert report.problems == [], report.problems[0]
    assert len(report.faults) == len(MIX)


async def test_one_process_killed_at_random_moments():
    assert (await run(**KILLS)).problems == []


@pytest.mark.long
async def test_a_cursor_written_outside_the_transaction_is_noticed():
    report = await run(**KILLS | {"faults": 3}, app="tests.chaos.broken_app:app")
    assert any("doubled" in problem for problem in report.problems)


@pytest.mark.long
async def test_a_replica_that_exits_by_itself_is_noticed():
    async def break_followd(world, _):
        replica = await world.fleet.take(0)
        await replica.logs.seen("started")
        name = await world.db.value("SELECT proname FROM pg_proc WHERE proname ~ '^heartbeat_'")
        await world.db.execute(f"ALTER FUNCTION followd.{name} RENAME TO hidden")
        await replica.exited()
        await world.db.execute(f"ALTER FUNCTION followd.hidden RENAME TO {name}")

    report = await run(**KILLS | {"faults": 1, "mix": {break_followd: 1}})
    assert "a replica exited with 1:" in report.problems[0]


A, B, REPLAY = ("s", 1, "a"), ("s", 2, "b"), ("s", 0, RESET)


@pytest.mark.parametrize(
    ("effects", "problems"),
    [
        ([A, REPLAY, A, B], []),
        ([A, A, REPLAY, A, B], ["h doubled or reordered s 1"]),
        ([A, B, REPLAY, A], ["h lost s 2 to 2"]),
        ([A, B, ("s", 1, RESET), B], []),
        ([A, B, ("s", 1, RESET), A, B], ["h doubled or reordered s 1"]),
        ([("s", 1, RESET), B], ["a replay moved h forward to s 1"]),
        ([B, A], ["h lost s 1", "h doubled or reordered s 1"]),
        ([A, ("s", 2, None)], ["h recorded the id None for s 2"]),
    ],
)
def test_the_verdict_on_effects(effects, problems):
    assert list(judge_effects("h", effects, {"s": ["a", "b"]})) == problems


def at(second):
    return datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=second)


@pytest.mark.parametrize(
    ("needs_silence", "effects", "problems"),
    [
        (False, [(1, 2), (2, 3)], []),
        (False, [(1, 1.9), (2, 3)], ["h was early for s 1"]),
        (False, [(2, 3)], ["h lost s 1"]),
        (True, [(2, 3)], []),
        (True, [(2, 3), (2, 3)], ["h doubled or reordered s 2"]),
        (True, [(1, 2), (2, 3)], ["h should have passed over s 1"]),
        (True, [], ["h lost s 2"]),
    ],
)
def test_the_verdict_on_waits(needs_silence, effects, problems):
    events = [
        ("s", 1, TIMED, at(0), at(1)),
        ("s", 2, TIMED, at(1), at(3)),
        ("s", 3, "", at(3), None),
    ]
    rows = [("s", sequence, at(second)) for sequence, second in effects]
    assert list(judge_waits("h", rows, events, needs_silence=needs_silence)) == problems


@pytest.mark.parametrize(
    ("effects", "is_open", "problems"),
    [
        ([A, REPLAY, A], False, []),
        ([A, REPLAY], True, []),
        ([A, A, REPLAY, A], False, ["skipper doubled s 1"]),
        ([A], True, ["skipper has both an effect and an open skip for s 1"]),
        ([A, REPLAY], False, ["skipper lost s 1"]),
    ],
)
def test_the_verdict_on_skips(effects, is_open, problems):
    sent = [("s", 1)]
    assert list(judge_skips(effects, sent if is_open else [], sent)) == problems


EARLY = ("s", 2, "None")


@pytest.mark.parametrize(
    ("calls", "problems"),
    [
        ([A, B, A, B], []),
        ([A, B, A], []),
        ([B, A], ["l lost s 1"]),
        ([A], ["l lost s 2 to 2"]),
        ([A, EARLY], ["l never found the id of s 2"]),
        ([A, EARLY, B], []),
        ([A, B, EARLY], []),
    ],
)
def test_the_verdict_on_a_listeners_calls(calls, problems):
    assert list(judge_calls("l", calls, {"s": ["a", "b"]})) == problems


@pytest.mark.parametrize(
    ("amounts", "problems"),
    [
        (["2.75"], []),
        (["2"], ["amounts stored 2 for 2.75 in s 1"]),
        ([], ["amounts stored nothing for 2.75 in s 1"]),
        (["2.75", "2.75"], ["amounts stored 2.75 and 2.75 for 2.75 in s 1"]),
    ],
)
def test_the_verdict_on_amounts(amounts, problems):
    rows = [("s", 1, Decimal(amount)) for amount in amounts]
    assert list(judge_amounts(rows, {("s", 1): 2.75})) == problems


def test_the_verdict_on_installations():
    named = [("a", "acme"), ("a", "beta"), ("s", "default"), ("t", "acme")]
    assert list(judge_installations(named, {"a": "acme"})) == [
        "a of acme was put under beta",
        "t of default was put under acme",
    ]
