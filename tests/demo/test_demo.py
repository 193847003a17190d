"""`followd demo`, and that its check can fail."""

import asyncio
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import aiohttp
import psutil
import pytest

from examples import billing
from followd import FollowdError
from followd.demo import handlers
from followd.demo.check import discrepancies
from followd.demo.story import tell
from followd.demo.traffic import Traffic
from tests.support import processes
from tests.support.database import PATIENCE


@pytest.mark.long
async def test_the_demo_passes_whatever_the_users_settings(tmp_path):
    (tmp_path / ".env").write_text("FOLLOWD_RETENTION=nonsense\n")
    wrong = dict.fromkeys(["DATABASE_URL", "WAMP_TOKEN_FILE", "followd_lease", "PGSSLMODE"], "?")
    result = await processes.command(["demo"], wrong, tmp_path)
    assert (result.status, result.err) == (0, "")
    before, after = result.out.split("SIGKILL")
    handled = [int(n.replace(",", "")) for n in re.findall(r"handled +([\d,]+)", before)]
    total = re.search(r"OK: ([\d,]+) Events in \d+ logs, each handled exactly once", after)[1]
    assert 0 < handled[-1] < int(total.replace(",", ""))


@pytest.mark.long
async def test_ctrl_c_leaves_no_process_and_no_folder(tmp_path):
    demo = await processes.spawn(["demo"], {}, tmp_path)
    await demo.stdout.readuntil(b"handled")
    children = psutil.Process(demo.pid).children()
    folders = [Path(child.cwd()) for child in children]
    assert len(children) == 2  # Postgres and the service.
    demo.send_signal(signal.SIGINT)
    _, errors = await demo.communicate()
    assert (demo.returncode, errors) == (130, b"")
    assert not any(child.is_running() for child in children)
    assert not any(map(Path.exists, folders))


@pytest.mark.long
async def test_kept_running_it_can_be_played_with(dsn, db):
    said = asyncio.Queue()
    story = asyncio.create_task(tell(dsn, said.put_nowait, keep_running=True, scene=0.1))
    story.add_done_callback(lambda _: said.put_nowait("Ctrl-C"))
    while "Ctrl-C" not in (advice := await said.get()):
        pass
    try:
        source, tail = re.search(r"(\. /\S+).*?(followd tail \S+)", advice, re.DOTALL).groups()
        shell = await asyncio.create_subprocess_shell(
            f"{source} && exec {tail}", env={"PATH": os.defpath}, stdout=subprocess.PIPE
        )
        await asyncio.wait_for(shell.stdout.readuntil(b"wamp.run.started"), PATIENCE)
        shell.kill()
        await shell.communicate()

        link = re.search(r"(http://\S+)/\?token=\S+", advice)
        async with aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True)) as browser:

            async def shows(url, text):
                return text in await (await browser.get(url)).text()

            await db.until(lambda: shows(link[0], "usage fails: KeyError"))
            await db.until(lambda: shows(f"{link[1]}/sessions?state=waiting", "refund-request"))
    finally:
        story.cancel()
        await story


async def test_a_lost_effect_fails_the_demo(dsn, db):
    await db.execute(
        f"{billing.TABLES}; CREATE RULE lose AS ON INSERT TO charges DO INSTEAD NOTHING"
    )
    said = []
    with pytest.raises(FollowdError, match="check failed"):
        await tell(dsn, said.append, keep_running=False, scene=0.3)
    assert "0 instead of 1" in said[-1]


@pytest.mark.long
async def test_the_check_finds_each_kind_of_damage(cloud, wardrik, db, follow, tmp_path):
    traffic = Traffic(cloud, wardrik)
    for _ in range(25):
        traffic.step()
    tokens = traffic.write_tokens(tmp_path / "tokens")
    follower = await follow(handlers.app, WAMP_TOKEN=None, WAMP_TOKEN_DIR=tokens)
    await db.stored(traffic.count())
    await db.drained()
    await follower.stop()
    connection = await db.connection()
    assert await discrepancies(traffic, connection) == []

    first = "line = (SELECT min(line) FROM transcript)"
    for damage, finding in {
        f"DELETE FROM transcript WHERE {first}": "1 missing",
        f"UPDATE transcript SET line = DEFAULT WHERE {first}": "out of order",
        "INSERT INTO transcript (log_id, event_id)"
        f" SELECT log_id, event_id FROM transcript WHERE {first}": "1 too many",
        "INSERT INTO charges TABLE charges LIMIT 1": "2 instead of 1",
        "UPDATE model_usage SET micro_usd = micro_usd + 1 WHERE agent = 'support'": "agent support",
        "INSERT INTO activity VALUES ('globex', 'session-1', 1)": "globex",
    }.items():
        await db.execute(f"BEGIN; {damage}")
        (found,) = await discrepancies(traffic, connection)
        assert finding in found
        await db.execute("ROLLBACK")


def test_other_commands_do_not_load_the_demo():
    program = "import sys, followd.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "followd.cli.demo" in loaded
    assert not {"followd.demo", "followd.testing", "aiohttp"} & set(loaded)
