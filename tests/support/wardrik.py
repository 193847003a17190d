"""Comparing effects with the Wardrik simulator."""


async def handled_once(wardrik, db):
    """Wait until all that Wardrik holds is handled. Nothing may be doubled or out of order."""
    held = {(log, event["id"]) for log, events in wardrik.logs().items() for event in events}

    async def all_handled():
        effects = await db.rows("SELECT log_id, sequence FROM effects WHERE handler = 'effects'")
        ids = dict(await db.rows("SELECT (log_id, sequence), id FROM followd.events"))
        rows = [(log.partition("#")[0], ids[log, sequence]) for log, sequence in effects]
        assert len(set(rows)) == len(rows)
        return held <= set(rows)

    await db.until(all_handled)
    await db.drained()
    assert await all_handled()
    assert all(handled == sorted(handled) for handled in (await db.effects()).values())
