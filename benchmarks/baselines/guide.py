"""The loop that the Cloud's guide recommends: one notice at a time, one transaction an Event."""

import asyncpg

from ..effects import Handler
from . import store
from .cloud import Change, Cloud


async def follow(cloud: Cloud, dsn: str, handlers: list[Handler]) -> None:
    db = await asyncpg.connect(dsn)
    await db.execute(store.CREATE)

    async def catch_up(change: Change) -> None:
        session_id = change.session_id
        cursor = await db.fetchval("SELECT sequence FROM cursors WHERE session_id = $1", session_id)
        if (cursor or 0) >= change.last_event_sequence:
            return
        async for events in cloud.pages(session_id, cursor or 0):
            for event in events:
                async with db.transaction():
                    for handler in handlers:
                        await handler.write_one(event, db)
                    await db.execute(store.SAVE_CURSOR, session_id, event.sequence)

    async for change, watermark in cloud.changes(await db.fetchval("SELECT value FROM watermark")):
        if change:
            await catch_up(change)
        if watermark:
            await db.execute("UPDATE watermark SET value = $1", watermark)
