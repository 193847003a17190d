"""The app that `followd run` is given, with the handlers that the trial asks for."""

import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import timedelta

from followd import App

from .effects import CALLS_VARIABLE, STARTED_FILE, Calls, Handler, handlers_from_environment


@asynccontextmanager
async def note_start(*_: object) -> AsyncIterator[None]:
    STARTED_FILE.write_text(repr(time.time()))
    yield


def _function(handler: Handler) -> Callable[..., Awaitable[None]]:
    if handler.style == "sqlalchemy":
        from .orm import write  # The other trials' memory does not include SQLAlchemy.

        return write
    plain = handler.write_many if handler.batch else handler.write_one
    return {"plain": plain, "data": handler.write_after_reading, "broken": handler.fail}[
        handler.style
    ]


app = App(lifespan=note_start)

for handler in handlers_from_environment():
    options = {
        "concurrency": handler.concurrency,
        "after": handler.after,
        "types": handler.types,
        "delay": handler.delay and timedelta(seconds=handler.delay),
    }
    given = {name: value for name, value in options.items() if value is not None}
    declare = app.batch_handler if handler.batch else app.handler
    declare(handler.name, **given)(_function(handler))
    if handler.replayable:
        app.on_reset(handler.name)(handler.undo)

if CALLS_VARIABLE in os.environ:
    app.listener("calls")(Calls.from_environment().listen)
