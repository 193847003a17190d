import html
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from ctypes.util import find_library
from dataclasses import dataclass

import aiohttp
import pytest
from playwright.async_api import async_playwright, expect
from playwright.sync_api import sync_playwright

from followd import App, Settings
from followd.console.server import serving
from tests.support.database import PATIENCE, record
from tests.support.postgres_proxy import free_port
from tests.support.programs import program

TOKEN = "a-token-for-the-console"
HURRY = "{ const wait = setTimeout; window.setTimeout = (call, ms) => wait(call, ms / 10) }"


@dataclass
class Reply:
    status: int
    headers: dict
    html: str

    @property
    def text(self):
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", self.html)).split())

    def ids(self, prefix):
        return [html.unescape(each) for each in re.findall(f'id="{prefix}-([^"]*)"', self.html)]

    def links(self, label):
        found = re.findall(f'<a [^>]*href="([^"]*)"[^>]*>{label}</a>', self.html)
        return [*map(html.unescape, found)]

    @property
    def form(self):
        fields = re.findall('type="hidden" name="([^"]*)" value="([^"]*)"', self.html)
        return {name: html.unescape(value) for name, value in fields}


class Visitor:
    """Sends the bearer token unless it is given other headers. It keeps no cookies."""

    def __init__(self, url, session):
        self.url, self._session = url, session

    async def request(self, method, path, headers=None, **options):
        headers = {"Authorization": f"Bearer {TOKEN}"} if headers is None else headers
        async with self._session.request(
            method, self.url + path, headers=headers, allow_redirects=False, **options
        ) as response:
            return Reply(response.status, response.headers, await response.text())

    async def get(self, path, headers=None, **query):
        return await self.request("GET", path, headers, params=query)

    async def post(self, path, headers=None, **form):
        return await self.request("POST", path, headers, data=form)

    async def says(self, path, phrase):
        reply = await self.get(path)
        return phrase in reply.text and reply


@pytest.fixture
async def open_console(dsn, follow):
    """It asks for `follow` so as to stop first, and be checked for leaked tasks."""
    async with AsyncExitStack() as stack:

        async def start(url=dsn, read_only=False, token=TOKEN):
            settings = Settings(database_url=url, console_token=token)
            running = await stack.enter_async_context(AsyncExitStack())
            server = serving(settings, "127.0.0.1:0", read_only=read_only)
            link = await running.enter_async_context(server)
            session = aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar())
            visitor = Visitor(link.rstrip("/"), await stack.enter_async_context(session))
            visitor.stop = running.aclose
            return visitor

        yield start


@pytest.fixture
async def console(open_console):
    return await open_console()


@pytest.fixture
def app():
    """Its handler fails on an Event whose `data` has `key` or `value`, until `app.mended`."""
    app = App()
    app.mended = False

    @app.handler("effects")
    async def effects(event, tx):
        if "key" in event.data and not app.mended:
            raise KeyError(event.data["key"])
        if "value" in event.data and not app.mended:
            raise ValueError(event.data["value"])
        await record(event, tx)

    return app


@pytest.fixture
def postpone(db):
    """Once these logs fail, put their next try off, so that only a retry brings it."""

    async def put_off(follower, *log_ids):
        for log_id in log_ids:
            await db.failure(log_id)
        await follower.stop()
        await db.execute("UPDATE followd.cursors SET retry_at = now() + '1h' WHERE attempts > 0")

    return put_off


@pytest.fixture(scope="session")
def chromium():
    """The address of one browser. It has a thread, since each test has its own event loop."""
    # Playwright's own Node needs a library that a minimal system lacks.
    if sys.platform == "linux" and not find_library("atomic"):
        os.environ["PLAYWRIGHT_NODEJS_PATH"] = program("node")
    port = free_port()
    options = {"executable_path": program("chromium"), "args": [f"--remote-debugging-port={port}"]}
    with ThreadPoolExecutor(1) as thread:
        playwright = thread.submit(sync_playwright().start).result()
        try:
            thread.submit(playwright.chromium.launch, **options).result()
            yield f"http://127.0.0.1:{port}"
        finally:
            thread.submit(playwright.stop).result()


@pytest.fixture
async def page(chromium):
    """A page with cookies of its own. A script's error or a breach of the policy fails the test."""
    expect.set_options(timeout=PATIENCE * 1000)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.connect_over_cdp(chromium)
        page, faults = await browser.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
        await page.add_init_script(HURRY)
        yield page
        await page.close()
    assert faults == []
