"""Making text from Events, servers and exceptions safe to show or store."""

import difflib
import re
import traceback
from collections.abc import Iterable
from pathlib import Path

from followd.errors import first_error
from followd.masking import masked

# These catch a password that is too short to be kept, or that followd was never given.
_PASSWORD = re.compile(r"(://[^\s:/@]*:)\S+(?=@)|([?&](?:ssl)?password=)[^\s&]+")
_PLUMBING = (
    "asyncio",
    "asyncpg",
    "contextlib",
    "importlib",
    "sqlalchemy",
    "followd.dispatch.calls",
    "followd.observe.spans",
)


def printable(text: str, limit: int = 500) -> str:
    """One line of bounded length, with secrets masked and control characters escaped."""
    text = _PASSWORD.sub(r"\1\2***", " ".join(masked(text, 2 * limit).split()))
    shown = _escaped(text[:limit])
    return shown if len(text) <= limit else f"{shown}…"


def printable_lines(text: str) -> str:
    """Like `printable`, but whole, and with its lines and indentation."""
    text = _PASSWORD.sub(r"\1\2***", masked(text, len(text)))
    return "\n".join(map(_escaped, text.split("\n")))


def _escaped(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def describe(error: BaseException) -> str:
    """The error's class and message. The message may quote an Event: keep it out of logs."""
    try:
        message = str(error)
    except Exception:
        message = ""
    return printable(f"{type(error).__name__}: {message}" if message else type(error).__name__)


def explain(error: BaseException) -> str:
    """`describe`, and the line of the user's code that raised."""
    frames = [name for module, name in _frames(error) if not _is_in(module, "followd")]
    return f"{describe(error)} (at {frames[-1]})" if frames else describe(error)


def locate(error: BaseException) -> str:
    """The error's class and innermost frames. It has no values in it, so it is safe to log."""
    error = first_error(error)
    where = " < ".join(name for _, name in reversed(_frames(error)[-3:]))
    return f"{type(error).__name__} at {where}" if where else type(error).__name__


def _frames(error: BaseException) -> list[tuple[str, str]]:
    """The module and the place of each frame, outermost first, without those of plumbing."""
    return [
        (module, f"{Path(frame.f_code.co_filename).name}:{line} in {frame.f_code.co_name}")
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not is_plumbing(module := str(frame.f_globals.get("__name__")))
    ]


def is_plumbing(module: str) -> bool:
    return _is_in(module, *_PLUMBING)


def _is_in(module: str, *packages: str) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def nearest(name: str, names: Iterable[str]) -> str:
    """A clause that suggests the name most like a mistyped one, if there is any."""
    matches = difflib.get_close_matches(name, list(names), n=1, cutoff=0.4)
    return f"; did you mean {printable(matches[0])!r}?" if matches else ""
