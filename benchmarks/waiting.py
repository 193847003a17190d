"""`python -m benchmarks.waiting LOG_ID...`: a user's program that waits for a Run in each log.

It has a process of its own, so that its `Client` is of the same release as the service.
"""

import asyncio
import json
import os
import sys
import time

import uvloop

from followd import Client


async def main(logs: list[str]) -> None:
    """Print a line once all are waiting, and then one with the time at which each returned."""
    async with Client(os.environ["FOLLOWD_DATABASE_URL"]) as client:

        async def wait(log_id: str) -> tuple[str, float]:
            await client.wait_for_run(log_id, "run", timeout=60)
            return log_id, time.time()

        waiting = asyncio.gather(*map(wait, logs))
        await asyncio.sleep(1)
        print(flush=True)
        print(json.dumps(dict(await waiting)))


uvloop.run(main(sys.argv[1:]))
