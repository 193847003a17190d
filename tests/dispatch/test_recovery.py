"""After a bad deploy has failed many logs."""

import pytest

from followd import App, RetryAfter
from tests.support.database import record

LOGS = 60
ALL_FAILING = f"SELECT count(*) = {LOGS} FROM followd.cursors WHERE attempts = 1"
RETRY = """
UPDATE followd.cursors SET retry_at = now() WHERE attempts > 0;
UPDATE followd.work SET due = clock_timestamp()
"""


@pytest.mark.parametrize("kind", ["handler", "listener"])
@pytest.mark.many_cases
async def test_a_flood_of_failures_is_summed_up_in_the_log_alone(
    cloud, db, follow, logs, monkeypatch, kind
):
    monkeypatch.setattr("followd.dispatch.log_limit._PERIOD", 1)
    monkeypatch.setattr("followd.dispatch.log_limit._MOST_ENTRIES", 2)
    reported = []

    async def on_error(error, event, handler):
        reported.append(event.log_id)

    async def fail(event, tx=None):
        raise ValueError

    app = App(on_error=on_error)
    getattr(app, kind)("broken", start="beginning")(fail)
    monkeypatch.setattr("followd.dispatch.recorder.retry_wait", lambda *_: 3600)
    sessions = cloud.fill(LOGS, 1)
    await follow(app)

    def accounted_for():
        summaries = logs.named("log_entries_left_out", handler="broken", entry="handler_failed")
        return len(logs.named("handler_failed")) + sum(each["count"] for each in summaries)

    await db.until(lambda: accounted_for() == len(reported) == LOGS)
    assert len(logs.named("handler_failed")) < LOGS / 2
    assert sorted(reported) == sorted(sessions)


async def test_logs_that_recover_share_transactions_and_one_that_does_not_fails_alone(
    cloud, db, follow
):
    app, sessions, batches = App(), cloud.fill(LOGS, 1), []
    broken = set(sessions)

    @app.batch_handler("effects")
    async def handle(events, tx):
        if any(event.log_id in broken for event in events):
            raise RetryAfter(3600)
        batches.append(len(events))
        for event in events:
            await record(event, tx)

    await follow(app)
    await db.until(ALL_FAILING)
    broken = {sessions[LOGS // 2]}
    await db.execute(RETRY)
    assert await db.effects(LOGS - 1) == {log: [1] for log in set(sessions) - broken}
    await db.failure(*broken, attempts=2)
    assert max(batches) > 1
    assert await db.value("SELECT sum(attempts) FROM followd.cursors") == 2
