"""For the user's own programs: waiting for a Run and reading a log, with only Postgres."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator
from typing import Self

from followd.errors import FollowdError
from followd.event import Event
from followd.handler import RUNS_HANDLER
from followd.settings import postgres_url, schema_name, variable
from followd.store import directory, handlers, interactions, reading
from followd.store.database import Database, DatabaseUnavailable
from followd.store.interactions import Interaction
from followd.store.migrate import require_current
from followd.store.news import News
from followd.store.reading import Question
from followd.text import printable

_CONNECTIONS = 3


class Client:
    """Connects on first use. Keep one for the life of your program, and `close` it at the end.

    All its waiters share a few connections, and wait on through an outage of Postgres.
    `schema` defaults to `FOLLOWD_SCHEMA` in the environment, else `followd`.
    """

    def __init__(self, dsn: str, *, schema: str | None = None) -> None:
        schema = schema or os.environ.get(variable("database_schema")) or "followd"
        try:
            self._url, self._schema = postgres_url(dsn), schema_name(schema)
        except ValueError as error:
            raise FollowdError(f"Client's dsn or schema {error}") from None
        self._opened: tuple[Database, News] | None = None
        self._opening = asyncio.Lock()
        self._closed = False
        self._known_handlers: set[str] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        opened, self._opened, self._closed = self._opened, None, True
        if opened:
            await opened[1].close()
            await opened[0].close()

    async def wait_for_run(
        self, log_id: str, run_id: str, *, after: str | None = None, timeout: float | None = None
    ) -> Event:
        """The Event that ends the Run, whether that is still queued, running or long over.

        With `after`, return only once that handler has committed the Event, so that you can read
        what it wrote. Raises TimeoutError after `timeout` seconds.
        """
        question = Question(_text("log_id", log_id), _text("run_id", run_id), after)
        async with asyncio.timeout(timeout):
            database, news = await self._open()
            if after is not None and _text("after", after) not in self._known_handlers:
                await handlers.find_undropped(database, after)
                self._known_handlers.add(after)
            ended_at = None
            with news.subscribed("runs", log_id) as bell:
                while True:
                    await self._open()
                    state, _, ending, owed_after = await news.ask(question)
                    if state == "erased":
                        raise FollowdError(f"the log {printable(log_id)!r} was erased")
                    if ending and (owed_after is None or owed_after >= ending.sequence):
                        return ending
                    ended_at = ended_at or (ending and time.monotonic())
                    await bell.wait(_look_again_in(ended_at) if ended_at else None)

    async def events(self, log_id: str, *, after: int | None = None) -> AsyncGenerator[Event, None]:
        """The log's Events after that sequence: those that are stored, then each new one.

        Without `after` it starts at the oldest that is kept. It raises rather than pass over
        Events that were pruned, and ends only if the log is erased or rewound.
        """
        database, news = await self._open()
        position = after or 0
        with news.subscribed("logs", _text("log_id", log_id)) as bell:
            while True:
                await self._open()
                state, stored, _, _ = await news.ask(Question(log_id))
                if stored <= position:
                    if state not in (None, "open"):
                        return
                    await bell.wait()
                    continue
                try:
                    events, upto, pruned = await reading.read(database, log_id, position)
                except DatabaseUnavailable:
                    await bell.wait()
                    continue
                if after is not None and pruned > position:
                    raise FollowdError(
                        f"the Events up to {pruned} have been pruned; "
                        f"pass after={pruned} or later, or leave `after` out"
                    )
                after = position = upto
                for event in events:
                    yield event

    async def open_interactions(
        self, log_id: str, *, timeout: float | None = None
    ) -> list[Interaction]:
        """What the log is asking a person now. Waits for the service to ask the source afresh."""
        async with asyncio.timeout(timeout):
            database, news = await self._open()
            asked_at = time.monotonic()
            since = await database.value("SELECT now()")
            while not await interactions.request_check(database, _text("log_id", log_id), since):
                await asyncio.sleep(_look_again_in(asked_at))
            question = Question(log_id, handler=RUNS_HANDLER)
            stored = (answer := await news.ask(question)).stored
            while answer.owed_after is not None and answer.owed_after < stored:
                await asyncio.sleep(_look_again_in(asked_at))
                answer = await news.ask(question)
            return await interactions.list_open(database, log_id)

    async def is_open(
        self, log_id: str, interaction_id: str, *, timeout: float | None = None
    ) -> bool:
        """Whether that Interaction still waits for a person. See `open_interactions`."""
        still_open = await self.open_interactions(log_id, timeout=timeout)
        return any(each.id == interaction_id for each in still_open)

    async def erase(self, log_id: str) -> int:
        """Delete all that followd holds of a log, and never fetch it again, even if it is not
        known yet. What your handlers wrote stays. Returns how many Events were deleted.
        """
        database, _ = await self._open()
        return await directory.erase(database, _text("log_id", log_id))

    async def _open(self) -> tuple[Database, News]:
        if self._opened:
            return self._opened
        async with self._opening:
            if self._closed:
                raise FollowdError("this Client is closed")
            if not self._opened:
                database = await Database.open(
                    self._url, self._schema, tag="followd-client", size=_CONNECTIONS
                )
                try:
                    await require_current(database)
                except BaseException:
                    await database.close()
                    raise
                self._opened = (database, News(database))
            return self._opened


def _look_again_in(since: float) -> float:
    """Soon at first, and less often the longer it has taken."""
    return min(max((time.monotonic() - since) / 4, 0.005), 0.5)


def _text(name: str, value: object) -> str:
    """Checked here, because one waiter's bad argument would fail the query that all share."""
    if not (isinstance(value, str) and value and value.isprintable()):
        raise FollowdError(f"`{name}` must be a printable string, not {printable(repr(value), 80)}")
    return value
