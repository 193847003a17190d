"""The user's log entries, other libraries' and followd's own, side by side."""

import asyncio
import json
import logging

import pytest

from followd.observe.logs import log

APP = """
import logging, logging.config, os
logging.config.dictConfig({"version": 1})  # By default this disables the existing loggers.

import httpx, structlog
from followd import App
from tests.support.database import record

logging.getLogger().addHandler(logging.FileHandler("own.log"))
log = logging.getLogger("billing")
app = App()

def charge(card):
    raise ValueError("declined for " + os.environ["WAMP_TOKEN"])

@app.handler("effects")
async def handle(event, tx):
    async with httpx.AsyncClient(trust_env=False) as client:
        await client.get(os.environ["WAMP_API"] + "/nothing?key=in-a-url")
    logging.getLogger("httpx").warning("a library warns")
    log.info("charging %s", "acme")
    try:
        charge(event.data["card"])
    except ValueError:
        log.exception("from %s", "logging", extra={"order": 7, "event": "e1"})
        structlog.get_logger().exception("from structlog", order=8)
    await record(event, tx)
"""


@pytest.mark.parametrize("style", ["json", "console"])
@pytest.mark.many_cases
async def test_the_users_entries_are_whole_and_libraries_stay_quiet(
    cloud, db, launch, tmp_path, style
):
    (tmp_path / "shop.py").write_text(APP)
    cloud.append("s", data={"card": "4111-payload"})
    replica = await launch("shop:app", FOLLOWD_LOG_FORMAT=style, FOLLOWD_LOG_LEVEL="debug")
    await db.effects(1)
    assert await replica.stop() == 0
    output, own = "".join(replica.output), (tmp_path / "own.log").read_text()
    for expected in ("charging acme", "from logging", "from structlog", "a library warns"):
        assert expected in output
    assert output.count("ValueError: declined for ***") == output.count("in charge") == 2
    for secret in ("in-a-url", cloud.token, "4111-payload"):  # No frame's variables either.
        assert secret not in output
    assert "in-a-url" not in own
    assert "started sources=['wamp']" in own
    if style == "json":
        assert len([json.loads(line) for line in replica.output]) == len(replica.logs)
        assert replica.logs.named("from logging", order=7, extra_event="e1", logger="billing")
        assert replica.logs.named("from structlog", order=8, level="error")
    else:
        assert "order=7" in output
        assert "order=8" in output


async def test_followds_entries_reach_logging_under_app_run(cloud, db, follow, app, caplog):
    @app.handler("failing")
    async def fail(event, tx):
        raise ValueError(event.data)

    cloud.append("s", data={"card": "4111-payload"})
    follower = await follow(app)
    await db.failure("s", attempts=2)
    await follower.stop()
    failed = next(r for r in caplog.records if r.getMessage().startswith("handler_failed "))
    assert (failed.name, failed.followd["handler"], failed.exc_info) == ("followd", "failing", None)
    assert "4111-payload" not in repr([vars(record) for record in caplog.records])


async def test_entries_from_several_threads_stay_apart(caplog):
    def emit(thread):
        for number in range(200):
            log.warning("entry", name=thread, number=number, text="100%s")

    with caplog.at_level(logging.WARNING, "followd"):
        await asyncio.gather(*(asyncio.to_thread(emit, thread) for thread in range(3)))
    assert sorted(caplog.messages) == sorted(
        f"entry name={thread} number={number} text='100%s'"
        for thread in range(3)
        for number in range(200)
    )
