"""An HTTP endpoint that answers when a Run ends. It needs only the Postgres that followd uses.

DATABASE_URL=postgresql://... python -m examples.run_endpoint
curl localhost:8080/sessions/SESSION_ID/runs/RUN_ID
"""

import os
from collections.abc import AsyncIterator

from aiohttp import web

from followd import Client


def make_app(dsn: str, patience: float = 25) -> web.Application:
    client = Client(dsn)  # One for all requests: its waiters share a few connections.

    async def outcome(request: web.Request) -> web.Response:
        session_id, run_id = request.match_info["session"], request.match_info["run"]
        try:
            ending = await client.wait_for_run(session_id, run_id, timeout=patience)
        except TimeoutError:
            return web.json_response({"outcome": None}, status=202)  # The caller asks again.
        return web.json_response({"outcome": ending.outcome, "data": ending.data})

    async def closing_client(_: web.Application) -> AsyncIterator[None]:
        async with client:
            yield

    app = web.Application()
    app.router.add_get("/sessions/{session}/runs/{run}", outcome)
    app.cleanup_ctx.append(closing_client)
    return app


if __name__ == "__main__":
    web.run_app(make_app(os.environ["DATABASE_URL"]), host="127.0.0.1")
