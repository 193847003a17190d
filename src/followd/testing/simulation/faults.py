"""Wrong answers that wait for the requests they are meant for."""

from dataclasses import dataclass
from typing import Generic, TypeVar

AnswerT = TypeVar("AnswerT")


@dataclass
class _Planned(Generic[AnswerT]):
    times: int
    route: str | None
    target: str | None
    answer: AnswerT


class PlannedFaults(Generic[AnswerT]):
    """A fault's target is a Session or an agent. None, as target or route, matches any."""

    def __init__(self) -> None:
        self._planned: list[_Planned[AnswerT]] = []

    @property
    def pending(self) -> int:
        """How many planned failures no request has met yet."""
        return sum(planned.times for planned in self._planned)

    def clear(self) -> None:
        """Forget the planned failures."""
        self._planned.clear()

    def take(self, route: str, *targets: str | None) -> AnswerT | None:
        """Use up the first failure that is planned for such a request."""
        for planned in self._planned:
            if planned.route in (None, route) and planned.target in (None, *targets):
                planned.times -= 1
                self._planned = [each for each in self._planned if each.times]
                return planned.answer
        return None

    def _plan(self, times: int, route: str | None, target: str | None, answer: AnswerT) -> None:
        if times > 0:
            self._planned.append(_Planned(times, route, target, answer))
