"""Running the programs and servers that the deployment tests check against."""

import asyncio
import subprocess
from contextlib import asynccontextmanager

from tests.support.programs import program


class Refused(Exception):
    """A program failed. The message is its output."""


def run(name, *args, stdin="", cwd=None):
    done = subprocess.run(
        [program(name), *map(str, args)], input=stdin, cwd=cwd, capture_output=True, text=True
    )
    if done.returncode:
        raise Refused(done.stdout + done.stderr)
    return done.stdout


@asynccontextmanager
async def serving(name, *args):
    server = await asyncio.create_subprocess_exec(program(name), *map(str, args))
    try:
        yield
    finally:
        if server.returncode is None:
            server.kill()
        await server.wait()


async def eventually(attempt, patience=120):
    """The first result of `await attempt()`, for servers that offer nothing to wait on."""
    deadline = asyncio.get_running_loop().time() + patience
    while True:
        try:
            return await attempt()
        except (AssertionError, OSError, Refused):
            if asyncio.get_running_loop().time() > deadline:
                raise
        await asyncio.sleep(0.25)
