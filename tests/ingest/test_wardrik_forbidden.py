"""An agent or conversation that is forbidden is reported, and loses nothing."""

import pytest

from followd.sources.wardrik import discovery
from followd.testing.wardrik import replies
from tests.support.wardrik import handled_once

pytestmark = pytest.mark.usefixtures("brisk")

SET_ASIDE = "SELECT ARRAY(SELECT log_id FROM followd.logs WHERE trouble IS NOT NULL)"


@pytest.fixture
async def follower(wardrik, db, follow, app):
    wardrik.define("a")
    wardrik.define("b")
    follower = await follow(app)
    await handled_once(wardrik, db)
    return follower


async def test_it_shows_in_status_and_goes_on_once_allowed(wardrik, db, follower, cli):
    wardrik.forbid("a")
    wardrik.append("a")
    await db.trouble("agents/a")
    shown = " ".join((await cli("status")).out.split())
    assert "agents/a is set aside" in shown
    assert "HTTP 403" in shown
    assert "accept-gap agents/a # stops reporting it, and gives no Event up" in shown
    await db.execute("UPDATE followd.logs SET retry_at = now() + '1h' WHERE trouble IS NOT NULL")
    wardrik.allow("a")
    await handled_once(wardrik, db)
    assert await db.value(SET_ASIDE) == []


async def test_it_is_noticed_after_a_restart(wardrik, db, follower, follow, app):
    await follower.stop()
    wardrik.forbid("a")
    await follow(app)
    assert "HTTP 403" in await db.trouble("agents/a")
    await db.execute("UPDATE followd.logs SET retry_at = now() + '1h' WHERE trouble IS NOT NULL")
    wardrik.allow("a")
    await db.until("SELECT NOT bool_or(pending) FROM followd.logs")


@pytest.mark.parametrize("unread", [0, 1])
@pytest.mark.many_cases
async def test_accepting_it_gives_nothing_up(wardrik, db, follower, follow, app, cli, unread):
    wardrik.forbid("a")
    wardrik.append("a")
    await db.execute("UPDATE followd.logs SET head = head + $1 WHERE log_id = 'agents/a'", unread)
    await db.trouble("agents/a")
    accepted = await cli("accept-gap", "agents/a")
    assert accepted.status == 0
    assert "Nothing was passed over: the log is still forbidden" in accepted.out
    assert await db.value(SET_ASIDE) == []

    await follower.stop()
    wardrik.forbid("b")
    await follow(app)
    await db.trouble("agents/b")  # The same sweep left out both agents.
    assert not await db.value("SELECT pending FROM followd.logs WHERE log_id = 'agents/a'")

    wardrik.allow("a")
    await handled_once(wardrik, db)
    assert await db.rows("SELECT FROM followd.omissions") == []
    wardrik.forbid("a")
    assert "HTTP 403" in await db.trouble("agents/a")


@pytest.mark.parametrize("status", [403, 404])
@pytest.mark.many_cases
async def test_a_private_conversation_is_reported_and_stops_no_other(
    wardrik, db, follow, app, logs, monkeypatch, status
):
    monkeypatch.setattr(discovery, "_LISTING", 0.05)
    wardrik.define("a")
    await follow(app)
    for times, conversation in enumerate(("dm1", "dm2"), 1):
        wardrik.forbid("a", conversation=conversation, status=status)
        wardrik.append("a", conversation=conversation)
        remedy = (await logs.seen("source_limited", times))["remedy"]
        assert f"conversations: agents/a/conversations/{conversation};" in remedy
        wardrik.append("a")
        await db.until("SELECT count(*) = $1 FROM effects WHERE log_id = 'agents/a'", times + 1)
        assert f"agents/a/conversations/{conversation}" not in await db.effects()
        wardrik.allow("a", conversation=conversation)
        await handled_once(wardrik, db)


async def test_a_conversation_with_a_head_and_empty_pages_is_no_rewind(
    wardrik, db, follower, logs, monkeypatch
):
    events_page = replies.events_page

    def without_dm(call, logs, **options):
        return events_page(call, [log for log in logs if log.conversation != "dm"], **options)

    wardrik.append("a", conversation="dm")
    with monkeypatch.context() as patch:
        patch.setattr(replies, "events_page", without_dm)
        assert "private conversation" in await db.trouble("agents/a/conversations/dm")
    assert not logs.named("log_rewound")
    wardrik.append("a", conversation="dm")
    await db.execute("UPDATE followd.logs SET retry_at = now() WHERE trouble IS NOT NULL")
    await handled_once(wardrik, db)
