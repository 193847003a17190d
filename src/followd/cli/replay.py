"""`followd replay`."""

from datetime import datetime

import click

from followd.admin import handlers
from followd.admin.declared import declared_handler
from followd.admin.replay_plan import Plan, choose_reset, plan_replay
from followd.admin.wording import command_line, counted, first_few
from followd.cli.common import (
    assume_yes,
    confirm,
    connected,
    insist,
    installation_option,
    load_app,
    synchronous,
)
from followd.cli.times import TIME
from followd.errors import FollowdError
from followd.store.replays import Part, Restart
from followd.text import explain, printable

_SHOWN = 20


@click.command()
@click.argument("app_path", metavar="MODULE:APP")
@click.argument("name", metavar="HANDLER")
@click.option("--log", "log_ids", metavar="ID", multiple=True, help="Only this log. Repeatable.")
@installation_option
@click.option("--since", type=TIME, help="In each log, only from its first Event at or after this.")
@click.option("--dry-run", is_flag=True, help="Say what would be replayed, and change nothing.")
@click.option(
    "--keep-effects", is_flag=True, help="Replay without an on_reset; each effect happens again."
)
@assume_yes
@synchronous
async def replay(
    app_path: str,
    name: str,
    *,
    log_ids: tuple[str, ...],
    installation: str | None,
    since: datetime | None,
    dry_run: bool,
    keep_effects: bool,
    yes: bool,
) -> None:
    """Run a handler again from the stored log, or part of it, with no request to the source.

    Its on_reset runs in one transaction with the reset of its cursors. If the running replicas
    have other code for it, this asks first, and with no terminal it needs --yes.

    \b
    Examples:
      followd replay handlers:app search && followd wait search
      followd replay handlers:app billing --installation acme --since 7d --dry-run
    """
    app, narrowed = load_app(app_path), Part(log_ids or None, installation, since)
    part = None if narrowed == Part() else narrowed
    async with (
        connected() as (settings, database),
        declared_handler(settings, app, app_path, name) as handler,
    ):
        reset = choose_reset(app, name, part, keep_effects=keep_effects)
        plan = await plan_replay(database, handler, part, reset, app_path)
        if part and not plan.restarts:
            _say_outcome(name, part, 0)
            return
        _present(name, plan, dry_run=dry_run, yes=yes)
        if dry_run:
            return
        async with app.running(settings):
            try:
                logs = await handlers.replay(database, handler, reset, part)
            except FollowdError:
                raise
            except Exception as error:
                raise FollowdError(f"nothing was reset: {explain(error)}") from None
            # Said at once: if the lifespan fails as it ends, nobody must think of a second replay.
            _say_outcome(name, part, logs)


def _present(name: str, plan: Plan, *, dry_run: bool, yes: bool) -> None:
    """Raises unless the operator agrees, or is not to be asked."""
    events = counted(sum(each.stored - each.after for each in plan.restarts), "Event")
    first = "run its on_reset" if plan.resets else "keep what it has done"
    steps = f"{first}, then go through {events} in {counted(len(plan.restarts), 'log')} again"
    if dry_run:
        click.echo(f"A replay of {name} would {steps}. Nothing was changed.")
        for line in first_few(plan.restarts, _SHOWN, _stretch):
            click.echo(f"  {line}")
    for note in plan.notes:
        click.echo(note)
    if plan.risk:
        insist(plan.risk, yes or dry_run)
    confirm(f"Replay {name}: {steps}?", yes or dry_run)


def _stretch(restart: Restart) -> str:
    return f"{printable(restart.log_id)}: Events {restart.after + 1} to {restart.stored}"


def _say_outcome(name: str, part: Part | None, logs: int) -> None:
    if part and not logs:
        click.echo(f"{name} has not come to any Event in that scope; nothing to replay.")
    else:
        click.echo(
            f"{name} is reset, with {counted(logs, 'log')} to go through again. "
            f"`{command_line('wait', name)}` returns when the service has done so."
        )
