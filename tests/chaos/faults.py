"""The faults. Each draws all its random numbers whatever happens, so a seed fixes the series."""

import asyncio
import signal

from tests.chaos.verdict import HANDLERS
from tests.chaos.world import LEASE


async def kill(world, random):
    replica = await world.fleet.take(random.random())
    world.fleet.end(replica, signal.SIGKILL)
    await replica.process.wait()


async def terminate(world, random):
    replica = await world.fleet.take(random.random())
    await replica.logs.seen("started")  # While Python is still importing, SIGTERM just kills it.
    world.fleet.end(replica, signal.SIGTERM)


async def freeze(world, random):
    """For less or more than the lease, while other faults go on."""
    world.fleet.freeze(await world.fleet.take(random.random()), random.uniform(0.1, 2 * LEASE))


async def crash_postgres(world, _):
    world.db.close()
    await asyncio.to_thread(world.postgres.crash)
    await asyncio.to_thread(world.postgres.start)


async def end_backends(world, random):
    await world.db.execute(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
        " WHERE application_name LIKE 'followd-%' AND pid % 3 = $1",
        random.randrange(3),
    )


async def cut_streams(world, random):
    if _source(world, random) is world.cloud:
        world.cloud.faults.cut_streams(mid_message=random.random() < 0.5)
    else:
        world.wardrik.faults.cut_streams()


async def silence_streams(world, random):
    _source(world, random).faults.silence_streams()


async def answer_5xx(world, random):
    status = random.choice([500, 502, 503, 504])
    _source(world, random).faults.fail(random.randint(1, 3), status=status)


async def change_token(world, random):
    world.set_token(_source(world, random), f"token-{random.getrandbits(64)}")


async def pause(world, random):
    handler = random.choice(["batch", "later", "listener"])
    await world.command("pause", handler)
    await world.work_flows()
    await world.command("resume", handler)


async def replay(world, random):
    await world.command("replay", world.app, random.choice(HANDLERS))


def _source(world, random):
    return random.choice([world.cloud, world.wardrik])


MIX = {
    kill: 6,
    terminate: 3,
    freeze: 6,
    crash_postgres: 2,
    end_backends: 6,
    cut_streams: 9,
    silence_streams: 4,
    answer_5xx: 8,
    change_token: 4,
    pause: 1,
    replay: 1,
}


def series(mix, count, random):
    """Each kind once, then the rest by weight, shuffled."""
    faults = [*mix, *random.choices(list(mix), list(mix.values()), k=max(count - len(mix), 0))]
    random.shuffle(faults)
    return faults[:count]
