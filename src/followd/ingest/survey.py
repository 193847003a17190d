"""One sweep of a source for its heads, apart from any service and storing nothing."""

import asyncio
from collections.abc import Sequence

from followd.errors import FollowdError
from followd.event import Notice
from followd.sources.source import Source, SourceError
from followd.waking import Bell

_QUIET_IF_EMPTY = 3.0
_QUIET = 30.0
_STRAGGLERS = 0.3
_TRIES = 3


class Survey:
    """A `Feed` that only collects."""

    watermark = None

    def __init__(self, known: Sequence[str]) -> None:
        self.heads: dict[str, int] = {}
        self.unreadable = 0
        self.shortcomings: list[str] = []
        self.sweep_due = True
        self._known = list(known)
        self._errors: list[SourceError] = []
        self._connected = False
        self._changed = Bell()

    async def take(self, source: Source) -> None:
        watching = asyncio.create_task(source.watch(self))
        watching.add_done_callback(lambda _: self._changed.ring())
        try:
            await self._until_swept(source, watching)
            seen = -1
            while seen < (seen := len(self.heads)):  # The sweep may come in several batches.
                await asyncio.sleep(_STRAGGLERS)
        finally:
            watching.cancel()
            await asyncio.wait([watching])

    async def _until_swept(self, source: Source, watching: asyncio.Task[object]) -> None:
        while self.sweep_due:
            if watching.done():
                watching.result()
            if self._errors and (
                len(self._errors) >= _TRIES or self._errors[-1].status in (401, 403)
            ):
                raise FollowdError(f"no sweep of {source.name} is possible: {self._errors[-1]}")
            # Nothing marks the end of a sweep that has no notices.
            empty = self._connected and not (self.heads or self._known)
            try:
                async with asyncio.timeout(_QUIET_IF_EMPTY if empty else _QUIET):
                    await self._changed.wait()
            except TimeoutError:
                if self._connected and not self.heads:
                    return
                if self._connected:
                    raise FollowdError(
                        f"{source.name} announced {len(self.heads)} logs, "
                        "but never marked the end of the sweep"
                    ) from None

    async def addresses(self) -> list[str]:
        return self._known

    def announce(self, notice: Notice) -> None:
        self.heads[notice.address] = max(notice.head, self.heads.get(notice.address, 0))
        self._changed.ring()

    def mark(self, watermark: str) -> None:
        if self.unreadable:
            self.swept()  # Sweeping again would not make those notices readable.

    def swept(self) -> None:
        self.sweep_due = False
        self._changed.ring()

    def malformed(self) -> None:
        self.unreadable += 1

    def falls_short(self, shortcoming: str) -> None:
        self.shortcomings.append(shortcoming)

    def connected(self) -> None:
        self._connected = True
        self._changed.ring()

    def disconnected(self, error: SourceError | None) -> None:
        self._connected = False
        self._errors += [error] if error else []
        self._changed.ring()
