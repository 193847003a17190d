"""Ending a trial's transaction when others wait for its locks.

It takes a thread and a connection of its own, since a debugger stops the trial's event loop.
"""

import asyncio
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

from followd.errors import FollowdError
from followd.postgres.database import Database

_POLL = 0.2
_IS_IN_THE_WAY = """
SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted AND $1 = ANY (pg_blocking_pids(pid)))
"""


@contextmanager
def giving_way(
    connect: Callable[[], Awaitable[Database]],
    backend: int,
    timeout: float,
    on_giving_way: Callable[[], None],
) -> Iterator[None]:
    """End `backend` if it blocks another, once `timeout` has passed or a debugger has stopped it.

    So others wait no longer for a trial than they would for the service's own call.
    """
    caller, overdue_at, over = threading.get_ident(), time.monotonic() + timeout, threading.Event()

    async def watch() -> None:
        database = None
        try:
            while not over.wait(_POLL):
                if time.monotonic() < overdue_at and not _is_in_debugger(caller):
                    continue
                with suppress(FollowdError):  # Postgres is away, so the next round tries again.
                    database = database or await connect()
                    if await database.value(_IS_IN_THE_WAY, backend) and not over.is_set():
                        on_giving_way()
                        await database.end_backend(backend)
                        return
        finally:
            if database:
                await database.close()

    threading.Thread(target=lambda: asyncio.run(watch()), daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _is_in_debugger(thread: int) -> bool:
    frames = traceback.walk_stack(sys._current_frames()[thread])
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in frames)
    return any(module in ("bdb", "pdb") or "pydevd" in module for module in modules)
