"""A real nginx as a reverse proxy."""

import asyncio
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

from tests.support.database import PATIENCE
from tests.support.postgres_proxy import free_port
from tests.support.programs import program

# It proxies as nginx long did by default. Newer releases ask in HTTP/1.1, and hold no stream back.
CONFIGURATION = """
daemon off; master_process off; pid pid; error_log stderr notice;
user root;  # Only root heeds this. The default account may not exist.
events {{}}
http {{
  access_log off; proxy_http_version 1.0;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .;
  scgi_temp_path .;
  server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {url}; {directives} }} }}
}}
"""


@asynccontextmanager
async def nginx(url, directives=""):
    """Yields the URL of the same server through nginx."""
    path, port = program("nginx"), free_port()
    with tempfile.TemporaryDirectory(prefix="followd-nginx-") as folder:
        text = CONFIGURATION.format(port=port, url=url, directives=directives)
        (Path(folder) / "nginx.conf").write_text(text)
        process = await asyncio.create_subprocess_exec(
            path, "-p", folder, "-c", "nginx.conf", "-e", "stderr", stderr=asyncio.subprocess.PIPE
        )
        try:
            # It logs this once it is listening.
            await asyncio.wait_for(process.stderr.readuntil(b"getrlimit"), PATIENCE)
            yield f"http://127.0.0.1:{port}"
        finally:
            if process.returncode is None:
                process.kill()
            print((await process.communicate())[1].decode())
