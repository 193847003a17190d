"""The console is closed to all but the holder of its token, on its own pages."""

import asyncio
import json
import re
import signal
import time

import aiohttp
import pytest

from followd.console import access, actions, pages
from tests.console.conftest import TOKEN, Visitor

ROUTES = [(each.method, each.path) for each in (*pages.routes, *actions.routes)]
ACTIONS = [path for method, path in ROUTES if method == "POST"]
STATE = "SELECT state FROM followd.handlers WHERE name = 'effects'"


async def cookie_of(console):
    reply = await console.get("/", {}, token=TOKEN)
    return {"Cookie": reply.headers["Set-Cookie"].split(";")[0]}


async def test_every_route_needs_the_token(console):
    cookie = (await cookie_of(console))["Cookie"]
    name, _, ticket = cookie.partition("=")
    for headers in (
        {},
        {"Authorization": "Bearer "},
        {"Authorization": f"Bearer {TOKEN[:-1]}é"},
        {"Cookie": f"{name}=9{ticket}"},
        {"Cookie": f"{name}={TOKEN}"},
    ):
        for method, path in ROUTES:
            reply = await console.request(method, path, headers | {"Origin": console.url})
            assert (reply.status, "Sign in" in reply.text) == (401, True), (path, headers)
    assert (await console.get("/", {}, token="")).status == 401
    assert (await console.get("/healthz", {})).html == "ok\n"


async def test_a_link_signs_in_and_drops_its_token(console, open_console, monkeypatch):
    reply = await console.get("/sessions", {}, state="idle", token=TOKEN)
    assert (reply.status, reply.headers["Location"]) == (303, "/sessions?state=idle")
    assert "HttpOnly" in reply.headers["Set-Cookie"]
    assert TOKEN not in reply.headers["Set-Cookie"]
    cookie = await cookie_of(console)
    assert (await console.get("/sessions", cookie)).status == 200

    changed = await open_console(token="another-token-altogether")
    assert (await changed.get("/", cookie | {"Host": console.url[7:]})).status == 401
    later = time.time() + 8 * 86400
    monkeypatch.setattr(access.time, "time", lambda: later)
    assert (await console.get("/sessions", cookie)).status == 401


async def test_signing_in_leads_only_to_the_console(console):
    for back in ("//other.test", "/\\other.test", "https://other.test", "/\t/other.test", "/?\n"):
        reply = await console.post("/sign-in", {}, token=f"{TOKEN}\r\n", back=back)
        assert (reply.status, reply.headers["Location"]) == (303, "/")


async def test_another_site_can_trigger_nothing(console, cloud, follow, app, db):
    await follow(app)
    cookie = await cookie_of(console)
    for origin in (
        {},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "https://other.test"},
        {"Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "cross-site", "Origin": console.url},
    ):
        for path in ACTIONS:
            assert (await console.post(path, cookie | origin, handler="effects")).status == 403
    assert (await console.get("/pause", cookie, handler="effects")).status == 405
    assert await db.value(STATE) == "active"
    own = cookie | {"Origin": console.url}
    assert (await console.post("/pause", own, handler="effects")).status == 303
    assert await db.value(STATE) == "paused"


async def test_on_loopback_it_answers_to_no_other_name(console):
    statuses = {"localhost:80": 200, "[::1]:8": 200, "other.test": 421, "127.0.0.1.other.test": 421}
    for host, status in (statuses | {"[": 421}).items():
        headers = {"Host": host, "Authorization": f"Bearer {TOKEN}"}
        assert (await console.get("/", headers)).status == status, host


async def test_every_answer_has_the_strict_policy(console):
    for reply in [
        await console.get("/", {}),
        *[await console.get(path) for path in ("/", "/none", "/session", "/static/live.js")],
    ]:
        policy = reply.headers["Content-Security-Policy"]
        assert set(re.findall(r" ([^\s;]+)(?:;|$)", policy)) == {"'none'", "'self'"}
        assert {"default-src 'none'", "frame-ancestors 'none'"} <= set(policy.split("; "))
        assert "unsafe" not in policy
        assert "Access-Control-Allow-Origin" not in reply.headers
    assert (await console.get("/")).headers["Cache-Control"] == "no-store"


async def test_read_only_is_enforced_on_the_server(open_console, cloud, follow, app, db, postpone):
    cloud.append("s", data={"key": "k"})
    await postpone(await follow(app), "s")
    console = await open_console(read_only=True)
    before = await db.rows("SELECT c.*, h.state FROM followd.cursors c, followd.handlers h")
    for path in ACTIONS:
        reply = await console.post(path, handler="effects", log="s", sequence=1)
        assert (reply.status, "read-only" in reply.text) == (403, True)
    assert await db.rows("SELECT c.*, h.state FROM followd.cursors c, followd.handlers h") == before
    shown = await console.get("/handlers")
    assert "KeyError" in shown.text
    assert not re.search("Retry|Skip…|Pause", shown.text)


@pytest.mark.long
async def test_the_command_prints_a_link_and_logs_no_token(start_process, env, tmp_path):
    settings = env | {"FOLLOWD_LOG_LEVEL": "debug"}
    process = await start_process(["console", "--listen", "127.0.0.1:0"], settings, tmp_path)
    try:
        line = (await process.stdout.readline()).decode()
        url, port, token = re.search(r"(http://127.0.0.1:(\d+))/\?token=(\S{32})$", line).groups()
        async with aiohttp.ClientSession() as session:
            console, bearer = Visitor(url, session), {"Authorization": f"Bearer {token}"}
            assert (await console.get("/", {}, token=token)).status == 303
            assert (await console.get("/", {}, token=f"{token}x")).status == 401
            assert (await console.post("/pause", bearer, handler=token)).status == 409
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(f"GET /?token={token} \x01 HTTP/1.1\r\n\r\n".encode())
        assert b" 400 " in await reader.readline()
        writer.close()
    finally:
        process.send_signal(signal.SIGTERM)
        _, errors = await process.communicate()
    assert (process.returncode, token in errors.decode()) == (0, False)
    entries = [json.loads(line)["event"] for line in errors.splitlines()]
    assert entries == ["console_started", "console_token_refused", "console_action"]


@pytest.mark.parametrize(
    ("listen", "settings", "complaint"),
    [
        ("9465", {}, "--listen must be host:port"),
        ("127.0.0.1:9464", {"FOLLOWD_LISTEN": None}, "the one for metrics"),
        (":0", {"FOLLOWD_CONSOLE_TOKEN": "short"}, "needs 16 characters"),
    ],
)
@pytest.mark.many_cases
async def test_the_command_refuses_an_unsafe_start(cli, listen, settings, complaint):
    result = await cli("console", "--listen", listen, **settings)
    assert (result.status, result.out, complaint in result.err) == (1, "", True)
