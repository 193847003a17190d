"""Comparing the store with a source."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from followd.admin.deep_comparison import DeepComparison, Mismatch
from followd.admin.installations import require_own_logs
from followd.admin.sweep import Sweep
from followd.admin.wording import command_line
from followd.event import Notice
from followd.ingest.inbox import is_followable
from followd.ingest.proof import Proof
from followd.postgres.database import Database
from followd.settings import Settings
from followd.sources.installation_list import InstallationList
from followd.sources.source import Source
from followd.store import leases
from followd.store.fence import Fence
from followd.store.logs import Logs

_LEADER_STALL, _LEADER_TIMEOUT, _REPAIR_STALL = 2.0, 30.0, 120.0
_LEADER_TIMEOUT_AFTER_OUTAGE = 45.0
"""After a release, the leader may be told to stay away for 30 seconds."""
_POLL = 0.1

# A log that was erased before any source announced it has the source '', and one of an erased
# installation has no name. Those are read only if they were announced.
_STORED = """
SELECT address, log_id, stored, state = 'erased', trouble,
       coalesce(stored_at < (SELECT max(at) FROM @schema.acceptances
                             WHERE source = $1 AND installation = $2), false)
FROM @schema.logs
WHERE state <> 'rewound' AND (
    source = $1 AND installation = $2
    OR address = ANY ($3) AND (source = '' OR source = $1 AND installation = ''))
"""
_BEHIND = """
SELECT wanted.address, coalesce(l.stored, 0)
FROM unnest($1::text[], $2::bigint[]) wanted (address, head)
LEFT JOIN @schema.logs l ON l.address = wanted.address AND l.state <> 'rewound'
WHERE l.key IS NULL OR l.state = 'open' AND (l.stored < wanted.head OR l.must_reread)
  AND (l.trouble IS NULL OR l.retry_at <= now())
"""
_RETRY_SET_ASIDE = """
UPDATE @schema.logs SET retry_at = now()
WHERE pending AND source = $1 AND installation = $2 AND trouble IS NOT NULL
"""
# Logs whose pages and accepted gaps do not add up to what the log says is stored.
_MISSING_PAGES = """
SELECT l.log_id FROM @schema.logs l LEFT JOIN @schema.pruned ON pruned.log = l.key,
LATERAL (SELECT greatest(pruned.upto, l.base) AS start) kept
WHERE l.source = $1 AND l.installation = $2 AND l.state = 'open' AND l.stored - kept.start <>
    (SELECT coalesce(sum(upto - after), 0) FROM @schema.pages WHERE log = l.key)
  + (SELECT coalesce(sum(upto - after), 0) FROM @schema.omissions
     WHERE log = l.key AND kind = 'gap' AND after >= kept.start)
