"""Notices on their way to the store. Adding one never waits: the Cloud drops slow readers."""

import random
import re
import time
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from followd.event import Notice
from followd.ingest.resources import Resources
from followd.observe.logs import log
from followd.sources.source import SourceError
from followd.store.logs import Checkpoint
from followd.store.waits import Known
from followd.text import printable

LONGEST_ADDRESS = 2400
"""In bytes: what a Postgres index can hold."""
_ID_RULE = f"an id must be printable, within {LONGEST_ADDRESS} bytes, and not end in #N"
_SUCCESSOR = re.compile(r"#\d+$")
_NOTICES_A_WRITE = 500
_DAY = 86400
MARGIN = 1.0
"""How long after an Event's time its notice may still be on its way, in seconds."""


def is_followable(address: str) -> bool:
    """An id that ends like `#2` is not: it could collide with that of a rewound log's successor."""
    fits = address.isprintable() and len(address.encode()) <= LONGEST_ADDRESS
    return fits and not _SUCCESSOR.search(address)


class Delivery(NamedTuple):
    notices: list[Notice]
    watermark: str | None
    """Set only when no notice before it is still in the inbox."""
    swept: bool | None


class Inbox:
    """The leader's `Feed`. Owns the unsaved notices, at most one for each log, and watermark."""

    def __init__(
        self,
        resources: Resources,
        checkpoint: Checkpoint,
        on_change: Callable[[], None],
        on_connection: Callable[[bool, SourceError | None], None],
    ) -> None:
        self.watermark = checkpoint.watermark
        self._source_shortcomings: list[str] = []
        self.error: SourceError | None = None
        """Set while notices keep being malformed and no sweep has made up for them."""
        self._has_missed = False
        source = resources.source
        self._named = {"source": source.name, "installation": source.installation}
        self._logs = resources.logs
        self._unheard: set[str] = set()
        """The stored logs that the source asked for, and has shown no head of so far."""
        interval = resources.shared.settings.sweep_interval.total_seconds()
        # Installations that were first swept together must not be swept together ever after.
        self._sweep_interval = interval = interval * random.uniform(0.9, 1)
        age = interval if checkpoint.sweep_age is None else checkpoint.sweep_age
        self._sweep_at = time.monotonic() + interval - age
        self._metrics = resources.shared.metrics
        self._on_change = on_change
        self._on_connection = on_connection
        self._live: dict[str, Notice] = {}
        self._backfill: dict[str, Notice] = {}
        self._refused: set[str] = set()
        self._unsaved_watermark: str | None = None
        self._unsaved_sweep: bool | None = None
        self._sweep_paused = False
        self.known: Known | None = None
        """Up to when every move has been announced, and its notice saved."""
        self._heard: Known | None = None
        self._heard_when_taken: Known | None = None
        self._saving = False
        self._blocked_seconds = resources.shared.blocked_seconds
        self._blocked_when_heard = self._blocked_seconds()

    @property
    def shortcomings(self) -> list[str]:
        """What is not followed although the source is connected."""
        refused = [f"log {each} is not followed: {_ID_RULE}" for each in islice(self._refused, 3)]
        return self._source_shortcomings + refused

    @property
    def sweep_due(self) -> bool:
        return time.monotonic() >= self._sweep_at

    @property
    def awaits_heads(self) -> bool:
        """Whether a sweep may still tell of pending logs that the store does not know."""
        return bool(self._backfill) or (self.sweep_due and not self._sweep_paused)

    async def addresses(self) -> list[str]:
        addresses = await self._logs.addresses()
        self._unheard = set(addresses)
        return addresses

    def announce(self, notice: Notice) -> None:
        address = notice.address
        if notice.head:
            self._unheard.discard(address)
        if not is_followable(address):
            self._refuse(address)
            return
        self._metrics.notices.inc()
        if earlier := self._live.get(address) or self._backfill.pop(address, None):
            notice = max(notice, earlier, key=lambda each: each.head)._replace(
                live=notice.live or earlier.live,
                must_reread=notice.must_reread or earlier.must_reread,
            )
        (self._live if notice.live else self._backfill)[address] = notice
        self._on_change()

    def _refuse(self, address: str) -> None:
        self._metrics.malformed_notices.inc()
        if (shown := printable(address, 200)) not in self._refused:
            self._refused.add(shown)
            log.error("log_not_followed", log_id=shown, remedy=_ID_RULE)

    def mark(self, watermark: str) -> None:
        self.watermark = self._unsaved_watermark = watermark
        self._on_change()

    def heard(self, monotonic: float, dated: float) -> None:
        # What was just read may have lain in its socket for as long as this process stood still,
        # and the connection may have died since.
        before, self._blocked_when_heard = self._blocked_when_heard, self._blocked_seconds()
        margin = MARGIN + self._blocked_when_heard - before
        if self.sweep_due:  # A notice may have been missed.
            return
        heard = Known(monotonic - margin, min(dated, time.time() + _DAY) - margin)
        self._heard = max(heard, self._heard or heard)
        if not (self._live or self._backfill or self._saving):
            self.known = self._heard

    def sweeping(self, *, paused: bool) -> None:
        self._sweep_paused = paused
        if not self.sweep_due:
            self._owe_sweep()

    def _owe_sweep(self) -> None:
        self._sweep_at = 0
        self._unsaved_sweep = False
        self._on_change()

    def swept(self) -> None:
        # A log that the sweep left out may have been forbidden while no leader was watching.
        while self._unheard:
            self.announce(Notice(self._unheard.pop(), 0, live=False, must_reread=True))
        self._metrics.sweeps.inc()
        self._has_missed, self.error = False, None
        self._sweep_at = time.monotonic() + self._sweep_interval
        self._unsaved_sweep = True
        self._on_change()

    def malformed(self) -> None:
        self._metrics.malformed_notices.inc()
        if not self._has_missed:
            log.warning("notice_malformed", remedy="none needed: a sweep follows")
        elif not self.error:
            self.error = SourceError("its notices cannot be read, so new Events may be missing")
            log.error("source_unavailable", **self._named, error=str(self.error))
        self._has_missed = True
        self._owe_sweep()

    def falls_short(self, shortcomings: list[str]) -> None:
        for shortcoming in shortcomings:
            if shortcoming not in self._source_shortcomings:
                log.warning("source_limited", remedy=shortcoming)
        self._source_shortcomings = list(shortcomings)

    def connected(self) -> None:
        self._on_connection(True, None)

    def disconnected(self, error: SourceError | None) -> None:
        self._sweep_paused = False
        self._on_connection(False, error)

    def __bool__(self) -> bool:
        unsaved = self._unsaved_watermark is not None or self._unsaved_sweep is not None
        return bool(self._live or self._backfill or unsaved)

    @property
    def unsaved_addresses(self) -> list[str]:
        return [*self._live, *self._backfill]

    def take(self) -> Delivery:
        """The next few notices, live ones first: a sweep must not hold them up."""
        notices = _take(self._live, _NOTICES_A_WRITE)
        notices += _take(self._backfill, _NOTICES_A_WRITE - len(notices))
        self._saving = True
        if self._live or self._backfill:
            return Delivery(notices, None, None)
        self._heard_when_taken = self._heard
        delivery = Delivery(notices, self._unsaved_watermark, self._unsaved_sweep)
        self._unsaved_watermark = self._unsaved_sweep = None
        return delivery

    def saved(self) -> None:
        """What `take` last gave is in the store."""
        heard = self._heard_when_taken if self._live or self._backfill else self._heard
        self.known, self._heard_when_taken, self._saving = heard or self.known, None, False


def _take(lane: dict[str, Notice], most: int) -> list[Notice]:
    return [lane.pop(address) for address in list(islice(lane, most))]
