"""The database going back in time under a running replica: a failover, or a restore."""

import asyncio
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from followd import App, RetryAfter, Skip
from followd.testing import Limits
from tests.support.database import Db, prepare, record, upto
from tests.support.logs import Entries
from tests.support.standby import Cluster

# Interleaved, so that in whatever order they are stored again, new ones get the lost ones' keys.
LOST = [f"s{n:02}" for n in range(32) if n % 4 == 3]
NEW = [f"s{n:02}" for n in range(32) if n % 4 != 3]


@pytest.fixture(scope="module")
def cluster():
    with Cluster.open() as cluster:
        yield cluster


@pytest.fixture
async def dsn(cluster):
    with closing(Db(cluster.primary.url)) as db:
        await db.execute("DROP SCHEMA IF EXISTS followd, public CASCADE; CREATE SCHEMA public")
    await prepare(cluster.primary.url)
    return cluster.url


@pytest.fixture
def db_url(cluster, dsn):
    return cluster.primary_url


@pytest.fixture
def limits():
    """With no look-back, a watermark that is ahead of the store hides Sessions."""
    return Limits.unlimited(notice_interval=0.01, keep_alive=0.1, look_back=0)


class Failover:
    """Loses what commits between `mark` and `go_back`. `meanwhile` runs with nothing stored."""

    def __init__(self, cluster, db):
        self.cluster, self.db = cluster, db

    async def mark(self):
        await self.cluster.add_standby()
        await self.cluster.lag()

    async def go_back(self, meanwhile=lambda: None):
        self.db.close()
        await self.cluster.crash_primary()
        meanwhile()
        await self.cluster.promote()


class RestoreBeside(Failover):
    """The dump goes into a new database, which then takes the old one's name."""

    options = ()

    async def mark(self):
        self.dump = await asyncio.to_thread(
            self.cluster.run, "pg_dump", "--inserts", *self.options, self.cluster.primary.url
        )

    async def go_back(self, meanwhile=lambda: None):
        self.db.close()
        server = self.cluster.primary.url.rpartition("/")[0]
        with closing(Db(f"{server}/template1")) as admin:
            await admin.execute("CREATE DATABASE restored TEMPLATE template0")
            with closing(Db(f"{server}/restored")) as restored:
                await restored.execute(self.statements())
            await admin.execute("DROP DATABASE postgres WITH (FORCE)")
            meanwhile()
            await admin.execute("ALTER DATABASE restored RENAME TO postgres")

    def statements(self):
        """The dump without the commands that only psql knows."""
        return "\n".join(line for line in self.dump.split("\n") if not line.startswith("\\"))


class RestoreInPlace(RestoreBeside):
    """The dump replaces every object in one transaction, and no connection is broken."""

    clear = "DROP SCHEMA followd CASCADE; DROP TABLE effects"

    async def go_back(self, meanwhile=lambda: None):
        with closing(Db(self.cluster.primary.url)) as admin:
            # In a deadlock with the replica, the restore must not be the one that gives way.
            await admin.execute("SET deadlock_timeout = '1min'")
            await admin.execute(f"BEGIN; {self.clear}")
            await admin.execute(self.statements())
            meanwhile()
            await admin.execute("COMMIT")


class RestoreRows(RestoreInPlace):
    """Only the rows are replaced, so even the replica's prepared statements stay valid."""

    options = ("--data-only",)
    clear = """
    DO $$ BEGIN EXECUTE (
        SELECT 'TRUNCATE ' || string_agg(format('%I.%I', schemaname, tablename), ', ')
        FROM pg_tables WHERE schemaname IN ('public', 'followd'));
    END $$
    """


@pytest.fixture
def loss(request, cluster, db):
    return getattr(request, "param", Failover)(cluster, db)


every_loss = pytest.mark.parametrize(
    "loss", [Failover, RestoreBeside, RestoreRows, RestoreInPlace], indirect=True
)


class HeldListener:
    """Its first call for each lost Session waits for `release`, and then ends in `outcome`."""

    def __init__(self, outcome=None):
        self.calls = Entries()
        self.release = asyncio.Event()
        self._outcome = outcome
        self.app = App()
        # The held calls fill every place, so no new Session is heard before they end.
        self.app.listener("held", start="beginning", concurrency=len(LOST))(self._call)

    async def _call(self, event):
        if event.log_id in LOST and not self.calls.named("held", log_id=event.log_id):
            self.calls.add({"event": "held", "log_id": event.log_id})
            await self.release.wait()
            if self._outcome:
                raise self._outcome
        self.calls.add({"event": "heard", "log_id": event.log_id})

    @property
    def heard(self):
        return {call["log_id"] for call in self.calls.named("heard")}


