"""A replica's side of `retry --skipped`. See `sql/functions/skips.sql`."""

import json
from collections.abc import Mapping, Sequence

from followd.postgres.database import Database, Queries
from followd.store.claims import ClaimedPage, deployment, hold_for
from followd.store.cursors import Cursor, Cursors

WAKE_KEY = 0
"""No handler has this key. In a notification of work, it says that skips have been asked for."""
_LOGS_AT_ONCE = 500


async def find_asked(database: Database, versions: Mapping[str, object]) -> dict[str, list[int]]:
    """For each of these deployments that may work, the first logs in which skips are asked for.

    A try that was cut short comes first, and an Event that has ended a process comes last.
    """
    rows = await database.fetch(
        """
        WITH asked AS (
            SELECT o.handler, o.log, every(t.replica IS NULL) AS unbegun, max(t.deaths) AS deaths
            FROM @schema.omissions o, @fn.latest_try(o) t
            WHERE o.kind = 'skip' AND o.retry_asked_at IS NOT NULL GROUP BY o.handler, o.log)
        SELECT h.name, (array_agg(log ORDER BY unbegun, deaths, log))[:$2]
        FROM asked JOIN @schema.handlers h ON h.name = asked.handler AND h.state = 'active'
        WHERE $1::jsonb ? h.name GROUP BY h.name
        HAVING NOT @fn.outranked(
            h.name, ($1 -> h.name -> 'version')::integer, $1 -> h.name -> 'filter')
        """,
        json.dumps(versions),
        _LOGS_AT_ONCE,
    )
    return {row[0]: row[1] for row in rows}


class CursorsAndSkips(Cursors):
    """One handler's cursors. The move that ends a skip's claim settles the skip instead."""

    def advance(self, moves: Sequence[tuple[Cursor, int]]) -> str:
        if not moves or moves[0][0].position >= 0:
            return super().advance(moves)
        ((cursor, sequence),) = moves
        return f"SELECT @fn.settle_skip({cursor.log}, {sequence}, '{cursor.epoch}', true)"

    async def move(self, cursor: Cursor, to: int) -> None:
        if cursor.position >= 0:
            await super().move(cursor, to)
        else:
            sql = "SELECT @fn.settle_skip($1, $2, $3, false)"
            await self._write(sql, cursor.log, to, cursor.epoch)

    async def claim_skip(self, tx: Queries | None, log: int) -> ClaimedPage | None:
        rows = await (tx or self._db).fetch(
            "SELECT * FROM @fn.claim_skip($1, $2, $3, $4, $5, $6, $7, $8)",
            self._db.tag,
            *deployment(self._handler),
            self._handler.kind,
            hold_for(self._handler),
            log,
        )
        return ClaimedPage(*rows[0]) if rows else None

    async def note_try(self, claim: ClaimedPage) -> int | None:
        """Commits before the call, so that a death leaves a trace.

        Returns which call this is since the request, or None if that has ended meanwhile.
        """
        calls: int | None = await self._db.value(
            """
            UPDATE @schema.omissions o SET latest_try = latest_try || jsonb_build_object(
                'replica', $4::text, 'token', $5::text, 'held_until', now() + $6,
                'deaths', $7::integer, 'calls', coalesce((@fn.latest_try(o)).calls, 0) + 1)
            WHERE log = $2 AND handler = $1 AND upto = $3 AND retry_asked_at IS NOT NULL
            RETURNING (@fn.latest_try(o)).calls
            """,
            self._handler.name,
            claim.log,
            claim.upto,
            self._db.tag,
            claim.epoch,
            hold_for(self._handler),
            claim.deaths,
        )
        return calls

    async def end_try(self, claim: ClaimedPage, outcome: str, **details: str) -> None:
        """Record a try that leaves the skip open, unless a later try has begun."""
        await self._write(
            """
            SELECT @fn.end_try($1, $2, $3, $5) WHERE EXISTS (
                SELECT FROM @schema.omissions o
                WHERE log = $2 AND upto = $3 AND (@fn.latest_try(o)).token = $4 FOR UPDATE)
            """,
            self._handler.name,
            claim.log,
            claim.upto,
            claim.epoch,
            json.dumps({"outcome": outcome, **details}),
        )

    async def let_go(self, claim: ClaimedPage) -> None:
        """End a listener's hold on the log."""
        if self._holder:
            await self._write(
                "UPDATE @schema.cursors SET holder = NULL WHERE log = $2 AND holder = $3"
                " AND handler = (SELECT key FROM @schema.handlers WHERE name = $1)",
                self._handler.name,
                claim.log,
                self._holder,
            )
