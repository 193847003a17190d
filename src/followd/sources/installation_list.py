"""The installations of a source that this process has tokens for."""

import asyncio
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AsyncExitStack
from itertools import islice
from pathlib import Path

from followd.environment import plain_value
from followd.errors import FollowdError
from followd.installation import (
    MOST_INSTALLATIONS,
    Installation,
    ListInstallations,
    require_name,
)
from followd.masking import keep_secret
from followd.settings import api_url
from followd.sources.credentials import Credential, pass_on_own_cancellation, read_token, token_file
from followd.sources.source import Source, Tokens
from followd.text import locate

_LIST_TIMEOUT = 30.0


class InstallationList:
    """A list that never changes, as with a single token."""

    changes = False

    def __init__(self, *sources: Source) -> None:
        self.sources: Mapping[str, Source] = {each.installation: each for each in sources}
        """By the installation's name. A source is replaced only if its origin changes."""
        self.problems: list[str] = []
        """What was wrong with the list, or with its entries, when it was last read."""

    async def refresh(self) -> None:
        """Read the list again. If that fails, the last one stays in force."""


class ChangingList(InstallationList):
    """Owns the last list that `read` gave, and one set of connections for each origin in it."""

    changes = True

    def __init__(
        self,
        setting: str,
        read: ListInstallations,
        default_api: str | None,
        connect: Callable[[str, Tokens], Source],
        closing: AsyncExitStack,
    ) -> None:
        super().__init__()
        self._setting = setting
        self._read = read
        self._default_api = default_api
        self._connect = connect
        self._closing = closing
        self._entries: dict[str, Installation] = {}
        self._by_origin: dict[str, Source] = {}
        self._masked: dict[str, object] = {}
        """A handler's error may quote any listed token, even one that only other replicas use."""

    async def refresh(self) -> None:
        try:
            listed = await self._read_all()
        except FollowdError as error:
            outcome = "; the last list stays in force" if self._entries else ""
            self.problems = [f"{self._setting} {error}{outcome}"]
            return
        entries: dict[str, Installation] = {}
        sources: dict[str, Source] = {}
        problems = []
        for entry in listed:
            try:
                if not isinstance(entry, Installation):
                    raise FollowdError(f"a {type(entry).__name__} is not a followd.Installation")
                if require_name(entry.name) in entries:
                    raise FollowdError(f"{entry.name} is listed twice; the first is followed")
                if entry.name == entry.token:
                    raise FollowdError("a token is its own name; choose one that logs may show")
                sources[entry.name], entries[entry.name] = self._source_of(entry), entry
            except FollowdError as error:
                problems.append(f"{self._setting}: {error}")
        self._entries, self.sources, self.problems = entries, sources, problems
        self._masked = {
            token: self._masked.get(token) or keep_secret(plain_value(token))
            for entry in entries.values()
            if isinstance(token := entry.token, str)
        }

    async def _read_all(self) -> list[object]:
        try:
            async with asyncio.timeout(_LIST_TIMEOUT) as limit:
                listed: list[object] = list(islice(await self._read(), MOST_INSTALLATIONS + 1))
        except _Unreadable:
            raise
        except (Exception, asyncio.CancelledError) as error:
            pass_on_own_cancellation(error)
            if limit.expired():
                raise FollowdError(f"gave no answer in {_LIST_TIMEOUT:g} s") from None
            raise FollowdError(f"gave no list: {locate(error)}") from None
        if len(listed) > MOST_INSTALLATIONS:
            raise FollowdError(f"lists over {MOST_INSTALLATIONS:,}, the most for one deployment")
        return listed

    def _source_of(self, entry: Installation) -> Source:
        name, origin = entry.name, self._origin_of(entry)
        if (source := self.sources.get(name)) and source.origin == origin:
            return source
        place = f"{self._setting}'s entry {name}"

        async def read() -> str:
            nonlocal entry
            entry = self._entries.get(name, entry)  # Each list may bring a newer token.
            return await entry.token() if callable(entry.token) else read_token(place, entry.token)

        credential = Credential(place, read)
        if origin not in self._by_origin:
            self._by_origin[origin] = self._connect(origin, credential)
            self._closing.push_async_callback(self._by_origin[origin].close)
        source = self._by_origin[origin].using(credential)
        source.installation = name
        return source

    def _origin_of(self, entry: Installation) -> str:
        if entry.api is None:
            if self._default_api is None:
                raise FollowdError(f"{entry.name} has no `api`, and WAMP_API is not set")
            return self._default_api
        try:
            return entry.api if entry.api in self._by_origin else api_url(entry.api)
        except (ValueError, TypeError, AttributeError) as error:
            reason = error if isinstance(error, ValueError) else "must be a string"
            raise FollowdError(f"the `api` of {entry.name} {reason}") from None


class _Unreadable(FollowdError):
    """The folder cannot be listed. Unlike a user's exception, its message is safe to show."""


def token_folder(setting: str, folder: Path) -> ListInstallations:
    """One installation for each file. Kubernetes hides its own files behind a leading dot."""

    def scan() -> Iterable[Installation]:
        try:
            with os.scandir(folder) as files:
                names = [file.name for file in files if _is_token_file(file)]
        except OSError as error:
            raise _Unreadable(
                f"cannot be read ({error.strerror}); it must name a folder of token files"
            ) from None
        return [
            Installation(name, token=token_file(f"{setting}'s file {name}", folder, name))
            for name in sorted(names)
        ]

    return lambda: asyncio.to_thread(scan)


def _is_token_file(file: os.DirEntry[str]) -> bool:
    """A broken link counts, so that it is reported. Reading a pipe would block the event loop."""
    return not file.name.startswith(".") and (file.is_file() or not Path(file).exists())
