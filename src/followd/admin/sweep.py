"""Asking a source for the head of every log, without a running service and storing nothing."""

import asyncio
import math
import time
from collections.abc import Collection

from followd.event import Notice
from followd.sources.source import Buffered, Outage, Source, SourceError, Unavailable
from followd.waking import Bell

_SILENCE = 2.0
_SILENCE_IF_EMPTY = 3.0
_SILENCE_IF_INCOMPLETE = 30.0
"""Long enough for a keep-alive to end the sweep, before a known log is said to be gone."""
_TRIES = 3


class Sweep:
    """A `Feed` that owns what one sweep announced. It waits longer for the `expected` logs."""

    watermark = None

    def __init__(self, known: Collection[str], expected: Collection[str] = ()) -> None:
        self.heads: dict[str, int] = {}
        self.unreadable = 0
        self.shortcomings: list[str] = []
        self.sweep_due = True
        self._known = list(known)
        self._unheard = set(expected)
        self._errors: list[SourceError] = []
        self._cuts = 0
        self._quiet_since = math.inf
        self._paused = False
        self._changed = Bell()

    async def run(self, source: Source) -> None:
        """Raises an `Outage` if the source stays away, and else another `SourceError`."""
        watching = asyncio.create_task(source.patient().watch(self))
        watching.add_done_callback(lambda _: self._changed.ring())
        try:
            await self._until_swept(source, watching)
        finally:
            watching.cancel()
            await asyncio.wait([watching])

    async def _until_swept(self, source: Source, watching: asyncio.Task[object]) -> None:
        while self.sweep_due:
            if watching.done():
                watching.result()
            if self._errors:
                self._give_up_if_hopeless(source.name)
            if self._cuts >= _TRIES:
                raise Outage(f"every sweep of {source.name} was cut; check any proxy")
            if (left := self._quiet_since + self._final_silence() - time.monotonic()) > 0:
                await self._changed.wait(min(left, _SILENCE_IF_INCOMPLETE))
            elif self._paused or not self.heads:
                return
            else:
                raise Buffered(
                    f"{source.name} announced {len(self.heads)} logs, "
                    "but its stream stopped before the end of the sweep"
                )

    def _give_up_if_hopeless(self, name: str) -> None:
        """An outage has been waited out already, by the request that met it."""
        error = self._errors[-1]
        if isinstance(error, Unavailable) or error.status == 403 or len(self._errors) >= _TRIES:
            kind = Outage if isinstance(error, Outage) else SourceError
            raise kind(f"no sweep of {name} is possible: {error}")

    def _final_silence(self) -> float:
        """How long a silence ends the sweep, since no marker follows its last notice."""
        if not self._paused or (self._unheard and not self.unreadable):
            return _SILENCE_IF_INCOMPLETE
        return _SILENCE if self.heads else _SILENCE_IF_EMPTY

    async def addresses(self) -> list[str]:
        return self._known

    def announce(self, notice: Notice) -> None:
        self.heads[notice.address] = max(notice.head, self.heads.get(notice.address, 0))
        self._unheard.discard(notice.address)

    def mark(self, watermark: str) -> None:
        """This sweep is never resumed, so it keeps no watermark."""

    def sweeping(self, *, paused: bool) -> None:
        if paused != self._paused or not paused:
            self._paused, self._quiet_since = paused, time.monotonic()
            self._changed.ring()

    def swept(self) -> None:
        self.sweep_due = False
        self._changed.ring()

    def heard(self, monotonic: float, dated: float) -> None:
        pass

    def malformed(self) -> None:
        self.unreadable += 1

    def falls_short(self, shortcomings: list[str]) -> None:
        self.shortcomings = list(shortcomings)

    def connected(self) -> None:
        self.unreadable = 0  # A repeated sweep would count the same notices twice.
        self._quiet_since = time.monotonic()
        self._changed.ring()

    def disconnected(self, error: SourceError | None) -> None:
        if error:
            self._errors.append(error)
        elif not self.unreadable:
            self._cuts += 1
        self._paused, self._quiet_since = False, math.inf
        self._changed.ring()
