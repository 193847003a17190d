"""The benchmarks' figures count only because their ledger refuses wrong effects."""

from contextlib import closing
from types import SimpleNamespace

import asyncpg
import pytest

from benchmarks.effects import Calls, Handler
from benchmarks.follower import FOLLOWD, RELEASE
from benchmarks.ledger import WrongEffects, open_ledger
from benchmarks.measurement import Measurement
from benchmarks.report import no_worse, table

VERDICTS = ["yes", "within noise", "**no**"]


async def test_a_row_under_another_installation_is_refused(dsn):
    handler = Handler(names_installation=True)
    async with open_ledger(dsn, [handler]) as ledger:
        db = await asyncpg.connect(dsn)
        event = SimpleNamespace(log_id="s", sequence=1, type="t", installation="acme")
        await handler.write_one(event, db)
        await db.close()
        await ledger.verify_installations({"s": "acme"})
        with pytest.raises(WrongEffects, match="s of globex came as acme's"):
            await ledger.verify_installations({"s": "globex"})


async def test_a_filtered_handler_must_have_just_the_wanted_events_in_order(dsn):
    async def judge(ledger, *rows):
        await ledger.empty()
        await ledger.enter([(log_id, sequence, "t") for log_id, sequence in rows])
        await ledger.verify_sequences({"a": [2, 7], "b": [5]})

    right = [("a", 2), ("b", 5), ("a", 7)]
    async with open_ledger(dsn, [Handler()]) as ledger:
        await judge(ledger, *right)
        for wrong in (right[::2], right[::-1], [*right, ("a", 7)], [*right, ("c", 1)]):
            with pytest.raises(WrongEffects):
                await judge(ledger, *wrong)


def test_only_a_small_shortfall_against_the_release_passes_and_it_is_called_noise():
    def verdict(measure, ours, theirs):
        figures = {FOLLOWD: ours, RELEASE: theirs}
        results = {name: Measurement({measure: each}, 0, 0) for name, each in figures.items()}
        return table(no_worse("w", results, measure)).splitlines()[-1].split(" | ")[6]

    assert [verdict("rate", ours, 100) for ours in (100, 91, 89)] == VERDICTS
    assert [verdict("p50", ours, 100) for ours in (100, 109, 111)] == VERDICTS
    assert [verdict("neighbour refused", ours, 0) for ours in (0, 1)] == VERDICTS[::2]


async def test_a_listeners_calls_are_judged_as_rows_are(dsn, tmp_path):
    async def judge(ledger, *sequences):
        with closing(Calls(tmp_path / str(sequences))) as calls:
            for sequence in sequences:
                calls.note("s", sequence, "t")
        await ledger.empty()
        await ledger.enter(calls.read()[0])
        await ledger.verify({"s": 3})

    async with open_ledger(dsn, [Handler()]) as ledger:
        await judge(ledger, 1, 2, 3)
        for wrong in ([1, 2], [1, 3, 2], [1, 2, 2, 3]):
            with pytest.raises(WrongEffects):
                await judge(ledger, *wrong)
