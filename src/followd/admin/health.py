"""Judging a `Status`: the verdict, and each problem with the commands that remedy it."""

import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

from followd.admin.status import Failure, Installation, SetAside, Status
from followd.admin.wording import command_line, counted, duration, some_of, whose, without_name
from followd.installation import DEFAULT, label
from followd.store.summary import HandlerSummary, ReplicaSummary, SourceSummary
from followd.text import printable

_ACCEPTABLE_LAG = 5.0
_RECENT_LOSS = timedelta(hours=1)
"""The alert FollowdEventsLost fires for as long."""
_FAILING_REQUEST = re.compile(r"cannot be read after \d+ \((?!HTTP 404|HTTP 410)")


class Verdict(NamedTuple):
    level: Literal["problem", "behind", "working", "ok"]
    text: str


class Problem(NamedTuple):
    text: str
    commands: Sequence[str] = ()
    details: Sequence[str] = ()
    is_remainder: bool = False
    """It only counts the problems that are not listed."""


def verdict(status: Status) -> Verdict:
    parts: list[SourceSummary | HandlerSummary] = [*status.sources, *status.handlers]
    lag = max((part.live.lag_seconds for part in parts), default=0)
    if any(problems(status)):
        return Verdict("problem", "Needs attention" if status.replicas else "Not running")
    if lag > _ACCEPTABLE_LAG:
        return Verdict("behind", f"Behind by {duration(lag)}")
    if any(source.installations.reconnecting for source in status.sources):
        return Verdict("working", "Reconnecting")
    if any(part.backfill.logs for part in parts):
        return Verdict("working", "Live Events are current; backfilling")
    if any(source.report and source.report.sweeping for source in status.sources):
        return Verdict("working", "Sweeping")
    if any(source.report and source.report.shortcomings for source in status.sources):
        return Verdict("ok", "Current only in what followd can read")
    return Verdict("ok", "Caught up")


def problems(status: Status) -> Iterator[Problem]:
    """All that needs an operator. While there is any, the verdict says so."""
    if not status.replicas:
        yield Problem("No replica is running.", ["followd run MODULE:APP"])
    if status.installation and not status.sources:
        yield Problem(f"{status.installation} is of a source that is no longer followed.")
    for source in status.sources:
        yield from _source_problems(status, source)
        if source.last_loss_at and datetime.now(UTC) - source.last_loss_at < _RECENT_LOSS:
            yield Problem(
                f"{source.name} dropped Events before followd had read them, as found "
                f"{_ago(source.last_loss_at)} ago. They cannot be fetched again, and are on record."
            )
    for replica in status.replicas:
        if replica.blocked_by:
            yield Problem(
                f"{printable(replica.host)} is blocked by {printable(replica.blocked_by)}; "
                "move that work to asyncio.to_thread."
            )
        yield from map(Problem, faults_of(replica))
    for refusal in status.refusals:
        yield Problem(
            f"{printable(refusal.host)} does not follow "
            f"{label(refusal.source, refusal.installation)}: {printable(refusal.error, 700)}",
            ["followd doctor  # on that replica"],
        )
    for log in status.set_aside:
        yield Problem(
            f"{printable(log.log_id)}{whose(log.installation)} is set aside "
            f"for {_ago(log.since)}: {printable(log.reason)}",
            [f"{command_line('accept-gap', log.log_id)}  # {_effect_of_accepting(log)}"],
        )
    set_aside = sum(source.set_aside for source in status.sources)
    yield from _more(set_aside - len(status.set_aside), "log", "set aside")
    for handler in status.handlers:
        yield from _handler_problems(status, handler)


def faults_of(replica: ReplicaSummary) -> list[str]:
    return [f"On {printable(replica.host)}, {printable(fault, 700)}" for fault in replica.faults]


def _source_problems(status: Status, source: SourceSummary) -> Iterator[Problem]:
    name, report, counts = source.name, source.report, source.installations
    if not report:
        if status.replicas:
            yield Problem(
                f"No replica ingests {name}. Set {name.upper()}_API and its token, or retire it:",
                [command_line("drop-source", name)],
            )
        return
    for problem in report.list_problems:
        yield Problem(printable(problem, 700))
    if status.installation and not (counts.listed or report.reading_list):
        yield Problem(
            f"{label(name, status.installation)} is not listed, so it is not followed. "
            "List it again, or delete what is held of it:",
            [command_line("erase", "--installation", status.installation, "--source", name)],
        )
    elif not (counts.listed or report.reading_list or report.list_problems):
        yield Problem(f"No installation of {name} is listed, so nothing is followed.")
    alike: dict[str, list[Installation]] = {}
    for each in status.installations:
        if (each.source, each.state) == (name, "stalled"):
            alike.setdefault(without_name(each.error or "", each.name), []).append(each)
    for first, *others in alike.values():
        error = first.error
        why = printable(error, 700) if error else f"no notice stream for {_ago(first.since)}"
        which = ["--installation", first.name] if first.name != DEFAULT else []
        more = first.alike - 1
        nor = some_of([each.name for each in others], more) if others else counted(more, "other")
        yield Problem(
            f"{label(name, first.name)} cannot be followed: {why}",
            [command_line("doctor", *which)],
            [f"Nor can {nor}."] if more else [],
        )
    listed = sum(group[0].alike for group in alike.values())
    yield from _more(counts.stalled - listed, "installation", "that cannot be followed")


def _effect_of_accepting(log: SetAside) -> str:
    if log.source == "wardrik" and "(HTTP 403):" in log.reason:
        return "stops reporting it, and gives no Event up"
    if _FAILING_REQUEST.match(log.reason):
        return "gives up Events that keep failing, unless the whole log does"
    return "gives those Events up"


def _handler_problems(status: Status, handler: HandlerSummary) -> Iterator[Problem]:
    name = handler.name
    if handler.state == "paused":
        yield Problem(f"{name} is paused.", [command_line("resume", name)])
    elif status.replicas and not handler.replicas:
        text = f"No running replica has {name}, so its Events pile up. Deploy it, or retire it:"
        yield Problem(text, [command_line("drop-handler", name)])
    failures = [failure for failure in status.failures if failure.handler == name]
    for error in dict.fromkeys(failure.error for failure in failures):
        alike = [failure for failure in failures if failure.error == error]
        retry = f"{command_line('retry', name)}  # once it is mended"
        commands = [
            command_line("failures", name, alike[0].log_id),
            retry,
            command_line("skip", name, alike[0].log_id),
        ]
        yield Problem(f"{name} fails: {printable(error, 700)}", commands, [*map(_where, alike)])
    yield from _more(handler.failing - len(failures), "log", f"in which {name} fails")


def _where(failure: Failure) -> str:
    wait = duration((failure.retry_at - datetime.now(UTC)).total_seconds())
    return (
        f"Event {failure.sequence} of {printable(failure.log_id)}{whose(failure.installation)}: "
        f"{counted(failure.attempts, 'attempt')} in {_ago(failure.since)}, next in {wait}"
    )


def _more(count: int, noun: str, which: str) -> Iterator[Problem]:
    if count > 0:
        yield Problem(f"... and {counted(count, f'more {noun}')} {which}", is_remainder=True)


def _ago(moment: datetime) -> str:
    return duration((datetime.now(UTC) - moment).total_seconds())