"""


class _Log(NamedTuple):
    log_id: str
    stored: int = 0
    erased: bool = False
    set_aside_for: str | None = None
    of_former_installation: bool = False


class Verification:
    """Owns one sweep of a source, and the state of the store before and after it.

    Call `sweep`; then `queue` and `repair`, or else `wait_for_leader`; then `mismatches`.
    """

    def __init__(
        self,
        source: Source,
        database: Database,
        reserve: float,
        *,
        repair: bool,
        on_wait: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._on_wait = on_wait
        self._met_outage = False
        self._proof = Proof(source.patient(self._waiting), database, read_only=not repair)
        self._fence: Fence | None = None
        self._source = self._proof.source
        self._unguarded = source
        self._owner = source.name, source.installation
        self._database = database
        self._repairs = repair
        self._reserve = reserve
        self._before: dict[str, _Log] = {}
        self._caught_up: dict[str, _Log] = {}
        self._sweep = Sweep([])
        self._refused: list[str] = []
        self.hidden_logs = 0
        """Stored logs that the source does not show, which is no sign that they are gone."""

    @property
    def logs(self) -> int:
        return sum(head > 0 for head in self._sweep.heads.values())

    @property
    def malformed_notices(self) -> int:
        """Each may have told of a log that is behind."""
        return self._sweep.unreadable

    def _waiting(self, why: str) -> None:
        self._met_outage = True
        self._on_wait(why)

    async def sweep(self) -> None:
        self._fence = await self._proof.establish()
        # Read the store first, or Events stored during the sweep would seem missing at the source.
        self._before = logs = await self._stored_logs()
        expected = [a for a, log in logs.items() if log.stored and not log.of_former_installation]
        self._sweep = Sweep(logs, expected)
        await self._sweep.run(self._source)
        self._refused = [address for address in self._sweep.heads if not is_followable(address)]
        for address in self._refused:
            del self._sweep.heads[address]
        await require_own_logs(self._source, self._database, self._sweep.heads)
        self._before |= {a: log for a, log in (await self._stored_logs()).items() if log.erased}

    async def queue(self) -> int:
        """Hand each log that does not match to ingest. Returns how many there are."""
        heads = self._unmatched()
        notices = [Notice(address, head, live=False, exact=True) for address, head in heads.items()]
        for start in range(0, len(notices), 100):
            await Logs(self._database, *self._owner, self._fence).note_heads(
                notices[start : start + 100]
            )
        await self._database.fetch(_RETRY_SET_ASIDE, *self._owner)
        await leases.nudge(self._database, *self._owner)
        return len(notices)

    async def repair(self, settings: Settings) -> None:
        """Wait for the queued logs, as a replica without handlers that ingests if no other does."""
        from followd.runtime.service import Service

        settings = settings.model_copy(update={"retention": None, "migrate": False})
        service = Service(settings, {self._source.name: InstallationList(self._unguarded)}, [])
        async with asyncio.TaskGroup() as tasks:
            ingesting = tasks.create_task(service.run(stand_in=True))
            await self._catch_up(_REPAIR_STALL)
            ingesting.cancel()

    async def wait_for_leader(self) -> None:
        """Let a running service store the Events that were on their way during the sweep."""
        if await leases.has_leader(self._database, *self._owner):
            timeout = _LEADER_TIMEOUT_AFTER_OUTAGE if self._met_outage else _LEADER_TIMEOUT
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._catch_up(timeout if self._met_outage else _LEADER_STALL)

    async def _catch_up(self, stall_timeout: float) -> None:
        """Wait for ingest to reach the swept heads, and keep that state of the store to compare.

        Ingest can find any log rewound at any moment, and that log is then behind for a while.
        So every log is looked at again after each wait, not only those that were waited for.
        """
        swept, heads, waited_for = self._sweep.heads, self._unmatched(), None
        while await _until_stored(self._database, heads, stall_timeout):
            logs = await self._stored_logs()
            behind = {
                address: log
                for address, log in logs.items()
                if log.stored < swept.get(address, 0) and not (log.erased or log.set_aside_for)
            }
            if not behind or behind == waited_for:
                self._caught_up = logs
                return
            heads, waited_for = {address: swept[address] for address in behind}, behind

    async def mismatches(self, *, deep: bool) -> AsyncIterator[Mismatch]:
        pages = DeepComparison(self._source, self._database, self._reserve) if deep else None
        now = self._caught_up or await self._stored_logs()
        for address in sorted(self._sweep.heads.keys() | now.keys()):
            log = now.get(address, _Log(address))
            if not log.erased and (mismatch := await self._compare(address, log, pages)):
                yield mismatch
        for address in self._refused:
            yield Mismatch(address, "behind", "followd cannot follow a log with this id")
        for (log_id,) in await self._database.fetch(_MISSING_PAGES, *self._owner):
            yield Mismatch(log_id, "differs", "stored Events have gone; restore them from a backup")

    async def _compare(
        self, address: str, log: _Log, pages: DeepComparison | None
    ) -> Mismatch | None:
        head, before = self._sweep.heads.get(address), self._before.get(address, _Log(address))
        if log.set_aside_for:
            remedy = f"`{command_line('accept-gap', log.log_id)}` goes on past it"
            return Mismatch(log.log_id, "set aside", f"{log.set_aside_for}; {remedy}")
        if head is None:
            hidden = self._source.hides_logs or before.of_former_installation
            if before.stored and (hidden or self._sweep.unreadable):
                self.hidden_logs += 1
            elif before.stored:
                remedy = f"if it was deleted, `{command_line('erase', log.log_id)}` does so here"
                return Mismatch(log.log_id, "gone", f"the source no longer announces it; {remedy}")
        elif head > log.stored:
            remedy = "" if self._repairs else "; try `followd verify --repair`"
            detail = f"{log.stored} of {head} Events are stored{remedy}"
            return Mismatch(log.log_id, "behind", detail)
        elif before.log_id == log.log_id and head < before.stored:
            detail = f"{before.stored} Events are stored, but the source has only {head}"
            return Mismatch(log.log_id, "differs", detail)
        elif pages:
            return await pages.difference(address, log.log_id, log.stored)
        return None

    async def _stored_logs(self) -> dict[str, _Log]:
        rows = await self._database.fetch(_STORED, *self._owner, list(self._sweep.heads))
        return {address: _Log(*rest) for address, *rest in rows}

    def _unmatched(self) -> dict[str, int]:
        return {
            address: head
            for address, head in self._sweep.heads.items()
            if (log := self._before.get(address)) is None
            or (not log.erased and (log.stored != head or log.set_aside_for))
        }


async def _until_stored(database: Database, heads: Mapping[str, int], stall_timeout: float) -> bool:
    """Return once each address is stored to its head or set aside. False if they all stall."""
    last, progress_at = None, time.monotonic()
    while rows := await database.fetch(_BEHIND, list(heads), list(heads.values())):
        if (stored := {row[0]: row[1] for row in rows}) != last:
            last, progress_at = stored, time.monotonic()
        elif time.monotonic() - progress_at > stall_timeout:
            return False
        heads = {address: heads[address] for address in stored}
        await asyncio.sleep(_POLL + len(heads) / 20_000)
    return True
