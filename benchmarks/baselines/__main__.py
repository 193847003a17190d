"""`python -m benchmarks.baselines NAME`, set up by the same variables as followd."""

import os
import sys
from functools import partial

import aiohttp
import uvloop

from ..effects import handlers_from_environment
from . import guide, pool
from .cloud import Cloud

FOLLOWERS = {
    "guide": guide.follow,
    "pool": partial(pool.follow, batch=False),
    "pool-batch": partial(pool.follow, batch=True),
}


async def main(name: str) -> None:
    async with aiohttp.ClientSession(
        os.environ["WAMP_API"],
        headers={"Authorization": f"Bearer {os.environ['WAMP_TOKEN']}"},
        timeout=aiohttp.ClientTimeout(total=None),
    ) as http:
        dsn = os.environ["FOLLOWD_DATABASE_URL"]
        await FOLLOWERS[name](Cloud(http), dsn, handlers_from_environment())


uvloop.run(main(sys.argv[1]))
