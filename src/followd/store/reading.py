"""What a `Client` reads."""

from collections.abc import Sequence
from typing import NamedTuple

from followd.event import Event, unpack
from followd.store.database import Database

_READ_BYTES = 2**20


class Question(NamedTuple):
    log_id: str
    run_id: str | None = None
    handler: str | None = None


class Answer(NamedTuple):
    state: str | None
    """None while the log is unknown."""
    stored: int
    ending: Event | None
    """The Run's terminal Event, which may be in a log that a rewind made of the one asked for."""
    owed_after: int | None
    """The handler has passed the Run's log up to here; None if it has passed all that is stored."""


async def answer(database: Database, questions: Sequence[Question]) -> list[Answer]:
    """One query for any number of waiters."""
    rows = await database.fetch(
        """
        SELECT l.state, coalesce(l.stored, 0), run.source, run.log_id, run.ending,
               CASE WHEN q.handler IS NOT NULL THEN followd.passed(
                   (SELECT key FROM followd.handlers WHERE name = q.handler),
                   coalesce(run.key, l.key)) END
        FROM unnest($1::text[], $2::text[], $3::text[])
            WITH ORDINALITY q (log_id, run_id, handler, n)
        LEFT JOIN LATERAL (SELECT * FROM followd.logs WHERE log_id = q.log_id LIMIT 1) l ON true
        LEFT JOIN LATERAL (
            SELECT sibling.key, r.* FROM followd.logs_at(l.address) sibling, LATERAL (
                SELECT * FROM followd.run_states
                WHERE log_id = sibling.log_id AND run_id = q.run_id LIMIT 1) r
            WHERE r.ending IS NOT NULL LIMIT 1) run ON true
        ORDER BY q.n
        """,
        *zip(*questions, strict=True),
    )
    return [
        Answer(state, stored, unpack(source, log_id, ending)[0] if ending else None, owed_after)
        for state, stored, source, log_id, ending, owed_after in rows
    ]


class Stretch(NamedTuple):
    events: list[Event]
    upto: int
    """All that is stored up to here has been read."""
    pruned: int


async def read(database: Database, log_id: str, after: int) -> Stretch:
    """The next stored Events: about a megabyte at most."""
    rows = await database.fetch(
        """
        SELECT l.source, coalesce(p.upto, l.stored), coalesce(pruned.upto, 0), p.body
        FROM followd.logs l LEFT JOIN followd.pruned ON pruned.log = l.key
        LEFT JOIN LATERAL (
            SELECT upto, body,
                   sum(octet_length(body)) OVER (ORDER BY upto) - octet_length(body) AS before
            FROM followd.pages WHERE log = l.key AND upto > $2 ORDER BY upto LIMIT 200
        ) p ON p.before < $3
        WHERE l.log_id = $1 ORDER BY 2
        """,
        log_id,
        after,
        _READ_BYTES,
    )
    events = [
        event
        for source, _, _, body in rows
        for event in (unpack(source, log_id, body) if body else ())
        if event.sequence > after
    ]
    return Stretch(events, max(after, rows[-1][1]), rows[-1][2]) if rows else Stretch([], after, 0)
