"""A real PgBouncer in transaction mode."""

import asyncio
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import unquote, urlsplit

from followd.postgres.embedded.account import Account
from tests.support.database import PATIENCE
from tests.support.postgres_proxy import free_port, moved_to
from tests.support.programs import program

CONFIGURATION = """
[databases]
* = host={server.hostname} port={server.port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = {folder}/users
pool_mode = transaction
default_pool_size = 6
; Consecutive transactions of a client then land on different backends.
server_round_robin = 1
log_connections = 0
log_disconnections = 0
"""


@asynccontextmanager
async def pgbouncer(url, **settings):
    """Yields the URL of the same database through the pooler."""
    path, server, port = program("pgbouncer"), urlsplit(url), free_port()
    with tempfile.TemporaryDirectory(prefix="followd-pgbouncer-", dir="/tmp") as name:
        folder = Path(name)
        users, configuration = folder / "users", folder / "pgbouncer.ini"
        users.write_text(f'"{server.username}" "{unquote(server.password or "")}"\n')
        configuration.write_text(
            CONFIGURATION.format(server=server, port=port, folder=folder)
            + "".join(f"{name} = {value}\n" for name, value in settings.items())
        )
        account = Account.for_data(folder)
        for each in (folder, users, configuration):
            account.give(each)
        process = await asyncio.create_subprocess_exec(
            path, configuration, stderr=asyncio.subprocess.PIPE, **account.process_options()
        )
        try:
            await asyncio.wait_for(process.stderr.readuntil(b"process up"), PATIENCE)
            yield moved_to(url, f"127.0.0.1:{port}")
        finally:
            if process.returncode is None:
                process.kill()
            print((await process.communicate())[1].decode())
