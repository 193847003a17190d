"""The handlers under chaos. Nothing is ever deleted, so that a replay hides no earlier fault."""

import asyncio
import os
import random
from functools import partial

from followd import App

app = App()
RECORD = "INSERT INTO effects (handler, log_id, sequence, id) VALUES ($1, $2, $3, $4)"
heard = os.open("heard", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


async def dawdle():
    """Now and then, so that faults find transactions open."""
    if random.random() < 0.05:
        await asyncio.sleep(0.02)


@app.handler("single")
async def single(event, tx):
    await tx.execute(RECORD, "single", event.log_id, event.sequence, event.id)
    await dawdle()


@app.batch_handler("batch")
async def batch(events, tx):
    rows = [("batch", event.log_id, event.sequence, event.id) for event in events]
    columns = ["handler", "log_id", "sequence", "id"]
    await tx.copy_records_to_table("effects", records=rows, columns=columns)
    await dawdle()


@app.handler("later", after="single")
async def later(event, tx):
    """Copies the id from what `single` committed, so an early call records none."""
    event_id = await tx.fetchval(
        "SELECT id FROM effects WHERE handler = 'single' AND log_id = $1 AND sequence = $2",
        event.log_id,
        event.sequence,
    )
    await tx.execute(RECORD, "later", event.log_id, event.sequence, event_id)


@app.listener("listener", start="beginning")
async def listener(event):
    os.write(heard, f"{event.log_id} {event.sequence}\n".encode())
    await dawdle()


async def mark_replay(name, tx):
    await tx.execute(RECORD, name, None, None, None)


for name in ("single", "batch", "later"):
    app.on_reset(name)(partial(mark_replay, name))
