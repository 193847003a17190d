"""The app of a replica under test. Its environment says what it is:

NAME      written into each effect
HANDLERS  JSON: each name with its options; the one named "listener" is a listener
HOLD      what a call does with an Event whose data has "hold", after its effect; see `HOLDS`
"""

import asyncio
import json
import os
import signal
import threading
from contextlib import asynccontextmanager, suppress

import structlog

from followd import App

log = structlog.get_logger()
released = asyncio.Event()


async def until_released(_):
    log.info("holding")
    await released.wait()


async def inside_copy(tx):
    async def rows():
        yield b"copied\n"
        await until_released(tx)

    await tx.copy_to_table("effects", columns=["handler"], source=rows())


async def inside_query(tx):
    log.info("holding")
    await tx.execute("SELECT pg_sleep(3600)")


async def swallowing_cancellation(tx):
    while True:
        with suppress(asyncio.CancelledError):
            await until_released(tx)


async def inside_thread(_):
    log.info("holding")
    await asyncio.to_thread(threading.Event().wait)


async def blocking_the_loop(_):
    log.info("holding")
    threading.Event().wait()


HOLDS = {
    "await": until_released,
    "copy": inside_copy,
    "query": inside_query,
    "swallow": swallowing_cancellation,
    "thread": inside_thread,
    "block": blocking_the_loop,
}


async def hold_if_asked(event, tx):
    if "hold" in event.data and (hold := HOLDS.get(os.environ.get("HOLD"))):
        await hold(tx)


@asynccontextmanager
async def lifespan():
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, released.set)
    if os.environ.get("HOLD") == "entering":
        await until_released(None)
    try:
        yield
    finally:
        if os.environ.get("HOLD") == "leaving":
            await until_released(None)
        log.info("lifespan_left")


def recorder(name):
    async def record(event, tx):
        await tx.execute(
            "INSERT INTO effects (handler, log_id, sequence, data) VALUES ($1, $2, $3, $4)",
            name,
            event.log_id,
            event.sequence,
            {"by": os.environ.get("NAME")},
        )
        await hold_if_asked(event, tx)

    return record


async def listen(event):
    log.info("heard", log_id=event.log_id, sequence=event.sequence)
    await hold_if_asked(event, None)


app = App(lifespan=lifespan)
for name, options in json.loads(os.environ.get("HANDLERS", '{"effects": {}}')).items():
    if name == "listener":
        app.listener(name, start="beginning", **options)(listen)
    else:
        app.handler(name, **{"timeout": 100} | options)(recorder(name))


@app.on_reset(next(iter(app.handlers)))
async def wipe(tx):
    await tx.execute("DELETE FROM effects")
