"""Erasing an installation, renaming it, and accepting another under its name."""

import asyncio
from contextlib import aclosing

import pytest

from followd.admin import offboarding
from tests.support.many import app as app
from tests.support.many import env as env
from tests.support.many import seen as seen
from tests.support.many import tokens as tokens

SAVED = "SELECT watermark IS NOT NULL FROM followd.installations WHERE name = $1"
NAMES = "SELECT log_id, installation FROM followd.logs ORDER BY 1"
UNLISTED = "SELECT NOT EXISTS (SELECT FROM followd.listings WHERE installation = $1)"


async def traces(db, name, log_ids):
    """The tables that mention a name or its logs. It also finds tables that are added later."""
    keys = await db.value(
        "SELECT array_agg(key) FROM followd.logs WHERE log_id = ANY ($1)", log_ids
    )
    wanted = {"log": keys, "log_id": log_ids, "installation": [name], "name": [name]}
    columns = await db.rows(
        "SELECT table_name, column_name FROM information_schema.columns"
        " JOIN information_schema.tables USING (table_schema, table_name)"
        " WHERE table_schema = 'followd' AND table_type = 'BASE TABLE' AND column_name = ANY ($1)",
        list(wanted),
    )
    return {
        f"{table}.{column}"
        for table, column in columns
        if await db.value(
            f"SELECT true FROM followd.{table} WHERE {column} = ANY ($1)", wanted[column]
        )
    }


@pytest.mark.repeats_effects  # The cursors of the effects are erased.
async def test_erasing_leaves_only_ids_and_nothing_is_handled_twice(db, follow, app, tokens, cli):
    acme, beta = tokens.add("acme"), tokens.add("beta")
    acme.append("a", "wamp.run.completed", run_id="r"), acme.open_interaction("a", "question")
    acme.append("failing", data={"fails": True}), beta.append("b")
    await follow(app)
    await db.effects(3), await db.failure("failing")
    await db.until("SELECT true FROM followd.interactions, followd.runs")
    await db.execute(
        "INSERT INTO followd.acceptances VALUES ('wamp', 'acme', '2000-01-01', 'origin', '[]');"
        "INSERT INTO followd.omissions SELECT key, 'skip', 'h', 0, 1, 'why' FROM followd.logs"
    )
    tokens.remove("acme")
    await db.until("SELECT count(*) = 1 FROM followd.leases")
    others = await traces(db, "beta", ["b"])
    erased = await cli("erase", "--installation", "acme", "--yes")
    assert "3 Events in 2 logs" in erased.out
    assert "still listed" not in erased.out
    assert await traces(db, "acme", ["a", "failing"]) == {"logs.log_id"}
    assert await traces(db, "beta", ["b"]) == others
    assert await db.rows("SELECT log_id FROM followd.sessions") == [("b",)]
    assert "no installation is named 'acme'" in (await cli("erase", "--installation", "acme")).err

    acme.append("a"), acme.append("new")
    tokens.add("again", acme.token)
    assert await db.effects(4) == {"a": [1, 2], "b": [1], "new": [1]}
    assert (await cli("verify", "--installation", "again")).status == 0

    assert "again is still listed" in (await cli("erase", "--installation", "again", "-y")).out
    acme.append("new"), acme.append("newest")
    assert await db.effects(5) == {"a": [1, 2], "b": [1], "new": [1], "newest": [1]}


@pytest.mark.repeats_effects
@pytest.mark.long
async def test_a_customer_who_is_still_owed_effects_is_not_erased_unasked(
    db, follow, app, tokens, cli
):
    async def refusal():
        result = await cli("erase", "--installation", "acme")
        assert (result.status, "Nothing was changed" in result.err) == (1, True)
        return result.err

    tokens.add("acme").append("a", data={"fails": True})
    tokens.add("beta").append("b", data={"fails": True})
    await follow(app)
    await db.failure("a"), await db.failure("b")
    assert "still listed" in await refusal()
    tokens.remove("acme")
    await db.until(UNLISTED, "acme")
    assert "still wait for effects" in await refusal()
    await cli("skip", "effects", "a")
    assert "1 skipped Event" in await refusal()
    await db.execute("UPDATE followd.omissions SET settled_at = now(), settled_by = 'retry'")
    await db.execute("UPDATE followd.logs SET head = 4 WHERE log_id = 'a'")
    assert "yet to fetch 3 Events" in await refusal()
    waited = await cli("wait", "effects", "--installation", "acme")
    assert (waited.status, "3 Events of it; list it again" in waited.err) == (1, True)
    await db.execute("UPDATE followd.logs SET head = 1 WHERE log_id = 'a'")
    assert (await cli("wait", "effects", "--installation", "acme")).status == 0
    assert "1 Event in 1 log" in (await cli("erase", "--installation", "acme")).out


