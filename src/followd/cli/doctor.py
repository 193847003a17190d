"""`followd doctor`."""

import os
import sys
from collections.abc import AsyncIterator, Iterator

import click
from dotenv import dotenv_values

from followd.app import App
from followd.cli.common import connected, load_app, sources_of, synchronous
from followd.errors import FollowdError
from followd.finding import Finding
from followd.handler import with_shares
from followd.settings import Settings, variable
from followd.store.checkup import check_database
from followd.text import nearest

_COLOURS = {"ok": "green", "warn": "yellow", "FAIL": "red"}


@click.command()
@click.argument("app_path", metavar="[MODULE:APP]", required=False)
@synchronous
async def doctor(app_path: str | None) -> None:
    """Check the settings, the database, and each thing that followd assumes of its sources.

    It changes nothing, and makes about six requests. The status is 1 if a check fails.

    \b
    Example:
      followd doctor handlers:app
    """
    failed = 0
    async for level, text in _findings(app_path):
        failed += level == "FAIL"
        click.echo(f"{click.style(f'{level:<4}', fg=_COLOURS[level], bold=True)}  {text}")
    click.echo(f"\n{failed} failed." if failed else "\nNothing stands in the way.")
    if failed:
        sys.exit(1)


async def _findings(app_path: str | None) -> AsyncIterator[Finding]:
    from followd.ingest.checkup import check_source

    try:
        settings, app = Settings.load(), load_app(app_path)
    except FollowdError as error:
        yield Finding("FAIL", str(error))
        return
    yield Finding("ok", "the settings are valid" + (f", and {app_path} loads" if app_path else ""))
    for finding in _unknown_variables():
        yield finding
    try:
        async for finding in _database_findings(settings, app):
            yield finding
    except FollowdError as error:
        yield Finding("FAIL", str(error))
    try:
        async with sources_of(settings, app_path) as sources:
            for name, source in sources.items():
                async for level, text in check_source(source):
                    yield Finding(level, f"{name}: {text}")
    except FollowdError as error:
        yield Finding("FAIL", str(error))


async def _database_findings(settings: Settings, app: App) -> AsyncIterator[Finding]:
    if settings.embedded and not settings.database_url:
        yield Finding("warn", "FOLLOWD_DATABASE_URL is not set, so the embedded Postgres is used")
        return
    handlers = with_shares(app.handlers.values())
    wanted = sum(each.concurrency for each in handlers if each.kind != "listener")
    async with connected(migrated=False) as (_, database):
        async for finding in check_database(database, wanted, migrates=settings.migrate):
            yield finding


def _unknown_variables() -> Iterator[Finding]:
    known = {variable(field) for field in Settings.model_fields} | {"FOLLOWD_POSTGRES_BIN"}
    for name in sorted({*os.environ, *dotenv_values(".env", encoding="utf-8-sig")} - known):
        # Kubernetes sets variables like these for each Service.
        ours = name.startswith(("FOLLOWD_", "WAMP_", "WARDRIK_"))
        if ours and "_PORT" not in name and "_SERVICE_" not in name:
            yield Finding("warn", f"{name} is not a setting, and is ignored{nearest(name, known)}")
