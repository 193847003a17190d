"""A signal between tasks."""

import asyncio


class Bell:
    """Wakes one waiting task. A ring while nobody waits is kept for the next wait."""

    def __init__(self) -> None:
        self._rung = asyncio.Event()

    def ring(self) -> None:
        self._rung.set()

    async def wait(self, timeout: float | None = None) -> None:
        """Return once rung, or after `timeout` seconds."""
        timer = None
        if timeout is not None and not self._rung.is_set():
            # The loop's timers count whole milliseconds; a shorter one would spin.
            timer = asyncio.get_running_loop().call_later(max(timeout, 0.001), self.ring)
        try:
            await self._rung.wait()
        finally:
            if timer:
                timer.cancel()
        self._rung.clear()
