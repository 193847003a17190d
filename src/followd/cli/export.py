"""`followd export`."""

import json
from datetime import datetime

import click
import msgspec

from followd.admin import logs
from followd.admin.export import Selection, pruned, stored_events, unfetched
from followd.admin.names import require_installation
from followd.admin.wording import counted
from followd.cli.common import connected, installation_option, synchronous
from followd.cli.pipes import write_out
from followd.cli.times import TIME
from followd.errors import FollowdError
from followd.event import Event
from followd.event_filter import EventFilter, is_glob
from followd.text import printable


@click.command()
@click.option("--since", type=TIME, help="Only Events at or after this time.")
@click.option("--until", type=TIME, help="Only Events before this time.")
@click.option(
    "--types", metavar="GLOB", multiple=True, help="Only these types. Repeat it, or use commas."
)
@click.option("--log", "log_ids", metavar="ID", multiple=True, help="Only this log. May repeat.")
@installation_option
@synchronous
async def export(
    since: datetime | None,
    until: datetime | None,
    types: tuple[str, ...],
    log_ids: tuple[str, ...],
    installation: str | None,
) -> None:
    """Print stored Events as JSON Lines, log by log, and each log in sequence.

    A TIME is an ISO date or time, in UTC unless it has an offset, or how long ago, such as 7d.

    \b
    Examples:
      followd export --since 1h --types '*.run.failed'
      followd export --installation acme --since 2026-03-01 --until 2026-04-01 > march.jsonl
    """
    if since and until and since >= until:
        raise FollowdError("--since must be earlier than --until")
    wanted = Selection(since, until, _filter(types), log_ids or None, installation)
    async with connected() as (_, database):
        for log_id in log_ids:
            log = await logs.find_log(database, log_id, installation=installation)
            if log["state"] == "erased":
                raise FollowdError(f"the log {printable(log_id)!r} has been erased")
        if installation:
            await require_installation(database, installation)
        missing = await unfetched(database, wanted)
        async for events in stored_events(database, wanted):
            write_out(b"".join(map(_line, events)))
        if missing:
            click.echo(
                "This may be incomplete: followd has yet to fetch "
                f"{counted(missing.events, 'Event')} of {counted(missing.logs, 'log')}; "
                "see `followd status`.",
                err=True,
            )
        if gone := await pruned(database, wanted):
            click.echo(
                f"This may be incomplete: FOLLOWD_RETENTION has pruned Events of "
                f"{counted(gone.logs, 'log')}, the newest from {gone.newest.isoformat()}.",
                err=True,
            )


def _filter(options: tuple[str, ...]) -> EventFilter:
    globs = [glob.strip() for option in options for glob in option.split(",")]
    if not all(map(is_glob, globs)):
        raise FollowdError("--types takes globs, as in --types '*.run.failed,*.run.crashed'")
    return EventFilter(None, tuple(globs or ["*"]))


def _line(event: Event) -> bytes:
    """In ASCII, so that no character in it can end a line or command a terminal."""
    fields = event.to_dict()
    line = msgspec.json.encode(fields)  # Much faster than `json`, but it cannot escape.
    return (line if line.isascii() else json.dumps(fields, separators=(",", ":")).encode()) + b"\n"
