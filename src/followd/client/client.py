"""For the user's own programs: waiting for a Run and reading a log, with only Postgres."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from typing import Self

from followd.client import reads
from followd.client.event_iterator import EventIterator
from followd.client.links import Links
from followd.client.log_reader import LogErased, LogReader
from followd.client.reads import Answer, Question
from followd.dsn import postgres_url
from followd.environment import plain_value
from followd.errors import FollowdError
from followd.event import Event
from followd.event_filter import EventFilter, is_glob
from followd.installation import require_name
from followd.interactions import open_list
from followd.interactions.open_list import Interaction
from followd.masking import keep_passwords
from followd.postgres.database import Database
from followd.postgres.ledger import current_or_closed
from followd.postgres.password import Password, PasswordProvider, password_of
from followd.settings import Settings, schema_name, variable
from followd.store import gates, registry
from followd.text import printable

_CONNECTIONS = 3


class Client:
    """Connects on first use. Keep one for the life of your program, and `close` it at the end.

    It works in any thread, event loop or forked child. All the waiters in one loop share a few
    connections. Once it has connected, they wait through an outage.
    `password` is asked for each new connection.
    `schema` defaults to `FOLLOWD_SCHEMA` in the environment, else `followd`.

    With `installation`, a method treats a log of any other like one that does not exist.
    """

    def __init__(
        self, dsn: str, *, schema: str | None = None, password: PasswordProvider | None = None
    ) -> None:
        try:
            self._url = postgres_url(dsn)
        except ValueError as error:
            raise FollowdError(f"Client's dsn {error}") from None
        self._masked = keep_passwords(self._url)
        self._schema = _schema(schema)
        if not (password is None or callable(password)):
            raise FollowdError("Client(password=...) takes a function; put a fixed one in the dsn")
        self._password = (
            Password("Client(password=...)", password) if password else Password.for_dsn(self._url)
        )
        self._links = Links(self._connect)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Whoever still waits gets a `FollowdError`."""
        await self._links.close()

    async def wait_for_run(
        self,
        log_id: str,
        run_id: str,
        *,
        after: str | None = None,
        timeout: float | None = None,
        installation: str | None = None,
    ) -> Event:
        """The Event that ends the Run, whether that is still queued, running or long over.

        With `after`, return only once that handler has committed the Event, so that you can read
        what it wrote. Raises TimeoutError after `timeout` seconds.
        """
        handler = None if after is None else _text("after", after)
        question = Question(
            _text("log_id", log_id), _text("run_id", run_id), handler, _name(installation)
        )
        answer = None
        async with _within(timeout, lambda: _awaited(question, answer)):
            _, subscriptions = await self._links.open()
            ended_at = None
            with subscriptions.subscribed(log_id, "runs") as bell:
                while True:
                    answer = await subscriptions.ask(question)
                    if handler and not answer.handler_exists:
                        registry.require_undropped(
                            handler, await subscriptions.retrying(reads.handler_states)
                        )
                    elif answer.ending and answer.handled:
                        return answer.ending
                    elif answer.ending:
                        # Poll, because a NOTIFY with each handler's commit would slow them all.
                        ended_at = ended_at or time.monotonic()
                        await bell.wait(_poll_interval(ended_at))
                    elif answer.erased:
                        raise LogErased(log_id)
                    else:
                        await subscriptions.wait(bell)

    def events(
        self,
        log_id: str,
        *,
        after: int | None = None,
        run_id: str | None = None,
        types: str | Collection[str] | None = None,
        follow: bool = True,
        installation: str | None = None,
    ) -> AsyncGenerator[Event, None]:
        """The log's Events after that sequence: those that are stored, then each new one.

        Without `after` it starts at the oldest that is kept. It raises rather than pass over
        Events that were pruned, and ends if the log is erased or rewound, or with `follow=False`
        at what is stored. `types` are globs, as for a handler.

        With `run_id` it gives only that Run's Events, also across a rewind, and ends once the Run
        has, whether or not `after` and `types` let its last Event through. An erased log raises.

        A cancelled `anext` loses nothing, and leaves the iterator usable.
        """
        if after is not None and not (type(after) is int and 0 <= after < 2**63):
            raise FollowdError(f"`after` must be a sequence, not {printable(repr(after), 80)}")
        run_id = None if run_id is None else _text("run_id", run_id)
        question = Question(_text("log_id", log_id), run_id, None, _name(installation))
        reader = LogReader(question, after, _filter(types), follow)
        return EventIterator(reader.batches(self._links))

    async def open_interactions(
        self, log_id: str, *, timeout: float | None = None, installation: str | None = None
    ) -> list[Interaction]:
        """What the log is asking a person now. Waits for the service to ask the source afresh."""
        log_id, installation = _text("log_id", log_id), _name(installation)
        awaited = "a running followd to check the Interactions of that log"
        async with _within(timeout, lambda: awaited):
            _, subscriptions = await self._links.open()
            for is_done in (open_list.request_check, open_list.is_derived):
                began = time.monotonic()
                now = await subscriptions.retrying(Database.value, "SELECT now()")
                while not await subscriptions.retrying(is_done, log_id, now, installation):
                    await asyncio.sleep(_poll_interval(began))
            return await subscriptions.retrying(open_list.list_open, log_id, installation)

    async def is_open(
        self,
        log_id: str,
        interaction_id: str,
        *,
        timeout: float | None = None,
        installation: str | None = None,
    ) -> bool:
        """Whether that Interaction still waits for a person. See `open_interactions`."""
        still_open = await self.open_interactions(
            log_id, timeout=timeout, installation=installation
        )
        return any(each.id == interaction_id for each in still_open)

    async def erase(self, log_id: str, *, installation: str | None = None) -> int:
        """Delete all that followd holds of a log, and never fetch it again, even if it is not
        known yet. What your handlers wrote stays. Returns how many Events were deleted.

        With `installation`, a log that is not known yet is left alone: it may be another's.
        """
        log_id, installation = _text("log_id", log_id), _name(installation)
        database, _ = await self._links.open()
        return await gates.erase(database, log_id, installation)

    async def _connect(self) -> Database:
        database = await Database.open(
            self._url,
            self._schema,
            tag="followd-client",
            size=_CONNECTIONS,
            password=self._password,
        )
        return await current_or_closed(database)


