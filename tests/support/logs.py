"""Log entries as signals."""

import asyncio

from tests.support.database import PATIENCE


class Entries(list):
    def __init__(self):
        self._added = asyncio.Event()

    def add(self, entry):
        self.append(entry)
        self._added.set()

    def named(self, event, **fields):
        return [e for e in self if e.get("event") == event and fields.items() <= e.items()]

    async def seen(self, event, times=1, patience=PATIENCE, **fields):
        """The entry, once it has been logged that often."""
        async with asyncio.timeout(patience):
            while len(found := self.named(event, **fields)) < times:
                self._added.clear()
                await self._added.wait()
        return found[times - 1]
