"""One chaos run: load, faults with work flowing between them, calm, and the verdict."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from random import Random

from tests.chaos.faults import MIX, series
from tests.chaos.verdict import HANDLERS, judge_calls, judge_effects
from tests.chaos.world import StuckError, World

_CAUGHT_UP = """
SELECT (SELECT sum(stored) FROM followd.logs) >= $1 AND NOT EXISTS (SELECT FROM followd.work)
"""


@dataclass
class Report:
    faults: Counter = field(default_factory=Counter)
    checked: Counter = field(default_factory=Counter)
    complaints: Counter = field(default_factory=Counter)
    problems: list = field(default_factory=list)


async def run(*, seed, faults, replicas=3, mix=MIX, app="tests.chaos.app:app"):
    report, random = Report(), Random(seed)
    async with World.open(app) as world:
        async with asyncio.TaskGroup() as tasks:
            load = tasks.create_task(world.keep_appending(Random(seed)))
            fleet = [tasks.create_task(world.fleet.keep_one_running()) for _ in range(replicas)]
            try:
                await world.until("migrate", "SELECT to_regclass('followd.logs')")
                for fault in series(mix, faults, random):
                    await world.work_flows()
                    await asyncio.sleep(random.uniform(0, 0.1))
                    await fault(world, random)
                    report.faults[fault.__name__] += 1
                load.cancel()
                report.checked["Events stored by the last fault"] = await world.db.value(
                    "SELECT sum(stored)::bigint FROM followd.logs"
                )
                await world.until("catch up", _CAUGHT_UP, sum(map(len, world.logs().values())))
            except StuckError as error:
                report.problems.append(str(error))
            for task in (load, *fleet):
                task.cancel()
        report.problems += world.fleet.problems
        report.complaints = world.fleet.complaints
        await _judge(world, report)
    return report


async def _judge(world, report):
    logs = world.logs()
    report.checked.update(Events=sum(map(len, logs.values())), logs=len(logs))
    for handler in HANDLERS:
        effects = await world.db.rows(
            "SELECT log_id, sequence, id FROM effects WHERE handler = $1 ORDER BY n", handler
        )
        report.problems += judge_effects(handler, effects, logs)
        report.checked["effects, with replays"] += sum(log is not None for log, _, _ in effects)
    lines = (world.folder / "heard").read_text().splitlines()
    calls = [(log_id, int(sequence)) for log_id, sequence in map(str.split, lines)]
    report.problems += judge_calls(calls, logs)
    report.checked["listener calls"] = len(calls)
