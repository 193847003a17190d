"""What the commands share.

To add a command, write a `@click.command()` in a module that `cli/__init__.py` lists; `pause` in
handler_commands.py is a small example. It parses, asks and prints, and admin/ does the rest.
Its help needs an example, and docs/reference.md a row.
"""

import asyncio
import functools
import importlib
import signal
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec

import asyncpg
import click
import uvloop

from followd.admin import opening
from followd.admin.wording import first_few
from followd.app import App
from followd.cli import signals
from followd.errors import FollowdError
from followd.installation import require_name
from followd.observe import logs
from followd.postgres.database import Database
from followd.settings import Settings
from followd.text import explain, locate, nearest, printable

if TYPE_CHECKING:
    from followd.sources.configured import Sources

P = ParamSpec("P")

assume_yes = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
app_for_token = click.option(
    "--app",
    "app_path",
    metavar="MODULE:APP",
    help="The App whose callables give the token or password.",
)


def _one_name(_context: object, _option: object, names: tuple[str, ...]) -> str | None:
    # Left to itself, click keeps the last value, and a repair would leave the others out unsaid.
    if len(set(names)) > 1:
        raise click.BadParameter("it takes one name; run the command once for each")
    return require_name(names[0]) if names else None


installation_option = click.option(
    "--installation",
    metavar="NAME",
    multiple=True,
    callback=_one_name,
    help="Only this installation. A log of any other is then unknown.",
)


def new_loop() -> asyncio.AbstractEventLoop:
    """The event loop for a command, with its logging and signals set up."""
    logs.configure("error", "console")
    # Unwind as on Ctrl-C, or an embedded Postgres would be left running.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signals.handle(number, signal.default_int_handler)
    loop = uvloop.new_event_loop()
    loop.set_exception_handler(_log_stray_error)
    return loop


def synchronous(function: Callable[P, Coroutine[Any, Any, None]]) -> Callable[P, None]:
    """Run a command on uvloop. Not `asyncio.run`, which waits for a handler that never ends."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        loop = new_loop()
        task = loop.create_task(function(*args, **kwargs))
        try:
            loop.run_until_complete(task)
        except KeyboardInterrupt:
            task.cancel()
            loop.run_until_complete(asyncio.wait([task]))
            sys.exit(130)

    return run


def _log_stray_error(_: object, context: dict[str, Any]) -> None:
    """Replaces asyncio's own report, which quotes the exception's message and so maybe an Event."""
    error = context.get("exception")
    # followd causes that error itself, when it drops the connection of a call that timed out.
    if error and not isinstance(error, asyncpg.ConnectionDoesNotExistError):
        logs.log.error("stray_error", error=locate(error))


def connected(*, migrated: bool = True) -> AbstractAsyncContextManager[tuple[Settings, Database]]:
    """The database, with the password from the command's App if it was given one."""
    app = load_app(click.get_current_context().params.get("app_path"))
    return opening.connected(migrated=migrated, password=app.password_provider)


@asynccontextmanager
async def sources_of(
    settings: Settings, app_path: str | None, installation: str | None = None
) -> AsyncIterator["Sources"]:
    """The installations that are listed. What is wrong with the list goes to standard error."""
    # Imported late, like all that needs aiohttp: `status` should not wait for it.
    from followd.admin.listed import open_listed

    async with open_listed(settings, load_app(app_path), installation) as sources:
        for problem in first_few(sources.problems):
            click.echo(f"followd: {printable(problem, 700)}", err=True)
        yield sources


def load_app(path: str | None) -> App:
    """Import `module:name` from the working folder. No path is an app with no handlers."""
    if path is None:
        return App()
    module_name, _, attribute = path.partition(":")
    module_name = module_name.removesuffix(".py").removeprefix("./").replace("/", ".")
    attribute = attribute or "app"
    shown = repr(printable(path))
    if not all(module_name.split(".")):
        raise FollowdError(f"{shown} is not an app path; write module:app, as in handlers:app")
    sys.path.insert(0, str(Path.cwd()))
    try:
        module = importlib.import_module(module_name)
    except FollowdError:
        raise
    except (Exception, SystemExit) as error:
        absent = error.name if isinstance(error, ModuleNotFoundError) else None
        if absent and f"{module_name}.".startswith(f"{absent}."):
            here = (file.stem for file in Path.cwd().glob("*.py"))
            raise FollowdError(
                f"cannot load {shown}: no module {absent!r} in {Path.cwd()}{nearest(absent, here)}"
            ) from None
        raise FollowdError(f"cannot load {shown}: {explain(error)}") from None
    apps = {name: value for name, value in vars(module).items() if isinstance(value, App)}
    if attribute not in apps:
        others = f"; did you mean {module_name}:{next(iter(apps))}?" if apps else ""
        raise FollowdError(f"cannot load {shown}: {attribute!r} is not a followd.App there{others}")
    return apps[attribute]


def confirm(question: str, yes: bool) -> None:
    if not yes and sys.stdin.isatty():
        click.confirm(question, abort=True)


def insist(risk: str, yes: bool) -> None:
    """Unlike `confirm`, this refuses where there is nobody to ask."""
    if not (yes or sys.stdin.isatty()):
        raise FollowdError(f"{risk}. Nothing was changed; --yes goes ahead all the same")
    click.echo(f"Warning: {risk}.", err=True)
    confirm("Go ahead all the same?", yes)
