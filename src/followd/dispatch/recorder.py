"""Writing down what became of a handler's Events: in the store, the metrics and the log."""

import shlex
import time
from collections.abc import Callable

from followd.dispatch.calls import CallTimedOut
from followd.dispatch.decision import FailEvent, Leave, MarkSlow, Park, SkipEvent
from followd.dispatch.ending import Attempt, Ending
from followd.dispatch.group import Group
from followd.dispatch.log_limit import LogLimit
from followd.dispatch.retry_backoff import retry_wait
from followd.event import Event
from followd.observe.logs import log
from followd.observe.metrics import HandlerMetrics
from followd.observe.tracebacks import format_traceback
from followd.store.cursors import Cursors
from followd.text import explain, locate, printable

OnFailure = Callable[[BaseException, Event, str], None]
"""Is given each failure that has been pinned on an Event, and the handler's name."""


class Recorder:
    """Each write is a transaction of its own, after the attempt's has ended."""

    def __init__(
        self,
        name: str,
        cursors: Cursors,
        metrics: HandlerMetrics,
        retry_cap: float,
        on_failure: OnFailure,
    ) -> None:
        self._name = name
        self._cursors = cursors
        self._metrics = metrics
        self._retry_cap = retry_cap
        self._on_failure = on_failure
        self._limits = {
            entry: LogLimit(name, entry)
            for entry in ("handler_failed", "handler_recovered", "event_skipped")
        }

    def count(self, attempt: Attempt) -> None:
        metrics, group = self._metrics, attempt.group
        if attempt.error and attempt.ending is not Ending.FAILED:
            metrics.interruptions.inc()
            if attempt.ending is not Ending.HUNG:
                log.debug("handler_interrupted", handler=self._name, error=locate(attempt.error))
        elif attempt.ending is Ending.COMMITTED and attempt.handled:
            metrics.handled.inc(attempt.handled)
            metrics.duration.observe(attempt.seconds)
            if group.live:
                for age in group.ages[: attempt.handled]:
                    metrics.latency.observe(age + attempt.seconds)
            if group.failing:
                called = {event.log_id for event in group.events[: attempt.handled]}
                self._log_recoveries(group.failing & called)

    def count_call(self, group: Group, index: int, seconds: float) -> None:
        """For a listener's turn, whose calls are counted as each is recorded."""
        metrics = self._metrics
        metrics.handled.inc()
        metrics.duration.observe(seconds)
        if group.live:
            metrics.latency.observe(group.age_of(index) + time.monotonic() - group.claimed_at)
        if not index:
            self._log_recoveries(group.failing)

    def _log_recoveries(self, log_ids: set[str]) -> None:
        for log_id in log_ids:
            if self._limits["handler_recovered"].allows():
                log.info("handler_recovered", handler=self._name, log_id=log_id)

    async def leave(self, step: Leave) -> None:
        await self._cursors.leave(step.stops)

    async def park(self, step: Park) -> None:
        await self._cursors.park(step.waits)

    async def mark_slow(self, step: MarkSlow) -> None:
        log.warning("handler_slow", handler=self._name, log_id=step.event.log_id)
        await self._cursors.mark_slow(step.cursor)

    async def skip(self, step: SkipEvent) -> None:
        if await self._cursors.skip(step.cursor, step.event.sequence, printable(step.reason)):
            self._metrics.skips.inc()
            if self._limits["event_skipped"].allows():
                log.info("event_skipped", **self._about(step.event))

    async def fail(self, step: FailEvent) -> float | None:
        """Returns the seconds until the next try, or None if the cursor has changed meanwhile."""
        cursor, event, error, attempts = step
        wait, slow = retry_wait(error, attempts, self._retry_cap), isinstance(error, CallTimedOut)
        if not await self._cursors.fail(
            cursor,
            event.sequence,
            explain(error),
            wait,
            slow=slow,
            traceback=format_traceback(error),
        ):
            return None
        self._metrics.failures.inc()
        self._on_failure(error, event, self._name)
        if not self._limits["handler_failed"].allows():
            return wait
        command = ["followd", "failures", self._name, event.log_id]
        # Not the error's message, which may quote the Event.
        log.warning(
            "handler_failed",
            **self._about(event),
            attempts=attempts,
            retry_in=round(wait, 2),
            error=locate(error),
            remedy=f"`{shlex.join(command)}` has the Event and the traceback",
        )
        return wait

    def _about(self, event: Event) -> dict[str, object]:
        return {"handler": self._name, "log_id": event.log_id, "sequence": event.sequence}
