"""pdb on a failed call, with `await` at its prompt."""

import asyncio
import pdb
import pprint
import signal
import sys
import traceback
from collections.abc import Awaitable

from followd.admin.trial import Trial
from followd.observe.tracebacks import from_handler
from followd.text import describe, is_plumbing


class PostMortem(pdb.Pdb):
    """It runs while the event loop stands still, and turns the loop for each `await`."""

    def __init__(self, loop: asyncio.AbstractEventLoop, trial: Trial) -> None:
        super().__init__(nosigint=True)
        self._loop = loop
        self._trial = trial

    def examine(self, error: BaseException) -> None:
        while isinstance(error, BaseExceptionGroup) and error.exceptions[0].__traceback__:
            error = error.exceptions[0]
        frames = error.__traceback__
        modules = [str(f.f_globals.get("__name__")) for f, _ in traceback.walk_tb(frames)]
        # The prompt opens in the user's innermost frame. A refused commit has none, and the
        # trial's own frame then has `event` and `tx`.
        own = [n for n, module in enumerate(modules) if _is_users(module)]
        if below := len(modules) - 1 - max(own, default=0):
            self.cmdqueue.append(f"up {below}")
        self.reset()
        # pdb takes an interrupt for the end of a line, so it would outlive a SIGTERM.
        before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(130))
        try:
            self.interaction(None, from_handler(error) if own else frames)
        finally:
            signal.signal(signal.SIGTERM, before)

    def do_await(self, expression: str) -> None:
        """await expression

        Await it and print the result, as in: await tx.fetch("TABLE charges")
        """
        assert self.curframe
        try:
            # The frame that raised may be a helper's, which was never given `tx`.
            names = {"tx": self._trial.tx} if self._trial.tx else {}
            awaitable = eval(
                expression, {**names, **self.curframe.f_globals, **self.curframe_locals}
            )
            task = self._loop.create_task(self._await(awaitable))
            try:
                self.message(pprint.pformat(self._loop.run_until_complete(task)))
            finally:
                task.cancel()
                self._loop.run_until_complete(asyncio.wait([task]))
                self._loop.run_until_complete(self._trial.recover())
        except Exception as error:
            self.error(describe(error))

    async def _await(self, awaitable: Awaitable[object]) -> object:
        return await awaitable


def _is_users(module: str) -> bool:
    return not is_plumbing(module) and (
        not module.startswith("followd.") or module.startswith("followd.builtin.")
    )
