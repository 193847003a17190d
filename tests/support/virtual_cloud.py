"""The scheduler and its budget against a model of the Cloud, in virtual time."""

import heapq
import itertools
import math
import random
from collections import defaultdict

from followd.ingest.borrowing import Borrowing
from followd.ingest.budget import Budget
from followd.ingest.scheduler import Scheduler
from followd.sources.source import Quota, Rate
from followd.store.logs import StoredLog

RATE = Rate(10, 120)
ROUND_TRIP = 0.04
NOTICE_INTERVAL = 0.25
STREAMED_PER_SECOND = 50_000


class VirtualCloud:
    def __init__(self, max_streams=31, free_streams=63, reserve=0.25):
        self.now = 0.0
        self.random = random.Random(1)
        self.free_streams = free_streams
        self.requests = self.throttled = self.refused_streams = self.peak_streams = 0
        self.neighbour_served = self.neighbour_refused = 0
        self.latencies = defaultdict(list)
        """Seconds from append to store, by the label that the Event was appended with."""
        self.scheduler = Scheduler(Budget(RATE, reserve, 0), Borrowing(max_streams, 100))
        self.scheduler.borrowing.allowed = True
        self._logs = defaultdict(list)
        self._stored = defaultdict(int)
        self._moved = set()
        self._streams = {}
        self._tokens, self._counted_at = RATE.burst, 0
        self._timers, self._order = [], itertools.count()
        self._wake_at = math.inf

    @property
    def unstored(self):
        return sum(len(log) - self._stored[key] for key, log in self._logs.items())

    def percentile(self, label, share):
        ordered = sorted(self.latencies[label])
        return ordered[min(int(share * len(ordered)), len(ordered) - 1)]

    def after(self, seconds, action, *args):
        heapq.heappush(self._timers, (self.now + seconds, next(self._order), action, args))

    def process(self, steps):
        """Run a generator that yields the seconds to wait."""
        if (seconds := next(steps, None)) is not None:
            self.after(seconds, self.process, steps)

    def run(self, seconds):
        end = self.now + seconds
        while self._timers and self._timers[0][0] <= end:
            self.now, _, action, args = heapq.heappop(self._timers)
            action(*args)
        self.now = end

    def backlog(self, keys, events):
        for key in keys:
            self._logs[key] = [(self.now, "backfill")] * events
            self._learn(key, live=False)
        self._pump()

    def append(self, key, label="live"):
        self._logs[key].append((self.now, label))
        if key in self._streams:
            self._store(self._streams[key].log, len(self._logs[key]), self.now + ROUND_TRIP / 2)
        if not self._moved:
            self.after(NOTICE_INTERVAL, self._announce)
        self._moved.add(key)

    def neighbour(self, per_second):
        while True:
            yield self.random.expovariate(per_second)
            served = self._take_token()
            self.neighbour_served += served
            self.neighbour_refused += not served

    def _announce(self):
        for key in self._moved:
            if len(self._logs[key]) > self._stored[key]:
                self._learn(key, live=True)
        self._moved.clear()
        self._pump()

    def _learn(self, key, live):
        head, stored = len(self._logs[key]), self._stored[key]
        row = StoredLog(key, str(key), head, stored, None, live, False, False, False, None)
        self.scheduler.learn(row, self.now)

    def _pump(self):
        for log in self.scheduler.streams_to_give_back(self.now):
            if log.key in self._streams:
                self._close(self._streams[log.key])
        while job := self.scheduler.next_job(self.now):
            if job.replaces:
                self._close(self._streams[job.replaces.key])
            self.requests += 1
            served = self._take_token()
            head = len(self._logs[job.log.key])
            self.after(ROUND_TRIP, self._reply, job, served, int(self._tokens), head)
        wake_at = self.now + max(self.scheduler.delay(self.now), 0.001)
        if wake_at < self._wake_at or self._wake_at <= self.now:
            self._wake_at = wake_at
            self.after(
                wake_at - self.now, lambda: self._wake_at <= self.now + 1e-9 and self._wake()
            )

    def _wake(self):
        self._wake_at = math.inf
        self._pump()

    def _take_token(self):
        earned = (self.now - self._counted_at) * RATE.per_second
        self._tokens, self._counted_at = min(RATE.burst, self._tokens + earned), self.now
        served = self._tokens >= 1
        self._tokens -= served
        return served

    def _reply(self, job, served, remaining, head):
        scheduler, log = self.scheduler, job.log
        scheduler.budget.observe(Quota(RATE, remaining), self.now)
        if not served:
            self.throttled += 1
            scheduler.budget.throttled(0.1, self.now)
            scheduler.finish(job, self.now)
        elif job.kind == "page":
            self._store(log, min(head, log.stored + 100), self.now)
            scheduler.finish(job, self.now)
        elif len(self._streams) >= self.free_streams:
            self.refused_streams += 1
            scheduler.borrowing.refused(self.now)
            scheduler.finish(job, self.now)
        else:
            self._open(job)
        self._pump()

    def _open(self, job):
        log = job.log
        self._streams[log.key] = job
        self.peak_streams = max(self.peak_streams, len(self._streams))
        self.scheduler.borrowing.opened(log)
        replay = (len(self._logs[log.key]) - log.stored) / STREAMED_PER_SECOND
        self._store(log, len(self._logs[log.key]), self.now + replay)
        self.after(self.random.uniform(300, 600) if log.live else replay, self._expire, job)

    def _expire(self, job):
        if self._streams.get(job.log.key) is job:
            self._close(job)
            self._pump()

    def _close(self, job):
        del self._streams[job.log.key]
        self.scheduler.finish(job, self.now)

    def _store(self, log, upto, at):
        assert log.stored == self._stored[log.key], "two fetches of one log at once"
        for appended, label in self._logs[log.key][log.stored : upto]:
            self.latencies[label].append(at - appended)
        if log.key in self._streams:
            self.scheduler.streamed(log, upto > log.head, self.now)
        log.stored = self._stored[log.key] = upto
        log.head = max(log.head, upto)
