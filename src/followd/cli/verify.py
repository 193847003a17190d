"""`followd verify`."""

import asyncio
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import click

from followd.admin.wording import counted, first_few, some_of, without_name
from followd.cli.common import (
    app_for_token,
    connected,
    installation_option,
    sources_of,
    synchronous,
)
from followd.cli.outages import COULD_NOT_CHECK, say_waiting
from followd.errors import FollowdError
from followd.installation import label
from followd.postgres.database import Database
from followd.postgres.unavailable import DatabaseUnavailable
from followd.settings import Settings
from followd.sources.source import Source, SourceError
from followd.text import printable

_REPAIRS_AT_ONCE = 2
"""Each runs a replica of its own, with its own connections."""
_MOST_SHOWN, _MOST_LINES, _MOST_NAMES = 10, 3, 4


@dataclass
class _Outcome:
    """What has been found of one installation so far."""

    source: Source
    found: Counter[str] = field(default_factory=Counter)
    logs: int = 0
    repaired: int = 0
    lines: list[str] = field(default_factory=list)
    noted: bool = False
    """Some logs were left out, and a line says why."""
    obstacle: str | None = None
    """Why the comparison did not finish."""

    @property
    def name(self) -> str:
        return label(self.source.name, self.source.installation)

    @property
    def verdict(self) -> str:
        words = {"wrong": "behind or different", "unchecked": "could not be checked"}
        tally = ", ".join(f"{count:,} {words[key]}" for key, count in self.found.items())
        return f"{counted(self.logs, 'log')} compared; {tally or 'the store matches'}."


@click.command()
@click.option("--repair", is_flag=True, help="Fetch what is missing, and then compare.")
@click.option(
    "--deep", is_flag=True, help="Also compare every Event; this costs a request for each page."
)
@app_for_token
@installation_option
@synchronous
async def verify(repair: bool, deep: bool, app_path: str | None, installation: str | None) -> None:
    """Compare the store with the source. The status is 1 if a log is behind or differs.

    It makes one sweep of each installation, so it works with or without a running service. If it
    finds nothing wrong but could not check everything, the status is 69. A source gets 30 seconds.

    \b
    Examples:
      followd verify
      followd verify --repair --installation acme
    """
    from followd.admin.listed import are_many, for_each

    outcomes: dict[str, _Outcome] = {}
    found: Counter[str] = Counter()
    try:
        async with (
            connected() as (settings, database),
            sources_of(settings, app_path, installation) as sources,
        ):
            found["wrong"] += len(sources.problems)
            repairs = asyncio.Semaphore(_REPAIRS_AT_ONCE) if repair else None
            compare = partial(_verify, database, settings, repairs, deep)
            outcomes = {name: _Outcome(source) for name, source in sources.items()}
            if are_many(sources):
                await for_each(outcomes, lambda each: compare(each, each.lines.append))
                _print_totals(outcomes)
            else:
                for name, each in outcomes.items():
                    await compare(each, click.echo)
                    click.echo(f"{name}: {each.obstacle or each.verdict}", err=bool(each.obstacle))
    except DatabaseUnavailable as error:
        found["unchecked"] += 1
        click.echo(f"followd: could not check: {error}", err=True)
    if found := sum((each.found for each in outcomes.values()), +found):
        sys.exit(1 if found["wrong"] else COULD_NOT_CHECK)


async def _verify(
    database: Database,
    settings: Settings,
    repairs: asyncio.Semaphore | None,
    deep: bool,
    outcome: _Outcome,
    say: Callable[[str], None],
) -> None:
    """Adds to `outcome` as it goes, so that what it has seen still counts if it is stopped."""
    from followd.admin.verify import Verification
    from followd.ingest.proof import Unproven

    verification = Verification(
        outcome.source, database, settings.rate_reserve, repair=bool(repairs), on_wait=say_waiting
    )
    try:
        await verification.sweep()
        outcome.logs = verification.logs
        if repairs:
            outcome.repaired = await verification.queue()
            say(f"{outcome.name}: fetching {counted(outcome.repaired, 'log')} again.")
        if repairs and outcome.repaired:
            async with repairs:
                await verification.repair(settings)
        else:
            await verification.wait_for_leader()
        async for log_id, kind, detail in verification.mismatches(deep=deep):
            outcome.found["unchecked" if kind == "not checked" else "wrong"] += 1
            say(f"{printable(log_id, 3000)}: {kind}: {detail}")
    except DatabaseUnavailable:
        raise
    except FollowdError as error:
        is_away = isinstance(error, SourceError) and not isinstance(error, Unproven)
        outcome.found["unchecked" if is_away else "wrong"] += 1
        outcome.obstacle = f"could not check: {error}" if is_away else str(error)
    else:
        if hidden := verification.hidden_logs:
            outcome.noted = True
            say(
                f"{outcome.name}: {hidden:,} stored logs are no longer shown, so were not compared."
            )
        if malformed := verification.malformed_notices:
            outcome.found["unchecked"] += malformed
            say(f"{outcome.name}: {malformed:,} notices were malformed, so were not compared.")


def _print_totals(outcomes: Mapping[str, _Outcome]) -> None:
    every = outcomes.values()
    states = Counter(
        "behind or different"
        if each.found["wrong"]
        else "not fully checked"
        if each.found
        else "matching"
        for each in every
    )
    tally = ", ".join(f"{count:,} {state}" for state, count in states.most_common())
    logs, repaired = sum(each.logs for each in every), sum(each.repaired for each in every)
    fetched = f", {repaired:,} fetched again" if repaired else ""
    click.echo(f"{len(every):,} installations: {tally}. {counted(logs, 'log')} compared{fetched}.")

    alike = defaultdict(list)
    for each in sorted(every, key=lambda each: (not each.found["wrong"], not each.found)):
        if each.obstacle and not each.logs:
            alike[without_name(each.obstacle, each.source.installation)].append(each)
        elif each.found or each.noted:
            alike[each.name].append(each)
    groups = list(alike.values())
    for first, *others in groups[:_MOST_SHOWN]:
        click.echo(f"{first.name}: {first.obstacle or first.verdict}")
        for line in first_few(first.lines, _MOST_LINES):
            click.echo(f"  {line}")
        if names := [each.source.installation for each in others[:_MOST_NAMES]]:
            click.echo(f"  Likewise {some_of(names, len(others))}.")
    if rest := [each.source.installation for group in groups[_MOST_SHOWN:] for each in group]:
        others_named = some_of(rest[:_MOST_NAMES], len(rest))
        click.echo(f"Use --installation NAME to see {others_named}.")
