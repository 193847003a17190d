"""The notice stream: watermarks, sweeps, reconnecting and credentials."""

import asyncio
import time
from contextlib import asynccontextmanager, closing, suppress

import aiohttp
import pytest
from yarl import URL

from followd import App
from followd.testing import Limits, WampSimulator
from tests.support.database import record, upto
from tests.support.growing import grow


@pytest.fixture(autouse=True)
def _one_batch(monkeypatch):
    """These sweeps end with their first id; test_sweeps.py has those that do not."""
    monkeypatch.setattr("followd.sources.wamp.reannouncement.MARGIN", 0)


def notice(session, head, id=None, time=b"2026-08-12T09:21:07.000Z"):
    data = b'{"type":"wamp.session.events_appended","timestamp":"%b",' % time
    data += b'"data":{"sessionId":"%b","lastEventSequence":%d}}' % (session.encode(), head)
    return (b"id: %d\n" % id if id else b"") + b"data: %b\n\n" % data


async def watermark(db, expected):
    await db.until("SELECT watermark = $1 FROM followd.installations", str(expected))


async def reconnected(cloud, times):
    await cloud.until(lambda: cloud.stats.by_route["notices"] >= times and cloud.notice_streams)


async def test_the_last_watermark_is_saved_not_the_largest(cloud, db, follow, app):
    await follow(app)
    await reconnected(cloud, 1)
    cloud.faults.send_on_notice_streams(b"id: 2000\n\n")
    await watermark(db, 2000)
    cloud.faults.send_on_notice_streams(b"id: 1000\n\n")
    await watermark(db, 1000)


async def test_the_opening_id_is_never_saved(cloud, db, follow, app):
    await follow(app)
    await reconnected(cloud, 1)
    cloud.append("s", notice=False)
    cloud.faults.send_on_notice_streams(notice("s", 1))
    await db.effects(1)
    assert await db.value("SELECT watermark FROM followd.installations") is None


async def test_a_restart_resumes_from_the_watermark(cloud, db, follow, app):
    cloud.fill(5, 1)
    follower = await follow(app)
    await db.effects(5)
    await follower.stop()
    cloud.append("unannounced", notice=False)
    cloud.append("announced")
    await follow(app)
    assert "unannounced" not in await db.effects(6)


@pytest.mark.parametrize(
    "change", ["origin = 'https://elsewhere'", "swept_at = now() - interval '25 hours'"]
)
@pytest.mark.many_cases
async def test_another_origin_or_a_days_passing_brings_on_a_sweep(cloud, db, follow, app, change):
    cloud.append("s")
    follower = await follow(app)
    await db.effects(1)
    await follower.stop()
    cloud.append("unannounced", notice=False)
    await db.execute(f"UPDATE followd.installations SET {change}")
    await follow(app)
    assert await db.effects(2) == {"s": [1], "unannounced": [1]}


@pytest.mark.parametrize("limits", [Limits.unlimited(keep_alive=0.05)])
async def test_a_running_service_sweeps_when_it_is_time(cloud, db, follow, app):
    cloud.append("s")
    await follow(app, FOLLOWD_SWEEP_INTERVAL="300ms")
    await db.effects(1)
    cloud.append("unannounced", notice=False)
    assert await db.effects(2) == {"s": [1], "unannounced": [1]}


async def test_a_sweep_that_is_cut_is_repeated(cloud, db, follow, app):
    cloud.append("a", notice=False)
    cloud.append("b", notice=False)
    half = b"id: %d\n\n" % (time.time() * 1000) + notice("a", 1)
    stream = {"Content-Type": "text/event-stream"}
    cloud.faults.fail(status=200, headers=stream, body=half, route="notices")
    await follow(app)
    assert await db.effects(2) == {"a": [1], "b": [1]}


@pytest.mark.parametrize(
    "data",
    [b"{not json", b"[]", b'{"data":{"sessionId":"x"}}', b"\xff", b"[" * 5000,
     b'{"data":{"sessionId":"x","lastEventSequence":99999999999999999999}}'],
    ids=lambda data: repr(data[:20]),
)  # fmt: skip
@pytest.mark.many_cases
async def test_a_malformed_notice_is_counted_and_brings_on_a_sweep(cloud, db, follow, app, data):
    cloud.append("s")
    follower = await follow(app)
    await db.effects(1)
    cloud.append("hidden", notice=False)
    cloud.faults.send_on_notice_streams(b"id: %d\ndata: %b\n\n" % (time.time() * 1000, data))
    assert await db.effects(2) == {"s": [1], "hidden": [1]}
    async with aiohttp.request("GET", f"{follower.url}/metrics") as response:
        assert 'followd_malformed_notices_total{source="wamp"} 1.0' in await response.text()