@pytest.mark.repeats_effects
async def test_erasing_is_bounded_resumable_and_stalls_no_other(
    db, store, follow, app, tokens, cli, monkeypatch
):
    monkeypatch.setattr(offboarding, "_LOGS_AT_ONCE", 2)
    monkeypatch.setattr(offboarding, "_PAGES_AT_ONCE", 1)
    called, release = asyncio.Event(), asyncio.Event()

    @app.handler("held", types="held")
    async def held(event, tx):
        called.set()
        await release.wait()

    acme, beta = tokens.add("acme"), tokens.add("beta")
    sessions = acme.fill(5, 2)
    await follow(app)
    await db.effects(10)
    async with aclosing(offboarding.erase_installation(store, "wamp", "acme")) as steps:
        assert await anext(steps) == (1, 2)
    assert await db.value("SELECT count(*) FROM followd.pages") == 4

    acme.append("held", "held")
    await called.wait()
    await db.effects(11)
    erasing = asyncio.create_task(cli("erase", "--installation", "acme", "--yes"))
    await db.until_blocked()
    beta.append("b")
    assert (await db.effects(12))["b"] == [1]
    release.set()
    assert "9 Events in 5 logs" in (await erasing).out
    left = await traces(db, "acme", [*sessions, "held"])
    assert not left & {"logs.installation", "pages.log", "work.log", "cursors.log"}


@pytest.mark.repeats_effects
async def test_wardrik_is_erased_only_when_it_is_asked_for(wardrik, db, follow, app, tokens, cli):
    tokens.add("default").append("s"), wardrik.append("a")
    follower = await follow(app)
    await db.effects(4)
    await follower.stop()
    assert (await cli("erase", "--installation", "default")).status == 0
    await db.execute("DELETE FROM followd.sources WHERE name = 'wamp'")
    assert "add --source wardrik" in (await cli("erase", "--installation", "default")).err
    assert await db.rows("SELECT DISTINCT source FROM followd.events") == [("wardrik",)]
    assert "no WAMP history" in (await cli("rename-installation", "default", "acme")).err
    assert (await cli("erase", "--installation", "default", "--source", "wardrik")).status == 0
    assert await db.rows("TABLE followd.events") == []
    assert (await cli("erase")).status == 2


@pytest.mark.repeats_effects
async def test_wardrik_is_meant_when_it_is_the_only_source(wardrik, db, follow, app, cli):
    wardrik.append("a")
    await follow(app, WAMP_API=None, WAMP_TOKEN_DIR=None)
    await db.effects(3)
    erased = await cli("erase", "--installation", "default", "--yes")
    assert "wardrik installation default" in erased.out
    assert await db.rows("TABLE followd.events") == []


@pytest.mark.parametrize("same_token", [True, False])
@pytest.mark.parametrize("first", ["rename", "list"])
@pytest.mark.many_cases
async def test_moving_from_one_token_to_many(
    cloud, db, follow, app, tokens, cli, seen, logs, status, first, same_token
):
    acme = cloud.installation("acme")
    acme.append("old"), acme.append("quiet")
    single = await follow(app, WAMP_TOKEN=acme.token, WAMP_TOKEN_DIR=None)
    await db.effects(2), await db.until(SAVED, "default")
    pages = await db.rows("SELECT log, upto, stored_at FROM followd.pages")
    tokens.add("acme", None if same_token else acme.mint_token())
    tokens.add("beta").append("b")
    if first == "list":
        await follow(app)
        refusal = await logs.seen("installation_unproven", installation="acme")
        assert "followd rename-installation default acme" in refusal["error"]
    renamed = await cli("rename-installation", "default", "acme")
    assert "default is now acme, with its 2 logs" in renamed.out
    assert "still lists default" in renamed.out
    acme.append("old"), acme.append("new")
    await logs.seen("installation_unproven", installation="default")
    assert "nothing was renamed" in (await cli("rename-installation", "default", "acme")).err
    if first == "rename":
        await follow(app)
    assert await db.effects(5) == {"old": [1, 2], "quiet": [1], "new": [1], "b": [1]}
    assert seen == {"old": "acme", "new": "acme", "quiet": "default", "b": "beta"}
    assert set(await db.rows("SELECT log, upto, stored_at FROM followd.pages")) > set(pages)
    assert {name for _, name in await db.rows(NAMES)} == {"acme", "beta"}
    await single.stop()
    assert "no longer listed" not in await status("Caught up", "2 installations")


