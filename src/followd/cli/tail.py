"""`followd tail`."""

import asyncio
import json
import sys
from contextlib import aclosing, suppress

import click

from followd.cli.common import app_for_token, command_line, connected, sources_of, synchronous
from followd.client import Client
from followd.errors import FollowdError
from followd.event import Event
from followd.settings import Settings
from followd.sources.source import Source
from followd.store import directory, reading
from followd.store.database import Database
from followd.text import printable

_FIRST_LOOK, _SLOWEST_LOOK = 0.3, 5.0


@click.command()
@click.argument("log_id")
@click.option("--run", "run_id", metavar="RUN_ID", help="Print only this Run, and exit at its end.")
@click.option(
    "--after", type=click.IntRange(0, 2**62), metavar="SEQUENCE", help="Start after this."
)
@click.option("--json", "as_json", is_flag=True, help="Print each envelope as one line of JSON.")
@app_for_token
@synchronous
async def tail(
    log_id: str, run_id: str | None, after: int | None, as_json: bool, app_path: str | None
) -> None:
    """Print a log's stored Events, then each new one as a running followd stores it.

    With --run the status is 0 if the Run completed, and 1 if it ended any other way. While the Run
    has no Events, the source's record of it is shown.

    \b
    Examples:
      followd tail 9f2b7c14-59d3-4f7a-b8e1-2a6c05d4e731
      followd tail "$SESSION_ID" --run "$RUN_ID" --json | jq .type
    """
    async with (
        connected() as (settings, database),
        Client(settings.required_database_url, schema=settings.database_schema) as client,
    ):
        if not await directory.look_up(database, log_id):
            _note(f"That log has no Events yet; waiting{await directory.suggest(database, log_id)}")
        tailing = _Tail(client, database, log_id, run_id, as_json)
        queued = asyncio.create_task(tailing.show_queued_run(settings, app_path))
        try:
            outcome = await tailing.until_outcome(after)
        finally:
            queued.cancel()
            await asyncio.wait([queued])
    if run_id:
        _note(f"The Run's outcome: {outcome}")
        sys.exit(0 if outcome == "completed" else 1)


class _Tail:
    def __init__(
        self, client: Client, database: Database, log_id: str, run_id: str | None, as_json: bool
    ) -> None:
        self._client = client
        self._database = database
        self._log_id = log_id
        self._run_id = run_id
        self._as_json = as_json
        self._has_events = False

    async def until_outcome(self, after: int | None) -> str | None:
        question = reading.Question(self._log_id, self._run_id)
        ending = (await reading.answer(self._database, [question]))[0].ending
        if ending:
            pruned = (await reading.read(self._database, ending.log_id, ending.sequence)).pruned
            if max(pruned, after or 0) >= ending.sequence:
                self._show(ending)
                return ending.outcome
        log_id = self._log_id
        while True:
            async with aclosing(self._client.events(log_id, after=after)) as events:
                async for event in events:
                    if self._run_id in (None, event.run_id):
                        self._show(event)
                        if self._run_id and event.outcome:
                            return event.outcome
            log_id, after = await self._successor(log_id), None

    async def _successor(self, log_id: str) -> str:
        if not (successor := await directory.successor(self._database, log_id)):
            raise FollowdError("that log has been erased")
        _note(f"The source was rewound; going on with `{command_line('tail', successor)}`")
        return successor

    def _show(self, event: Event) -> None:
        self._has_events = True
        if self._as_json:
            click.echo(json.dumps(event.raw, separators=(",", ":")))
            return
        data = printable(json.dumps(event.data, ensure_ascii=False), 200)
        kind = click.style(printable(event.type), bold=bool(event.outcome))
        click.echo(f"{event.sequence:>6}  {event.time.astimezone():%H:%M:%S}  {kind}  {data}")

    async def show_queued_run(self, settings: Settings, app_path: str | None) -> None:
        if not self._run_id:
            return
        await asyncio.sleep(_FIRST_LOOK)
        log = await directory.look_up(self._database, self._log_id)
        with suppress(FollowdError):  # With no credential there is only the log to show.
            async with sources_of(settings, app_path) as sources:
                shown, pause = None, _FIRST_LOOK
                while not self._has_events:
                    for name, source in sources.items():
                        if log is None or log["source"] == name:
                            line = await _run_line(source, self._log_id, self._run_id)
                            if line and line != shown and not self._has_events:
                                _note(shown := line)
                    await asyncio.sleep(pause := min(2 * pause, _SLOWEST_LOOK))


async def _run_line(source: Source, log_id: str, run_id: str) -> str | None:
    try:
        state = await source.run_state(log_id, run_id)
    except FollowdError as error:
        return f"The Run has no Events yet, and its record cannot be read: {error}"
    if state is None:
        return None
    code = f" (lastError.code: {printable(state.error_code)})" if state.error_code else ""
    record = printable(json.dumps(state.record, ensure_ascii=False))
    return f"The Run has no Events yet{code}: {record}"


def _note(text: str) -> None:
    click.echo(text, err=True)
