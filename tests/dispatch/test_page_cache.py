"""Handlers get a page that was just stored from memory, and only if Postgres still has it."""

import asyncio

import pytest

from followd import App, event
from followd.event import Notice, record_of
from followd.store import claims, page_cache, registry
from followd.store.logs import Logs, new_page
from followd.store.page_cache import CachedPage, PageCache
from followd.testing import make_event
from tests.support.database import record, upto


async def test_handlers_parse_no_page_again_and_share_no_data(cloud, db, follow, monkeypatch):
    monkeypatch.setattr(page_cache, "_KEPT_FOR", 60)
    app, parsed, decode = App(), [], event._decode_records

    @app.handler("first")
    async def spoil(each, tx):
        each.data["list"].append("spoilt")

    app.handler("effects", after="first")(record)
    await follow(app)
    monkeypatch.setattr(event, "_decode_records", lambda body: parsed.append(body) or decode(body))
    for count in upto(20):
        cloud.append("s", data={"list": []})
        await db.effects(count)
    assert await db.rows("SELECT DISTINCT data::text FROM effects") == [('{"list": []}',)]
    # A heartbeat's claim may come between a page's commit and its being cached.
    assert len(parsed) < 5


@pytest.fixture
async def store_page(store, app):
    """Stores the one Event of a log, and gives what the writer would cache of it."""
    await registry.register(store, list(app.handlers.values()), {})
    logs = Logs(store, "wamp", "default")
    (row,) = await logs.note_heads([Notice("s", 1)])

    async def with_data(data):
        records = [record_of(make_event(log_id="s", sequence=1, data=data))]
        page = new_page(row.key, 0, records, True, None)
        stored = await logs.store([page], ["s"])
        return {stored.at: {(row.key, 1): CachedPage(records, len(page.body))}}

    return with_data


async def claimed(store, app, cached):
    pages = await claims.claim(store, "none", app.handlers["effects"], claims.Scope(10), cached)
    pages = await claims.read_large(store, pages)
    return [(each.data, bool(page.cached)) for page in pages for each in page.events()]


async def test_an_erased_page_is_not_served(store, app, client, store_page):
    cached = await store_page("secret")
    assert await claimed(store, app, cached) == [("secret", True)]
    await client.erase("s")
    assert await claimed(store, app, cached) == []


async def test_a_lost_page_is_not_taken_for_the_one_in_its_place(store, db, app, store_page):
    cached = await store_page("lost")
    await db.execute("TRUNCATE followd.pages, followd.work; UPDATE followd.logs SET stored = 0")
    await store_page("stored anew")
    assert await claimed(store, app, cached) == [("stored anew", False)]


async def test_a_handlers_own_codec_for_times_only_misses_the_cache(store, app, store_page):
    cached = await store_page("kept")
    async with store.transaction() as tx:
        await tx.connection.set_type_codec(
            "timestamptz", schema="pg_catalog", encoder=str, decoder=str
        )
        assert await claimed(tx, app, cached) == [("kept", False)]


@pytest.mark.parametrize(("readers", "kept"), [(1, 20), (2, 32)])
async def test_it_keeps_only_the_latest_writes_and_not_for_long(monkeypatch, readers, kept):
    monkeypatch.setattr(page_cache, "_KEPT_FOR", 0)
    cache = PageCache()
    for number in range(100):
        cache.add(number, {(1, number): CachedPage([], 2**20)}, readers)
    assert list(cache.writes) == list(range(100 - kept, 100))
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    assert cache.writes == {}
