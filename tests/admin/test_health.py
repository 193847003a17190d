"""The verdict of `followd status`, and the advice that it gives."""

from datetime import UTC, datetime, timedelta

import pytest

from followd.admin import health
from followd.admin.status import SetAside, read_status


@pytest.fixture
async def healthy(cloud, follow, app, store, status):
    await follow(app)
    await status("Caught up")
    return await read_status(store)


async def test_a_loss_needs_attention_while_its_alert_fires(healthy):
    source = healthy.sources[0]
    source.last_loss_at = datetime.now(UTC) - timedelta(minutes=59)
    assert health.verdict(healthy).text == "Needs attention"
    (problem,) = health.problems(healthy)
    assert "dropped Events before followd had read them, as found 59 min ago" in problem.text
    source.last_loss_at -= timedelta(minutes=2)
    assert health.verdict(healthy).text == "Caught up"


async def test_the_advice_says_what_accepting_gives_up(healthy):
    for reason, effect in {
        "gap after 1, up to 4: Events 2 to 3 are missing": "gives those Events up",
        "cannot be read after 1 (HTTP 404): not found": "gives those Events up",
        "cannot be read after 1 (HTTP 503): unavailable": "unless the whole log does",
    }.items():
        healthy.set_aside = [SetAside("s", "wamp", 1, 4, reason, datetime.now(UTC), False)]
        (problem,) = health.problems(healthy)
        assert problem.commands[0].endswith(effect)
