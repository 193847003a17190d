"""`followd retry` and `followd skip`."""

import os
from collections import Counter
from functools import partial

import click

from followd.admin import failures
from followd.admin.replay_plan import downstream_note
from followd.admin.skipped import OUTCOMES, Report, Retried, retry_skipped
from followd.admin.wording import counted, first_few
from followd.cli.common import assume_yes, connected, insist, installation_option, synchronous
from followd.errors import FollowdError
from followd.store.replays import Part
from followd.text import printable

_SHOWN = 20


@click.command()
@click.argument("handler")
@click.argument("log_id", required=False)
@click.option(
    "--skipped", is_flag=True, help="Run its skipped Events instead: each once, out of order."
)
@installation_option
@assume_yes
@synchronous
async def retry(
    handler: str, log_id: str | None, skipped: bool, installation: str | None, yes: bool
) -> None:
    """Try a handler's failing Events now, instead of after their backoff.

    With --skipped it waits for the replicas, and the status is 1 unless every skip is settled.

    \b
    Examples:
      followd retry billing
      followd retry billing 9f2b7c14-59d3-4f7a-b8e1-2a6c05d4e731
      followd retry billing --skipped
    """
    async with connected() as (_, database):
        if skipped:
            ask = partial(insist, yes=yes)
            report = await retry_skipped(
                database, handler, log_id, installation=installation, insist=ask
            )
            done = sorted({each.log_id for each in report.events if each.outcome == "done"})
            _show_retried(handler, report, await downstream_note(database, handler, Part(done)))
        elif logs := await failures.retry(database, handler, log_id, installation=installation):
            click.echo(f"{handler} is due to try again now in {counted(logs, 'log')}.")
        else:
            there = " there" if log_id or installation else ""
            click.echo(f"{handler} is not failing{there}; nothing to retry.")


def _show_retried(handler: str, report: Report, downstream: str | None) -> None:
    if not report.events:
        click.echo(f"{handler} has no such skip that is still open; nothing to retry.")
        return
    counts = Counter(each.outcome for each in report.events)
    for outcome in filter(counts.get, OUTCOMES):
        click.echo(
            f"{counted(counts[outcome], 'skipped Event')} of {handler}: {OUTCOMES[outcome]}."
        )
        alike = [each for each in report.events if each.outcome == outcome]
        for line in first_few(alike, _SHOWN, _retried):
            click.echo(f"  {line}")
        if alike[0].traceback:
            click.echo(alike[0].traceback)
    if downstream and counts["done"]:
        click.echo(downstream)
    if left := len(report.events) - counts["done"] - counts["replayed"]:
        why = f": {report.obstacle}" if report.obstacle else ""
        raise FollowdError(f"{counted(left, 'skip')} still open{why}")


def _retried(event: Retried) -> str:
    why = f": {event.error}" if event.error else ""
    return f"Event {event.sequence} of {printable(event.log_id)}{why}"


@click.command()
@click.argument("handler")
@click.argument("log_id")
@installation_option
@synchronous
async def skip(handler: str, log_id: str, installation: str | None) -> None:
    """Pass over the one Event on which a handler fails in a log. The skip stays on record.

    \b
    Example:
      followd skip billing 9f2b7c14-59d3-4f7a-b8e1-2a6c05d4e731
    """
    async with connected() as (_, database):
        by = printable(os.environ.get("USER") or "an operator", 50)
        sequence, error = await failures.skip(
            database, handler, log_id, by, installation=installation
        )
        click.echo(f"{handler} skipped Event {sequence} of {printable(log_id)}, on record: {error}")
