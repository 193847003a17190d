"""Everything around followd in a chaos run: Postgres, both sources, and a steady load."""

import asyncio
import itertools
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

from followd.testing import Limits, WampSimulator, WardrikSimulator
from followd.testing.postgres import temporary
from tests.chaos.fleet import Fleet
from tests.support import processes
from tests.support.database import Db

LEASE = 2.0
_PATIENCE = 90
_EFFECTS = """
CREATE TABLE effects (
    n bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    handler text, log_id text, sequence bigint, id text);
CREATE INDEX ON effects (log_id, sequence) WHERE handler = 'single';
"""


class StuckError(Exception):
    pass


class World:
    def __init__(self, app, folder, postgres, cloud, wardrik):
        self.app, self.folder, self.postgres = app, folder, postgres
        self.cloud, self.wardrik = cloud, wardrik
        self.db = Db(postgres.url)
        self._settings = {
            "FOLLOWD_DATABASE_URL": postgres.url,
            "FOLLOWD_LISTEN": "127.0.0.1:0",
            "FOLLOWD_LEASE": f"{LEASE}s",
            "FOLLOWD_RECONNECT_SPREAD": "50ms",
            "FOLLOWD_SILENCE_TIMEOUT": "1s",
            "FOLLOWD_SHUTDOWN_TIMEOUT": "1s",
        }
        for prefix, source in (("WAMP", cloud), ("WARDRIK", wardrik)):
            self.set_token(source, source.token)
            self._settings[f"{prefix}_API"] = source.url
            self._settings[f"{prefix}_TOKEN_FILE"] = self._token_file(source)
        self.fleet = Fleet(app, self._settings, folder)

    @classmethod
    @asynccontextmanager
    async def open(cls, app):
        # A short look-back, so that a watermark saved too early does lose Events.
        limits = Limits.unlimited(notice_interval=0.02, keep_alive=0.25, look_back=1)
        with (
            tempfile.TemporaryDirectory(prefix="followd-chaos-") as folder,
            temporary({"fsync": "off", "max_connections": "200"}) as postgres,
        ):
            async with (
                WampSimulator(limits=limits) as cloud,
                WardrikSimulator(keepalive=0.25) as wardrik,
            ):
                world = cls(app, Path(folder), postgres, cloud, wardrik)
                try:
                    await world.db.execute(_EFFECTS)
                    yield world
                finally:
                    world.db.close()

    def set_token(self, source, token):
        source.token = token
        draft = self.folder / "draft"
        draft.write_text(token)
        draft.replace(self._token_file(source))

    def _token_file(self, source):
        return self.folder / f"token-{source.port}"

    async def keep_appending(self, random):
        """About 100 Events a second. Logs keep starting and ending, so some end in each fault."""
        for tick in itertools.count():
            self.cloud.append("busy")
            self.cloud.append(f"session-{tick // 10 + random.randrange(8)}")
            conversation = f"c{tick // 100 + random.randrange(3)}"
            self.wardrik.append(f"agent-{random.randrange(3)}", conversation=conversation)
            await asyncio.sleep(0.03)

    def logs(self):
        """The ids of each log's Events, as the sources have them."""
        envelopes = {log: self.cloud.log(log) for log in self.cloud.sessions} | self.wardrik.logs()
        return {log: [each["id"] for each in events] for log, events in envelopes.items() if events}

    async def command(self, *args):
        result = await processes.command(args, self._settings, self.folder)
        if result.status:
            raise StuckError(f"`followd {' '.join(args)}` failed: {result.err}")

    async def until(self, what, query, *args):
        """Polls: a trigger that rang a bell would serialize the commits that are meant to race."""
        try:
            async with asyncio.timeout(_PATIENCE):
                while not await self.db.value(query, *args):
                    await asyncio.sleep(0.03)
        except TimeoutError:
            raise StuckError(f"followd did not {what} in {_PATIENCE} s") from None

    async def work_flows(self):
        """Return once more Events have been stored, and after that more effects committed."""
        for what, measure in (
            ("store an Event", "SELECT coalesce(sum(stored), 0) FROM followd.logs"),
            ("commit an effect", "SELECT coalesce(max(n), 0) FROM effects"),
        ):
            await self.until(what, f"SELECT ({measure}) > $1", await self.db.value(measure))
