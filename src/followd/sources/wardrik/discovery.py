"""Finding every agent, and having each one watched."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from typing import NoReturn
from urllib.parse import quote

from followd.event import Notice
from followd.sources.http import Api
from followd.sources.source import Feed, Page, Refused, SourceError
from followd.sources.wardrik import wire
from followd.sources.wardrik.addresses import AUDIT, Conversation
from followd.sources.wardrik.agent_group import AgentGroup
from followd.sources.wardrik.audit import PAGE_SIZE, AuditScan
from followd.sources.wardrik.hidden_logs import HiddenLogs, some_of
from followd.sources.wardrik.reporter import Reporter

_AUDIT_POLL = 1.0
_AUDIT_RETRY = 60.0
_LISTING = 60.0
_LISTING_WITHOUT_AUDIT = 3.0
_LONGEST_ID = 255


class Discovery:
    """Owns the set of agents, which only grows. The audit log names those a listing misses."""

    def __init__(
        self, api: Api, feed: Feed, read: Callable[[str, int, int], Awaitable[Page]]
    ) -> None:
        self._api = api
        self._feed = feed
        self._audit = AuditScan(read, feed, self._follow)
        self._hidden = HiddenLogs(read, feed, self._report)
        self._reporter = Reporter(feed)
        self._groups: list[AgentGroup] = []
        self._group_of: dict[str, AgentGroup] = {}
        self._tasks = asyncio.TaskGroup()
        self._audit_at = self._list_at = 0.0
        self._audit_read_at = -math.inf
        self._audit_error: SourceError | None = None
        self._listing_error: SourceError | None = None
        self._audit_forbidden = False
        self._impossible_ids: set[str] = set()
        self._headless: set[Conversation] = set()
        """The logs that existed at the last listing, and have shown no head since."""
        self._unlisted: set[str] = set()
        """The agents that the audit log had named as living, and the last listing left out."""
        self._listed = self._swept = False
        self._sweeping = True

    async def run(self) -> NoReturn:
        async with self._tasks:
            self._tasks.create_task(self._hidden.run())
            addresses = await self._feed.addresses()
            for agent in {Conversation.at(each).agent for each in addresses if each != AUDIT}:
                self._watch(agent)
            while True:
                await self._scan_audit()
                await self._list_agents()
                if self._feed.sweep_due and not self._sweeping:
                    self._sweeping = True
                    self._reread_all()
                self._report()
                await asyncio.sleep(_AUDIT_POLL)

    async def _scan_audit(self) -> None:
        now = time.monotonic()
        if now < self._audit_at:
            return
        try:
            whole = await self._audit.catch_up()
        except SourceError as error:
            self._audit_forbidden = isinstance(error, Refused) and error.gone
            if self._audit_forbidden:
                self._audit_at = now + _AUDIT_RETRY
                self._audit.living.clear()
            self._audit_error = error
            self._list_at = min(self._list_at, now + _LISTING_WITHOUT_AUDIT)
        else:
            self._audit_error, self._audit_forbidden = None, False
            self._audit_read_at = now
            if not whole:
                self._list_at = now
                self._reread_all()  # If the audit log was restored, so was every other log.

    def _reread_all(self) -> None:
        for group in self._groups:
            group.reread_all()

    async def _list_agents(self) -> None:
        if time.monotonic() < self._list_at:
            return
        logs = set()
        try:
            async for log in self._listing():
                logs.add(log)
                if log.agent not in self._group_of:
                    self._follow(log.agent)
        except SourceError as error:
            self._listing_error = error
        else:
            self._listing_error, self._listed = None, True
            self._unlisted = self._audit.living - {log.agent for log in logs}
            logs |= set(map(Conversation, self._unlisted))
            self._headless = {log for log in logs if log.agent in self._group_of}
        failing = self._audit_error or self._listing_error
        self._list_at = time.monotonic() + (_LISTING_WITHOUT_AUDIT if failing else _LISTING)

    async def _listing(self) -> AsyncIterator[Conversation]:
        bookmark = None
        while True:
            after = "" if bookmark is None else f"&after={quote(bookmark, safe='')}"
            reply = await self._api.request(f"/v1/agents?limit={PAGE_SIZE}{after}")
            logs, following = wire.listing(reply)
            for log in logs:
                yield log
            if following in (None, bookmark):
                return
            bookmark = following

    def _follow(self, agent: str) -> None:
        if group := self._group_of.get(agent):
            group.reopen()
        elif 0 < len(agent) <= _LONGEST_ID:
            # Its row in the store keeps it followed, even if it is forgotten while we are down.
            self._feed.announce(Notice(Conversation(agent).address, 0, live=False))
            self._watch(agent)
        else:
            self._impossible_ids.add(repr(agent[:60]))

    def _watch(self, agent: str) -> None:
        if not (self._groups and self._groups[-1].add(agent)):
            group = AgentGroup(self._api, self._feed, self._report, live=self._swept)
            group.add(agent)
            self._groups.append(group)
            self._tasks.create_task(group.run())
        self._group_of[agent] = self._groups[-1]

    def _has_head(self, log: Conversation) -> bool:
        return log.agent in self._group_of and log in self._group_of[log.agent].heads

    def _report(self) -> None:
        self._headless = {log for log in self._headless if not self._has_head(log)}
        self._hidden.suspect(
            {log for log in self._headless if log.agent in self._group_of[log.agent].agents_read}
        )
        failures = {
            "agent listing": self._listing_error,
            "heads": _first(group.error for group in self._groups),
            "audit log": None if self._audit_forbidden else self._audit_error,
        }
        stream_error = _first(group.stream_error for group in self._groups)
        if self._listed or any(failures.values()):
            self._reporter.report(failures, stream_error, self._shortcomings())
        # The sweep also waits for all that `doctor` should be told, since `doctor` ends with it.
        if (
            self._sweeping
            and self._listed
            and not any(failures.values())
            and self._hidden.all_checked
            and all(group.swept and not group.stream_in_doubt for group in self._groups)
        ):
            self._sweeping, self._swept = False, True
            self._feed.swept()
        # Only the end of the first sweep shows which stored logs have been forbidden meanwhile.
        if self._swept and not any(failures.values()) and all(each.swept for each in self._groups):
            self._tell_heard()

    def _tell_heard(self) -> None:
        """Wardrik does not tell its time, so this machine's stands in for it."""
        moments = [group.heard_at for group in self._groups]
        moments += [] if self._audit_forbidden else [self._audit_read_at]
        if (heard := min(moments, default=-math.inf)) > -math.inf:
            self._feed.heard(heard, time.time() - (time.monotonic() - heard))

    def _shortcomings(self) -> Iterator[str]:
        if self._audit_forbidden:
            yield (
                "the key cannot read the audit log, so there are no audit Events and an "
                "agent that lives only for seconds may be missed; grant it the `audit` verb"
            )
        yield from self._hidden.shortcomings()
        living = self._unlisted & self._audit.living
        if unlisted := [agent for agent in living if self._has_head(Conversation(agent))]:
            yield (
                f"the key cannot list these agents: {some_of(unlisted)}, so it misses any like "
                "them that the audit log no longer names; grant it the `read` verb on kind `agent`"
            )
        if self._impossible_ids:
            yield (
                f"these agents are not followed: {some_of(self._impossible_ids)}; "
                f"give each an id of 1 to {_LONGEST_ID} characters"
            )


def _first(errors: Iterable[SourceError | None]) -> SourceError | None:
    return next(filter(None, errors), None)
