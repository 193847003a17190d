"""Sum Wardrik's tokens and cost by agent, model and day (UTC), counting nothing twice.

A tool that runs subagents reports their cost again as its own. So tools have a table of their own,
whose cost must not be added to the models'.
"""

from datetime import UTC, date

import asyncpg

from followd import App, Event

from .tables import creating

TABLES = """
CREATE TABLE IF NOT EXISTS model_usage (
    agent text, model text, day date, calls bigint, input_tokens bigint, output_tokens bigint,
    micro_usd bigint, unpriced_calls bigint,
    PRIMARY KEY (agent, model, day));
CREATE TABLE IF NOT EXISTS tool_usage (
    agent text, tool text, day date, calls bigint, micro_usd bigint, unpriced_calls bigint,
    PRIMARY KEY (agent, tool, day))
"""

# A subagent's own model calls are in no log: its ending, even a failed one, has their totals.
SPENDING = [
    "wardrik.message.completed",
    "wardrik.subagent.completed",
    "wardrik.subagent.failed",
    "wardrik.evaluation.completed",
]

app = App(lifespan=creating(TABLES))


# An agent's conversations share rows, so transactions side by side would only wait for each other.
@app.handler("usage", types=[*SPENDING, "wardrik.tool_call.completed"], concurrency=1)
async def add_up(event: Event, tx: asyncpg.Connection) -> None:
    if event.data.get("replayed"):
        return  # An earlier answer, repeated: nothing ran.
    await (add_model_call if event.type in SPENDING else add_tool_call)(event, tx)


@app.on_reset("usage")
async def forget_usage(tx: asyncpg.Connection) -> None:
    await tx.execute("TRUNCATE model_usage, tool_usage")


async def add_model_call(event: Event, tx: asyncpg.Connection) -> None:
    usage = event.data.get("usage") or {}
    await tx.execute(
        """
        INSERT INTO model_usage AS so_far VALUES ($1, $2, $3, 1, $4, $5, $6, $7)
        ON CONFLICT (agent, model, day) DO UPDATE SET
            calls = so_far.calls + 1,
            input_tokens = so_far.input_tokens + $4,
            output_tokens = so_far.output_tokens + $5,
            micro_usd = so_far.micro_usd + $6,
            unpriced_calls = so_far.unpriced_calls + $7
        """,
        event.raw["agent"],
        model_of(event),
        day_of(event),
        usage.get("input_tokens") or 0,
        usage.get("output_tokens") or 0,
        *cost_of(event),
    )


async def add_tool_call(event: Event, tx: asyncpg.Connection) -> None:
    await tx.execute(
        """
        INSERT INTO tool_usage AS so_far VALUES ($1, $2, $3, 1, $4, $5)
        ON CONFLICT (agent, tool, day) DO UPDATE SET
            calls = so_far.calls + 1,
            micro_usd = so_far.micro_usd + $4,
            unpriced_calls = so_far.unpriced_calls + $5
        """,
        event.raw["agent"],
        event.data["tool"]["name"],
        day_of(event),
        *cost_of(event),
    )


def model_of(event: Event) -> str:
    match event.data:
        case {"response": {"model": str(model)}} | {"model": str(model)}:
            return model
    return "(subagent)" if ".subagent." in event.type else "(unknown)"


def day_of(event: Event) -> date:
    return event.time.astimezone(UTC).date()


def cost_of(event: Event) -> tuple[int, int]:
    """Millionths of a dollar, and 1 for a call that has no price, which does not make it free."""
    cost = event.data.get("cost")
    return (cost["micro_usd"], 0) if cost else (0, 1)
