"""What a replay would do, and what the operator should know of it first."""

from datetime import UTC, datetime
from typing import NamedTuple

import asyncpg

from followd.admin.logs import find_log
from followd.admin.names import require_installation
from followd.admin.wording import command_line, counted
from followd.app import App, Reset, takes_scope
from followd.dispatch.code_digest import code_digests
from followd.errors import FollowdError
from followd.handler import RUNS_HANDLER, Handler
from followd.postgres.database import Database, Queries
from followd.store import registry
from followd.store.replays import Part, Restart, find_restarts
from followd.text import printable

# A deployment that is outranked does none of the work.
_WORKING = """
SELECT host, mine ->> 'code' AS code
FROM @fn.live_replicas(), LATERAL (SELECT versions -> $1) v (mine)
WHERE mine IS NOT NULL AND NOT @fn.outranked($1, (mine -> 'version')::integer, mine -> 'filter')
"""
_CONTINUATIONS = """
SELECT l.log_id, later.log_id FROM @schema.logs l, @fn.logs_at(l.address) later
WHERE l.log_id = ANY ($1) AND later.key > l.key AND later.log_id <> ALL ($1) ORDER BY later.key
"""
_ERASED = "SELECT count(*) FROM @schema.logs WHERE state = 'erased'"


class Plan(NamedTuple):
    restarts: list[Restart]
    """The logs that have Events to come again, as things stand."""
    resets: bool
    """Whether the handler's on_reset is run."""
    notes: list[str]
    risk: str | None
    """Set if the replicas would do the work with other code than the command has."""


def choose_reset(app: App, name: str, part: Part | None, *, keep_effects: bool) -> Reset | None:
    """The on_reset to run. Refuses a replay that would repeat effects unasked, or lose some."""
    reset = None if keep_effects else app.resets.get(name)
    # The built-in Runs handler is idempotent, so it needs no reset.
    if not (reset or keep_effects or name == RUNS_HANDLER):
        raise FollowdError(
            f"{name!r} has no on_reset, so a replay would repeat each of its effects; "
            f'add @app.on_reset("{name}"), or pass --keep-effects'
        )
    if part and reset and not takes_scope(reset):
        raise FollowdError(
            f"the on_reset of {name!r} takes no `scope`, so it would undo more than this "
            "replay does again; have it take (tx, scope), or replay everything"
        )
    return reset


async def plan_replay(
    database: Database, handler: Handler, part: Part | None, reset: Reset | None, app_path: str
) -> Plan:
    """Refuses what the replay would refuse, and locks nothing."""
    name, notes = handler.name, []
    state = (await find_replayable(database, name, part))["state"]
    if part:
        await require_installation(database, part.installation)
        for log_id in part.log_ids or ():
            log = await find_log(database, log_id, installation=part.installation)
            if log["state"] == "erased":
                raise FollowdError(f"{printable(log_id)!r} was erased, so it cannot be replayed")
        notes += [
            f"{printable(old)} was rewound and goes on as {printable(new)}, which is left out."
            for old, new in await database.fetch(_CONTINUATIONS, part.log_ids)
        ]
    async with database.transaction(timeout=None) as tx:
        restarts = await find_restarts(tx, handler, part)
        erased = reset and not takes_scope(reset) and await tx.value(_ERASED)
    if part and part.since and part.since > datetime.now(UTC) and not restarts:
        raise FollowdError(f"--since {part.since:%Y-%m-%d %H:%M} UTC is in the future")
    if erased:
        notes.append(
            f"The on_reset of {name} takes no `scope`, so it may also undo the effects of "
            f"{counted(erased, 'erased log')}, which no replay can bring back."
        )
    if downstream := await downstream_note(database, name, part or Part(), app_path):
        notes.append(downstream)
    working = await database.fetch(_WORKING, name)
    if state == "paused":
        notes.append(f"{name} is paused, so the Events wait for `{command_line('resume', name)}`.")
    elif not working:
        notes.append(f"No running replica has {name}, so the Events wait for one to start.")
    risk, own = None, code_digests([handler])[name]
    if hosts := [host for host, code in working if own and code and code != own]:
        risk = (
            f"{name} has other code on {counted(len(hosts), 'running replica')} "
            f"({printable(', '.join(sorted(set(hosts))), 200)}) than here, and the replicas do the "
            "work. Deploy this code first, or the replay may give the old results"
        )
    return Plan([each for each in restarts if each.after < each.stored], bool(reset), notes, risk)


async def find_replayable(
    queries: Database | Queries, name: str, part: Part | None
) -> asyncpg.Record:
    row = await registry.find(queries, name)
    if part and row["state"] == "dropped":
        raise FollowdError(f"{name!r} was dropped, and only a whole replay brings it back")
    return row


async def downstream_note(
    database: Database, name: str, part: Part, app_path: str = "MODULE:APP"
) -> str | None:
    """The replays that bring the handlers after this one up to date, each after its upstream's."""
    rows = (await registry.read_all(database)).values()
    chain = [name]
    for upstream in chain:
        after = {row["name"] for row in rows if row["upstream"] == upstream}
        chain += sorted(after - set(chain))
    dropped = {row["name"] for row in rows if row["state"] == "dropped"}
    options = [word for log_id in part.log_ids or () for word in ("--log", log_id)]
    if part.installation:
        options += ["--installation", part.installation]
    if part.since:
        # As a moment, because "7d" would mean a later one by the next command, and miss Events.
        options += ["--since", part.since.isoformat()]
    commands = "".join(
        f"\n  $ {command_line('replay', app_path, each, *options)}"
        for each in chain[1:]
        if each not in dropped
    )
    if not commands:
        return None
    return (
        f"Handlers that run after {name} will not run again for these Events, unless you replay "
        f"them next:{commands}"
    )