def client_of(settings: Settings) -> Client:
    """A Client that logs in as the service does."""
    client = Client(settings.required_database_url, schema=settings.database_schema)
    client._password = password_of(settings)
    return client


def _schema(given: str | None) -> str:
    setting = variable("database_schema")
    configured = plain_value(os.environ.get(setting, "")) or "followd"
    try:
        return schema_name(configured if given is None else given)
    except ValueError as error:
        origin = setting if given is None else "Client's schema"
        raise FollowdError(f"{origin} {error}") from None


@asynccontextmanager
async def _within(timeout: float | None, awaited: Callable[[], str]) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, but its error says what was still awaited."""
    try:
        async with asyncio.timeout(timeout) as deadline:
            yield
    except TimeoutError:
        if not deadline.expired():
            raise
        raise TimeoutError(f"waited {timeout} s for {awaited()}") from None


def _awaited(question: Question, answer: Answer | None) -> str:
    if answer is None:
        return "Postgres to answer"
    if answer.ending:
        return f"{question.handler!r} to pass the Run's end; `followd status` shows why it has not"
    if answer.state is None:
        whose = f" of {question.installation}" if question.installation else ""
        return f"the log; followd knows no log{whose} with the id {printable(question.log_id)!r}"
    return f"the Run {printable(question.run_id or '')!r} to end"


def _poll_interval(since: float) -> float:
    """Short at first, and longer as the wait goes on."""
    return min(max((time.monotonic() - since) / 4, 0.005), 0.5)


def _name(installation: object) -> str | None:
    return None if installation is None else require_name(installation)


def _filter(types: object) -> EventFilter:
    globs = ["*"] if types is None else [types] if isinstance(types, str) else types
    if not (isinstance(globs, Collection) and globs and all(map(is_glob, globs))):
        raise FollowdError(
            '`types` must be a glob or a list of globs, as in ["*.run.failed", "*.run.crashed"]'
        )
    return EventFilter(None, tuple(globs))


def _text(name: str, value: object) -> str:
    """Checked here, because one waiter's bad argument would fail the query that all share."""
    if not (isinstance(value, str) and value and value.isprintable()):
        raise FollowdError(f"`{name}` must be a printable string, not {printable(repr(value), 80)}")
    return value