async def test_stale_and_unknown_notices_cost_no_request(cloud, db, follow, app):
    grow(cloud, "s", 3)
    await follow(app)
    await db.effects(3)
    requests = cloud.stats.requests
    unknown = b'data: {"type":"wamp.session.renamed"}\n\n'
    cloud.faults.send_on_notice_streams(
        notice("s", 3, time=b"") + unknown + notice("s", 1, id=77, time=b"")
    )
    await watermark(db, 77)
    cloud.append("other")
    await db.effects(4)
    assert cloud.stats.requests == requests + 1


@pytest.mark.parametrize("fault", ["cut", "mid-message", "shutdown", "silence"])
@pytest.mark.parametrize("limits", [Limits.unlimited(notice_interval=0.01, keep_alive=0.1)])
@pytest.mark.many_cases
async def test_nothing_is_missed_across_a_reconnect(cloud, db, follow, app, fault):
    cloud.append("s")
    await follow(app, FOLLOWD_SILENCE_TIMEOUT="1s")
    await db.effects(1)
    {
        "cut": cloud.faults.cut_streams,
        "mid-message": lambda: cloud.faults.cut_streams(mid_message=True),
        "shutdown": lambda: cloud.faults.shut_down_streams(20),
        "silence": cloud.faults.silence_streams,
    }[fault]()
    cloud.append("s")
    assert await db.effects(2) == {"s": upto(2)}


async def test_the_final_retry_and_retry_after_are_waited_for(cloud, follow, app):
    await follow(app, FOLLOWD_RECONNECT_SPREAD="1h")
    await reconnected(cloud, 1)
    cloud.faults.fail(status=503, headers={"Retry-After": "2"}, route="notices")
    began = time.monotonic()
    cloud.faults.shut_down_streams(500)
    await reconnected(cloud, 3)
    assert time.monotonic() - began >= 2.49


async def test_a_stream_has_no_total_timeout(cloud, follow, app, monkeypatch):
    timeouts = []
    request = aiohttp.ClientSession.request

    def spy(session, method, url, **options):
        timeouts.append(options["timeout"])
        return request(session, method, url, **options)

    monkeypatch.setattr(aiohttp.ClientSession, "request", spy)
    await follow(app)
    await reconnected(cloud, 1)
    assert [(each.total, each.sock_read) for each in timeouts] == [(None, 45)]


@pytest.mark.parametrize("status", [200, 502, 504])
@pytest.mark.many_cases
async def test_a_web_page_from_the_edge_is_retried(cloud, db, follow, app, logs, status):
    cloud.append("s")
    cloud.faults.html(status=status, route="notices")
    cloud.faults.html(2, status=status, route="page")
    await follow(app)
    assert await db.effects(1) == {"s": [1]}
    assert (len(logs.named("source_unavailable")), logs.named("log_set_aside")) == (1, [])


async def test_a_cloud_that_is_down_at_the_start_is_waited_for(db, follow, app, logs):
    async with WampSimulator() as cloud:
        cloud.append("s")
        url = cloud.url
        await cloud.stop()
        await follow(app, WAMP_API=url, WAMP_TOKEN=cloud.token)
        await logs.seen("source_unavailable")
        await cloud.start()
        assert await db.effects(1) == {"s": [1]}


async def test_a_replaced_token_file_is_used_without_a_hot_loop(
    cloud, db, follow, app, logs, tmp_path
):
    file = tmp_path / "token"
    file.write_bytes(b"\xef\xbb\xbf%b\r\n" % cloud.token.encode())
    cloud.append("s")
    await follow(app, WAMP_TOKEN=None, WAMP_TOKEN_FILE=file)
    await db.effects(1)
    cloud.token = "the-next-token"
    cloud.append("s")
    assert "WAMP_TOKEN_FILE" in (await logs.seen("source_unavailable"))["error"]
    file.write_text("the-next-token\n")
    assert await db.effects(2) == {"s": upto(2)}
    assert cloud.stats.unauthorized <= 4


