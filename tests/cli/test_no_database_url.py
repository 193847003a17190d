"""With no database URL, the commands share an embedded server whose data persists."""

import asyncio
import tempfile
from pathlib import Path

import pytest

from followd.testing import EmbeddedPostgres
from tests.support import processes


@pytest.fixture
def folder(env):
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        Path(parent).chmod(0o711)
        folder = Path(parent, "data")
        env.update(FOLLOWD_DATABASE_URL=None, FOLLOWD_EMBEDDED="true", FOLLOWD_DATA_DIR=folder)
        yield folder
        if folder.exists():
            EmbeddedPostgres(folder).crash()


@pytest.mark.long
async def test_from_the_first_run_to_a_killed_command(cloud, folder, env, cli, launch, tmp_path):
    assert "let `followd run` make one" in (await cli("status")).err
    cloud.append("s", "wamp.run.completed", run_id="r")
    assert "`followd run` will make it" in (await cli("doctor")).out

    replica = await launch(FOLLOWD_DB_URL="postgresql://misspelt")
    assert (await replica.logs.seen("embedded_postgres"))["folder"] == str(folder.resolve())
    assert "FOLLOWD_DB_URL is not" in (await replica.logs.seen("setting_unknown"))["remedy"]
    await replica.url()
    assert (await cli("tail", "s", "--run", "r")).status == 0
    assert "psql -h 127.0.0.1" in (await cli("doctor")).out
    assert await replica.stop() == 0
    assert EmbeddedPostgres.running_url(folder) is None

    tail = await processes.spawn(["tail", "s"], env, tmp_path)
    assert b"wamp.run.completed" in await asyncio.wait_for(tail.stdout.readline(), 30)
    tail.terminate()
    await tail.communicate()
    assert EmbeddedPostgres.running_url(folder) is None
