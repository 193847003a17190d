"""An app for `followd try`. An Event's data says what its handlers do."""

import asyncio
from contextlib import asynccontextmanager

from followd import App, Skip
from tests.support.database import record


@asynccontextmanager
async def lifespan(app):
    app.state.word = "ready"
    try:
        yield
    finally:
        print("lifespan left")


async def on_error(error, event, handler):
    print("reported")


app = App(lifespan=lifespan, on_error=on_error)


@app.handler("effects", types="*.run.*", timeout=0.001)
async def keep(event, tx):
    word = app.state.word
    await record(event, tx)
    await asyncio.sleep(0.05)
    if sql := event.data.get("sql"):
        await tx.execute(sql)
    if event.data.get("stop"):
        breakpoint()
    if event.data.get("skip"):
        raise Skip("not mine")
    if event.data.get("raise"):
        raise ValueError(f"{word} to fail")
    if event.data.get("in_helper"):
        price(event)


def price(event):
    return event.data["price"]


app.handler("patient", timeout=600)(keep)


@app.batch_handler("batch")
async def keep_all(events, tx):
    print("batch of", [event.sequence for event in events])
    await record(events[0], tx)


@app.listener("chat")
async def tell(event):
    print("told", event.sequence)
