"""Handlers that run `after` another, while that one is replayed."""

import asyncio

import pytest

from followd import App
from followd.admin import handlers
from followd.testing import deliver, make_event
from tests.support.database import record

COPY = "SELECT count(*) FROM effects WHERE handler = 'first' AND log_id = $1 AND sequence = $2"


async def forget_first(tx):
    await tx.execute("DELETE FROM effects WHERE handler = 'first'")


def chain(store, kind, *, between):
    """An app whose handler `last` notes, once released, whether it sees the row of `first`."""
    app, seen, called, go = App(), [], asyncio.Event(), asyncio.Event()

    @app.handler("first")
    async def first(event, tx):
        await record(event, tx, "first")

    async def last(event, tx=None):
        called.set()
        await go.wait()
        seen.append((event.sequence, await store.value(COPY, event.log_id, event.sequence)))

    if between:
        app.handler("between", after="first", types=between)(do_nothing)
    after = "between" if between else "first"
    getattr(app, kind)("last", after=after, start="beginning", max_events=1)(last)
    return app, seen, called, go


async def do_nothing(event, tx):
    pass


@pytest.mark.parametrize("kind", ["handler", "listener"])
@pytest.mark.parametrize("between", [None, "*", "never"], ids=["next", "third", "past an idle one"])
@pytest.mark.many_cases
async def test_a_replay_hides_no_row_from_a_handler_downstream(
    cloud, db, follow, store, kind, between
):
    app, seen, called, go = chain(store, kind, between=between)
    for _ in range(3):
        cloud.append("s")
    await follow(app)
    await db.effects(3, "first")
    await called.wait()
    # Paused, `first` leaves its table empty for as long as the test needs.
    await handlers.set_paused(store, "first", True)
    replay = asyncio.create_task(handlers.replay(store, app.handlers["first"], forget_first))
    done, _ = await asyncio.wait([replay], timeout=0.5)
    assert not done
    go.set()
    await replay
    cloud.append("other", "never")
    await db.stored(4)
    await handlers.set_paused(store, "first", False)
    await db.drained()
    assert sorted(seen) == [(1, 1), (1, 1), (2, 1), (3, 1)]


async def test_a_chain_is_delivered_past_a_handler_with_nothing_to_do(dsn, store):
    app, seen, _, go = chain(store, "handler", between="never")
    go.set()
    await deliver(app, [make_event(), make_event()], dsn)
    assert seen == [(1, 1), (2, 1)]
