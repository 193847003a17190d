"""accept-gap, erase, verify and doctor."""

import pytest

from followd.testing import Limits
from tests.support.database import upto


def grow(cloud, count, log="s", **options):
    for _ in range(count):
        cloud.append(log, **options)


@pytest.mark.parametrize(
    ("hidden", "said", "handled"),
    [((3, 4), "Events 3 to 4", [1, 2, 5, 6, 7]), ((3, 6), "Events 3 to 6", [1, 2, 7])],
    ids=["at the next Event", "at the head"],
)
@pytest.mark.many_cases
async def test_accept_gap_goes_on_and_is_on_record(
    cloud, db, follow, app, cli, hidden, said, handled
):
    grow(cloud, 6)
    cloud.faults.hide("s", *hidden)
    await follow(app)
    await db.trouble("s")
    assert "$ followd accept-gap s  #" in (await cli("status")).out
    assert f"{said} are passed over" in (await cli("accept-gap", "s")).out
    grow(cloud, 1)
    assert await db.effects(len(handled)) == {"s": handled}
    assert f"gap accepted: {said} of s" in (await cli("status")).out
    assert "no gap to accept" in (await cli("accept-gap", "s")).err
    assert (await cli("verify")).status == 0


async def test_accept_gap_passes_only_the_unreadable_event(cloud, db, follow, app, cli):
    grow(cloud, 1)
    cloud.append_raw("s", b"{}")
    grow(cloud, 1)
    follower = await follow(app)
    await db.trouble("s")
    await follower.stop()
    assert "as soon as a running followd" in (await cli("accept-gap", "s")).out
    await follow(app)
    assert await db.effects(2) == {"s": [1, 3]}


@pytest.mark.parametrize("heals", [True, False])
@pytest.mark.many_cases
async def test_an_acceptance_is_only_for_the_gap_that_was_seen(cloud, db, follow, app, cli, heals):
    grow(cloud, 5)
    cloud.faults.hide("s", 2)
    follower = await follow(app)
    await db.trouble("s")
    await follower.stop()
    await cli("accept-gap", "s")
    cloud.faults.restore("s") if heals else cloud.faults.hide("s", 3)
    await follow(app)
    await db.until("SELECT NOT accepted FROM followd.logs")
    assert await db.effects(5 if heals else 1) == {"s": upto(5 if heals else 1)}
    assert await db.value("SELECT count(*) FROM followd.omissions") == 0


@pytest.mark.long
async def test_numbers_that_are_used_again_after_an_accepted_gap_are_noticed(
    cloud, db, follow, app, cli
):
    grow(cloud, 5)
    cloud.faults.hide("s", 2, 5)
    await follow(app, FOLLOWD_MAX_STREAMS=0)
    await db.trouble("s")
    await cli("accept-gap", "s")
    cloud.faults.restore("s")
    cloud.faults.truncate("s", 1)
    grow(cloud, 6)
    assert "another Event at 5" in await db.trouble("s")
    await cli("accept-gap", "s")
    assert await db.effects(7) == {"s": [1], "s#2": [2, 3, 4, 5, 6, 7]}


async def test_a_session_that_went_back_goes_on_as_a_new_log(cloud, db, follow, app, cli):
    grow(cloud, 5)
    await follow(app, FOLLOWD_MAX_STREAMS=0)
    await db.effects(5)
    cloud.faults.truncate("s", 2)
    grow(cloud, 4)
    await db.trouble("s")
    assert "goes on as s#2" in (await cli("accept-gap", "s")).out
    assert await db.effects(9) == {"s": upto(5), "s#2": [3, 4, 5, 6]}


