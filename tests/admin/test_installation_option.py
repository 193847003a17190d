"""`--installation`, and what the commands say of many installations without it."""

import resource
from datetime import timedelta

import msgspec
import pytest

from followd.admin import open_files
from followd.admin.installation_summary import read_summary_of
from tests.support.database import record
from tests.support.many import app as app
from tests.support.many import env as env
from tests.support.many import seen as seen
from tests.support.many import tokens as tokens


@pytest.mark.long
async def test_another_installations_log_looks_unknown(db, follow, app, tokens, cli, tmp_path):
    acme, beta = tokens.add("acme"), tokens.add("beta")
    acme.append("acme-fine"), acme.append("acme-fails", data={"fails": True}), beta.append("b")
    acme.append("acme-gap"), acme.append("acme-gap"), acme.faults.hide("acme-gap", 1, 1)
    await follow(app)
    await db.effects(2), await db.failure("acme-fails"), await db.trouble("acme-gap")
    (tmp_path / "tried.py").write_text(
        "import followd\napp = followd.App()\n@app.handler('h')\nasync def h(event, tx): pass\n"
    )
    for words in (
        ("failures", "effects", "acme-fails"),
        ("try", "tried:app", "h", "acme-fails", "1"),
        ("accept-gap", "acme-gap"),
        ("erase", "acme-fine"),
    ):
        result = await cli(*words, "--installation", "beta")
        assert "no log has the id" in result.err
        assert "did you mean" not in result.err
    assert (await cli("try", "tried:app", "h", "b", "1", "--installation", "beta")).status == 0
    assert "did you mean 'acme'?" in (await cli("status", "--installation", "acne")).err
    assert "cannot be an installation's name" in (await cli("status", "--installation", "")).err
    both = await cli("retry", "effects", "--installation", "acme", "--installation", "beta")
    assert (both.status, "once for each" in both.err) == (2, True)

    assert "Event 1 of acme-fails (acme)" in (await cli("failures")).out
    assert "fails in 1 log" in (await cli("failures", "--installation", "acme")).out
    assert (await cli("failures", "--installation", "beta")).out == "Nothing fails in beta.\n"
    whole = (await cli("status")).out
    assert "acme-fails (acme)" in whole
    assert "acme-gap (acme) is set aside" in whole

    own = (await cli("status", "--json", "--installation", "acme")).json
    assert [each["log_id"] for each in own["failures"] + own["set_aside"]] == [
        "acme-fails",
        "acme-gap",
    ]
    (effects,) = [each for each in own["handlers"] if each["name"] == "effects"]
    assert (effects["failing"], own["sources"][0]["set_aside"]) == (1, 1)
    assert effects["live"]["events"] + effects["backfill"]["events"] == 1
    assert own["sources"][0]["report"]["budget"] is None  # Its replica also leads beta.

    assert (await cli("accept-gap", "acme-gap", "--installation", "acme")).status == 0
    await db.effects(3)
    assert "gap accepted" in (await cli("status", "--installation", "acme")).out
    other = (await cli("status", "--installation", "beta")).out
    assert "acme" not in other
    assert "Needs attention" not in other
    assert "1 Event in 1 log" in other
    tokens.remove("beta")
    await db.until("SELECT count(*) = 1 FROM followd.listings")
    assert "beta is not listed" in (await cli("status", "--installation", "beta")).out


@pytest.mark.long
async def test_many_that_fail_alike_take_few_lines(db, follow, app, tokens, cli, status):
    tokens.add("good").append("g")
    for number in range(30):
        tokens.add(f"dead{number}", f"revoked-{number}")
        (tokens.folder / f"empty{number}").touch()
    (tokens.folder / "rare").write_bytes(b"\xff")
    (tokens.folder / "bad name").write_text("token")
    await follow(app)
    await db.effects(1)
    await status("61 stalled", "not UTF-8", "and 28 more", "'bad name' cannot be")
    assert len((await cli("status")).out.splitlines()) < 25

    doctor, verify = await cli("doctor"), await cli("verify")
    assert (doctor.status, verify.status) == (1, 1)
    assert "62 installations: 61 failed, 1 " in doctor.out
    assert "62 installations: 61 not fully checked, 1 matching. 1 log compared." in verify.out
    for text in (doctor.out, verify.out + verify.err):
        assert len(text.splitlines()) < 25, text
        for phrase in ("'bad name' cannot be", "not UTF-8", "HTTP 401", "and 25 more"):
            assert phrase in text
    for command in ("doctor", "verify"):
        assert (await cli(command, "--installation", "good")).status == 0
        unknown = await cli(command, "--installation", "goof")
        assert "did you mean 'good'?" in unknown.out + unknown.err


