"""A handler's unit test, on a real Postgres: `pytest examples`. It needs pytest-asyncio."""

import asyncpg
import pytest

from followd.testing import deliver, make_event

from .billing import app


@pytest.mark.asyncio
async def test_each_finished_run_is_charged_once(followd_dsn: str) -> None:
    events = [
        make_event("wamp.run.started", run_id="first"),
        make_event("wamp.run.completed", run_id="first"),
        make_event("wamp.run.failed", run_id="second"),
        make_event("wamp.run.started", run_id="unfinished"),
    ]
    await deliver(app, events, followd_dsn)
    await deliver(app, events, followd_dsn)  # The same Events again change nothing.

    connection = await asyncpg.connect(followd_dsn)
    charges = await connection.fetch("SELECT run_id, cents FROM charges ORDER BY run_id")
    await connection.close()
    assert [tuple(row) for row in charges] == [("first", 25), ("second", 0)]