async def test_erase_removes_everything_for_good(cloud, db, follow, app, cli):
    cloud.open_interaction("s", "q", text="private-words")
    cloud.append("s", "wamp.run.completed", {"text": "private-words"}, run_id="r")
    grow(cloud, 1, "kept")
    await follow(app)
    await db.effects(3)
    await db.until("SELECT true FROM followd.interactions, followd.runs")
    assert "Erased s: 2 Events" in (await cli("erase", "s")).out
    for view in ("events", "runs", "interactions"):
        assert await db.value(f"SELECT count(*) FROM followd.{view} WHERE log_id = 's'") == 0

    requests = cloud.stats.requests
    grow(cloud, 1)
    grow(cloud, 1, "new")
    assert await db.effects(4) == {"s": [1, 2], "kept": [1], "new": [1]}
    assert cloud.stats.requests == requests + 1
    assert (await cli("verify", "--repair")).status == 0
    assert await db.value("SELECT count(*) FROM followd.events") == 2


@pytest.mark.parametrize("running", [True, False])
@pytest.mark.long
async def test_verify_names_what_is_behind_and_repair_fetches_it(
    cloud, db, follow, app, cli, running
):
    grow(cloud, 2)
    follower = await follow(app)
    await db.effects(2)
    if not running:
        await follower.stop()
    assert (await cli("verify")).out == "wamp: 1 log compared; the store matches.\n"
    grow(cloud, 1, notice=False)
    grow(cloud, 1, "unknown", notice=False)
    behind = await cli("verify")
    assert behind.status == 1
    assert "s: behind: 2 of 3" in behind.out
    assert "unknown: behind: 0 of 1" in behind.out
    assert (await cli("verify", "--repair")).status == 0
    assert await db.value("SELECT count(*) FROM followd.events") == 4


@pytest.mark.long
async def test_verify_names_what_differs(cloud, db, follow, app, cli):
    for log in ("shorter", "replaced", "holed", "deleted", "fine"):
        grow(cloud, 3, log)
    follower = await follow(app)
    await db.effects(15)
    await follower.stop()
    cloud.faults.delete_session("deleted")
    cloud.faults.truncate("shorter", 1)
    cloud.faults.truncate("replaced", 1)
    grow(cloud, 2, "replaced")
    await db.execute(
        "DELETE FROM followd.pages USING followd.logs WHERE key = log AND log_id = 'holed'"
    )
    result = await cli("verify", "--deep")
    named = [line.split(": ")[:2] for line in result.out.splitlines()[:-1]]
    differing = [[log, "differs"] for log in ("replaced", "shorter", "holed")]
    assert named == [["deleted", "gone"], *differing]
    assert result.status == 1


async def test_verify_of_an_empty_installation_ends(cloud, cli):
    assert (await cli("verify")).out == "wamp: 0 logs compared; the store matches.\n"


@pytest.mark.parametrize("limits", [Limits()])
async def test_doctor_tries_each_assumption(cloud, cli, db):
    cloud.append("s", run_id="r")
    result = await cli("doctor", FOLLOWD_MAX_STREAM="3", FOLLOWD_SERVICE_HOST="10.0.0.1")
    assert result.status == 0
    assert set(cloud.stats.by_route) == {"notices", "page", "stream", "interactions", "run"}
    warnings = [line for line in result.out.splitlines() if "warn" in line and "fsync" not in line]
    assert warnings == [
        "warn  FOLLOWD_MAX_STREAM is not a setting, and is ignored; "
        "did you mean 'FOLLOWD_MAX_STREAMS'?"
    ]
    assert "10 requests a second, burst 120" in result.out
    assert await db.value("SELECT count(*) FROM followd.logs") == 0


@pytest.mark.long
async def test_doctor_names_each_remedy(cloud, cli):
    cloud.append("s")
    person = await cli(
        "doctor", WAMP_TOKEN=cloud.person_token, FOLLOWD_MIGRATE="false", FOLLOWD_SCHEMA="absent"
    )
    assert person.status == 1
    assert "App installation" in person.out
    assert "run `followd migrate`" in person.out
    cloud.faults.fail(status=200, body='{"hasMore": false}', route="page")
    assert "which top-level array" in (await cli("doctor")).out
