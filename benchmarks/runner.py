"""Giving each trial a process and a database of its own."""

import asyncio
from collections.abc import Callable, Collection, Coroutine, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import count
from multiprocessing import get_context
from typing import Any
from urllib.parse import urlsplit

import asyncpg
import click
import uvloop

from .follower import Entrant
from .measurement import Measurement, Results
from .release import settings_of

Trial = Callable[[Entrant], Coroutine[Any, Any, Measurement]]


class Runner:
    def __init__(
        self,
        server_url: str,
        followers: Collection[str],
        rounds: int,
        installations: int,
        replicas: int,
        cells: Collection[str],
    ) -> None:
        self.installations, self.replicas = installations, replicas
        """The size of `idle-fleet`."""
        self.cells = cells
        """The words that pick cells of `features`."""
        self.trials: list[dict[str, object]] = []
        """Every measurement so far, before any median is taken."""
        self.workload = ""
        self._server_url = server_url
        self._followers = followers
        self._rounds = rounds
        self._numbers = count()

    def together(self, trial: Trial, followers: Sequence[str]) -> Results:
        """At the same time: for trials that wait on the quota and leave the CPU idle."""
        databases = {
            name: f"trial_{next(self._numbers)}" for name in followers if name in self._followers
        }
        if not databases:
            return {}
        self._administer(*(f"CREATE DATABASE {each}" for each in databases.values()), "CHECKPOINT")
        server = urlsplit(self._server_url)
        entrants = [
            Entrant(name, server._replace(path=f"/{database}").geturl(), settings_of(name))
            for name, database in databases.items()
        ]
        try:
            with ProcessPoolExecutor(len(entrants), get_context("spawn")) as processes:
                futures = {each.name: processes.submit(_run, trial, each) for each in entrants}
                results = {name: future.result() for name, future in futures.items()}
        finally:
            self._administer(*(f"DROP DATABASE {each} WITH (FORCE)" for each in databases.values()))
        for name, measurement in results.items():
            self._record(name, measurement)
        return results

    def in_turn(self, trial: Trial, followers: Sequence[str], rounds: int = 0) -> Results:
        """One at a time and alternating, so that a noisy minute falls on all alike."""
        taken: dict[str, list[Measurement]] = {}
        for name in [*followers] * (rounds or self._rounds):
            for measurement in self.together(trial, [name]).values():
                taken.setdefault(name, []).append(measurement)
        return {name: Measurement.of_rounds(each) for name, each in taken.items()}

    def _record(self, follower: str, measurement: Measurement) -> None:
        self.trials.append({"workload": self.workload, "follower": follower, **vars(measurement)})
        figures = ", ".join(f"{name} {value:.6g}" for name, value in measurement.figures.items())
        costs = f"{measurement.refused} refused, {measurement.peak_rss_mb:.0f} MB"
        click.echo(f"{self.workload}: {follower}: {figures}; {costs}", err=True)

    def _administer(self, *statements: str) -> None:
        async def execute() -> None:
            db = await asyncpg.connect(self._server_url)
            for statement in statements:
                await db.execute(statement)
            await db.close()

        asyncio.run(execute())


def _run(trial: Trial, entrant: Entrant) -> Measurement:
    return uvloop.run(trial(entrant))
