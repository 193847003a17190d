"""Retrying, skipping, pausing and resuming, over plain HTTP."""

import asyncio

import pytest

from followd.testing import deliver, make_event

DUE = """
SELECT array_agg(log_id ORDER BY log_id) FROM followd.cursors c JOIN followd.logs ON key = log
WHERE c.retry_at <= now()
"""
SKIPS = """
SELECT log_id, upto FROM followd.omissions JOIN followd.logs ON key = log
WHERE kind = 'skip' AND reason LIKE 'by the console%' ORDER BY 1, 2
"""


@pytest.fixture
async def group(cloud, follow, app, postpone, console):
    """The id of the group of `a` and `b`, which fail alike on two Events. `c` fails otherwise."""
    for log_id in "aabb":
        cloud.append(log_id, data={"key": f"price of {log_id}"})
    cloud.append("c", data={"value": 1})
    await postpone(await follow(app), *"abc")
    return (await console.get("/handlers")).ids("group")[0].removesuffix("-effects")


async def test_failures_are_grouped_with_traceback_and_event(console, group):
    handlers = await console.get("/handlers")
    assert len(handlers.ids("group")) == 2
    assert "effects fails in 2 logs" in handlers.text
    assert 'raise KeyError(event.data["key"])' in handlers.text
    members = await console.get(handlers.links("2 logs")[0])
    assert sorted(members.ids("log")) == ["a", "b"]
    one = await console.get("/failure", handler="effects", log="b")
    assert "Traceback (most recent call last)" in one.text
    assert '"key": "price of b"' in one.text
    assert "· default ·" in one.text


async def test_retry_reaches_one_log_its_group_or_all(console, group, db, logs):
    await asyncio.gather(*(console.post("/retry", handler="effects", group="0") for _ in range(6)))
    assert await db.value(DUE) is None
    for target, due in (({"log": "a"}, "a"), ({"group": group}, "ab"), ({}, "abc")):
        assert (await console.post("/retry", handler="effects", **target)).status == 303
        assert await db.value(DUE) == list(due)
    *_, first, second, _ = logs.named("console_action", action="retry", handler="effects")
    assert (first["log_id"], second["group"], second["client"]) == ("a", group, "127.0.0.1")


async def test_a_skip_gives_up_only_what_was_shown(console, group, db, follow, app, logs):
    question = await console.get("/skip", handler="effects", log="a")
    of_group = await console.get("/skip", handler="effects", group=group)
    assert "Give up 1 Event?" in question.text
    assert "Give up 2 Events?" in of_group.text
    assert await db.rows(SKIPS) == []

    await follow(app)
    twice = await asyncio.gather(*(console.post("/skip", **question.form) for _ in range(2)))
    assert sorted(reply.status for reply in twice) == [303, 409]
    await db.until("SELECT count(*) FROM followd.cursors WHERE failed_sequence = 2")
    # Both forms are now old: `a` fails on an Event that neither showed.
    assert "no longer fails on Event 1" in (await console.post("/skip", **question.form)).text
    await console.post("/skip", **of_group.form)
    assert await db.rows(SKIPS) == [("a", 1), ("b", 1)]
    results = [entry["result"] for entry in logs.named("console_action", action="skip")]
    assert [result.startswith("Not done") for result in results] == [False, True, True, False]
    assert "Event 1: skipped for effects" in (await console.get("/session", log="a")).text


async def test_a_group_that_an_old_failure_has_joined_is_not_skipped(console, group, db):
    question = await console.get("/skip", handler="effects", group=group)
    await db.execute(
        "UPDATE followd.cursors SET error = (SELECT min(error) FROM followd.cursors)"
        " WHERE attempts > 0"
    )
    assert "in 3 logs, and not in 2" in (await console.post("/skip", **question.form)).text
    assert await db.rows(SKIPS) == []


async def test_a_session_with_unfetched_events_is_not_caught_up(console, app, dsn, db):
    await deliver(app, [make_event(log_id="s")], dsn)
    assert "effects caught up" in (await console.get("/session", log="s")).text
    await db.execute("UPDATE followd.logs SET head = 3")
    assert "effects at 1 of 3" in (await console.get("/session", log="s")).text


async def test_a_skip_that_was_made_up_for_leaves_the_timeline(
    console, group, follow, app, cli, db
):
    await console.post("/skip", handler="effects", log="c", sequence=1)
    assert "skipped for effects" in (await console.get("/session", log="c")).text
    app.mended = True
    await follow(app)
    assert (await cli("retry", "effects", "--skipped")).status == 0
    await db.until("SELECT settled_at FROM followd.omissions")
    assert "skipped for effects" not in (await console.get("/session", log="c")).text
    await db.until(lambda: console.says("/", "for effects, made up for by a retry"))


async def test_a_pause_shows_at_once_and_holds_the_handler(console, cloud, follow, app, db):
    await follow(app)
    await console.get("/")
    await console.post("/pause", handler="effects")
    assert "effects is paused." in (await console.get("/")).text
    cloud.append("s")
    await db.stored(1)
    assert "effects paused at 0 of 1" in (await console.get("/session", log="s")).text
    await console.post("/resume", handler="effects")
    assert await db.effects(1) == {"s": [1]}
    assert "did you mean 'effects'" in (await console.post("/pause", handler="efects")).text
