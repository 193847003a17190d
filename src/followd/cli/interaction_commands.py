"""`followd interactions` and `followd decide`."""

import dataclasses
import json

import click
import msgspec

from followd.admin import logs
from followd.admin.names import require_installation
from followd.cli.common import (
    app_for_token,
    connected,
    installation_option,
    sources_of,
    synchronous,
)
from followd.cli.outages import say_waiting
from followd.errors import FollowdError
from followd.interactions.open_list import list_open
from followd.text import printable


@click.command()
@click.argument("log_id", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON array.")
@installation_option
@synchronous
async def interactions(log_id: str | None, as_json: bool, installation: str | None) -> None:
    """List the questions, plans and approvals that wait for a person.

    \b
    Examples:
      followd interactions
      followd interactions agents/triage --json
    """
    async with connected() as (_, database):
        if log_id:
            await logs.find_log(database, log_id, installation=installation)
        elif installation:
            await require_installation(database, installation)
        still_open = await list_open(database, log_id, installation)
    if as_json:
        rows = [dataclasses.asdict(each) for each in still_open]
        click.echo(json.dumps(rows, indent=2, default=lambda time: time.isoformat()))
        return
    for each in still_open:
        data = printable(json.dumps(each.data, ensure_ascii=False), 300)
        click.echo(f"{printable(each.log_id, 3000)}  {printable(each.id)}  {data}")
    if not still_open:
        click.echo("Nothing is waiting for a person.")


@click.command()
@click.argument("log_id")
@click.argument("interaction_id", metavar="ID")
@click.option("--json", "body", metavar="BODY", required=True, help="The decision, as JSON.")
@installation_option
@app_for_token
@synchronous
async def decide(
    log_id: str, interaction_id: str, body: str, installation: str | None, app_path: str | None
) -> None:
    """Send a decision on an open approval to its source.

    It is sent again, for up to 30 seconds, only while the source cannot have taken it.
    The Cloud gets BODY unchanged. Wardrik gets it as the one entry of `decisions`, with its id.

    \b
    Example:
      followd decide agents/triage call_1 --json '{"decision": "approve"}'
    """
    try:
        msgspec.json.decode(body)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise FollowdError(f"--json is not JSON ({error}); quote it for your shell") from None
    async with connected() as (settings, database), sources_of(settings, app_path) as sources:
        patient = {name: source.patient(say_waiting) for name, source in sources.items()}
        reply = await logs.decide(
            database, patient, log_id, interaction_id, body, installation=installation
        )
        click.echo(f"Decided {printable(interaction_id)}. {printable(reply, 2000)}".rstrip())
        await logs.refresh_interactions(database, log_id)
