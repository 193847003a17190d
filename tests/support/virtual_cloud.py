"""Ingest's real jobs, scheduler, fetcher and budget against a model of the Cloud, in virtual time.

The model is their source, and stands in for the store by noting how long each Event took to arrive.
"""

import asyncio
import random
from collections import defaultdict
from contextlib import asynccontextmanager
from types import SimpleNamespace

from followd.event import Record
from followd.ingest.budget import Budget
from followd.ingest.jobs import Jobs
from followd.ingest.resources import Resources, Shared
from followd.observe.metrics import Metrics, SourceMetrics
from followd.settings import Settings
from followd.sources.source import Page, Quota, Rate, Unavailable
from followd.store.logs import StoredLog
from followd.store.memory import Memory
from tests.support.virtual_time import VirtualLoop

RATE = Rate(10, 120)
DEFAULT_STREAMS = Settings.model_fields["max_streams"].default
ROUND_TRIP = 0.04
NOTICE_INTERVAL = 0.25
STREAMED_PER_SECOND = 50_000

_RECORDS = []
"""Every log has the same Events, so each is made only once."""


def _records(after, upto):
    while (sequence := len(_RECORDS) + 1) <= upto:
        _RECORDS.append(Record(sequence, sequence, "t", None, b""))
    return _RECORDS[after:upto]


class VirtualCloud(VirtualLoop):
    name, installation, page_size, renumbers = "virtual", "default", 100, False
    unstored = 0
    """As `Writer.unstored`: the model stores at once."""

    def __init__(self, monkeypatch, max_streams=DEFAULT_STREAMS, free_streams=63):
        super().__init__()
        self.random = random.Random(1)
        self.free_streams = free_streams
        self.requests = self.throttled = self.refused_streams = self.peak_streams = 0
        self.neighbour_served = self.neighbour_refused = 0
        self.latencies = defaultdict(list)
        """Seconds from append to store, by the label that the Event was appended with."""
        self._logs = defaultdict(list)
        self._stored = defaultdict(int)
        self._moved = set()
        self._streams = {}
        self._tokens, self._counted_at = RATE.burst, 0

        for module in ("jobs", "fetcher", "requests"):
            monkeypatch.setattr(f"followd.ingest.{module}.time", self)
        self.budget = Budget(RATE, 0.25, 0)
        settings, metrics = SimpleNamespace(max_streams=max_streams), SourceMetrics(Metrics(), "v")
        shared = Shared(None, settings, metrics, None, None, Memory())
        resources = Resources(self, self.budget, None, shared)
        self.jobs = Jobs(resources, writer=self, on_stale=None)
        self.jobs.streams.allowed = True
        self.create_task(self._start_jobs())

    @property
    def backlog_left(self):
        return sum(len(log) - self._stored[key] for key, log in self._logs.items())

    @property
    def open_streams(self):
        return len(self._streams)

    def percentile(self, label, share):
        ordered = sorted(self.latencies[label])
        return ordered[min(int(share * len(ordered)), len(ordered) - 1)]

    def process(self, steps):
        """Run a generator that yields the seconds to wait."""
        if (seconds := next(steps, None)) is not None:
            self.after(seconds, self.process, steps)

    def backlog(self, keys, events):
        for key in keys:
            self._logs[key] += [(self.now, "backfill")] * events
            self._notice(key, live=False)

    def append(self, key, label="live"):
        self._logs[key].append((self.now, label))
        if stream := self._streams.get(key):
            self.after(ROUND_TRIP / 2, stream.wake)
        if not self._moved:
            self.after(NOTICE_INTERVAL, self._announce)
        self._moved.add(key)

    def neighbour(self, per_second):
        while True:
            yield self.random.expovariate(per_second)
            served = self._take_token()
            self.neighbour_served += served
            self.neighbour_refused += not served

    async def page(self, key, after, limit):
        head = len(self._logs[key])
        page = Page(_records(after, min(after + limit, head)), after + limit < head)
        await self._request()
        return page

    @asynccontextmanager
    async def stream(self, key, after):
        await self._request()
        if len(self._streams) >= self.free_streams:
            self.refused_streams += 1
            raise Unavailable("no stream is free", 503)
        self._streams[key] = stream = _Stream(self, self._logs[key], after)
        self.peak_streams = max(self.peak_streams, len(self._streams))
        try:
            yield stream
        finally:
            del self._streams[key]

    async def store(self, log, records, more=False):
        assert log.stored == self._stored[log.key], "two fetches of one log at once"
        last = records[-1]
        for appended, label in self._logs[log.key][log.stored : last.sequence]:
            self.latencies[label].append(self.now - appended)
        self._stored[log.key] = last.sequence
        log.advance(last.sequence, last.id)

    async def _start_jobs(self):
        while True:
            await self.jobs.may_start.wait(self.jobs.start(self))

    def _announce(self):
        for key in self._moved:
            if len(self._logs[key]) > self._stored[key]:
                self._notice(key, live=True)
        self._moved.clear()

    def _notice(self, key, live):
        head, stored = len(self._logs[key]), self._stored[key]
        row = StoredLog(key, key, head, stored, stored or None, live, False, False, False, None)
        self.jobs.scheduler.learn(row, self.now)
        self.jobs.may_start.ring()

    async def _request(self):
        self.requests += 1
        served, remaining = self._take_token(), int(self._tokens)
        await asyncio.sleep(ROUND_TRIP)
        self.budget.observe(Quota(RATE, remaining), self.now)
        if not served:
            self.throttled += 1
            raise Unavailable("too many requests", 429, retry_after=0.1)

    def _take_token(self):
        earned = (self.now - self._counted_at) * RATE.per_second
        self._tokens, self._counted_at = min(RATE.burst, self._tokens + earned), self.now
        served = self._tokens >= 1
        self._tokens -= served
        return served


class _Stream:
    """One log's stream, which the Cloud ends after five to ten minutes."""

    reopen_after = 0

    def __init__(self, cloud, log, after):
        self._cloud, self._log, self._after = cloud, log, after
        self._waiting = None
        lifetime = cloud.random.uniform(300, 600)
        self._ends_at = cloud.now + lifetime
        cloud.after(lifetime, self.wake)

    def wake(self):
        if self._waiting and not self._waiting.done():
            self._waiting.set_result(None)

    def __aiter__(self):
        return self

    async def __anext__(self):
        while (head := len(self._log)) <= self._after:
            if self._cloud.now >= self._ends_at:
                raise StopAsyncIteration
            # A bare future, since an asyncio.Event makes each of a million waits slower.
            self._waiting = self._cloud.create_future()
            await self._waiting
        records, self._after = _records(self._after, head), head
        if len(records) > self._cloud.page_size:
            await asyncio.sleep(len(records) / STREAMED_PER_SECOND)
        return Page(records)
