"""A lifespan that makes an example's tables. A larger app would use its own migrations."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

import asyncpg

from followd import App


def creating(*tables: str) -> Callable[[App], AbstractAsyncContextManager[None]]:
    @asynccontextmanager
    async def lifespan(app: App) -> AsyncIterator[None]:
        connection = await asyncpg.connect(app.database_url)
        try:
            async with connection.transaction():
                # Two replicas that start together would collide, even with IF NOT EXISTS.
                await connection.execute("SELECT pg_advisory_xact_lock(hashtext('my tables'))")
                await connection.execute(";".join(tables))
        finally:
            await connection.close()
        yield

    return lifespan
