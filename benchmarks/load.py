"""What the simulator holds at the start, and what it appends while a follower runs."""

import asyncio
import gc
import time
import uuid
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from math import inf
from random import Random
from typing import Any, NamedTuple

from followd.testing.wamp import Limits, SimulatedInstallation, WampSimulator

DOCUMENTED = Limits(round_trip=0.04)
UNLIMITED = Limits.unlimited()
TERMINAL = "wamp.run.completed"
RARE = "wamp.tool.failed"

_SEED = 1
_ENVELOPE_BYTES = 250
_TEXT_BYTES = 500 - _ENVELOPE_BYTES


@dataclass(frozen=True)
class Backlog:
    """Old Sessions that are there before the follower starts."""

    sessions: int = 0
    events: int = 0
    size: int = 500

    def add_to(self, installation: SimulatedInstallation) -> None:
        installation.fill(self.sessions, self.events, self.size)


class FreshBacklog(Backlog):
    """Dated just after the follower's start, since a listener passes over older Events."""

    def add_to(self, installation: SimulatedInstallation) -> None:
        soon = datetime.now(UTC).replace(microsecond=0) + timedelta(minutes=1)
        random = Random(f"backlog {_SEED}")
        for _ in range(self.sessions):
            session_id, run_id = _new_id(random), _new_id(random)
            for _ in range(self.events):
                data = {"text": installation.text(self.size - _ENVELOPE_BYTES)}
                installation.append(session_id, data=data, run_id=run_id, time=soon)


class MixedBacklog(Backlog):
    """Each log is one finished Run, with a first half of two days ago and a second of yesterday.

    One Event in 200 has the type `RARE`. `events` must be even, so that no Run's end is such a one.
    """

    RUN_ID = "run"

    def add_to(self, installation: SimulatedInstallation) -> None:
        now, random = datetime.now(UTC), Random(f"backlog {_SEED}")
        for number in range(self.sessions):
            session_id = _new_id(random)
            types = dict.fromkeys(self._rare(number), RARE) | {self.events: TERMINAL}
            for sequence in range(1, self.events + 1):
                installation.append(
                    session_id,
                    types.get(sequence, "wamp.run.progress"),
                    {"text": installation.text(self.size - _ENVELOPE_BYTES)},
                    run_id=self.RUN_ID,
                    time=now - timedelta(days=2 if 2 * sequence <= self.events else 1),
                )

    def rare_events(self, installation: SimulatedInstallation) -> dict[str, list[int]]:
        """Their sequences, for each log that has any."""
        logs = enumerate(installation.sessions)
        return {log_id: rare for number, log_id in logs if (rare := [*self._rare(number)])}

    def _rare(self, number: int) -> range:
        return range(-number * self.events % 200 + 1, self.events + 1, 200)


@dataclass(frozen=True)
class Traffic:
    """Busy Sessions, and when to measure them. Times are in seconds."""

    sessions: int
    warm_up: float
    """Long enough to spend the burst allowance and for the queue to reach its steady length."""
    window: float
    runs_ending_per_second: float = 0
    events_per_session_second: float = 2


class Append(NamedTuple):
    log_id: str
    sequence: int
    type: str
    at: float


@asynccontextmanager
async def simulate(limits: Limits, backlog: Backlog, port: int = 0) -> AsyncIterator[WampSimulator]:
    """A simulator with the same Sessions each time."""
    async with WampSimulator(limits=limits, port=port, seed=_SEED) as cloud:
        backlog.add_to(cloud)
        gc.freeze()  # A collection that walked the backlog would show up as latency.
        yield cloud


@asynccontextmanager
async def alongside(work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Run `work` for as long as the block does. If it fails, so does the block."""
    async with asyncio.TaskGroup() as group:
        task = group.create_task(work)
        yield
        task.cancel()


def _new_id(random: Random) -> str:
    return str(uuid.UUID(int=random.getrandbits(128), version=4))


async def generate(
    installations: Sequence[SimulatedInstallation], traffic: Traffic, appends: list[Append]
) -> None:
    """Append for ever, on a seeded schedule that a late wake-up does not shift.

    The busy Sessions are dealt out to the installations in turn.
    """
    random = Random(f"traffic {_SEED}")
    runs: dict[str, str] = {}

    def append(place: int, type: str) -> None:
        at = time.time()
        session_id, owner = busy[place], installations[place % len(installations)]
        data = {"text": owner.text(_TEXT_BYTES)}
        run_id = runs.setdefault(session_id, _new_id(random))
        event = owner.append(session_id, type, data, run_id=run_id)
        appends.append(Append(session_id, event["sequence"], type, at))

    busy = [_new_id(random) for _ in range(traffic.sessions)]
    # Independent Poisson processes add up to one, each arrival falling on a random Session.
    rate = traffic.sessions * traffic.events_per_session_second
    between_ends = 1 / traffic.runs_ending_per_second if traffic.runs_ending_per_second else inf
    next_event, next_end = random.expovariate(rate), between_ends
    began = time.monotonic()
    while True:
        await asyncio.sleep(began + min(next_event, next_end) - time.monotonic())
        chosen = random.randrange(traffic.sessions)
        if next_end < next_event:
            append(chosen, TERMINAL)
            busy[chosen] = _new_id(random)
            append(chosen, "wamp.run.started")
            next_end += between_ends
        else:
            append(chosen, "wamp.run.progress")
            next_event += random.expovariate(rate)
