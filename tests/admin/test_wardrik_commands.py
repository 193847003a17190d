"""`status`, `doctor`, `verify` and `erase` on a Wardrik deployment."""

import asyncio

import pytest

from followd import App, Settings
from followd.admin.verify import Verification
from followd.sources.configured import open_sources
from tests.support.wardrik import handled_once

pytestmark = pytest.mark.usefixtures("brisk")


async def test_status_shows_the_source_and_a_rewind(wardrik, db, follow, app, cli):
    wardrik.append("a")
    await follow(app)
    await handled_once(wardrik, db)
    wardrik.rewind("a", to=1)
    wardrik.append("a")
    wardrik.append("a")
    await handled_once(wardrik, db)
    shown = (await cli("status")).out
    assert "wardrik  ingested by" in shown
    assert (
        "rewound: Event 2 of agents/a (the source was rewound; it goes on as agents/a#2)" in shown
    )


async def test_doctor_passes_a_sound_deployment(wardrik, cli):
    wardrik.fill(1, 600)
    wardrik.define("never-started")
    wardrik.rewind("never-started", to=0)
    wardrik.define("removed")
    wardrik.forget("removed", file_removed=True)
    result = await cli("doctor")
    assert result.status == 0
    assert "wardrik: the credential works, and a sweep announced 2 logs" in result.out
    assert "warn  wardrik" not in result.out


@pytest.mark.parametrize(
    ("spoil", "status", "expected"),
    [
        (lambda wardrik: wardrik.verbs.remove("audit"), 0, "grant it the `audit` verb"),
        (lambda wardrik: wardrik.verbs.remove("events"), 0, "grant it the `events` verb"),
        (lambda wardrik: wardrik.verbs.remove("read"), 0, "grant it the `read` verb"),
        (lambda wardrik: wardrik.forbid("a", status=404), 0, "Events of these agents: a;"),
        (lambda wardrik: wardrik.forbid("a", conversation="c"), 0, "agents/a/conversations/c;"),
        (
            lambda wardrik: wardrik.faults.fail(10**6, status=403, route="stream"),
            0,
            "no stream works (HTTP 403",
        ),
        (lambda wardrik: setattr(wardrik, "token", "other"), 1, "valid token in WARDRIK_TOKEN"),
        (lambda wardrik: wardrik.faults.garble_cursors(10**6), 1, "cursor that does not decode"),
    ],
    ids=["audit", "events", "read", "unreached", "private", "streams", "token", "cursor"],
)
@pytest.mark.many_cases
async def test_doctor_names_the_remedy(wardrik, cli, spoil, status, expected):
    wardrik.append("a", conversation="c")
    wardrik.define("b")
    spoil(wardrik)
    result = await cli("doctor")
    assert (result.status, expected in result.out) == (status, True), result.out


async def test_decide_passes_on_the_phrase_of_a_challenge(wardrik, db, follow, app, cli):
    challenge = {"id": "c1", "reason": "tool_challenge", "phrase": "drop it"}
    wardrik.append("a", "wardrik.run.interrupted", {"interrupts": [challenge]})
    await follow(app)
    await handled_once(wardrik, db)
    decide = ("decide", "agents/a", "c1", "--json")
    assert (await cli(*decide, '{"decision": "approve"}')).status == 1
    assert (await cli(*decide, '{"decision": "approve", "phrase": "drop it"}')).status == 0
    assert [decision["phrase"] for decision in wardrik.decisions] == ["drop it"]


async def test_verify_finds_and_repairs(wardrik, db, follow, app, cli):
    for agent in ("behind", "replaced", "shorter", "trimmed"):
        wardrik.append(agent)
    follower = await follow(app)
    await handled_once(wardrik, db)
    await follower.stop()
    wardrik.append("behind", conversation="c")
    wardrik.trim("trimmed", keep_from=2)
    wardrik.rewind("shorter", to=1)
    wardrik.rewind("replaced", to=1)
    wardrik.append("replaced")
    found = await cli("verify", "--deep")
    assert found.status == 1
    assert [line.split(": ")[:2] for line in found.out.splitlines()[:-1]] == [
        ["agents/behind/conversations/c", "behind"],
        ["agents/replaced", "differs"],
        ["agents/shorter", "differs"],
    ]
    repaired = await cli("verify", "--repair")
    assert repaired.status == 0, repaired.out
    await follow(app)
    await handled_once(wardrik, db)


async def test_erasing_a_conversation_spares_the_others(wardrik, db, follow, app, cli):
    wardrik.append("a", conversation="c")
    follower = await follow(app)
    await handled_once(wardrik, db)
    erased = await asyncio.gather(cli("erase", "agents/a"), cli("erase", "audit"))
    assert [result.status for result in erased] == [0, 0]
    await follower.stop()
    wardrik.append("a")
    wardrik.append("a", conversation="c")
    wardrik.define("brief")
    wardrik.forget("brief")
    await follow(app)
    await db.effects(5)
    assert await db.rows("SELECT log_id, sequence FROM followd.events ORDER BY 1, 2") == [
        ("agents/a/conversations/c", 1),
        ("agents/a/conversations/c", 2),
        ("agents/brief", 1),
    ]


async def test_repair_waits_for_a_log_that_is_found_rewound_after_the_sweep(
    wardrik, db, store, follow, app
):
    wardrik.append("a")
    follower = await follow(app)
    await handled_once(wardrik, db)
    await follower.stop()
    wardrik.rewind("a", to=1)
    wardrik.append("a")  # The head is as before, so the sweep finds nothing to fetch.
    settings = Settings(
        wardrik_api=wardrik.url, wardrik_token=wardrik.token, database_url=db.url, lease="2s"
    )
    async with open_sources(settings, App().token_providers) as sources:
        verification = Verification(sources["wardrik"], store, 0, repair=True)
        await verification.sweep()
        assert await verification.queue() == 0
        async with store.transaction() as tx:  # Ingest can find the rewind, but store nothing.
            await tx.script(
                "SET LOCAL idle_in_transaction_session_timeout = 0;LOCK followd.pages IN SHARE MODE"
            )
            follower = await follow(app)
            await db.until("SELECT true FROM followd.logs WHERE log_id = 'agents/a#2'")
            await follower.stop()
        await verification.repair(settings)
        assert [each async for each in verification.mismatches(deep=False)] == []
