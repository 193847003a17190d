"""The handlers that the store knows: finding them, and registering them."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

import asyncpg

from followd.errors import FollowdError
from followd.handler import RUNS_HANDLER, SOURCES, Handler
from followd.postgres import locks, search_path
from followd.postgres.database import Database, Queries
from followd.text import nearest, printable

_NOW_REACHES_BACK = timedelta(seconds=5)
"""So that `start="now"` misses nothing if the source's clock is a little behind Postgres's."""

# The handlers after this one may have been waiting for its former upstream too.
_MAKE_DUE = """
SELECT cardinality(@fn.unpark(ARRAY(
    SELECT ctid FROM @schema.work WHERE (due > now() OR look_at IS NOT NULL)
      AND handler IN (SELECT unnest($1::integer || @fn.downstream($2))))))
"""


class Registered(NamedTuple):
    key: int
    name: str
    state: str
    at: datetime
    """When the name first ran, which is what `start="now"` means."""


async def read_all(queries: Database | Queries) -> dict[str, asyncpg.Record]:
    rows = await queries.fetch(
        "SELECT key, name, state, generation, sources, upstream, registered_at,"
        " nullif(start_at, '-infinity') AS start_at FROM @schema.handlers"
    )
    return {row["name"]: row for row in rows}


async def find(queries: Database | Queries, name: str) -> asyncpg.Record:
    """A handler's row, or an error that suggests the nearest name."""
    rows = await read_all(queries)
    _require_known(name, rows)
    return rows[name]


async def find_undropped(queries: Database | Queries, name: str) -> asyncpg.Record:
    row = await find(queries, name)
    require_undropped(name, {name: row["state"]})
    return row


def require_undropped(name: str, states: Mapping[str, str]) -> None:
    _require_known(name, states)
    if states[name] == "dropped":
        raise FollowdError(f"{name!r} was dropped; `followd replay` brings it back")


def _require_known(name: str, names: Collection[str]) -> None:
    if name not in names:
        raise FollowdError(f"no handler is named {printable(name)!r}{nearest(name, names)}")


async def refuse_hidden_tables(database: Database, handlers: Sequence[Handler]) -> None:
    if any(each.kind != "listener" and each.name != RUNS_HANDLER for each in handlers):
        await search_path.refuse_hiding(database.fetch, database.schema)


async def register(
    database: Database, handlers: Sequence[Handler], registered_at: Mapping[str, datetime]
) -> list[Registered]:
    """Make the handlers known, and queue the stored logs for new ones.

    `registered_at` is from this process's last registration, which a failover may have lost.
    """
    await refuse_hidden_tables(database, handlers)
    async with database.transaction(timeout=None) as tx:
        await tx.fetch(locks.STOP_QUEUEING)
        known = await read_all(tx)
        check_upstreams(handlers, known)
        for handler in handlers:
            await save_definition(tx, handler, registered_at.get(handler.name))
            if not (row := known.get(handler.name)):
                await queue_stored_logs(tx, handler)
                continue
            await tx.fetch("SELECT @fn.retry_fatal($1, $2)", handler.name, handler.version)
            if row["upstream"] != handler.after:
                await tx.fetch(_MAKE_DUE, row["key"], handler.name)
        known = await read_all(tx)
    rows = [known[handler.name] for handler in handlers]
    return [Registered(r["key"], r["name"], r["state"], r["registered_at"]) for r in rows]


async def save_definition(
    tx: Queries, handler: Handler, registered_at: datetime | None = None
) -> None:
    """What is queued only ever widens: another deployment may still want the rest."""
    await tx.fetch(
        """
        INSERT INTO @schema.handlers AS h
            (name, kind, patterns, sources, upstream, start_at, registered_at)
        VALUES ($1, $2, $3, $4, $5, 'infinity', coalesce($6, now()))
        ON CONFLICT (name) DO UPDATE SET
            kind = $2, upstream = $5,
            patterns = ARRAY(SELECT DISTINCT unnest(h.patterns || $3)),
            sources = ARRAY(SELECT DISTINCT unnest(h.sources || $4))
        """,
        handler.name,
        handler.kind,
        handler.filter.like_patterns,
        [handler.source] if handler.source else SOURCES,
        handler.after,
        registered_at,
    )


def start_of(handler: Handler, registered_at: datetime) -> datetime | None:
    """The time that the handler's `start` stands for. None is the beginning."""
    if handler.start == "now":
        return registered_at - _NOW_REACHES_BACK
    return handler.start if isinstance(handler.start, datetime) else None