async def end_calls_after_the_loss(cloud, db, follow, loss, listener):
    """Calls begin for Sessions that are then lost, and end once others have taken their keys."""
    await follow(listener.app)
    await loss.mark()
    for session in LOST:
        cloud.append(session)
    await listener.calls.seen("held", len(LOST))
    await loss.go_back(lambda: [cloud.append(session) for session in NEW])
    await db.stored(len(LOST + NEW))
    listener.release.set()
    await db.until("SELECT NOT EXISTS (SELECT FROM followd.work WHERE due < now() + '30min')")


@every_loss
@pytest.mark.many_cases
async def test_a_call_in_flight_moves_no_other_logs_cursor(cloud, db, follow, loss):
    listener = HeldListener()
    await end_calls_after_the_loss(cloud, db, follow, loss, listener)
    assert listener.heard == {*LOST, *NEW}


@pytest.mark.long
async def test_a_failure_in_flight_holds_back_no_other_log(cloud, db, follow, loss):
    listener = HeldListener(RetryAfter(3600))
    await end_calls_after_the_loss(cloud, db, follow, loss, listener)
    failing = await db.rows(
        "SELECT log_id FROM followd.cursors JOIN followd.logs ON key = log WHERE attempts > 0"
    )
    check_only_lost_sessions_are_unheard(listener, failing)


@pytest.mark.long
async def test_a_skip_in_flight_passes_over_no_other_logs_event(cloud, db, follow, loss):
    listener = HeldListener(Skip("not this one"))
    await end_calls_after_the_loss(cloud, db, follow, loss, listener)
    skipped = await db.rows("SELECT log_id FROM followd.omissions JOIN followd.logs ON key = log")
    check_only_lost_sessions_are_unheard(listener, skipped)


def check_only_lost_sessions_are_unheard(listener, on_record):
    """The outcome of an old call may be put on its own Event, or the call may be made again."""
    on_record = {log_id for (log_id,) in on_record}
    assert on_record <= set(LOST)
    assert listener.heard | on_record == {*LOST, *NEW}


@pytest.mark.parametrize("first_deploy", [False, True])
@pytest.mark.long
async def test_a_handler_whose_registration_is_lost_goes_on(
    cloud, db, follow, app, loss, first_deploy
):
    if not first_deploy:
        await (await follow(App())).stop()
    await loss.mark()
    await follow(app)
    cloud.append("s")
    await db.effects(1)
    await loss.go_back()
    cloud.append("s")
    assert await db.effects(2) == {"s": upto(2)}


@pytest.mark.long
async def test_handlers_that_are_registered_again_under_other_keys_go_on(cloud, db, follow, loss):
    await (await follow(App())).stop()
    await loss.mark()
    for name in ("first", "second"):
        app = App()

        @app.handler(name)
        async def handle(event, tx, name=name):
            await record(event, tx, name)

        await follow(app)
    await loss.go_back()
    cloud.append("s")
    assert await db.effects(1, "first") == await db.effects(1, "second") == {"s": [1]}


@pytest.mark.long
async def test_a_listener_that_is_registered_again_keeps_its_start(cloud, db, follow, loss):
    await (await follow(App())).stop()
    await loss.mark()
    app, calls = App(), Entries()

    @app.listener("news", start="now")
    async def hear(event):
        calls.add({"event": "heard", "sequence": event.sequence})

    await follow(app)
    # "Now" is five seconds before registration: the first one covers this time, and no later one.
    just_in_time = datetime.now(UTC) - timedelta(seconds=4.99)

    def append():
        cloud.append("s", time=just_in_time - timedelta(minutes=1))
        cloud.append("s", time=just_in_time)
        cloud.append("s")

    await loss.go_back(append)
    await calls.seen("heard", sequence=3)
    assert {call["sequence"] for call in calls} == {2, 3}


@every_loss
@pytest.mark.long
async def test_sessions_whose_notices_are_lost_are_fetched_again(cloud, db, follow, app, loss):
    await follow(app)
    cloud.append("known")
    await db.effects(1)
    await db.until(
        "SELECT watermark IS NOT NULL AND swept_at IS NOT NULL FROM followd.installations"
    )
    await loss.mark()
    cloud.append("known")
    cloud.append("unknown")
    await db.effects(3)
    cloud.append("last")  # Its notice takes the watermark past the others.
    await db.effects(4)
    await loss.go_back(lambda: cloud.append("new"))
    assert await db.effects(5) == {"known": upto(2), "unknown": [1], "last": [1], "new": [1]}


@pytest.mark.long
async def test_one_failover_after_another(cloud, db, follow, app, loss):
    await follow(app)
    for count in upto(3):
        await loss.mark()
        cloud.append("s")
        await db.effects(count)
        await db.execute("INSERT INTO effects (handler) VALUES ('lost')")
        await loss.go_back()
        assert await db.effects(count) == {"s": upto(count)}
        assert await db.effects(0, "lost") == {}
