"""`followd tail`."""

import asyncio
import json
import sys
from contextlib import aclosing, suppress

import click

from followd.admin import logs
from followd.admin.tail import Tail
from followd.admin.wording import command_line
from followd.cli.common import (
    app_for_token,
    connected,
    installation_option,
    sources_of,
    synchronous,
)
from followd.cli.pipes import quiet_on_closed_pipe
from followd.client.client import client_of
from followd.errors import FollowdError
from followd.event import Event
from followd.handler import SOURCES
from followd.installation import label
from followd.settings import Settings
from followd.sources.source import Source
from followd.text import printable

_FIRST_POLL, _SLOWEST_POLL = 0.3, 5.0


@click.command()
@click.argument("log_id")
@click.option("--run", "run_id", metavar="RUN_ID", help="Print only this Run, and exit at its end.")
@click.option(
    "--after", type=click.IntRange(0, 2**62), metavar="SEQUENCE", help="Start after this."
)
@click.option("--json", "as_json", is_flag=True, help="Print each envelope as one line of JSON.")
@click.option("--no-follow", is_flag=True, help="Exit after what is stored.")
@installation_option
@app_for_token
@synchronous
async def tail(
    log_id: str,
    run_id: str | None,
    after: int | None,
    as_json: bool,
    no_follow: bool,
    installation: str | None,
    app_path: str | None,
) -> None:
    """Print a log's stored Events, then each new one as a running followd stores it.

    With --run the status is 0 if the Run completed, and 1 if it ended any other way or, with
    --no-follow, has not ended. While the Run has no Events, the source's record of it is shown.

    \b
    Examples:
      followd tail 9f2b7c14-59d3-4f7a-b8e1-2a6c05d4e731
      followd tail "$SESSION_ID" --run "$RUN_ID" --json | jq .type
    """
    async with (
        connected() as (settings, database),
        client_of(settings) as client,
    ):
        find = logs.find_log if no_follow else logs.look_up
        log = await find(database, log_id, installation=installation)
        if not log:
            hint = await logs.suggest(database, log_id, installation=installation)
            _note(f"That log has no Events yet; waiting{hint}")
        tailing = Tail(
            client, database, _note_rewind, follow=not no_follow, installation=installation
        )
        if run_id is None:
            async with aclosing(tailing.log_events(log_id, after)) as events:
                async for event in events:
                    _show(event, as_json)
            return
        # A Run can span a rewind, so begin with the first log at its address.
        address, outcome = log["address"] if log else log_id, None
        owners = None
        if log:
            owners = [label(log["source"], log["installation"])]
        elif installation:
            owners = [label(source, installation) for source in SOURCES]
        queued = asyncio.create_task(_show_queued_run(settings, app_path, owners, address, run_id))
        if no_follow:
            queued.cancel()
        try:
            async with aclosing(tailing.run_events(address, run_id)) as events:
                async for event in events:
                    queued.cancel()
                    if (outcome := event.outcome) or event.sequence > (after or 0):
                        _show(event, as_json)
        finally:
            queued.cancel()
            await asyncio.wait([queued])
    _note(f"The Run's outcome: {outcome}" if outcome else "No end of that Run is stored.")
    sys.exit(0 if outcome == "completed" else 1)


def _note_rewind(successor: str) -> None:
    _note(f"The source was rewound; going on with `{command_line('tail', successor)}`")


def _show(event: Event, as_json: bool) -> None:
    with quiet_on_closed_pipe():
        click.echo(json.dumps(event.raw, separators=(",", ":")) if as_json else _text_line(event))


def _text_line(event: Event) -> str:
    time = event.time
    with suppress(OverflowError, ValueError):  # The years 1 and 9999 have no local time.
        time = time.astimezone()
    kind = click.style(printable(event.type), bold=bool(event.outcome))
    data = printable(json.dumps(event.data, ensure_ascii=False), 200)
    return f"{event.sequence:>6}  {time:%H:%M:%S}  {kind}  {data}"


async def _show_queued_run(
    settings: Settings, app_path: str | None, owners: list[str] | None, address: str, run_id: str
) -> None:
    """Print the source's record of the Run whenever it changes, until cancelled.

    Only the sources with the labels in `owners` are asked. With none, the log is not known yet.
    """
    from followd.admin.listed import are_many  # Late, because it loads aiohttp.

    await asyncio.sleep(pause := _FIRST_POLL)
    shown = None
    with suppress(FollowdError):  # With no credential there is only the log to show.
        async with sources_of(settings, app_path) as sources:
            if owners is None and are_many(sources):  # Each would pay for a request, and refuse it.
                _note("To see the Run's record meanwhile, add --installation NAME.")
                return
            while True:
                for owner, source in sources.items():
                    if owners is None or owner in owners:
                        line = await _run_line(source, address, run_id)
                        if line and line != shown:
                            _note(shown := line)
                await asyncio.sleep(pause := min(2 * pause, _SLOWEST_POLL))


async def _run_line(source: Source, log_id: str, run_id: str) -> str | None:
    try:
        state = await source.run_state(log_id, run_id)
    except FollowdError as error:
        return f"The Run has no Events yet, and its record cannot be read: {error}"
    if state is None:
        return None
    code = f" (lastError.code: {printable(state.error_code)})" if state.error_code else ""
    record = printable(json.dumps(state.record, ensure_ascii=False))
    return f"The Run has no Events yet{code}: {record}"


def _note(text: str) -> None:
    click.echo(text, err=True)
