"""`followd pause`, `resume`, `drop-handler` and `wait`."""

import click

from followd.admin import handlers, waiting
from followd.admin.wording import command_line
from followd.cli.common import assume_yes, confirm, connected, installation_option, synchronous
from followd.settings import parse_duration
from followd.store import registry


def _seconds(text: str) -> float:
    return float(text if text[-1:].isdigit() else str(parse_duration(text)))


@click.command()
@click.argument("handler")
@synchronous
async def pause(handler: str) -> None:
    """Stop a handler on every replica. Returns once its open transactions have ended.

    \b
    Example:
      followd pause billing && psql -f alter.sql && followd resume billing
    """
    async with connected() as (_, database):
        changed = await handlers.set_paused(database, handler, True)
        state = "paused" if changed else "already paused"
        click.echo(
            f"{handler} is {state}. Its Events wait for `{command_line('resume', handler)}`."
        )


@click.command()
@click.argument("handler")
@synchronous
async def resume(handler: str) -> None:
    """Let a paused handler go on where it stopped.

    \b
    Example:
      followd resume billing
    """
    async with connected() as (_, database):
        changed = await handlers.set_paused(database, handler, False)
        click.echo(f"{handler} is resumed." if changed else f"{handler} was not paused.")


@click.command("drop-handler")
@click.argument("handler")
@assume_yes
@synchronous
async def drop_handler(handler: str, yes: bool) -> None:
    """Retire a handler's name: forget its cursors, and queue nothing more for it.

    What it wrote stays. The name stays dropped, even where it is deployed, until it is replayed.

    \b
    Example:
      followd drop-handler search-v1
    """
    async with connected() as (_, database):
        await registry.find_undropped(database, handler)
        confirm(f"Forget how far {handler} has come, for good?", yes)
        await handlers.drop(database, handler)
        click.echo(f"{handler} is dropped. What it wrote is still there.")


@click.command()
@click.argument("handler")
@click.option(
    "--timeout", type=_seconds, metavar="DURATION", help="Give up, with status 1, after this."
)
@installation_option
@synchronous
async def wait(handler: str, timeout: float | None, installation: str | None) -> None:
    """Return once a handler has passed every Event that followd knows of now.

    \b
    Example:
      followd wait search-v2 --timeout 1h
    """
    async with connected() as (_, database):
        await waiting.until_caught_up(
            database,
            handler,
            timeout,
            installation=installation,
            on_obstacle=lambda why: click.echo(f"Waiting, although {why}.", err=True),
        )
        click.echo(f"{handler} has caught up.")
