"""Waiting on the store: many waiters, one listening connection, and one query at a time."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Literal, NoReturn, TypeVar

import asyncpg

from followd.client.reads import Answer, Question, answer
from followd.errors import FollowdError
from followd.postgres.connecting import CONNECT_TIMEOUT
from followd.postgres.database import Database, DatabaseUnavailable
from followd.postgres.refusals import CannotConnect
from followd.store.logs import notify_token
from followd.waking import Bell

T = TypeVar("T")
Channel = Literal["logs", "runs"]

_POLL = 2.0
_POLL_WITHOUT_LISTEN = 0.1
_RETRY = 0.5
_REFUSAL_PATIENCE = 5.0
"""A password that is being rotated is refused for a moment. After this long, waiters are told."""


class Closed(FollowdError):
    def __init__(self) -> None:
        super().__init__("this Client is closed")


class Subscriptions:
    """Owns a Client's waiters and their unanswered questions. After `close`, all get `Closed`."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._bells: dict[tuple[str, str], set[Bell]] = {}
        self._asked: list[tuple[Question, asyncio.Future[Answer]]] = []
        self._listening: asyncio.Task[NoReturn] | None = None
        self._answering: asyncio.Task[None] | None = None
        self._closed = False

    async def close(self) -> None:
        self._closed = True
        if tasks := [task for task in (self._listening, self._answering) if task]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        _fail(self._asked, Closed())
        self._ring_all()

    @contextmanager
    def subscribed(self, log_id: str, *channels: Channel) -> Iterator[Bell]:
        """A bell that rings when the log may have changed, and every few seconds anyway."""
        self._require_open()
        keys = [(self._database.channel(each), notify_token(log_id)) for each in channels]
        bell = Bell()
        for key in keys:
            self._bells.setdefault(key, set()).add(bell)
        try:
            yield bell
        finally:
            for key in keys:
                self._bells[key].remove(bell)
                if not self._bells[key]:
                    del self._bells[key]

    async def wait(self, bell: Bell) -> None:
        """Listening begins only now, so a call that is answered at once needs no connection for it.

        Every bell rings once it has begun, so no change is missed.
        """
        self._require_open()
        self._listening = self._listening or asyncio.create_task(self._listen())
        await bell.wait()

    async def ask(self, question: Question) -> Answer:
        """Answered by one query together with every other waiter's. Waits through an outage."""
        self._require_open()
        reply = asyncio.get_running_loop().create_future()
        self._asked.append((question, reply))
        if self._answering is None or self._answering.done():
            self._answering = asyncio.create_task(self._answer_all())
        result: Answer = await reply
        return result

    async def retrying(self, query: Callable[..., Awaitable[T]], *args: object) -> T:
        """The result of `query(database, *args)`, tried again through an outage."""
        refused_since = None
        while True:
            self._require_open()
            try:
                return await query(self._database, *args)
            except CannotConnect:
                refused_since = refused_since or time.monotonic()
                if time.monotonic() - refused_since >= _REFUSAL_PATIENCE:
                    raise
            except DatabaseUnavailable:
                refused_since = None
            await asyncio.sleep(_RETRY)

    def _require_open(self) -> None:
        if self._closed:
            raise Closed

    async def _answer_all(self) -> None:
        while asked := [(question, reply) for question, reply in self._asked if not reply.done()]:
            self._asked = list(asked)
            try:
                answers = await self.retrying(answer, [question for question, _ in asked])
            except Exception as error:
                _fail(asked, error)
            else:
                for (_, reply), result in zip(asked, answers, strict=True):
                    if not reply.done():
                        reply.set_result(result)
        self._asked = []

    async def _listen(self) -> NoReturn:
        while self._database.pooled:
            await asyncio.sleep(_POLL_WITHOUT_LISTEN)
            self._ring_all()
        while True:
            # Whatever keeps it from listening, the waiters are left to poll.
            with suppress(FollowdError, asyncpg.PostgresError):
                async with self._database.dedicated(CONNECT_TIMEOUT) as queries:
                    async with asyncio.timeout(CONNECT_TIMEOUT):
                        for name in ("logs", "runs"):
                            channel = self._database.channel(name)
                            await queries.connection.add_listener(channel, self._on_notify)
                    while True:
                        self._ring_all()
                        await asyncio.sleep(_POLL)
                        await queries.script("SELECT")  # Raises if the connection has died.
            await asyncio.sleep(_RETRY)
            self._ring_all()

    def _on_notify(self, _: object, __: int, channel: str, payload: str) -> None:
        for token in payload.split():
            for bell in self._bells.get((channel, token), ()):
                bell.ring()

    def _ring_all(self) -> None:
        for bells in self._bells.values():
            for bell in bells:
                bell.ring()


def _fail(asked: list[tuple[Question, asyncio.Future[Answer]]], error: Exception) -> None:
    for _, reply in asked:
        if not reply.done():
            reply.set_exception(error)
