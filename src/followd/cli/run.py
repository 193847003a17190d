"""`followd run` and `followd migrate`."""

import asyncio
import gc
import os
import signal
import sys
import threading
from contextlib import suppress

import click

from followd.app import App
from followd.cli.common import connected, load_app, synchronous, with_database
from followd.observe import logs
from followd.settings import Settings
from followd.store import migrate as migrations

_EXIT_GRACE = 3.0


@click.command()
@click.argument("app_path", metavar="[MODULE:APP]", required=False)
@synchronous
async def run(app_path: str | None) -> None:
    """Run the service. With no app it keeps the log and the built-in tables.

    With no database URL it starts an embedded Postgres, whose data persists. SIGTERM or Ctrl-C
    stops it cleanly.

    \b
    Examples:
      followd run handlers:app
      FOLLOWD_WEBHOOK_URL=https://example.com/hook FOLLOWD_WEBHOOK_SECRET=whsec_... followd run
    """
    main, loop = asyncio.current_task(), asyncio.get_running_loop()
    assert main
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, main.cancel)
    settings = Settings.load()
    logs.configure(settings.log_level, settings.log_format)
    app = load_app(app_path)
    try:
        with suppress(asyncio.CancelledError):
            await _serve(app, settings)
        logs.log.info("stopped")
    finally:
        # A thread that a handler left hanging would keep the interpreter from ever exiting.
        deadline = threading.Timer(_EXIT_GRACE, os._exit, [1 if sys.exception() else 0])
        deadline.daemon = True
        deadline.start()


async def _serve(app: App, settings: Settings) -> None:
    from followd.sources.configured import open_sources

    async with open_sources(settings, app.token_providers):
        pass  # A wrong setting is to be named before any server starts.
    with with_database(settings, create=True) as settings:
        # Events come in thousands and hold no cycles; do not rescan the heap for each 700.
        gc.freeze()
        gc.set_threshold(20_000)
        await app.run(settings)


@click.command()
@synchronous
async def migrate() -> None:
    """Create or upgrade followd's schema. `run` does this too, unless FOLLOWD_MIGRATE=false.

    \b
    Example:
      FOLLOWD_DATABASE_URL=postgresql://owner@db/app followd migrate
    """
    async with connected(migrated=False) as (_, database):
        for name in await migrations.migrate(database):
            click.echo(f"Applied {name}")
        click.echo(f"The schema {database.schema!r} is at version {migrations.LATEST}, the latest.")
