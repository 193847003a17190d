"""How large groups are, and how many run at once, where each round trip is slow."""

import asyncio
from collections import Counter

import pytest

from followd import App
from followd.postgres.transaction import HandlerTransaction
from tests.support.database import record, upto

ROUND_TRIP = 0.06


async def test_slow_round_trips_do_not_shrink_groups_to_one_event(cloud, db, follow, monkeypatch):
    script = HandlerTransaction.script

    async def slow_script(self, *args):
        await asyncio.sleep(ROUND_TRIP)
        return await script(self, *args)

    monkeypatch.setattr(HandlerTransaction, "script", slow_script)
    app = App()

    @app.handler("effects")
    async def handle(event, tx):
        await asyncio.sleep(ROUND_TRIP)
        await record(event, tx)

    for _ in range(16):
        cloud.append("s")
    await follow(app)
    assert await db.effects(16) == {"s": upto(16)}
    assert await db.value("SELECT count(DISTINCT xmin::text) FROM effects") <= 8


@pytest.mark.parametrize(
    ("far", "options", "most"),
    [(0, {}, 18), (10, {}, 8), (0, {"concurrency": 3}, 3)],
    ids=["far", "near", "far with the user's limit"],
)
@pytest.mark.long
async def test_more_groups_run_at_once_only_if_postgres_is_far(
    cloud, db, follow, monkeypatch, far, options, most
):
    monkeypatch.setattr("followd.dispatch.sizing._FAR", far)
    app, calls, reached = App(), Counter(), asyncio.Event()

    @app.handler("effects", **options)
    async def handle(event, tx):
        calls["now"] += 1
        calls["most"] = max(calls["most"], calls["now"])
        if calls["now"] == most:
            reached.set()
        if not reached.is_set():
            await asyncio.sleep(0.1)  # Any longer, and the call would count as slow.
        await record(event, tx)
        calls["now"] -= 1

    cloud.fill(40, 30)
    await follow(app)
    await db.effects(1200)
    assert calls["most"] == most
