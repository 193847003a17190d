"""The sources that the settings name."""

from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from followd.errors import FollowdError
from followd.event import Event
from followd.installation import ListInstallations, Providers, label
from followd.settings import Settings
from followd.sources.credentials import Credential
from followd.sources.http import Timing
from followd.sources.installation_list import ChangingList, InstallationList, token_folder
from followd.sources.source import InterruptChange, Source
from followd.sources.wamp.source import Wamp
from followd.sources.wardrik import wire as wardrik_wire
from followd.sources.wardrik.source import Wardrik


def interrupt_change(event: Event) -> InterruptChange | None:
    """What the Event's source says it opens and closes. The Cloud keeps a list instead."""
    return wardrik_wire.interrupt_change(event) if event.source == Wardrik.name else None


@asynccontextmanager
async def open_lists(
    settings: Settings, providers: Providers
) -> AsyncIterator[dict[str, InstallationList]]:
    """Each source's installations. No list is read, and no request made, until they are used."""
    timing = Timing(
        settings.silence_timeout.total_seconds(), settings.reconnect_spread.total_seconds()
    )
    kinds = (
        (Wamp, settings.wamp_api, settings.wamp_token, settings.wamp_token_file),
        (Wardrik, settings.wardrik_api, settings.wardrik_token, settings.wardrik_token_file),
    )
    lists: dict[str, InstallationList] = {}
    async with AsyncExitStack() as stack:
        for kind, api, token, token_file in kinds:
            prefix = kind.name.upper()
            if kind is Wamp and (many := _many(settings, providers)):
                lists[kind.name] = ChangingList(*many, api, partial(Wamp, timing=timing), stack)
            elif api:
                provider = getattr(providers, kind.name)
                source = kind(
                    api, Credential.configured(prefix, token, token_file, provider), timing
                )
                stack.push_async_callback(source.close)
                lists[kind.name] = InstallationList(source)
            elif token or token_file:
                raise FollowdError(f"{prefix}_API is not set, although its token is")
        if not lists:
            raise FollowdError(
                "no source is set; set WAMP_API and WAMP_TOKEN, or WARDRIK_API and WARDRIK_TOKEN, "
                "in the environment or .env (`followd demo` needs neither)"
            )
        yield lists


def _many(settings: Settings, providers: Providers) -> tuple[str, ListInstallations] | None:
    """Where the list of WAMP installations is set and how to read it, if there is one."""
    folder = settings.wamp_token_dir
    if not (providers.installations or folder):
        return None
    ways = {
        "App(installations=...)": providers.installations,
        "WAMP_TOKEN_DIR": folder,
        "App(wamp_token=...)": providers.wamp,
        "WAMP_TOKEN": settings.wamp_token,
        "WAMP_TOKEN_FILE": settings.wamp_token_file,
    }
    setting, *others = [name for name, value in ways.items() if value]
    if others:
        raise FollowdError(f"{setting} and {others[0]} are both set; keep one")
    if providers.installations:
        return setting, providers.installations
    if not settings.wamp_api:
        raise FollowdError("WAMP_API is not set, although WAMP_TOKEN_DIR is")
    if not (folder and folder.is_dir()):
        raise FollowdError("WAMP_TOKEN_DIR must name a folder, with a token file for each name")
    return setting, token_folder(setting, folder)


class Sources(dict[str, Source]):
    """Installations, by what messages call them."""

    def __init__(self, sources: Iterable[Source], problems: list[str]) -> None:
        super().__init__({label(each.name, each.installation): each for each in sources})
        self.problems = problems
        """Why a list, or an entry of one, is missing here."""


@asynccontextmanager
async def open_sources(settings: Settings, providers: Providers) -> AsyncIterator[Sources]:
    """Every installation that is listed now."""
    async with open_lists(settings, providers) as lists:
        sources: list[Source] = []
        problems = []
        for name, listed in lists.items():
            await listed.refresh()
            sources += listed.sources.values()
            problems += listed.problems
            if not (listed.sources or listed.problems):
                problems.append(f"no installation of {name} is listed")
        yield Sources(sources, problems)
