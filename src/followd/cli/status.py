"""`followd status`."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

import click
import msgspec

from followd.admin.names import require_installation
from followd.admin.status import SHOWN, Status, read_status
from followd.cli.common import connected, installation_option, synchronous
from followd.postgres.database import DatabaseUnavailable


@click.command()
@click.option("--watch", is_flag=True, help="Refresh every second, until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --watch, a line a second.")
@click.option(
    "--limit",
    type=click.IntRange(1, 10**9),
    metavar="N",
    help=f"How many failures, logs and records of each kind to list [default: 5; JSON: {SHOWN}].",
)
@installation_option
@synchronous
async def status(watch: bool, as_json: bool, limit: int | None, installation: str | None) -> None:
    """Show whether followd is behind, why, and what to type. It needs only Postgres.

    \b
    Examples:
      followd status
      followd status --watch --installation acme
      followd status --json | jq '.failures[].log_id'
    """
    async with connected() as (_, database):
        await require_installation(database, installation)
        shown = limit or (SHOWN if as_json else 5)
        read = partial(read_status, database, shown, installation=installation)
        await (_print_json if as_json else _print_text)(read, watch)


async def _print_json(read: Callable[[], Awaitable[Status]], watch: bool) -> None:
    while watch:
        click.echo(msgspec.json.encode(await read()))
        await asyncio.sleep(1)
    click.echo(msgspec.json.format(msgspec.json.encode(await read())))


async def _print_text(read: Callable[[], Awaitable[Status]], watch: bool) -> None:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    from followd.cli.status_text import render

    # Lines are not wrapped, so that a command can be pasted and a line can be searched for.
    console = Console(highlight=False)
    if not watch:
        return console.print(render(await read()), soft_wrap=True)
    with Live(console=console, auto_refresh=False) as live:
        while True:
            try:
                view = render(await read())
            except DatabaseUnavailable as error:
                view = Text(str(error), "red")
            if console.is_terminal:
                live.update(view, refresh=True)
            else:
                console.print(view + "\n", soft_wrap=True)
            await asyncio.sleep(1)
