"""Laying `followd status` out for a terminal. What it says is decided in admin/health.py."""

from collections.abc import Iterator

import msgspec
from rich.text import Text

from followd.admin import health
from followd.admin.status import Acceptance, Omission, Status
from followd.admin.wording import OMITTED, counted, duration, span, whose
from followd.installation import DEFAULT, label
from followd.store.summary import HandlerSummary, SourceSummary
from followd.text import printable

_BAR = 30
_COLOURS = {"problem": "red", "behind": "yellow", "working": "cyan", "ok": "green"}


def render(status: Status) -> Text:
    """Built from `Text` alone, so that nothing in an id or an error is taken for markup."""
    level, verdict = health.verdict(status)
    replicas = f"  ({counted(len(status.replicas), 'replica')})"
    lines = [Text.assemble((verdict, f"bold {_COLOURS[level]}"), replicas), Text()]
    for source in status.sources:
        lines += [*_source(status, source), Text()]
    lines += _handlers(status.handlers)
    if problems := [*map(_problem, health.problems(status))]:
        lines += [Text(), Text("Needs attention", "bold red"), *problems]
    if records := [*map(_acceptance, status.acceptances), *map(_omission, status.omissions)]:
        lines += [Text(), Text("On record", "bold"), *records]
    return Text("\n").join(lines)


def _source(status: Status, source: SourceSummary) -> Iterator[Text]:
    counts, report = source.installations, source.report
    leaders = counted(source.leaders, "replica") if source.leaders > 1 else source.leader
    facts = [f"ingested by {printable(leaders)}" if leaders else "no leader"]
    if report and counts.listed > 1:
        states = msgspec.structs.asdict(counts).items()
        tally = ", ".join(f"{count:,} {state}" for state, count in states if count)
        facts += [f"{counts.listed:,} installations ({tally})", counted(report.streams, "stream")]
    elif report and source.leader:
        state = "stalled" if counts.stalled else "reconnecting"
        facts.append("connected" if report.connected else state)
        if report.budget is not None and report.burst:
            facts.append(f"budget {report.budget:,.0f} of {report.burst:,.0f}")
            facts.append(f"streams {report.streams} of {report.stream_limit}")
    yield Text.assemble(
        (label(source.name, status.installation or DEFAULT), "bold"), "  ", ", ".join(facts)
    )
    for shortcoming in dict.fromkeys(report.shortcomings if report else ()):
        yield Text(f"  limited: {printable(shortcoming, 1000)}", "yellow")
    totals = status.totals.get(source.name)
    logs, stored = (totals.logs, totals.stored_events) if totals else (0, 0)
    live = f"{counted(source.live.events, 'live Event')} to fetch"
    lag = f", lag {duration(source.live.lag_seconds)}" if source.live.events else ""
    yield Text(f"  {counted(stored, 'Event')} in {counted(logs, 'log')}; {live}{lag}")
    for each in status.installations if counts.listed > 1 else ():
        if (each.source, each.state) == (source.name, "behind"):
            yield Text(f"  {each.name} is behind by {duration(each.lag_seconds)}", "yellow")
    if unlisted := status.unlisted.get(source.name):
        missed = unlisted.unfetched_events
        never = f", with {counted(missed, 'Event')} never fetched" if missed else ""
        yield Text(f"  {counted(unlisted.installations, 'installation')} no longer listed{never}")
    if backfill := source.backfill.events:
        share = stored / (stored + backfill)
        done = int(share * _BAR)
        left = status.backfill_seconds_left.get(source.name)
        yield Text.assemble(
            "  backfill ",
            ("█" * done, "cyan"),
            ("░" * (_BAR - done), "dim"),
            f" {int(100 * share)}%, {counted(source.backfill.logs, 'log')} to go",
            f", about {duration(left)} left" if left else "",
        )


def _handlers(handlers: list[HandlerSummary]) -> Iterator[Text]:
    rows = [("handler", "state", "live", "lag", "backfill", "failing")]
    rows += [
        (
            handler.name,
            handler.state if handler.replicas or handler.state == "paused" else "not running",
            f"{handler.live.events:,}",
            duration(handler.live.lag_seconds),
            f"{handler.backfill.events:,}",
            f"{handler.failing:,}",
        )
        for handler in handlers
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows if handlers else ():
        cells = [f"{cell:{a}{w}}" for cell, a, w in zip(row, "<<>>>>", widths, strict=True)]
        yield Text("  ".join(cells), "bold" if row is rows[0] else "")


def _problem(problem: health.Problem) -> Text:
    commands = ((f"\n    $ {command}", "cyan") for command in problem.commands)
    text = f"{problem.text}; --limit shows them." if problem.is_remainder else problem.text
    return Text.assemble("  ", "\n    ".join([text, *problem.details]), *commands)


def _acceptance(acceptance: Acceptance) -> Text:
    return Text(
        f"  {acceptance.at.astimezone():%Y-%m-%d %H:%M}  installation accepted: "
        f"{acceptance.installation} of {acceptance.source}, at {printable(acceptance.origin)}"
    )


def _omission(omission: Omission) -> Text:
    events = span(omission.first, omission.last)
    settled = f", made up for by a {omission.settled_by}" if omission.settled_by else ""
    by = f" for {omission.handler}" if omission.handler else ""
    return Text(
        f"  {omission.at.astimezone():%Y-%m-%d %H:%M}  {OMITTED[omission.kind]}{by}: "
        f"{events} of {printable(omission.log_id)}{whose(omission.installation)} "
        f"({printable(omission.reason, 200)}){settled}",
        "red" if omission.kind == "loss" else "",
    )
