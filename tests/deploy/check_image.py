"""Builds the image and the docs' user image on it, and has that follow the simulator."""

import asyncio
import json
import os
import shutil
import signal
import ssl
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import aiohttp
import psutil
import pytest

from tests.deploy.shipped import code_blocks
from tests.deploy.tools import Refused, run
from tests.support.database import upto
from tests.support.processes import ROOT, Replica
from tests.support.programs import Missing, cached

HANDLERS = """
import os

import followd.demo.handlers  # Built from a link to examples/.
import followd.sqlalchemy
from followd import App

app = App()

@app.handler("effects")
async def record(event, tx):
    await tx.execute(
        "INSERT INTO effects (handler, log_id, sequence, data) VALUES ('effects', $1, $2, $3)",
        event.log_id, event.sequence, {"uid": os.getuid()},
    )
"""


class Docker:
    def build(self, context, tag, *, from_base):
        run("docker", "build", "--tag", tag, context)

    def config(self, image):
        return json.loads(run("docker", "image", "inspect", image))[0]["Config"]

    @contextmanager
    def container(self, image, options):
        name = f"followd-check-{uuid.uuid4().hex}"
        confined = ["--read-only", "--cap-drop=ALL", "--network=host"]
        try:
            yield ["docker", "run", f"--name={name}", *confined, *options, image]
        finally:
            run("docker", "rm", "--force", name)

    def terminate(self, replica):
        replica.send(signal.SIGTERM)  # The client passes it on to PID 1.


class Buildah:
    """Needs root, but neither a container runtime nor an image registry."""

    def __init__(self, folder):
        self._options = ["--storage-driver=vfs", f"--root={folder}/root", f"--runroot={folder}/run"]

    def _run(self, *args):
        return run("buildah", *self._options, *args).strip()

    def build(self, context, tag, *, from_base):
        base = "localhost/followd-base"
        if from_base:
            self._make_base(base)
        options = ["--isolation=chroot", "--pull-never", f"--build-arg=BASE={base}"]
        self._run("bud", *options, "--tag", tag, context)

    def _make_base(self, tag):
        packages = "--include=python3,python3-venv,ca-certificates"
        debian = cached(
            "debian", lambda to: run("debootstrap", "--variant=minbase", packages, "bookworm", to)
        )
        container = self._run("from", "scratch")
        self._run("copy", container, debian, "/")
        # The build trusts what this machine trusts, as it must behind a company's proxy.
        bundle = "/etc/ssl/certs/ca-certificates.crt"
        self._run(
            "copy", container, os.path.realpath(ssl.get_default_verify_paths().cafile), bundle
        )
        variables = [f"SSL_CERT_FILE={bundle}", f"PIP_CERT={bundle}", "PATH=/usr/bin:/usr/sbin"]
        self._run("config", *(f"--env={each}" for each in variables), container)
        self._run("commit", "--rm", container, tag)

    def config(self, image):
        return json.loads(self._run("inspect", "--type=image", image))["OCIv1"]["config"]

    @contextmanager
    def container(self, image, options):
        name, config = self._run("from", "--pull-never", image), self.config(image)
        command = [*config["Entrypoint"], *config["Cmd"]]
        yield ["buildah", *self._options, "run", "--isolation=chroot", *options, name, *command]
        # buildah has no read-only root, so show that none of it was written.
        uid = config["User"].partition(":")[0]
        assert run("find", self._run("mount", name), "-uid", uid) == ""

    def terminate(self, replica):
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(replica.process.pid).children(recursive=True):
                if child.name() == "followd":
                    child.terminate()


@pytest.fixture
def engine(tmp_path):
    try:
        run("docker", "info")
    except (Missing, Refused):
        if os.geteuid() or not (shutil.which("buildah") and shutil.which("debootstrap")):
            raise Missing(
                "building the image needs a Docker engine that answers `docker info`, "
                "or else root with buildah and debootstrap (apt-get install buildah debootstrap)"
            ) from None
        yield Buildah(tmp_path / "images")
        shutil.rmtree(tmp_path / "images")
    else:
        yield Docker()


@pytest.fixture
def user_image(engine, tmp_path):
    context = tmp_path / "user"
    context.mkdir()
    dockerfile, more_packages = code_blocks("deploying.md", "dockerfile")
    assert len(dockerfile.splitlines()) == 3
    (context / "Dockerfile").write_text(dockerfile)
    (context / "handlers.py").write_text(HANDLERS)
    engine.build(ROOT, dockerfile.split()[1], from_base=True)
    engine.build(context, "followd-check", from_base=False)
    (context / "Dockerfile").write_text(f"FROM followd-check\n{more_packages}")
    engine.build(context, "followd-check-packages", from_base=False)
    return "followd-check"


async def test_a_users_image_follows_the_simulator(engine, user_image, env, cloud, db, tmp_path):
    config = engine.config(user_image)
    assert config["Entrypoint"] == ["followd"]
    assert {"FOLLOWD_EMBEDDED=false", "FOLLOWD_LISTEN=:9464"} <= set(config["Env"])

    secret = tmp_path / "secret"
    secret.mkdir()
    (secret / "token").write_text(env.pop("WAMP_TOKEN"))
    env["WAMP_TOKEN_FILE"] = mounted = Path("/mnt/token")
    options = [
        f"--volume={secret}:{mounted.parent}:ro",
        *(f"--env={k}={v}" for k, v in env.items()),
    ]
    sessions = cloud.fill(sessions=3, events=150)

    with engine.container(user_image, options) as command:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=asyncio.subprocess.DEVNULL, stderr=asyncio.subprocess.PIPE
        )
        replica = Replica(process)
        try:
            await replica.logs.seen("started", patience=120)
            async with aiohttp.ClientSession(await replica.url(), raise_for_status=True) as http:
                for path in ("/healthz", "/readyz", "/metrics"):
                    (await http.get(path)).close()
            await db.effects(450)
            cloud.token = "rotated-token"
            (secret / "token").write_text(cloud.token)
            cloud.append("live")
            assert await db.effects(451) == dict.fromkeys(sessions, upto(150)) | {"live": [1]}
            assert await db.rows("SELECT DISTINCT data ->> 'uid' FROM effects") == [("10001",)]
        finally:
            engine.terminate(replica)
            status = await replica.exited()
            print("".join(replica.output))
        assert status == 0
        assert replica.logs.named("stopped")
