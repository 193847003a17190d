"""One customer's installation of an App, as a user lists it."""

import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from followd.errors import FollowdError

DEFAULT = "default"
"""The name of the installation that a single token stands for, and of a Wardrik deployment."""
MOST_INSTALLATIONS = 20_000
NAME_RULE = "a name is up to 253 ASCII letters, digits and . _ - : @ +, and starts with no sign"
_SHOWN = 12

TokenProvider = Callable[[], Awaitable[str]]


@dataclass(frozen=True)
class Installation:
    """A name, and the credential that it stands for. `api` is `WAMP_API` unless it is given.

    No value makes it raise, so that one bad entry cannot take the whole list with it.
    """

    name: str
    token: str | TokenProvider = field(repr=False)
    api: str | None = field(default=None, repr=False)


ListInstallations = Callable[[], Awaitable[Iterable[Installation]]]


class Providers(NamedTuple):
    """What an `App` gives in place of settings."""

    wamp: TokenProvider | None = None
    wardrik: TokenProvider | None = None
    installations: ListInstallations | None = None


def require_name(name: object) -> str:
    if isinstance(name, str) and re.fullmatch(r"\w[\w.:@+-]{0,252}", name, re.ASCII):
        return name
    # It may be a token that is in the wrong place, or an object that shows one.
    if isinstance(name, str):
        shown = ascii(name if len(name) <= _SHOWN else f"{name[:_SHOWN]}...")
    else:
        shown = f"a {type(name).__name__}"
    raise FollowdError(f"{shown} cannot be an installation's name: {NAME_RULE}")


def label(source: str, installation: str) -> str:
    """What a message calls an installation. A user with one token knows it by its source."""
    return source if installation == DEFAULT else f"{source} installation {installation}"
