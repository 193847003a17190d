"""Fitting the budget of connections to the room that Postgres has, so that others can connect."""

import asyncio
import math
import time
from contextlib import suppress
from typing import NoReturn

import asyncpg

from followd.observe.logs import log
from followd.postgres.budget import FEWEST
from followd.postgres.database import Database, DatabaseUnavailable

_INTERVAL = 5.0

# Each limit that applies to this role, less its use and the places left for other programs.
_ROOM = """
WITH backends AS (
    SELECT * FROM pg_stat_get_activity(NULL) WHERE datid IS NOT NULL AND usesysid IS NOT NULL
      AND coalesce(backend_type = 'client backend', true)),
limits (most, used) AS (
    SELECT current_setting('max_connections')::integer
         - current_setting('superuser_reserved_connections')::integer
         - coalesce(current_setting('reserved_connections', true)::integer, 0),
           (SELECT count(*) FROM backends)
    UNION ALL
    SELECT rolconnlimit, (SELECT count(*) FROM backends WHERE usesysid = r.oid)
    FROM pg_roles r WHERE rolname = session_user AND NOT rolsuper
    UNION ALL
    SELECT datconnlimit, (SELECT count(*) FROM backends WHERE datid = d.oid)
    FROM pg_database d, pg_roles r
    WHERE datname = current_database() AND rolname = session_user AND NOT rolsuper)
SELECT (SELECT min(most - used - least(greatest(most / 5, 2), 5)) FROM limits WHERE most >= 0),
       (SELECT count(*) FROM backends WHERE application_name = $1),
       (SELECT count(*) FROM @schema.replicas WHERE id <> $1 AND expires_at > now())
"""


class Headroom:
    """Owns the budget's ceiling, which a refused connection also lowers."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._pools = database.pools
        self._reported = False

    async def run(self) -> NoReturn:
        while True:
            with suppress(DatabaseUnavailable):
                await self._review()
            await asyncio.sleep(_INTERVAL)

    async def _review(self) -> None:
        pools, budget = self._pools, self._pools.budget
        wanted_more, pools.had_to_wait = pools.had_to_wait, False
        # Where the limits cannot be read, only asking for more shows whether they have risen.
        room = await self._read_room() or budget.ceiling + (wanted_more and budget.is_short)
        was_refused = time.monotonic() < pools.may_grow_at
        budget.ceiling = min(room, budget.ceiling) if was_refused else room
        pools.settle()
        self._report(binds=(was_refused or wanted_more) and not pools.opening)

    async def _read_room(self) -> int | None:
        if self._database.pooled:
            return None
        try:
            ((free, ours, others),) = await self._database.fetch(_ROOM, self._database.tag)
        except asyncpg.InsufficientPrivilegeError:
            return None
        # The other replicas see the same free places, and may take them at the same time.
        gain = free if free < 0 else math.ceil(free / (others + 1))
        return max(int(ours + gain), FEWEST + 1)

    def _report(self, *, binds: bool) -> None:
        budget = self._pools.budget
        if budget.is_short and binds and not self._reported:
            self._reported = True
            remedy = "raise the limit in Postgres or its pooler, or lower FOLLOWD_MAX_CONNECTIONS"
            log.warning("connections_short", connections=budget.ceiling, remedy=remedy)
        elif self._reported and not budget.is_short:
            self._reported = False
            log.info("connections_restored")
