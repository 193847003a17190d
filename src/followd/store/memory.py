"""A replica's one budget for the Events that are on their way to the store, or from it.

It counts the bytes of their JSON, of which a few copies exist at a time. There are three lanes:

- Small live pages have room of their own, so they wait for nothing but each other.
- Ingest's other pages, and the large pages that handlers get, share the rest. Each of the two can
  always have a third of it, so a stuck handler cannot stop ingest, nor a backfill the handlers.

A lane admits pages while it has any room, and its owners take turns. A reply may turn out larger
than was expected. Half-read replies could then fill a lane for good, so one at a time reads on
without room.
"""

import asyncio
from collections import OrderedDict, deque
from typing import Self

from followd.store.page_cache import PageCache

_SHARED_ROOM = 48 * 2**20
_LIVE_ROOM = 32 * 2**20
_SMALL = 2**18


class Memory:
    """Owns the lanes. An owner that holds nothing leaves no trace in them."""

    def __init__(self, room: int = _SHARED_ROOM) -> None:
        self._live, self._ingest, self._dispatch = _Lane(_LIVE_ROOM), _Lane(room), _Lane(room)
        self._ingest.rival, self._dispatch.rival = self._dispatch, self._ingest
        self.page_cache = PageCache()
        """It has room of its own."""

    @property
    def held(self) -> int:
        return self._live.held + self._ingest.held + self._dispatch.held

    def for_ingest(self, owner: "Owner", *, live: bool) -> "Hold":
        return Hold(owner, self._live if live else self._ingest, self._ingest)

    def for_dispatch(self, owner: "Owner") -> "Hold":
        return Hold(owner, self._dispatch, self._dispatch)


class Owner:
    """One leader or handler. Those that wait are served in turn, however much each asks for."""

    waiting = 0
    """How many of its holds are waiting."""


class Hold:
    """The bytes of one page. It starts empty, and gives them back at the end of a `with` block."""

    __slots__ = ("_lane", "_large_lane", "_usual_lane", "owner", "size")

    def __init__(self, owner: Owner, lane: "_Lane", large_lane: "_Lane") -> None:
        self.owner = owner
        self.size = 0
        self._lane = self._usual_lane = lane
        self._large_lane = large_lane

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def try_reserve(self, size: int) -> bool:
        """Take room for bytes that are yet to be read, if that needs no waiting."""
        if free := self._lane.has_room and not self._lane.queues:
            self.resize(size)
        return free

    async def reserve(self, size: int) -> None:
        if not self.try_reserve(size):
            turn = _Turn(self, size, asyncio.get_running_loop().create_future())
            self._lane.queues.setdefault(self.owner, deque()).append(turn)
            self._lane.serve()
            await turn.wait()

    async def grow(self, size: int) -> None:
        """Count bytes that have been read already, and return once more may be."""
        if size <= self.size:
            return
        if size > _SMALL and self._lane is not self._large_lane:
            self.release()
            self._lane = self._large_lane
        self.resize(size)
        lane = self._lane
        if lane is self._large_lane and not lane.has_room and lane.overdrawn is not self:
            turn = _Turn(self, size, asyncio.get_running_loop().create_future())
            lane.half_read.append(turn)
            lane.serve()
            await turn.wait()

    def resize(self, size: int) -> None:
        self._lane.held += size - self.size
        self.size = size

    def release(self) -> None:
        """It may be used again afterwards."""
        lane, self._lane = self._lane, self._usual_lane
        lane.held -= self.size
        self.size = 0
        if lane.overdrawn is self:
            lane.overdrawn = None
            lane.admit_next()  # Or replies that keep outgrowing the live lane would starve it.
        lane.serve()
        if lane.rival:
            lane.rival.serve()


class _Turn:
    """A hold's place in a queue. One whose task was cancelled is dropped when it is reached."""

    def __init__(self, hold: Hold, size: int, come: asyncio.Future[None]) -> None:
        self.hold = hold
        self._size = size
        self._come = come

    async def wait(self) -> None:
        self.hold.owner.waiting += 1
        try:
            await self._come
        finally:
            self.hold.owner.waiting -= 1

    def grant(self) -> bool:
        if wanted := not self._come.done():
            self.hold.resize(self._size)
            self._come.set_result(None)
        return wanted


class _Lane:
    def __init__(self, room: int) -> None:
        self.held = 0
        self.rival: _Lane | None = None
        self.queues: OrderedDict[Owner, deque[_Turn]] = OrderedDict()
        self.half_read: deque[_Turn] = deque()
        self.overdrawn: Hold | None = None
        """The one reply that may read on without room."""
        self._room = room

    @property
    def has_room(self) -> bool:
        rivals = min(self.rival.held, self._room * 2 // 3) if self.rival else 0
        return self.held + rivals < self._room

    def serve(self) -> None:
        while self.half_read and (self.has_room or not self.overdrawn):
            turn = self.half_read.popleft()
            if turn.grant() and not self.has_room:
                self.overdrawn = turn.hold
        while self.queues and self.has_room:
            self.admit_next()

    def admit_next(self) -> None:
        while self.queues:
            owner, queue = self.queues.popitem(last=False)
            granted = queue.popleft().grant()
            if queue:
                self.queues[owner] = queue
            if granted:
                return
