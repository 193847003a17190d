"""How an attempt at a group ended."""

from enum import Enum, auto
from typing import NamedTuple

from followd.dispatch.group import Group


class Ending(Enum):
    COMMITTED = auto()
    FAILED = auto()  # A call raised or timed out, or Postgres refused the commit.
    HUNG = auto()  # A call was given up before its timeout, for the sake of other logs.
    DEADLOCKED = auto()
    LOCK_TIMEOUT = auto()  # A group stopped waiting for a lock, before that became a deadlock.
    DISCONNECTED = auto()


class Attempt(NamedTuple):
    group: Group
    ending: Ending
    handled: int
    """Events that committed or, after an error, whose calls had returned."""
    seconds: float
    error: BaseException | None = None
    in_call: bool = False
    """The error came from the call for `group.events[handled]`, rather than from the commit."""
    longest_call: float = 0
    least_slice: float = 0
