"""The commands that act on one log, or on all the logs of an installation."""

import time

import click

from followd.admin import logs, names, offboarding, renaming, sources
from followd.admin.wording import counted
from followd.cli.common import (
    app_for_token,
    assume_yes,
    confirm,
    connected,
    insist,
    installation_option,
    sources_of,
    synchronous,
)
from followd.cli.outages import say_waiting
from followd.installation import label, require_name
from followd.postgres.database import Database
from followd.store import gates
from followd.text import printable

_PROGRESS_EVERY = 5.0


@click.command("accept-gap")
@click.argument("log_id")
@installation_option
@synchronous
async def accept_gap(log_id: str, installation: str | None) -> None:
    """Let a log that is set aside go on at the source's next Event. The gap stays on record.

    The source is searched first, so nothing is passed over that it can still show. A later gap
    stops the log again.

    \b
    Example:
      followd accept-gap 9f2b7c14-59d3-4f7a-b8e1-2a6c05d4e731
    """
    async with connected() as (_, database):
        await names.require_installation(database, installation)
        log = await logs.accept_gap(database, log_id, installation=installation)
        click.echo(f"Accepted for {printable(log_id)}: {log['trouble']}")
        click.echo(await logs.outcome_of_accepting(database, log))


@click.command()
@click.argument("log_id", required=False)
@installation_option
@click.option(
    "--source",
    type=click.Choice(["wamp", "wardrik"]),
    help="Whose whole installation to erase [default: wamp, unless there is only wardrik].",
)
@assume_yes
@synchronous
async def erase(
    log_id: str | None, installation: str | None, source: str | None, yes: bool
) -> None:
    """Delete all that followd holds of a log or of an installation, and never fetch it again.

    What your handlers wrote to their own tables stays. If it is interrupted, run it again. For an
    installation that is still listed or has unhandled Events, with no terminal it needs --yes.

    \b
    Examples:
      followd erase 9f2b7c14-59d3-4f7a-b8e1-2a6c05d4e731
      followd erase --installation acme
    """
    if log_id is None and installation is None:
        raise click.UsageError("Give a LOG_ID, or --installation NAME for all of its logs.")
    if log_id is not None and source:
        raise click.UsageError("--source is only for a whole installation.")
    async with connected() as (_, database):
        if log_id is not None:
            await _erase_log(database, log_id, installation, yes)
        elif installation is not None:
            await _erase_installation(database, installation, source, yes)


async def _erase_log(database: Database, log_id: str, installation: str | None, yes: bool) -> None:
    await names.require_installation(database, installation)
    await logs.find_log(database, log_id, installation=installation)
    confirm(f"Erase {printable(log_id)} for good?", yes)
    events = await gates.erase(database, log_id)
    click.echo(
        f"Erased {printable(log_id)}: {counted(events, 'Event')}. "
        "It will not be fetched again. What your handlers wrote is still there."
    )


async def _erase_installation(database: Database, name: str, source: str | None, yes: bool) -> None:
    source = await offboarding.source_to_erase(database, name, source)
    if risk := await offboarding.risk_of_erasing(database, source, name):
        insist(risk, yes)
    confirm(f"Erase every log of the {source} installation {name} for good?", yes)
    erased, said_at = offboarding.Erased(), time.monotonic()
    async for erased in offboarding.erase_installation(database, source, name):
        if time.monotonic() > said_at + _PROGRESS_EVERY:
            click.echo(f"{counted(erased.logs, 'log')} so far.", err=True)
            said_at = time.monotonic()
    click.echo(
        f"Erased the {source} installation {name}: {counted(erased.events, 'Event')} in "
        f"{counted(erased.logs, 'log')}. Only the logs' ids stay, so that none is fetched again. "
        "What your handlers wrote is still there."
    )
    if await names.is_listed(database, source, name):
        click.echo(
            f"{name} is still listed, so its new logs will be followed. "
            "To prevent that, take it off the list and erase it again."
        )


@click.command("accept-installation")
@click.argument("name")
@app_for_token
@assume_yes
@synchronous
async def accept_installation(name: str, app_path: str | None, yes: bool) -> None:
    """Let a name stand for the installation that the token now shows. It stays on record.

    Run it with the new token and URL. That installation is then swept from the start, and tokens
    of the old one are refused. What is stored, and what your handlers wrote, stays.

    \b
    Examples:
      followd accept-installation default
      followd accept-installation acme --app handlers:app
    """
    from followd.admin.installations import accept, awaiting_acceptance

    require_name(name)
    async with (
        connected() as (settings, database),
        sources_of(settings, app_path, name) as configured,
    ):
        patient = [source.patient(say_waiting) for source in configured.values()]
        for source in await awaiting_acceptance(name, patient, database):
            confirm(f"Run your handlers on all of this other {source.name} installation?", yes)
            count = counted(await accept(source, database), "log")
            click.echo(
                f"{label(source.name, name)}: accepted, on record. "
                f"Its {count} will be read from the start."
            )


@click.command("rename-installation")
@click.argument("old")
@click.argument("new")
@synchronous
async def rename_installation(old: str, new: str) -> None:
    """Give the history of a WAMP installation a new name. No Event is fetched or handled again.

    Run it before or after you list the token under the new name. What your handlers wrote keeps
    the old name.

    \b
    Example:
      followd rename-installation default acme
    """
    old, new = require_name(old), require_name(new)
    async with connected() as (_, database):
        moved = await renaming.rename_installation(database, old, new)
        click.echo(f"{old} is now {new}, with its {counted(moved, 'log')}.")
        if not await names.is_listed(database, "wamp", new):
            click.echo(f"It is followed again once its token is listed as {new}.")
        if await names.is_listed(database, "wamp", old):
            click.echo(f"A replica still lists {old}. Take that name out of its settings.")


@click.command("drop-source")
@click.argument("name")
@synchronous
async def drop_source(name: str) -> None:
    """Retire a source that no replica has any more. What is stored of it stays.

    \b
    Example:
      followd drop-source wardrik
    """
    async with connected() as (_, database):
        await sources.drop_source(database, name)
    click.echo(f"{name} is retired. A replica that has it again goes on from where it stopped.")