async def test_a_rename_keeps_the_watermark_and_fetches_nothing(db, follow, app, tokens, cli):
    acme = tokens.add("acme")
    acme.fill(3, 2)
    follower = await follow(app)
    await db.effects(6), await db.until(SAVED, "acme")
    await follower.stop()
    kept = "SELECT watermark, swept_at, origin FROM followd.installations"
    before = await db.rows(kept)
    assert (
        "once its token is listed as corp" in (await cli("rename-installation", "acme", "corp")).out
    )
    assert await db.rows(kept) == before
    assert await traces(db, "acme", []) <= {"leases.installation"}  # The next replica drops it.
    assert not await db.value("SELECT bool_or(pending) FROM followd.logs")


async def test_a_new_name_that_has_gained_logs_is_merged(db, follow, app, tokens, cli, logs):
    acme = tokens.add("acme")
    acme.append("old")
    await follow(app)
    await db.effects(1), await db.until(SAVED, "acme")
    tokens.remove("acme")
    await db.until(UNLISTED, "acme")
    await acme.until(lambda: not acme.stats.open_streams)
    # A name that has a watermark already hears only of what moves.
    await db.execute(
        "INSERT INTO followd.installations (source, name, origin, watermark, swept_at)"
        " SELECT source, 'corp', origin, watermark, now() FROM followd.installations;"
        "INSERT INTO followd.logs (log_id, source, address, installation, head)"
        " VALUES ('new', 'wamp', 'new', 'corp', 1)"
    )
    acme.append("new")
    tokens.add("corp", acme.mint_token())
    acme.append("old")
    await logs.seen("installation_unproven", installation="corp")
    assert (await cli("rename-installation", "acme", "corp")).status == 0
    assert await db.effects(3) == {"old": [1, 2], "new": [1]}
    assert await db.rows(NAMES) == [("new", "corp"), ("old", "corp")]


@pytest.mark.long
async def test_no_command_joins_two_installations(cloud, db, follow, app, tokens, cli, seen, logs):
    acme, beta = tokens.add("acme"), tokens.add("beta")
    tokens.add("empty"), acme.append("a"), beta.append("b")
    await follow(app)
    await db.effects(2)
    await db.until("SELECT count(*) = 3 FROM followd.proofs")
    tokens.add("beta", acme.mint_token()), beta.faults.cut_streams()
    await logs.seen("installation_unproven", installation="beta")
    for words, complaint in (
        (("rename-installation", "acme", "beta"), "beta stands for an installation of its own"),
        (("rename-installation", "acme", "empty"), "empty stands for an installation of its own"),
        (("rename-installation", "acne", "corp"), "did you mean 'acme'?"),
        (("rename-installation", "acme", ""), "cannot be an installation's name"),
        (("accept-installation", "beta"), "is one of the installation acme"),
        (("accept-installation", "betta"), "did you mean 'beta'?"),
        (("accept-installation", "acme"), "acme already stands for"),
    ):
        result = await cli(*words)
        assert (result.status, complaint in result.err) == (1, True), result.err
    assert await db.rows(NAMES) == [("a", "acme"), ("b", "beta")]

    reinstalled = cloud.installation("reinstalled")
    reinstalled.append("r"), tokens.add("beta", reinstalled.token)
    assert "installation beta: accepted" in (await cli("accept-installation", "beta")).out
    await db.effects(3)
    assert seen == {"a": "acme", "b": "beta", "r": "beta"}
