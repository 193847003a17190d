"""The repairs. `access.guard` has already refused them if the console is read-only."""

from collections.abc import Awaitable, Callable
from functools import wraps

from aiohttp import web

from followd.admin import failure_groups, failures, handlers
from followd.admin.wording import counted
from followd.console.context import CONSOLE, Parameters, reading
from followd.console.rendering import redirect, render
from followd.errors import FollowdError
from followd.observe.logs import log
from followd.postgres.database import Database, DatabaseUnavailable
from followd.text import printable

Repair = Callable[[web.Request, Database, str, Parameters], Awaitable[str]]
"""Given the handler's name and the form, it returns what to tell the operator."""

routes = web.RouteTableDef()


def action(repair: Repair) -> Repair:
    """Serve a repair at the path of its name, and log each use of it."""

    @routes.post(f"/{repair.__name__}")
    @wraps(repair)
    async def serve(request: web.Request) -> web.Response:
        console, form = request.app[CONSOLE], Parameters(await request.post())
        handler, result = form.required("handler"), "interrupted"
        fields = {"log_id": "log", "sequence": "sequence", "group": "group"}
        target = {key: printable(form.text(name)) for key, name in fields.items()}
        try:
            async with console.database.use(timeout=None) as database:
                result = await repair(request, database, handler, form)
        except DatabaseUnavailable as error:
            text = f"{error}. It may have been done, or done in part, so look before you repeat it."
            raise web.HTTPServiceUnavailable(text=text) from None
        except FollowdError as error:
            result = f"Not done: {error}"
            raise
        finally:
            console.monitor.forget()
            log.info(
                "console_action",
                action=repair.__name__,
                handler=printable(handler),
                **{key: value for key, value in target.items() if value},
                client=request.remote,
                result=printable(result),
            )
        return redirect(form.text("back") or "/handlers", result)

    return repair


@action
async def retry(_: web.Request, database: Database, handler: str, form: Parameters) -> str:
    if group := form.text("group"):
        logs = await failure_groups.retry_group(database, handler, group)
    else:
        logs = await failures.retry(database, handler, form.text("log") or None)
    if not logs:
        return f"{handler} is not failing there; nothing to retry."
    return f"{handler} is due to try again now in {counted(logs, 'log')}."


@action
async def skip(request: web.Request, database: Database, handler: str, form: Parameters) -> str:
    by = f"the console, from {request.remote}"
    if group := form.text("group"):
        seen = failure_groups.Seen(form.time("seen"), form.required_number("logs"))
        count = await failure_groups.skip_group(database, handler, group, seen, by)
        return f"{handler} skipped {counted(count, 'Event')}, on record."
    # A form that is sent twice must find its Event gone, and not skip the next.
    log_id, sequence = form.required("log"), form.required_number("sequence")
    await failures.skip(database, handler, log_id, by, only=sequence)
    return f"{handler} skipped Event {sequence} of {log_id}, on record."


@action
async def pause(_: web.Request, database: Database, handler: str, __: Parameters) -> str:
    state = "paused" if await handlers.set_paused(database, handler, True) else "already paused"
    return f"{handler} is {state}. Its Events wait until it is resumed."


@action
async def resume(_: web.Request, database: Database, handler: str, __: Parameters) -> str:
    changed = await handlers.set_paused(database, handler, False)
    return f"{handler} is resumed." if changed else f"{handler} was not paused."


@routes.get("/skip")
async def ask_before_skipping(request: web.Request) -> web.Response:
    if request.app[CONSOLE].read_only:
        raise web.HTTPForbidden(text="This console is read-only.")
    query = Parameters(request.query)
    handler, group = query.required("handler"), query.text("group")
    seen = None
    async with reading(request) as database:
        if group:
            logs, seen = await failure_groups.look_before_skipping(database, handler, group, 5)
        else:
            detail = await failures.read_failure(database, handler, query.required("log"))
            logs = [detail.failing] if detail else []
    return render(request, "skip.html", handler=handler, group=group, logs=logs, seen=seen)
