"""Whether fetched Events carry on exactly where a log ends. Pure."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from followd.event import Record
from followd.sources.source import Page


class Trouble(NamedTuple):
    """Why a log cannot go on."""

    kind: Literal["gap", "missing", "differs", "error"]
    summary: str
    """The same for the same trouble: an operator's acceptance applies to nothing else."""
    detail: str
    resume_after: int | None = None
    """Where accepting it leads, if not to the head."""
    certain: bool = True
    """Otherwise it may pass, and is tried again a few times before anyone is told."""

    @property
    def reason(self) -> str:
        return f"{self.summary}: {self.detail}"


def unreadable(sequence: int, why: str, *, certain: bool = True) -> Trouble:
    return Trouble("gap", f"Event {sequence} cannot be read", why, sequence, certain)


def follow_on(
    stored: int, last_id: str | None, page: Page
) -> tuple[Sequence[Record], Trouble | None]:
    """The records that continue the log, and what stops it after them.

    If the page repeats the last stored Event, that must be the one with `last_id`.
    """
    records = page.records
    start = 0
    while start < len(records) and records[start].sequence <= stored:
        seen = records[start]
        if seen.sequence == stored and not seen.marks_loss and last_id not in (None, seen.id):
            summary = f"the source has another Event at {stored} than the stored one"
            return [], Trouble("differs", summary, "its log was rewound or replaced")
        start += 1
    position = stored
    for end in range(start, len(records)):
        record = records[end]
        if record.sequence != position + 1:
            if end > start and record.marks_loss:
                return records[start:end], None  # A loss starts a page of its own.
            if not record.marks_loss:
                return records[start:end], _gap(position, record.sequence)
        position = record.sequence
    return records[start:], unreadable(position + 1, page.flaw) if page.flaw else None


def _gap(position: int, found: int) -> Trouble:
    if found <= position:
        return unreadable(position + 1, f"the source sent {found} in its place")
    missing = (
        f"Event {found - 1} is"
        if found == position + 2
        else f"Events {position + 1} to {found - 1} are"
    )
    return Trouble("gap", f"gap after {position}, up to {found}", f"{missing} missing", found - 1)