@pytest.mark.long
async def test_a_callable_is_asked_again_also_after_it_fails(cloud, db, follow, logs):
    answers = [RuntimeError("vault said: hunter2-secret"), cloud.token, "second-token"]

    async def token():
        await asyncio.sleep(0)
        answer = answers.pop(0) if len(answers) > 1 else answers[0]
        if isinstance(answer, Exception):
            raise answer
        return answer

    app = App(wamp_token=token)
    app.handler("effects")(record)
    cloud.append("s")
    await follow(app, WAMP_TOKEN=None)
    await db.effects(1)
    cloud.token = "second-token"
    cloud.append("s")
    assert await db.effects(2) == {"s": upto(2)}
    assert "hunter2" not in str(logs)


async def test_a_persons_credential_pauses_the_source(cloud, db, follow, app, logs):
    await follow(app, WAMP_TOKEN=cloud.person_token)
    error = (await logs.seen("source_unavailable"))["error"]
    assert "installation_principal_required" in error
    assert "App installation" in error
    cloud.append("s")
    await db.execute(
        "INSERT INTO followd.logs (log_id, source, address, head) VALUES ('s', 'wamp', 's', 1)"
    )
    await db.execute('UPDATE followd.leases SET nudges = 1; NOTIFY """followd"".control"')
    await cloud.until(lambda: cloud.stats.by_route["notices"] >= 3)
    assert cloud.stats.by_route["page"] == 0


async def test_an_error_that_echoes_the_token_is_masked(cloud, follow, app, logs):
    cloud.faults.fail(status=400, body=f"bad header: Bearer {cloud.token}\x1b[2J", route="notices")
    await follow(app)
    assert (await logs.seen("source_unavailable"))["error"] == (
        r"HTTP 400: bad header: Bearer ***\x1b[2J"
    )


@pytest.mark.parametrize("session", ["a\0b", "a#2", "x" * 3000], ids=["NUL", "successor", "long"])
@pytest.mark.many_cases
async def test_an_id_that_cannot_be_kept_is_named_once(cloud, db, follow, app, logs, session):
    for log in (session, "s"):
        cloud.append(log)
    await follow(app)
    await db.effects(1)
    for log in (session, "s"):
        cloud.append(log)
    assert await db.effects(2) == {"s": upto(2)}
    assert (len(logs.named("log_not_followed")), cloud.stats.by_route["notices"]) == (1, 1)


@asynccontextmanager
async def in_front_of(cloud, intercept):
    """A proxy. `intercept(request_line, writer)` returns whether it has answered by itself."""

    async def pipe(reader, writer):
        with suppress(OSError), closing(writer):
            while data := await reader.read(2**16):
                writer.write(data)

    async def serve(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        if not intercept(head.split(b"\r\n")[0], writer):
            from_cloud, to_cloud = await asyncio.open_connection("127.0.0.1", URL(cloud.url).port)
            to_cloud.write(head.replace(b"\r\n", b"\r\nConnection: close\r\n", 1))
            await asyncio.gather(pipe(reader, to_cloud), pipe(from_cloud, writer))

    server = await asyncio.start_server(serve, "127.0.0.1")
    with closing(server):
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def test_a_sweep_that_keeps_failing_does_not_stop_following(cloud, db, follow, app):
    def refuse_sweeps(line, writer):
        if refusing := b"/sessions/stream?after=0" in line and bool(cloud.stats.requests):
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
            writer.close()
        return refusing

    cloud.append("s")
    async with in_front_of(cloud, refuse_sweeps) as url:
        await follow(app, WAMP_API=url)
        await db.effects(1)
        cloud.faults.send_on_notice_streams(b"data: malformed\n\n")
        await reconnected(cloud, 2)
        cloud.append("s")
        assert await db.effects(2) == {"s": upto(2)}
    assert await db.value("SELECT swept_at FROM followd.installations") is None


async def test_broken_chunk_framing_counts_as_a_cut(cloud, db, follow, app):
    writers = []

    def remember(line, writer):
        writers.append(writer)

    async with in_front_of(cloud, remember) as url:
        await follow(app, WAMP_API=url, FOLLOWD_SILENCE_TIMEOUT="1s")
        cloud.append("s")
        await db.effects(1)
        writers[0].write(b"HTTP/1.1 502 Bad Gateway\r\n\r\n")
        cloud.append("s")
        assert await db.effects(2) == {"s": upto(2)}


@pytest.mark.long
async def test_a_stream_that_ends_at_once_is_not_reopened_in_a_hot_loop(cloud, follow, app):
    stream = {"Content-Type": "text/event-stream"}
    cloud.faults.fail(6, status=200, headers=stream, body="retry: 0\n\n", route="notices")
    began = time.monotonic()
    await follow(app)
    await reconnected(cloud, 7)
    assert time.monotonic() - began > 1.8
