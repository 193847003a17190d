"""The built-in webhook, received by the official Standard Webhooks and CloudEvents packages."""

import asyncio
import base64
import time
from collections import defaultdict
from datetime import UTC, datetime, timedelta

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from cloudevents.core.bindings.http import HTTPMessage, from_http_event
from standardwebhooks import Webhook, WebhookVerificationError

from followd import App
from followd.testing.simulation.server import Watchers
from tests.support.database import PATIENCE, upto
from tests.support.relay import HANG_UP, Relay

KEY = base64.b64encode(b"a key of twenty-four byt").decode()
SECRET = f"whsec_{KEY}"
PATH = "/hooks/private-path?sig=private%2Fquery"


class Receiver:
    """Keeps each request whose signature holds. `reply` may be replaced."""

    def __init__(self):
        self.events, self.requests, self.times = [], [], []
        self.server = RawTestServer(self._receive)
        self._watchers = Watchers()

    @property
    def settings(self):
        url = f"http://127.0.0.1:{self.server.port}{PATH}"
        return {"FOLLOWD_WEBHOOK_URL": url, "FOLLOWD_WEBHOOK_SECRET": SECRET}

    async def reply(self, event):
        return web.Response(status=204)

    async def _receive(self, request):
        body, headers = await request.read(), dict(request.headers)
        Webhook(SECRET).verify(body, headers)
        self.events.append(event := from_http_event(HTTPMessage(headers, body)))
        self.requests.append((request.raw_path, headers, body))
        self.times.append(time.monotonic())
        self._watchers.check()
        return await self.reply(event)

    async def heard(self, count):
        """Each log's sequences in order of arrival, once there are `count` in all."""
        await asyncio.wait_for(self._watchers.until(lambda: len(self.events) >= count), PATIENCE)
        by_log = defaultdict(list)
        for event in self.events:
            by_log[event.get_subject()].append(int(event.get_extension("sequence")))
        return by_log

    def refuse(self, times, status, **headers):
        async def reply(_):
            refused = len(self.events) <= times
            return web.Response(status=status, headers=headers) if refused else web.Response()

        self.reply = reply


@pytest.fixture
async def receiver():
    receiver = Receiver()
    async with receiver.server:
        yield receiver


async def test_an_event_is_a_signed_cloud_event(cloud, follow, receiver):
    await follow(App(), **receiver.settings)
    sent = cloud.append("s 1", "wamp.run.failed", {"why": "é\0"}, run_id="r")
    await receiver.heard(1)
    (event,), ((path, headers, body),) = receiver.events, receiver.requests
    assert event.get_attributes() == {
        "specversion": "1.0",
        "id": sent["id"],
        "source": "/wamp/s%201",
        "type": "wamp.run.failed",
        "subject": "s 1",
        "time": datetime.fromisoformat(sent["createdAt"]),
        "sequence": "000000000001",
        "installation": "default",
        "runid": "r",
        "outcome": "failed",
        "datacontenttype": "application/json",
    }
    assert event.get_data() == {"why": "é\ufffd"}
    assert (path, headers["webhook-id"]) == (PATH, sent["id"])
    with pytest.raises(WebhookVerificationError):
        Webhook(SECRET).verify(body.replace(b"why", b"how"), headers)


async def test_both_sources_are_posted_each_log_in_order(cloud, wardrik, follow, receiver):
    async def unevenly(_):
        await asyncio.sleep(len(receiver.events) % 3 / 500)
        return web.Response()

    receiver.reply = unevenly
    await follow(App(), **receiver.settings)
    for _ in range(15):
        cloud.append("a"), cloud.append("b"), wardrik.append("x")
    expected = {"a": upto(15), "b": upto(15), "agents/x": upto(16), "audit": [1]}
    assert await receiver.heard(47) == expected
    assert "/wardrik/agents/x" in {event.get_source() for event in receiver.events}


@pytest.mark.parametrize("status", [307, 410, 503])
@pytest.mark.many_cases
async def test_any_other_status_is_retried_in_place(cloud, db, follow, receiver, status):
    receiver.refuse(2, status, Location="/elsewhere")
    await follow(App(), **receiver.settings)
    first, second = cloud.append("s"), cloud.append("s")
    assert await receiver.heard(4) == {"s": [1, 1, 1, 2]}
    assert [(path, headers["webhook-id"]) for path, headers, _ in receiver.requests] == [
        (PATH, sent["id"]) for sent in (first, first, first, second)
    ]


