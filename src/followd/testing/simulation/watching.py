"""What a simulator has seen, and waiting for it."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

RouteT = TypeVar("RouteT", bound=str)


@dataclass
class Traffic(Generic[RouteT]):
    by_route: Counter[RouteT] = field(default_factory=Counter)
    """Requests of each kind, whether served or refused."""
    open_streams: int = 0

    @property
    def requests(self) -> int:
        return self.by_route.total()


class Watchers:
    """Predicates that are checked at the moment of a change, so a brief state is not missed."""

    def __init__(self) -> None:
        self._waiting: dict[asyncio.Future[None], Callable[[], object]] = {}

    async def until(self, predicate: Callable[[], object]) -> None:
        if predicate():
            return
        holds = asyncio.get_running_loop().create_future()
        self._waiting[holds] = predicate
        try:
            await holds
        finally:
            del self._waiting[holds]

    def check(self) -> None:
        for holds, predicate in self._waiting.items():
            if holds.done():
                continue
            try:
                if predicate():
                    holds.set_result(None)
            except Exception as error:  # Belongs to the waiting test, not to the request.
                holds.set_exception(error)
