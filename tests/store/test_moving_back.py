"""A partial replay puts cursors back while ingest goes on, and neither loses the other's work."""

import asyncio
from datetime import UTC, datetime

import msgspec
import pytest

from followd.event import Record
from followd.store import registry, replays
from followd.store.logs import Logs, new_page
from tests.support.database import PATIENCE
from tests.support.queue import handler

OWED = """
SELECT array_agg(sequence ORDER BY sequence)
FROM followd.work, generate_series(after + 1, upto) sequence
"""


async def prepare(database, h):
    key = (await registry.find(database, h.name))["key"]
    restarts = await replays.find_restarts(database, h, replays.Part(["s"]))
    await replays.add_cursors(database, key, restarts)
    return key, restarts


@pytest.mark.parametrize("first_page", ["never queued", "queued", "handled"])
async def test_a_page_is_stored_while_the_replay_is_open(start, store, db, first_page):
    ingest = await start(handler(types="other" if first_page == "never queued" else "*"))
    await ingest.store("s")
    replica = await start(h := handler())
    if first_page == "handled":
        await replica.handle(h)
    key, restarts = await prepare(store, h)
    async with store.transaction() as tx:
        await replays.move_back(tx, key, restarts)
        await asyncio.wait_for(ingest.store("s"), PATIENCE)
    assert await db.value(OWED) == [1, 2]
    assert await replica.handle(h) == [("s", 1), ("s", 2)]


@pytest.mark.parametrize("live", [True, False])
async def test_a_row_that_is_being_lengthened_keeps_its_end(start, store, db, live):
    ingest = await start(h := handler())
    await ingest.store("s", live=live)
    key, restarts = await prepare(store, h)
    event = Record(2, "id", "type", datetime.now(UTC), msgspec.Raw(b"{}"))
    async with store.transaction() as tx:
        async with ingest.database.transaction() as storing:
            storing.tag = ingest.database.tag
            page = new_page(ingest.keys["s"], 1, [event], live, None)
            await Logs(storing, "wamp", "default").store([page], ["s"])
            moving = asyncio.create_task(replays.move_back(tx, key, restarts))
            await db.until_blocked()
        await moving
    assert await db.value(OWED) == [1, 2]
