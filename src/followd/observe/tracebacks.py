"""A failure's whole traceback, as text that is safe to store and to print."""

import re
import time
from functools import lru_cache
from itertools import groupby
from traceback import TracebackException
from types import TracebackType

from followd.text import describe, printable_lines

LIMIT = 32_000
_MOST_PARTS = 100
_LONGEST_SECRET = 4096
_CUT = "\n[... left out ...]\n"
_FRAME = re.compile(r'[ |]*  (File "|\[Previous line repeated)').match
_CALLERS = ("followd.dispatch.", "followd.observe.", "followd.admin.", "followd.testing.")


def format_traceback(error: BaseException) -> str:
    """As Python prints it, with no local values. Its messages may quote an Event: never log it.

    Past `LIMIT` characters, the longest stacks and messages lose their middles. So each exception
    keeps its class, the line that raised it, and its last notes.
    """
    try:
        parts = _parts(error)
    except Exception:  # An exception's attributes are user code too.
        return describe(error)
    if len(parts) > _MOST_PARTS:
        parts[_MOST_PARTS // 2 : -_MOST_PARTS // 2 + 1] = [_CUT]
    # Masking is slow, so it gets only what may be kept. Escaping can make that longer again.
    size = _size_of_each(parts)
    second = int(time.monotonic())
    parts = [_safe_stack(p, size, second) if _FRAME(p) else _safe(p, size) for p in parts]
    size = _size_of_each(parts)
    return "".join(_shortened(part, size) for part in parts).rstrip()


def from_handler(error: BaseException) -> TracebackType | None:
    """The error's frames, without those in which followd makes the call."""
    frames = error.__traceback__
    while frames and str(frames.tb_frame.f_globals.get("__name__")).startswith(_CALLERS):
        frames = frames.tb_next
    return frames


def _parts(error: BaseException) -> list[str]:
    """Stacks, alternating with all that stands between two of them."""
    whole = TracebackException(
        type(error), error, from_handler(error), lookup_lines=False, compact=True
    )
    return ["".join(run) for _, run in groupby(whole.format(), lambda text: bool(_FRAME(text)))]


def _size_of_each(parts: list[str]) -> int:
    """The length to which the longest parts must be cut for all to fit."""
    room = LIMIT
    for done, length in enumerate(sorted(map(len, parts))):
        if length > (share := room // (len(parts) - done)):
            return share
        room -= length
    return LIMIT


@lru_cache(maxsize=32)
def _safe_stack(stack: str, size: int, second: int) -> str:
    """A flood of failures has few stacks. Each is masked anew every second, as secrets change."""
    return _safe(stack, size)


def _safe(part: str, size: int) -> str:
    if len(part) <= size + 2 * _LONGEST_SECRET:
        return printable_lines(part)
    reach = size // 2 + _LONGEST_SECRET
    start, end = printable_lines(part[:reach]), printable_lines(part[-reach:])
    return _without_margin(start[::-1])[::-1] + _CUT + _without_margin(end)


def _without_margin(text: str) -> str:
    """Drop the start of text that follows a cut, where the unmasked rest of a secret may stand.

    That rest ends before the first secret that was whole, and so has been masked.
    """
    first_mask = text.find("***", 0, _LONGEST_SECRET)
    return text[_LONGEST_SECRET if first_mask < 0 else first_mask :]


def _shortened(part: str, size: int) -> str:
    if len(part) <= size:
        return part
    half = (size - len(_CUT)) // 2
    return part[:half] + _CUT + part[-half:]
