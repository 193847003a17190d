"""Finding a handler in the code that a command has loaded."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from followd.app import App
from followd.errors import FollowdError
from followd.handler import Handler
from followd.settings import Settings
from followd.text import nearest


@asynccontextmanager
async def declared_handler(
    settings: Settings, app: App, app_path: str, name: str
) -> AsyncIterator[Handler]:
    """One of the app's or a built-in one, which can be called until the block ends."""
    from followd.builtin import builtin_handlers  # Late, because they load aiohttp.
    from followd.sources.configured import interrupt_change

    async with builtin_handlers(settings, interrupt_change) as builtin:
        known = {handler.name: handler for handler in builtin} | app.handlers
        if name not in known:
            raise FollowdError(f"{app_path} has no handler {name!r}{nearest(name, known)}")
        yield known[name]
