"""A tuned rival: workers that page on notices, one transaction a page, no stored log.

Each worker owns a connection, which spares it a pool's reset. Heads and cursors are cached, and
no watermark is written, since starting from `after=0` recovers every head in one request.
"""

import asyncio

import asyncpg

from ..effects import Handler
from . import store
from .cloud import Cloud, Event

WORKERS = 16


async def follow(cloud: Cloud, dsn: str, handlers: list[Handler], *, batch: bool) -> None:
    connections = [await asyncpg.connect(dsn) for _ in range(WORKERS)]
    await connections[0].execute(store.CREATE)
    cursors: dict[str, int] = dict(await connections[0].fetch("SELECT * FROM cursors"))
    heads: dict[str, int] = {}
    queue: asyncio.Queue[str] = asyncio.Queue()
    taken: set[str] = set()  # Queued or being paged: no Session has two workers.

    def offer(session_id: str) -> None:
        if session_id not in taken and heads[session_id] > cursors.get(session_id, 0):
            taken.add(session_id)
            queue.put_nowait(session_id)

    async def commit(db: asyncpg.Connection, session_id: str, events: list[Event]) -> None:
        async with db.transaction():
            for handler in handlers:
                if batch:
                    await handler.write_many(events, db)
                else:
                    for event in events:
                        await handler.write_one(event, db)
            await db.execute(store.SAVE_CURSOR, session_id, events[-1].sequence)
        cursors[session_id] = events[-1].sequence

    async def work(db: asyncpg.Connection) -> None:
        while True:
            session_id = await queue.get()
            async for events in cloud.pages(session_id, cursors.get(session_id, 0)):
                await commit(db, session_id, events)
            taken.remove(session_id)
            offer(session_id)

    async with asyncio.TaskGroup() as workers:
        for db in connections:
            workers.create_task(work(db))
        async for change, _ in cloud.changes(after=0):
            if change:
                session_id = change.session_id
                heads[session_id] = max(heads.get(session_id, 0), change.last_event_sequence)
                offer(session_id)
