"""Making up old Sessions in bulk."""

import string
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cached_property
from random import Random

from followd.testing.simulation.encoding import encode, timestamp

from . import wire
from .sessions import Session

_DAY = 86_400


class History:
    """Seeded ids, text and logs. The content of `data` is invented."""

    def __init__(self, seed: int) -> None:
        self._random = Random(seed)

    def new_id(self) -> str:
        return self._uuid().decode()

    @cached_property
    def _prose(self) -> bytes:
        # Words with Zipf frequencies compress about as language does. Repeated padding would
        # flatter any store that compresses.
        random = self._random
        words = [
            "".join(random.choices(string.ascii_lowercase, k=random.randint(2, 9)))
            for _ in range(2000)
        ]
        weights = [1 / rank for rank in range(1, len(words) + 1)]
        return " ".join(random.choices(words, weights, k=50_000)).encode()

    def text(self, length: int) -> bytes:
        prose = self._prose
        if length > len(prose) // 2:
            prose *= length // len(prose) + 2
        start = int(self._random.random() * (len(prose) - length))
        return prose[start : start + length]

    def old_sessions(self, sessions: int, events: int, size: int) -> Iterator[Session]:
        for _ in range(sessions):
            moved_at = int(time.time()) - self._random.randint(2 * _DAY, 30 * _DAY)
            session = Session(self.new_id(), appended_at=moved_at, noticed_at=moved_at)
            template = self._template(session)
            length = max(0, size - len(template % (self._uuid(), events, b"")))
            session.events = [
                template % (self._uuid(), sequence, self.text(length))
                for sequence in range(1, events + 1)
            ]
            yield session

    def _template(self, session: Session) -> bytes:
        """An envelope with holes for id, sequence and text: far cheaper than encoding each one."""
        created_at = timestamp(datetime.fromtimestamp(session.appended_at, UTC))
        envelope = wire.envelope(
            "%b", "wamp.run.progress", created_at, "%d", session.id, self.new_id(), {"text": "%b"}
        )
        return encode(envelope).replace(b'"%d"', b"%d")

    def _uuid(self) -> bytes:
        """Version 4, at a fraction of the cost of `uuid.UUID`."""
        digits = b"%030x" % self._random.getrandbits(120)
        parts = digits[:8], digits[8:12], digits[12:15], digits[15:18], digits[18:]
        return b"%b-%b-4%b-8%b-%b" % parts
