"""Reading variables' values, in which `docker run --env-file` leaves quotes and comments."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

from dotenv.parser import parse_stream

from followd.errors import FollowdError

_QUOTED = re.compile(r"""(?:"([^"]*)"|'([^']*)')(?:\s*#.*)?""", re.DOTALL)
# A token may start with #, so there a comment needs a space after it.
_COMMENT = re.compile(r"\s+#.*|^#(?:\s.*|$)", re.MULTILINE)


class Address(NamedTuple):
    host: str
    """Empty for every interface."""
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"\[?([^/\s\[\]]*)\]?:([0-9]{1,5})", text)
        if not match or int(match[2]) > 65535:
            raise ValueError("must be host:port, such as 127.0.0.1:9464")
        return cls(match[1], int(match[2]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def plain_value(text: str) -> str:
    """The value without the space, quotes and comment that were written around it."""
    text = _trimmed(text)
    if quoted := _QUOTED.fullmatch(text):
        return (quoted[1] or quoted[2] or "").strip()
    return _COMMENT.sub("", text).strip()


def plain_path(text: str) -> str:
    """Like `plain_value`. A path with a quote or a # in it is accepted only if it exists."""
    text = _trimmed(text)
    if _QUOTED.fullmatch(text):
        return plain_value(text)
    if re.search(r"""\s#|[\r\n]|^[#"'`\u2018\u201c]|["']$""", text) and not _exists(text):
        raise ValueError(
            "seems to hold a comment or a stray quote; leave that out, or quote the whole path"
        )
    return text


def require_readable(env_file: Path, names: Iterable[str]) -> None:
    """Raise on a setting's line that python-dotenv would skip, silently leaving the default."""
    setting = re.compile(rf"^[^\w#\n]*(?:\w+[ :]+)?({'|'.join(names)})\b *\S", re.I | re.M)
    with env_file.open(encoding="utf-8-sig") as lines:
        for binding in parse_stream(lines):
            understood = binding.value is not None and re.fullmatch(r"\w+", binding.key or "")
            if not understood and (found := setting.search(binding.original.string)):
                raise FollowdError(
                    f"{found[1]} in {env_file} cannot be read; write it as {found[1]}=value, "
                    "and close every quote in and above its line"
                )


def _trimmed(text: str) -> str:
    return text.removeprefix("\ufeff").strip()


def _exists(path: str) -> bool:
    try:
        return Path(path).expanduser().exists()
    except (OSError, RuntimeError):
        return False
