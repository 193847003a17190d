"""Making responses. Templates escape every value, and nothing is ever marked as safe HTML."""

import re
from urllib.parse import quote, unquote

import jinja2
from aiohttp import web

from followd.admin.wording import OMITTED, command_line, counted, duration, span
from followd.console import formats, links, payloads
from followd.console.context import CONSOLE
from followd.text import printable, printable_lines

_NOTICE_COOKIE = "followd_notice"

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("followd.console"),
    autoescape=True,
    auto_reload=False,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(
    ago=formats.ago,
    counted=counted,
    duration=duration,
    fields=payloads.fields,
    gist=payloads.gist,
    lines=printable_lines,
    number=formats.number,
    pretty=payloads.pretty,
    run_time=formats.run_time,
    size=formats.size,
    text=printable,
    traceback=formats.traceback,
    utc=formats.utc,
)
_templates.globals.update(
    OMITTED=OMITTED, command_line=command_line, span=span, url=links.url, page_for=links.page_for
)


def compile_templates() -> None:
    """Spares the first viewer the wait."""
    for name in _templates.list_templates():
        _templates.get_template(name)


def render(request: web.Request, template: str, code: int = 200, **values: object) -> web.Response:
    # A refresh in the background must not use up what is meant for the page that is loading.
    is_refresh = request.headers.get("Sec-Fetch-Dest") == "empty"
    notice = "" if is_refresh else unquote(request.cookies.get(_NOTICE_COOKIE, ""))
    text = _templates.get_template(template).render(
        values, here=request.path_qs, read_only=request.app[CONSOLE].read_only, notice=notice
    )
    body = text.encode(errors="replace")
    response = web.Response(status=code, body=body, content_type="text/html", charset="utf-8")
    if notice:
        response.del_cookie(_NOTICE_COOKIE)
    return response


def redirect(path: str, notice: str = "") -> web.Response:
    """Leads only to a page of the console, which then shows `notice` once."""
    is_ours = re.fullmatch(r"/[a-z/-]*(\?[!-~]*)?", path) and not path.startswith("//")
    response = web.Response(status=303, headers={"Location": path if is_ours else "/"})
    if notice:
        value = quote(printable(notice, 300))
        response.set_cookie(_NOTICE_COOKIE, value, max_age=30, httponly=True, samesite="Strict")
    return response
