"""`followd try`."""

import asyncio
import bdb
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import click

from followd.admin.declared import declared_handler
from followd.admin.failures import narrow_to
from followd.admin.trial import Trial, find_wanted, open_trial
from followd.admin.wording import command_line
from followd.cli.common import connected, installation_option, load_app, new_loop
from followd.errors import FollowdError, Skip
from followd.observe.tracebacks import format_traceback
from followd.text import printable

Examine = Callable[[Trial, BaseException], Awaitable[None]]


@click.command("try")
@click.argument("app_path", metavar="MODULE:APP")
@click.argument("name", metavar="HANDLER")
@click.argument("log_id")
@click.argument("sequence", type=int)
@click.option("--pdb", is_flag=True, help="If it raises, open the debugger before rolling back.")
@click.option("--yes", "-y", is_flag=True, help="Call a listener, whose effects are not undone.")
@installation_option
def try_(
    app_path: str,
    name: str,
    log_id: str,
    sequence: int,
    pdb: bool,
    yes: bool,
    installation: str | None,
) -> None:
    """Call a handler on one stored Event, with no timeout, and roll back.

    The status is 1 if it raises. It is safe beside a running service, and moves no cursor.

    \b
    Example:
      followd try handlers:app billing 9f2b7c14-59d3-4f7a-b8e1-2a6c05d4e731 42 --pdb
    """
    sys.exit(
        _run(
            lambda examine: _try(
                app_path, name, log_id, sequence, installation, examine if pdb else None, yes
            )
        )
    )


async def _try(
    app_path: str,
    name: str,
    log_id: str,
    sequence: int,
    installation: str | None,
    examine: Examine | None,
    yes: bool,
) -> int:
    app, gave_way = load_app(app_path), threading.Event()

    def give_way() -> None:
        gave_way.set()
        click.echo(
            "\nfollowd: another session waits for this transaction's locks, so it is rolled back "
            f"now. If that is the service, `{command_line('pause', name)}` first.",
            err=True,
        )

    async with (
        connected() as (settings, database),
        declared_handler(settings, app, app_path, name) as handler,
    ):
        await narrow_to(database, log_id, installation)
        event = await find_wanted(database, handler, log_id, sequence)
        listens = handler.kind == "listener"
        if listens and not yes:
            raise FollowdError(
                f"{name!r} is a listener, so what it does cannot be rolled back; "
                "pass --yes to call it"
            )
        async with app.running(settings), open_trial(settings, handler, give_way) as trial:
            if examine:
                await trial.keep_progress()
            error = await trial.call(event)
            verdict = _verdict(error, gave_way.is_set())
            if error is not None and not isinstance(error, bdb.BdbQuit):
                click.echo(format_traceback(error), err=True)
                if examine:
                    await trial.recover()
                    hint = 'The transaction is open: await tx.fetch("SELECT ...") looks into it.'
                    if not (listens or gave_way.is_set()):
                        click.echo(hint, err=True)
                    await examine(trial, error)
    undone = "No cursor has moved." if listens else "Its writes are rolled back."
    click.echo(f"{name} {verdict} Event {sequence} of {printable(log_id)}. {undone}")
    return 0 if error is None else 1


def _verdict(error: BaseException | None, gave_way: bool) -> str:
    if error is None:
        return "handled"
    if gave_way or isinstance(error, bdb.BdbQuit):
        return "was stopped before it had finished"
    return "would skip" if isinstance(error, Skip) else "failed on"


def _run(main: Callable[[Examine], Coroutine[Any, Any, int]]) -> int:
    """Like `synchronous`, but it leaves the event loop for the debugger, which can then turn it."""
    loop = new_loop()
    failure: asyncio.Future[tuple[Trial, BaseException]] = loop.create_future()
    examined = asyncio.Event()

    async def examine(trial: Trial, error: BaseException) -> None:
        failure.set_result((trial, error))
        await examined.wait()

    task = loop.create_task(main(examine))
    try:
        either: list[asyncio.Future[Any]] = [task, failure]
        loop.run_until_complete(asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED))
        if failure.done():
            from followd.cli.post_mortem import PostMortem

            trial, error = failure.result()
            PostMortem(loop, trial).examine(error)
            examined.set()
        return loop.run_until_complete(task)
    except KeyboardInterrupt:
        return 130
    finally:
        # The lifespan is left, and an embedded Postgres stopped, however the debugger ends.
        if task.cancel():
            loop.run_until_complete(asyncio.wait([task]))
