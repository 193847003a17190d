"""Putting the console together, and serving it."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from followd.admin.monitor import Monitor
from followd.admin.standing import StandingDatabase, Unusable
from followd.admin.status import Status, read_status
from followd.console import access, actions, pages
from followd.console.context import CONSOLE, READ_TIMEOUT, Console
from followd.console.rendering import compile_templates, render
from followd.console.settings import (
    choose_token,
    is_loopback,
    listen_address,
    refuse_metrics_port,
)
from followd.environment import Address
from followd.errors import FollowdError
from followd.observe.logs import log
from followd.postgres.database import DatabaseUnavailable
from followd.settings import Settings
from followd.text import locate

_CONNECTIONS = 4
_SHOWN = 5
"""The problems of each kind on the overview. The other pages list them all."""

# aiohttp's own log quotes a malformed request, and with it any token.
_silent = logging.Logger("followd.console", logging.CRITICAL + 1)


@asynccontextmanager
async def serving(settings: Settings, listen: str, *, read_only: bool) -> AsyncIterator[str]:
    """Yields a link to the console. It holds the token only if that was made here."""
    address = listen_address(listen)
    refuse_metrics_port(settings, address)
    token = choose_token(settings, address)
    database = StandingDatabase(settings, "followd-console", _CONNECTIONS)

    async def read() -> Status:
        async with database.use(READ_TIMEOUT) as opened:
            return await read_status(opened, _SHOWN)

    console = Console(database, Monitor(read), token, read_only, is_loopback(address.host))
    runner = web.AppRunner(
        _application(console), access_log=None, logger=_silent, shutdown_timeout=2
    )
    async with AsyncExitStack() as stack:
        stack.push_async_callback(database.close)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        try:
            await web.TCPSite(runner, address.host or None, address.port).start()
        except OSError as error:
            raise FollowdError(
                f"the console cannot listen on {listen} ({error.strerror}); "
                "give --listen another address"
            ) from None
        stack.callback(asyncio.create_task(console.monitor.keep_sampling()).cancel)
        host, port = min(runner.addresses, key=len)[:2]  # IPv4, if there is a choice.
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        link = f"http://{Address(host, port)}/"
        log.info("console_started", listen=str(Address(address.host, port)), read_only=read_only)
        yield link if settings.console_token else f"{link}?token={token}"


def _application(console: Console) -> web.Application:
    compile_templates()
    application = web.Application(middlewares=[_explain_errors, access.guard])
    application[CONSOLE] = console
    application.add_routes([*access.routes, *pages.routes, *actions.routes])
    application.router.add_static("/static", Path(__file__).with_name("static"), name="static")
    application.router.add_get("/healthz", _healthz, name="healthz")
    application.on_response_prepare.append(access.add_headers)
    return application


async def _healthz(_: web.Request) -> web.Response:
    return web.Response(text="ok\n")


@web.middleware
async def _explain_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    is_read = request.method != "POST"
    try:
        return await handler(request)
    except web.HTTPNotFound:
        code, text = 404, "The console has no such page."
    except web.HTTPError as error:
        code, text = error.status, error.text or error.reason
    except (DatabaseUnavailable, Unusable) as error:
        code, text = 503, str(error)
    except FollowdError as error:
        code, text = 404 if is_read else 409, str(error)
    except Exception as error:
        log.error("console_failed", error=locate(error))
        code, text = 500, "The console met an unexpected error, and has logged where."
    return render(request, "error.html", code, status_code=code, text=text, is_read=is_read)
