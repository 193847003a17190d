"""accept-gap gives up only what the source cannot show, however the source cuts its pages."""

import pytest

from followd.admin import logs
from followd.testing import Limits
from tests.support.database import upto
from tests.support.growing import grow

SERVERS = {
    "counts": {},
    "spans": {"limit_spans_sequences": True},
    "spans at most 7": {"limit_spans_sequences": True, "page_size": 7},
}


@pytest.fixture(params=SERVERS)
def limits(request):
    return Limits.unlimited(notice_interval=0.01, **SERVERS[request.param])


@pytest.fixture(autouse=True)
def _no_backoff(monkeypatch):
    monkeypatch.setattr("followd.ingest.fetcher.backoff", lambda *_, **__: 0.01)


async def accept(db, store, at):
    await db.until("SELECT true FROM followd.logs WHERE stored = $1 AND trouble > ''", at)
    await logs.accept_gap(store, "s")
    await db.until("SELECT NOT bool_or(accepted) FROM followd.logs")


async def passed_over(db):
    return await db.rows("SELECT after + 1, upto FROM followd.omissions ORDER BY 1")


@pytest.mark.parametrize(
    ("head", "gaps"),
    [
        (30, [(12, 13)]),
        (300, [(12, 260)]),
        (150, [(12, 150)]),
        (260, [(1, 2), (9, 140), (142, 255)]),
    ],
    ids=["narrow", "wider than a page", "at the end", "several"],
)
@pytest.mark.many_cases
async def test_one_acceptance_passes_exactly_one_gap(cloud, db, store, follow, app, head, gaps):
    grow(cloud, "s", head)
    for gap in gaps:
        cloud.faults.hide("s", *gap)
    await follow(app)
    for count, (first, _) in enumerate(gaps, 1):
        await accept(db, store, first - 1)
        assert await passed_over(db) == gaps[:count]
    cloud.append("s")
    kept = [n for n in upto(head + 1) if not any(first <= n <= last for first, last in gaps)]
    assert await db.effects(len(kept)) == {"s": kept}


@pytest.mark.many_cases
async def test_missing_and_unreadable_events_in_a_row_are_one_gap(cloud, db, store, follow, app):
    grow(cloud, "s", 13)
    cloud.append_raw("s", b"{]"), cloud.append_raw("s", b"{]")
    grow(cloud, "s", 15)
    cloud.faults.hide("s", 12, 13)
    await follow(app)
    await accept(db, store, 11)
    assert await passed_over(db) == [(12, 15)]
    assert await db.effects(26) == {"s": upto(11) + upto(30)[15:]}


@pytest.mark.parametrize(("failing", "status"), [(12, 500), (30, 500), (12, 504)])
@pytest.mark.long
async def test_an_event_that_fails_its_pages_is_all_that_goes(
    cloud, db, store, follow, app, cli, failing, status
):
    grow(cloud, "s", 30)
    cloud.faults.fail_event("s", failing, status=status)
    await follow(app, FOLLOWD_MAX_STREAMS=0)
    await accept(db, store, failing - 1)
    assert await passed_over(db) == [(failing, failing)]
    assert await db.effects(29) == {"s": [n for n in upto(30) if n != failing]}
    if (failing, status) == (12, 500):
        assert (await cli("verify", "--deep")).status == 0


@pytest.mark.parametrize("limits", [Limits.unlimited()])
@pytest.mark.parametrize("status", [403, 500])
@pytest.mark.long
async def test_a_log_that_is_refused_as_a_whole_loses_nothing(cloud, db, follow, app, cli, status):
    grow(cloud, "s", 5)
    cloud.faults.fail(10**6, status=status, session_id="s")
    await follow(app)
    await db.trouble("s")
    result = await cli("accept-gap", "s")
    assert (result.status, "nothing was passed over" in result.err) == (1, True)
    cloud.faults.clear()
    assert await db.effects(5) == {"s": upto(5)}


@pytest.mark.parametrize("limits", [Limits.unlimited()])
async def test_a_deleted_session_is_passed_to_its_head(cloud, db, store, follow, app):
    grow(cloud, "s", 5)
    cloud.faults.fail(10**6, status=404, session_id="s")
    await follow(app)
    await accept(db, store, 0)
    assert await passed_over(db) == [(1, 5)]


@pytest.mark.many_cases
async def test_a_rewind_keeps_every_survivor_around_a_gap(cloud, db, store, follow, app):
    grow(cloud, "s", 60)
    await follow(app, FOLLOWD_MAX_STREAMS=0)
    await db.effects(60)
    cloud.faults.hide("s", 1, 20)
    cloud.faults.truncate("s", 50)
    grow(cloud, "s", 12)
    await accept(db, store, 60)
    assert (await db.effects(72))["s#2"] == upto(62)[50:]


@pytest.mark.parametrize("limits", [Limits.unlimited(notice_interval=0.01, page_size=10)])
async def test_pages_that_no_notice_told_of_keep_their_log_pending(cloud, db, store, follow, app):
    grow(cloud, "s", 5)
    first = await follow(app, FOLLOWD_MAX_STREAMS=0)
    await db.effects(5)
    cloud.faults.truncate("s", 1)
    grow(cloud, "s", 30)
    await db.trouble("s")
    cloud.faults.fail_event("s", 25, status=429)
    await logs.accept_gap(store, "s")
    await db.until("SELECT stored > 10 FROM followd.logs WHERE log_id = 's#2'")
    await first.stop()
    assert await db.value("SELECT pending FROM followd.logs WHERE log_id = 's#2'")
    cloud.faults._cloud.session("s").failing.clear()
    await follow(app, FOLLOWD_MAX_STREAMS=0)
    assert (await db.effects(35))["s#2"] == upto(31)[1:]
    await db.until("SELECT NOT bool_or(pending) FROM followd.logs")
