"""A corrected price reaches a provider that, like real ones, takes each key only once."""

from collections import Counter

from aiohttp import web
from aiohttp.test_utils import RawTestServer

from examples import payments


async def test_a_corrected_price_reaches_the_provider(cloud, db, follow, cli, monkeypatch):
    items, requests = {}, Counter()

    async def receive(request):
        requests[key := request.headers["Idempotency-Key"]] += 1
        items.setdefault(key, (await request.json())["cents"])
        return web.Response()

    async with RawTestServer(receive) as provider:
        monkeypatch.setenv("PAYMENTS_URL", str(provider.make_url("/")))
        for log in ("wrong", "right"):
            cloud.append(log, "wamp.run.completed", run_id="r")
        await follow(payments.app)
        await db.until(lambda: len(items) == 2)
        monkeypatch.setitem(payments.CENTS, "completed", 20)
        replay = ("replay", "examples.payments:app", "--log", "wrong")
        follow_up = "followd replay examples.payments:app send-entries"
        assert follow_up in (await cli(*replay, "prices")).out
        assert (await cli(*replay, "send-entries", "--keep-effects")).status == 0
        await db.drained()
    assert sorted(items.values()) == [-25, 20, 25, 25]
    assert sorted(requests.values()) == [1, 1, 1, 2]
