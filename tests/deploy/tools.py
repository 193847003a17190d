"""The programs that the deployment tests run: from PATH, else installed into a cache."""

import asyncio
import fcntl
import os
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path

import pytest
import rattler

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "followd-deploy"
CONDA_PACKAGES = {
    "helm": "kubernetes-helm",
    "prometheus": "prometheus",
    "kubectl": "kubernetes-client",
    "kube-apiserver": "kubernetes-server",
    "etcd": "etcd",
}


@cache
def program(name):
    if name not in (*CONDA_PACKAGES, "promtool") or shutil.which(name):
        return name
    try:
        if name == "promtool":
            return cached(name, _unpack_promtool) / "usr/bin" / name
        package = CONDA_PACKAGES[name]
        return cached(package, lambda prefix: _install(package, prefix)) / "bin" / name
    except Exception as error:  # rattler's errors share no narrower base.
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"{name} is not on PATH, and installing it failed: {error}")


def cached(name, fill):
    """A folder of the cache that `fill` has completed, once among all test processes."""
    CACHE.mkdir(parents=True, exist_ok=True)
    folder, marker = CACHE / name, CACHE / f"{name}.installed"
    with (CACHE / f"{name}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not marker.exists():
            shutil.rmtree(folder, ignore_errors=True)
            fill(folder)
            marker.touch()
    return folder


def _install(package, prefix):
    async def install():
        records = await rattler.solve(
            ["conda-forge"],
            [package],
            gateway=rattler.Gateway(cache_dir=CACHE / "repodata"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, cache_dir=CACHE / "packages", show_progress=False)

    # The caller's thread may be running a test's event loop.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, install()).result()


def _unpack_promtool(folder):
    """conda-forge's Prometheus lacks it. Unpacking Debian's needs no root and starts no service."""
    folder.mkdir()
    # Newer releases of Debian give it a package of its own.
    package = "promtool" if run("apt-cache", "pkgnames", "promtool") else "prometheus"
    run("apt-get", "download", package, cwd=folder)
    run("dpkg-deb", "--extract", *folder.glob("*.deb"), folder)


class Refused(Exception):
    """A program failed. The message is its output."""


def run(name, *args, stdin="", cwd=None):
    done = subprocess.run(
        [program(name), *map(str, args)], input=stdin, cwd=cwd, capture_output=True, text=True
    )
    if done.returncode:
        raise Refused(done.stdout + done.stderr)
    return done.stdout


@asynccontextmanager
async def serving(name, *args):
    server = await asyncio.create_subprocess_exec(program(name), *map(str, args))
    try:
        yield
    finally:
        if server.returncode is None:
            server.kill()
        await server.wait()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


async def eventually(attempt, patience=120):
    """The first result of `await attempt()`, for servers that offer nothing to wait on."""
    deadline = asyncio.get_running_loop().time() + patience
    while True:
        try:
            return await attempt()
        except (AssertionError, OSError, Refused):
            if asyncio.get_running_loop().time() > deadline:
                raise
        await asyncio.sleep(0.25)
