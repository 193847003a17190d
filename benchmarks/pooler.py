"""The tests' PgBouncer, in transaction mode, for a trial."""

import asyncio
import io
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, redirect_stdout


@asynccontextmanager
async def pooled(dsn: str) -> AsyncIterator[str]:
    """The URL of the same database through PgBouncer."""
    from tests.support.pgbouncer import pgbouncer  # Only this set-up needs the tests' tools.

    # Connections enough for the service and a Client, and PgBouncer's own choice among them.
    pooler = pgbouncer(dsn, default_pool_size=30, server_round_robin=0)
    # uvloop cannot start a process under another account, so a plain loop does that.
    with closing(asyncio.SelectorEventLoop()) as loop:
        stack = AsyncExitStack()
        try:
            yield await asyncio.to_thread(
                loop.run_until_complete, stack.enter_async_context(pooler)
            )
        finally:
            with redirect_stdout(io.StringIO()):  # It would print its log among the results.
                await asyncio.to_thread(loop.run_until_complete, stack.aclose())