async def require_unpruned(
    queries: Database | Queries,
    name: str,
    earliest: datetime | None,
    log_ids: Sequence[str] | None = None,
    installation: str | None = None,
    *,
    remedy: str = 'give it a `start` later than {}, or start="now"',
) -> None:
    """Raise if Events of the handler's sources, from `earliest` on, have been pruned."""
    if pruned_until := await queries.value(
        """
        SELECT max(dated) FROM @schema.handlers h, @schema.pruned p
        JOIN @schema.logs l ON l.key = p.log, LATERAL (
            SELECT CASE WHEN @fn.is_misdated(p.newest, p.last_stored_at)
                        THEN p.last_stored_at ELSE p.newest END) pruned (dated)
        WHERE h.name = $1 AND l.source = ANY (h.sources) AND l.stored > 0
          AND ($2::timestamptz IS NULL OR dated >= $2)
          AND ($3::text[] IS NULL OR l.log_id = ANY ($3))
          AND ($4::text IS NULL OR l.installation = $4)
        """,
        *(name, earliest, log_ids, installation),
    ):
        raise FollowdError(
            f"{name!r} needs Events that FOLLOWD_RETENTION has pruned; "
            + remedy.format(pruned_until.isoformat())
        )


async def queue_stored_logs(tx: Queries, handler: Handler) -> int:
    """Store the handler's `start`, and queue every log from there. It must have no cursors.

    A misdated Event, and all that follows it in its log, counts from when it was stored.
    """
    start = start_of(handler, (await find(tx, handler.name))["registered_at"])
    await require_unpruned(tx, handler.name, start)
    await tx.fetch(
        "UPDATE @schema.handlers SET start_at = coalesce($2::timestamptz, '-infinity')"
        " WHERE name = $1",
        handler.name,
        start,
    )
    return int(
        await tx.value(
            """
            WITH ranges AS (
                SELECT l.key AS log, h.key AS handler, l.stored, CASE
                    WHEN h.start_at = '-infinity' THEN 0
                    ELSE greatest(0, (SELECT upto FROM @schema.pruned WHERE log = l.key), (
                        SELECT max(p.upto) FROM @schema.pages p
                        WHERE p.log = l.key AND p.stored_at < h.start_at
                          AND @fn.is_misdated(p.newest, p.stored_at))) END AS after
                FROM @schema.handlers h, @schema.logs l
                WHERE h.name = $1 AND l.state <> 'erased' AND l.stored > 0
                  AND l.newest >= h.start_at AND l.source = ANY (h.sources)),
            owed AS (SELECT * FROM ranges WHERE after < stored ORDER BY log),
            set AS (INSERT INTO @schema.cursors (log, handler) SELECT log, handler FROM owed),
            queued AS (
                INSERT INTO @schema.work (log, handler, after, upto, live)
                SELECT log, handler, after, stored, false FROM owed)
            SELECT count(*) FROM owed
            """,
            handler.name,
        )
    )


def check_upstreams(handlers: Sequence[Handler], known: dict[str, asyncpg.Record]) -> None:
    upstreams = {name: row["upstream"] for name, row in known.items()}
    upstreams |= {handler.name: handler.after for handler in handlers}
    dropped = {name for name, row in known.items() if row["state"] == "dropped"}
    for handler in handlers:
        if handler.after in dropped and handler.name not in dropped:
            raise FollowdError(
                f"{handler.name!r} is to run after {handler.after!r}, which was dropped; "
                "replay that one, or remove `after`"
            )
        if handler.after and handler.after not in upstreams:
            raise FollowdError(
                f"{handler.name!r} is to run after {handler.after!r}, "
                f"but no handler has that name{nearest(handler.after, upstreams)}"
            )
        chain = [handler.name]
        while upstream := upstreams.get(chain[-1]):
            if upstream in chain:
                circle = " after ".join(map(repr, [*chain, upstream]))
                raise FollowdError(f"handlers wait for each other: {circle}; remove one `after`")
            chain.append(upstream)


async def share_slow_call(database: Database, name: str, seconds: float) -> None:
    """Have every replica expect calls this long of the handler, for a minute."""
    await database.fetch(
        """
        UPDATE @schema.handlers SET
            slow_call = greatest($2, CASE WHEN slow_until > now() THEN slow_call END),
            slow_until = now() + interval '1 minute'
        WHERE key = (SELECT key FROM @schema.handlers WHERE name = $1 FOR UPDATE SKIP LOCKED)
        """,
        name,
        seconds,
    )
