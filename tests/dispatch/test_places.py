"""A listener's places are neither lost nor doubled, however a wait for one ends."""

import asyncio

from followd.dispatch.places import Places


async def waiting(places):
    task = asyncio.create_task(places.take())
    await asyncio.sleep(0)
    return task


async def test_a_place_passes_over_those_who_gave_up_or_were_cancelled():
    places = Places(1)
    assert await places.take()
    assert not await places.take(0.001)
    early, late, patient = [await waiting(places) for _ in range(3)]
    early.cancel()
    places.leave(called=True)
    late.cancel()  # It has been given the place, and has yet to wake.
    assert await patient
    assert not await places.take(0)
    places.leave(called=True)
    assert await places.take(0)
