"""What the simulator holds at the start, and what it appends while a follower runs."""

import asyncio
import gc
import time
import uuid
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass
from math import inf
from random import Random
from typing import Any, NamedTuple

from followd.testing.wamp import Limits, WampSimulator

DOCUMENTED = Limits(round_trip=0.04)
UNLIMITED = Limits.unlimited()
TERMINAL = "wamp.run.completed"

_SEED = 1
_TEXT_BYTES = 250  # With its envelope, an Event of about 500 bytes.


@dataclass(frozen=True)
class Backlog:
    """Old Sessions that are there before the follower starts."""

    sessions: int = 0
    events: int = 0
    size: int = 500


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
        cloud.fill(backlog.sessions, backlog.events, backlog.size)
        gc.freeze()  # A collection that walked the backlog would show up as latency.
        yield cloud


@asynccontextmanager
async def alongside(work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Run `work` for as long as the block does. If it fails, so does the block."""
    async with asyncio.TaskGroup() as group:
        task = group.create_task(work)
        yield
        task.cancel()


async def generate(cloud: WampSimulator, traffic: Traffic, appends: list[Append]) -> None:
    """Append for ever, on a seeded schedule that a late wake-up does not shift."""
    random = Random(f"traffic {_SEED}")
    runs: dict[str, str] = {}

    def new_id() -> str:
        return str(uuid.UUID(int=random.getrandbits(128), version=4))

    def append(session_id: str, type: str) -> None:
        at = time.time()
        data = {"text": cloud.text(_TEXT_BYTES)}
        event = cloud.append(session_id, type, data, run_id=runs.setdefault(session_id, new_id()))
        appends.append(Append(session_id, event["sequence"], type, at))

    busy = [new_id() for _ in range(traffic.sessions)]
    # Independent Poisson processes add up to one, each arrival falling on a random Session.
    rate = traffic.sessions * traffic.events_per_session_second
    between_ends = 1 / traffic.runs_ending_per_second if traffic.runs_ending_per_second else inf
    next_event, next_end = random.expovariate(rate), between_ends
    began = time.monotonic()
    while True:
        await asyncio.sleep(began + min(next_event, next_end) - time.monotonic())
        chosen = random.randrange(traffic.sessions)
        if next_end < next_event:
            append(busy[chosen], TERMINAL)
            busy[chosen] = new_id()
            append(busy[chosen], "wamp.run.started")
            next_end += between_ends
        else:
            append(busy[chosen], "wamp.run.progress")
            next_event += random.expovariate(rate)