async def test_retry_after_sets_the_wait(cloud, db, follow, receiver):
    receiver.refuse(1, 429, **{"Retry-After": "1"})
    await follow(App(), **receiver.settings)
    cloud.append("s")
    assert "said 429, and asked to wait 1 s" in (await db.failure("s"))[1]
    await receiver.heard(2)
    assert receiver.times[1] - receiver.times[0] >= 1


async def test_only_the_named_types_and_no_history_are_posted(cloud, db, follow, receiver):
    cloud.append("s", "wamp.run.failed", time=datetime.now(UTC) - timedelta(hours=1))
    await follow(App(), **receiver.settings, FOLLOWD_WEBHOOK_TYPES="*.failed, wamp.interaction.*")
    for type in ("wamp.run.started", "wamp.interaction.opened", "wamp.other", "wamp.run.failed"):
        cloud.append("s", type)
    assert await receiver.heard(2) == {"s": [3, 5]}


async def test_what_happened_during_downtime_is_posted(cloud, db, follow, receiver):
    await (await follow(App(), **receiver.settings)).stop()
    await db.execute("UPDATE followd.handlers SET start_at = start_at - interval '1 day'")
    cloud.append("s", time=datetime.now(UTC) - timedelta(hours=1))
    await follow(App(), **receiver.settings)
    assert await receiver.heard(1) == {"s": [1]}


async def test_a_receiver_that_hangs_delays_nothing_else(cloud, db, follow, app, receiver):
    released = asyncio.Event()

    async def hang(event):
        if event.get_subject() != "prompt":
            await released.wait()
        return web.Response()

    receiver.reply = hang
    await follow(app, **receiver.settings)
    cloud.append("stuck")
    await receiver.heard(1)
    cloud.append("stuck"), cloud.append("prompt"), cloud.append("prompt")
    assert await receiver.heard(3) == {"stuck": [1], "prompt": [1, 2]}
    for number in range(30):  # More logs than the webhook has calls at once.
        cloud.append(f"stuck-{number}")
    await receiver.heard(18)
    cloud.append("stuck", "wamp.run.completed", run_id="r")
    assert (await db.effects(35))["stuck"] == upto(3)
    await db.until("SELECT count(*) FROM followd.runs")
    assert await db.value("SELECT coalesce(max(attempts), 0) FROM followd.cursors") == 0
    released.set()
    assert (await receiver.heard(35))["stuck"] == upto(3)


@pytest.mark.long
async def test_a_dead_receiver_delays_nothing_and_is_named_nowhere(
    cloud, db, launch, cli, receiver
):
    settings, port = receiver.settings, receiver.server.port
    await receiver.server.close()
    replica = await launch(**settings, FOLLOWD_LOG_LEVEL="debug")
    url = await replica.url()
    cloud.append("s")
    await db.failure("s", attempts=2)
    cloud.append("s", "wamp.run.completed", run_id="r")
    await db.until("SELECT count(*) FROM followd.runs")
    async with aiohttp.request("GET", f"{url}/metrics") as response:
        metrics = await response.text()
    status = await cli("status", "--json")
    assert "the receiver gave no reply" in status.out
    for shown in (metrics, status.out, "".join(replica.output)):
        assert "followd.webhook" in shown
        assert not [secret for secret in ("private", KEY, f"127.0.0.1:{port}") if secret in shown]


@pytest.mark.parametrize(
    ("location", "shown"),
    [
        ("https://127.0.0.1/hooks/private-path/?sig=private", "https://HOST/PATH/"),
        ("https://me:private@new.test/private-too", "https://new.test/…"),
    ],
)
async def test_a_redirect_is_shown_without_secrets(cloud, db, follow, receiver, location, shown):
    receiver.refuse(10**6, 308, Location=location)
    await follow(App(), **receiver.settings)
    cloud.append("s")
    error = (await db.failure("s"))[1]
    assert (f"a redirect to {shown}," in error, "private" in error) == (True, False)


async def test_a_closed_connection_or_a_long_header_is_no_failure(
    cloud, db, follow, receiver, logs
):
    async with Relay(receiver.server.port) as balancer:
        balancer.answer_first(HANG_UP)
        balancer.extra = b"Set-Cookie: a=%b\r\n" % (b"x" * 16_000)
        await follow(App(), **receiver.settings | {"FOLLOWD_WEBHOOK_URL": balancer.url})
        cloud.append("s"), cloud.append("s")
        assert await receiver.heard(2) == {"s": [1, 2]}
    assert logs.named("handler_failed") == []
