"""A Session's Event log and the records beside it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple


class Decision(NamedTuple):
    """A `PUT .../decision` that the simulator accepted."""

    session_id: str
    interaction_id: str
    body: Any


@dataclass(slots=True)
class Session:
    id: str
    events: list[bytes] = field(default_factory=list)
    """Encoded once, when appended. The Event with sequence n is at index n - 1."""
    appended_at: float = 0.0
    noticed_at: float = 0.0
    """The time of the last append that a watermark can find."""
    hidden: Collection[int] = ()
    runs: dict[str, Any] = field(default_factory=dict)
    interactions: dict[str, Any] = field(default_factory=dict)

    @property
    def head(self) -> int:
        return len(self.events)

    def read(self, after: int, through: int) -> Iterator[tuple[int, bytes]]:
        """Sequences and Events, lazily: the log may be truncated while a replay is under way."""
        for sequence in range(after + 1, through + 1):
            if sequence > len(self.events):
                return
            if sequence not in self.hidden:
                yield sequence, self.events[sequence - 1]

    def page(self, after: int, limit: int) -> tuple[list[bytes], bool]:
        """The Events after a cursor, and whether more follow."""
        if self.hidden:
            events = [event for _, event in islice(self.read(after, self.head), limit + 1)]
        else:
            events = self.events[after : after + limit + 1]
        return events[:limit], len(events) > limit
