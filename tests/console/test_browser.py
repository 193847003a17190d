"""The console in Chromium."""

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Site
from playwright.async_api import expect

from tests.console.conftest import TOKEN

pytestmark = pytest.mark.long

MARKUP = "\"'></title></pre><img id=planted src=/planted onerror=alert(1)>"


async def test_from_a_shared_link_to_a_repair(page, console, cloud, follow, app, db, postpone):
    cloud.append("skipped", data={"key": "price"})
    cloud.append("skipped")
    cloud.append("retried", data={"value": "tax"})
    await postpone(await follow(app), "skipped", "retried")
    await follow(app)

    await page.goto(f"{console.url}/handlers")
    await page.get_by_label("Token").fill(TOKEN)
    await page.keyboard.press("Enter")
    group = page.get_by_role("article").filter(has_text="KeyError")
    await expect(group.locator("pre").first).to_have_css("white-space", "pre")
    await group.locator("summary", has_text="Event").click()
    await expect(group).to_contain_text('"key": "price"')
    await group.get_by_role("link", name="Skip…").click()
    await page.get_by_role("button", name="Skip 1 Event").click()
    await expect(page.get_by_role("status")).to_have_text("effects skipped 1 Event, on record.")
    assert await db.effects(1) == {"skipped": [2]}

    app.mended = True
    await page.get_by_role("article").get_by_role("button", name="Retry").click()
    await expect(page.get_by_text("Nothing fails")).to_be_visible()
    assert await db.effects(2) == {"skipped": [2], "retried": [1]}
    await page.get_by_role("button", name="Sign out").click()
    await expect(page.get_by_label("Token")).to_be_visible()


async def test_a_timeline_follows_but_never_slides_from_under_a_reader(
    page, console, cloud, follow, app, db
):
    for number in range(1, 101):
        cloud.append("s", data={"text": f"step {number}"}, run_id="r")
    await follow(app)
    await db.stored(100)
    await page.goto(f"{console.url}/session?log=s&token={TOKEN}")
    assert TOKEN not in page.url
    cloud.append("s", data={"text": "step 101"}, run_id="r")
    await expect(page.locator("#event-101")).to_be_in_viewport()
    await expect(page.locator("#event-1")).to_have_count(0)

    await page.get_by_label("Go to the Event").fill("7")
    await (oldest := page.locator("#event-2 summary")).focus()
    await page.keyboard.press("Enter")
    await expect(page.locator("#event-2 pre")).to_contain_text('"text": "step 2"')
    cloud.append("s", "wamp.run.completed", run_id="r")
    await expect(page.locator(".run header")).to_contain_text("completed")
    await expect(page.locator("#event-102")).to_be_attached()
    await expect(oldest).to_be_focused()
    await expect(page.locator("#event-2 pre")).to_be_in_viewport()
    await expect(page.get_by_label("Go to the Event")).to_have_value("7")


async def test_text_stays_text_and_fits_a_phone(page, console, cloud, follow, app, db, postpone):
    log_id = f"{MARKUP}&log={'x' * 200}"
    cloud.append(log_id, f"wamp.{MARKUP}", {"key": MARKUP, MARKUP: 1}, run_id=MARKUP)
    cloud.open_interaction(log_id, MARKUP, MARKUP, **{MARKUP: MARKUP})
    follower = await follow(app)
    await db.until("SELECT count(*) FROM followd.interactions")
    await postpone(follower, log_id)
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    await page.set_viewport_size({"width": 360, "height": 700})
    await page.goto(f"{console.url}/?token={TOKEN}")

    async def check():
        await expect(page.locator("main")).to_contain_text("<img id=planted")
        assert await page.locator("#planted").count() == 0
        assert await page.evaluate("document.documentElement.scrollWidth") <= 360, page.url

    await check()
    for link in ("See the failure", "Skip…", "Cancel", "1 log", "Sessions", "planted"):
        await page.get_by_role("link", name=link).first.click()
        await page.wait_for_load_state()
        await check()
    await page.locator("#event-1 summary").click()
    await expect(page.locator("#event-1 pre")).to_contain_text("<img id=planted")
    await check()
    assert all(url.startswith(console.url) for url in requested)


async def test_an_open_page_tells_when_it_no_longer_knows(page, open_console, proxy):
    console = await open_console(proxy.url)
    await page.goto(f"{console.url}/?token={TOKEN}")
    await expect(heading := page.locator("h1")).to_have_text("Not running")
    proxy.refuse()
    await expect(heading).to_have_text("Postgres cannot be used")
    await proxy.restore()
    await expect(heading).to_have_text("Not running")
    await console.stop()
    await expect(page.get_by_role("alert")).to_contain_text("The console does not answer")


async def test_a_page_on_another_port_gets_nothing(page, console, cloud, follow, app, db):
    await follow(app)
    await page.goto(f"{console.url}/?token={TOKEN}")

    async def form(_):
        html = f'<form method=post action="{console.url}/pause"><button name=handler value=effects>'
        return web.Response(text=html, content_type="text/html")

    other = web.Application()
    other.router.add_get("/", form)
    async with Site(other) as site:
        await page.goto(str(site.make_url("/")))
        read = "url => fetch(url, {credentials: 'include'}).then(() => 'read', () => 'refused')"
        assert await page.evaluate(read, console.url) == "refused"
        await page.get_by_role("button").click()
    await expect(page.locator("main")).to_contain_text("Only the console's own pages")
    assert not await db.value("SELECT count(*) FROM followd.handlers WHERE state = 'paused'")
