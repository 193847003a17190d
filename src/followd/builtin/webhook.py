"""Posts each Event as a CloudEvent, signed as Standard Webhooks."""

import base64
import hmac
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from urllib.parse import quote

import aiohttp
import msgspec
from pydantic import SecretStr
from yarl import URL

from followd.backoff import retry_after
from followd.errors import RetryAfter
from followd.event import Event
from followd.handler import BUILTIN_PREFIX, Handler
from followd.settings import signing_key


class WebhookFailed(Exception):
    """Its message never has the URL, which is often a secret itself."""


class WebhookDeferred(RetryAfter):
    def __init__(self, status: int, seconds: float) -> None:
        super().__init__(seconds)
        self.args = (f"the receiver said {status}, and asked to wait {seconds:.0f} s",)


@asynccontextmanager
async def webhook_listener(
    url: SecretStr, secret: SecretStr, types: Sequence[str]
) -> AsyncIterator[Handler]:
    key = signing_key(secret)
    async with aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar()) as session:

        async def post(event: Event) -> None:
            body = msgspec.json.encode(cloud_event(event))
            try:
                async with session.post(
                    _as_written(url.get_secret_value()),
                    data=body,
                    headers=_headers(event, body, key),
                    allow_redirects=False,
                ) as response:
                    status, wait = response.status, retry_after(response.headers.get("Retry-After"))
            except (aiohttp.ClientError, ValueError) as error:  # Both may quote the URL.
                raise WebhookFailed(
                    f"the receiver gave no reply ({type(error).__name__})"
                ) from None
            if 200 <= status < 300:
                return
            if wait:
                raise WebhookDeferred(status, wait)
            raise WebhookFailed(f"the receiver said {status}")

        name = f"{BUILTIN_PREFIX}webhook"
        yield Handler(name, "listener", post, types=types, start="now", concurrency=16)


def cloud_event(event: Event) -> dict[str, object]:
    extensions = {"runid": event.run_id, "outcome": event.outcome}
    return {
        "specversion": "1.0",
        "id": event.id,
        "source": f"/{event.source}/{quote(event.log_id, safe='/')}",
        "type": event.type,
        "subject": event.log_id,
        "time": event.time,
        # The extension is a string that sorts as the numbers do.
        "sequence": f"{event.sequence:012d}",
        **{name: value for name, value in extensions.items() if value},
        "datacontenttype": "application/json",
        "data": event.data,
    }


def _as_written(url: str) -> URL:
    """aiohttp would turn a query's %2F into a slash, and so spoil a URL that is signed."""
    return URL(url, encoded=url.isascii() and " " not in url)


def _headers(event: Event, body: bytes, key: bytes) -> dict[str, str]:
    # The signed text is joined by dots, so the id must have none.
    message_id = quote(event.id, safe="").replace(".", "%2E")
    timestamp = str(int(time.time()))
    digest = hmac.digest(key, f"{message_id}.{timestamp}.".encode() + body, "sha256")
    return {
        "Content-Type": "application/cloudevents+json",
        "webhook-id": message_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": f"v1,{base64.b64encode(digest).decode()}",
    }
