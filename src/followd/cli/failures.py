"""`followd failures`."""

import json
from collections.abc import Sequence
from itertools import groupby

import click

from followd.admin.failures import Failing, FailureDetail, list_failing, read_failure
from followd.admin.wording import command_line, counted, whose
from followd.cli.common import connected, installation_option, synchronous
from followd.event import Event
from followd.text import printable, printable_lines

_LISTED = 20
_LONGEST_EVENT = 200_000


@click.command()
@click.argument("handler", required=False)
@click.argument("log_id", required=False)
@installation_option
@synchronous
async def failures(handler: str | None, log_id: str | None, installation: str | None) -> None:
    """List the failing Events. With a log, print its Event and the whole traceback.

    \b
    Examples:
      followd failures
      followd failures billing 9f2b7c14-59d3-4f7a-b8e1-2a6c05d4e731
    """
    async with connected() as (_, database):
        if handler is None or log_id is None:
            failing = await list_failing(database, handler, _LISTED, installation=installation)
            there = f" in {installation}" if installation else ""
            calm = f"{handler} is not failing{there}." if handler else f"Nothing fails{there}."
            click.echo(_listing(failing, installation) or calm)
            return
        detail = await read_failure(database, handler, log_id, installation=installation)
        click.echo(_detail(detail) if detail else f"{handler} is not failing there.")


def _listing(failing: Sequence[Failing], only: str | None) -> str:
    lines = []
    for handler, group in groupby(failing, lambda each: each.handler):
        listed = list(group)
        total = listed[0].total
        lines.append(f"{handler} fails in {counted(total, 'log')}:")
        for each in listed:
            lines += [f"  {_where(each)}", f"    {printable(each.error, 700)}"]
        if more := total - len(listed):
            which = ["--installation", only] if only else []
            status = command_line("status", "--limit", str(total), *which)
            lines.append(f"  ... and {more:,} more; `{status}` has them all.")
        lines += [f"  $ {command_line('failures', handler, listed[0].log_id)}", ""]
    return "\n".join(lines).rstrip()


def _where(failing: Failing) -> str:
    return (
        f"Event {failing.sequence} of {printable(failing.log_id, 3000)}"
        f"{whose(failing.installation)}: "
        f"{counted(failing.attempts, 'attempt')} since {failing.since:%F %T %Z}, "
        f"next at {failing.retry_at:%F %T %Z}"
    )


def _detail(detail: FailureDetail) -> str:
    failing, event, traceback = detail
    handler, log_id = failing.handler, failing.log_id
    trial = command_line("try", "MODULE:APP", handler, log_id, str(failing.sequence), "--pdb")
    return "\n\n".join(
        [
            f"{handler} fails on {_where(failing)}",
            _envelope(event) if event else "The Event is no longer stored.",
            printable_lines(traceback or f"{failing.error}\nNo traceback was kept with this try."),
            f"$ {trial}\n"
            f"$ {command_line('retry', handler, log_id)}  # once it is mended\n"
            f"$ {command_line('skip', handler, log_id)}",
        ]
    )


def _envelope(event: Event) -> str:
    text = json.dumps(event.raw, indent=2, ensure_ascii=False)
    if len(text) <= _LONGEST_EVENT:
        return printable_lines(text)
    rest = command_line("tail", event.log_id, "--after", str(event.sequence - 1), "--json")
    # It is masked before the last cut, which might otherwise divide a secret.
    start = printable_lines(text[:_LONGEST_EVENT])[: _LONGEST_EVENT // 2]
    return f"{start}\n... `{rest}` prints all of it."
