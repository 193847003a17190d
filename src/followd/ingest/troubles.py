"""What becomes of a log that cannot go on."""

from collections.abc import Callable

from followd.backoff import backoff
from followd.event import Record
from followd.ingest.continuity import Trouble
from followd.ingest.tracked import TrackedLog
from followd.observe.logs import log as logger
from followd.sources.source import Page, Source, Unreadable
from followd.store.logs import NOTHING_THERE, Logs

_TRIES = 5


class Troubles:
    def __init__(self, source: Source, logs: Logs, pay: Callable[[], None]) -> None:
        self._source = source
        self._logs = logs
        self._pay = pay

    async def meet(self, log: TrackedLog, trouble: Trouble) -> float:
        """Returns the seconds after which to try again, or 0 with the log marked `stale`."""
        log.failures += 1
        known = log.trouble is not None and log.trouble.startswith(f"{trouble.summary}:")
        accepted = log.accepted and known
        if not (trouble.certain or known or log.failures >= _TRIES):
            return backoff(log.failures, first=0.25, cap=5)
        renumbered = self._source.renumbers and trouble.kind in ("differs", "missing")
        if renumbered or (accepted and trouble.kind == "differs"):
            await self._begin_anew(log)
        elif accepted:
            to = log.head if trouble.resume_after is None else trouble.resume_after
            last_id = NOTHING_THERE if trouble.kind == "missing" else None
            await self._logs.jump(log.key, log.stored, to, last_id, trouble.reason)
            logger.warning("gap_accepted", log_id=log.address, first=log.stored + 1, last=to)
        else:
            await self._logs.set_aside(log.key, log.stored, trouble.reason)
            if not known:
                logger.error(
                    "log_set_aside",
                    log_id=log.address,
                    reason=trouble.reason,
                    remedy="it is tried again now and then; `followd accept-gap` goes on past it",
                )
        log.stale = True
        return 0

    async def _begin_anew(self, log: TrackedLog) -> None:
        survivor = await self._last_survivor(log)
        shared, shared_id = (survivor.sequence, survivor.id) if survivor else (0, None)
        if shared == log.stored >= log.head:
            await self._logs.confirm(log.key)  # A false alarm: nothing is missing after all.
        elif new_id := await self._logs.restart(log.key, log.stored, shared, shared_id):
            logger.warning("log_rewound", log_id=log.address, shared=shared, goes_on_as=new_id)

    async def _last_survivor(self, log: TrackedLog) -> Record | None:
        """The source's last Event that has been stored before, and must not be handled twice.

        It lies past `log.stored` if a backup has brought back what an earlier rewind took.
        No bisection finds it: a backup may also hold older Events that were never stored.
        """
        upto, size = await self._logs.furthest(log.address), self._source.page_size
        while upto:
            size = min(size, upto)
            self._pay()
            try:
                page = await self._source.page(log.address, upto - size, size)
            except Unreadable as error:
                page = Page([], flaw=str(error))
            if page.flaw and size > 1:
                size //= 2  # The Events behind a broken one are not on the page.
            elif survivor := await self._logs.last_held(log.address, page.records):
                return survivor
            elif page.records and page.records[0].marks_loss:
                break
            else:
                upto, size = upto - size, min(2 * size, self._source.page_size)
        return None
