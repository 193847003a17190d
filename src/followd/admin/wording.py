"""Counts, durations and commands, as an operator reads them."""

import shlex
from collections.abc import Callable, Sequence
from typing import TypeVar

from followd.installation import DEFAULT
from followd.text import printable

T = TypeVar("T")

OMITTED = {"skip": "skipped", "gap": "gap accepted", "loss": "lost", "rewind": "rewound"}
"""What each kind of omission is called."""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def span(first: int, last: int) -> str:
    return f"Event {last}" if first >= last else f"Events {first} to {last}"


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.{1 if 0 < seconds < 10 else 0}f} s"


def command_line(*words: str) -> str:
    """A command that can be pasted, whatever a log's id holds."""
    return shlex.join(["followd", *(printable(word, 3000) for word in words)])


def first_few(items: Sequence[T], most: int = 10, show: Callable[[T], str] = str) -> list[str]:
    lines, more = [*map(show, items[:most])], len(items) - most
    return [*lines, f"... and {more:,} more"] if more > 0 else lines


def some_of(names: Sequence[str], total: int) -> str:
    more = total - len(names)
    return ", ".join(names) + (f" and {more:,} more" if more > 0 else "")


def without_name(text: str, installation: str) -> str:
    """What is the same in the messages of installations that fail for the same reason."""
    return text.replace(f" {installation}", " ")


def whose(installation: str) -> str:
    """What follows a log's id. A user with one token sees no name."""
    return "" if installation == DEFAULT else f" ({installation})"