@pytest.mark.long
async def test_repair_mends_each_and_stores_nothing_under_a_second_name(
    db, follow, app, tokens, cli
):
    acme, beta = tokens.add("acme"), tokens.add("beta")
    acme.append("a"), beta.append("b")
    follower = await follow(app)
    await db.effects(2)
    await follower.stop()
    acme.append("a2"), beta.append("b"), tokens.add("copy", acme.mint_token())
    repaired = await cli("verify", "--repair")
    assert repaired.status == 1
    assert "2 matching" in repaired.out
    assert "followd rename-installation acme copy" in repaired.out
    assert await db.rows("SELECT log_id, installation, stored FROM followd.logs ORDER BY 1") == [
        ("a", "acme", 1),
        ("a2", "acme", 1),
        ("b", "beta", 2),
    ]
    doctor = await cli("doctor", "--installation", "copy")
    assert (doctor.status, "is one of the installation acme" in doctor.out) == (1, True)


@pytest.mark.parametrize("command", [("doctor", "lists:app"), ("verify", "--app", "lists:app")])
async def test_a_list_that_cannot_be_read_fails_the_command(cli, tmp_path, command):
    (tmp_path / "lists.py").write_text(
        "import followd\nasync def listed(): raise KeyError('secret')\n"
        "app = followd.App(installations=listed)\n"
    )
    result = await cli(*command, WAMP_TOKEN_DIR=None)
    assert result.status == 1
    assert "App(installations=...) gave no list: KeyError" in result.out + result.err
    assert "secret" not in result.out + result.err


def test_the_limit_on_open_files_is_raised_and_judged(monkeypatch):
    limits = [256, 1024]
    monkeypatch.setattr(resource, "getrlimit", lambda _: tuple(limits))
    monkeypatch.setattr(resource, "setrlimit", lambda _, new: limits.__setitem__(slice(2), new))
    assert open_files.check_limit(200) is None
    assert limits == [1024, 1024]
    assert "is 1,024, and a replica needs 1,500" in open_files.check_limit(500).text


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="only Linux shows another's limits")
@pytest.mark.console_script
async def test_run_raises_the_soft_limit(launch):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1024) - 1, hard))
    try:
        replica = await launch()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    await replica.logs.seen("started")
    assert resource.prlimit(replica.process.pid, resource.RLIMIT_NOFILE) == (hard, hard)


async def test_the_only_installation_has_the_figures_of_the_whole(db, store, follow, app, tokens):
    app.handler("late", delay=timedelta(hours=1))(record)
    acme = tokens.add("acme")
    follower = await follow(app)
    acme.append("overdue"), acme.append("waiting"), acme.append("fails", data={"fails": True})
    await db.effects(2), await db.failure("fails")
    await db.until("SELECT count(*) = 3 FROM followd.work WHERE look_at IS NOT NULL")
    await follower.stop()
    await db.execute(
        """
        UPDATE followd.work SET since = now() - interval '1h', live = true;
        UPDATE followd.work SET waits_until = now() - interval '10min'
        WHERE log = (SELECT key FROM followd.logs WHERE log_id = 'overdue');
        UPDATE followd.logs SET head = 4, behind_since = now() - interval '5min';
        UPDATE followd.logs SET trouble = 'a gap' WHERE log_id = 'fails'
        """
    )

    async def figures(installation):
        summary = await read_summary_of(store, installation)
        for part in (*summary.sources, *summary.handlers):
            for lane in (part.live, part.backfill):
                lane.lag_seconds //= 60
        return msgspec.to_builtins(summary)

    whole = await figures(None)
    assert whole["handlers"][-1]["live"] == {"logs": 1, "events": 1, "lag_seconds": 10}
    assert await figures("acme") == whole
