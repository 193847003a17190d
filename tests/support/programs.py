"""The programs that tests run: from PATH, else fetched into a cache, which needs no root.

As a script, it fetches Postgres and the programs that are named, so that no test has to wait.
"""

import asyncio
import fcntl
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import rattler

from followd.errors import FollowdError
from followd.postgres.embedded.account import Account, make_passable
from followd.postgres.embedded.binaries import cache_folder, find_binaries

CACHE = cache_folder() / "tests"

CONDA_FORGE = {
    "etcd": "etcd",
    "helm": "kubernetes-helm",
    "kube-apiserver": "kubernetes-server",
    "kubectl": "kubernetes-client",
    "nginx": "nginx",
    "node": "nodejs",
    "prometheus": "prometheus",
    "psql": "postgresql",
}
# For what conda-forge lacks: the program's path, and the packages that bring it.
DEBIAN = {
    "chromium": (
        "usr/lib/chromium/chromium-headless-shell",
        ["chromium-headless-shell", "chromium-common"],
    ),
    "pgbouncer": ("usr/sbin/pgbouncer", ["pgbouncer"]),
    # Only newer releases have the second package, and a pattern may match nothing.
    "promtool": ("usr/bin/promtool", ["prometheus", "?exact-name(promtool)"]),
}

# apt keeps its files in our folder, and runs none of the system's hooks, since those need root.
_APT_SETTINGS = """
Dir::State::Lists "{folder}/lists";
Dir::Cache "{folder}";
Dir::Cache::Archives "{folder}";
Debug::NoLocking "true";
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
"""
# The libraries and fonts that the system lacked are unpacked beside the program.
_LAUNCHER = """#!/bin/sh
root={root}
libraries=$root/usr/lib/{architecture}
export LD_LIBRARY_PATH="$libraries:$libraries/pulseaudio:$root/lib/{architecture}"
export XDG_DATA_HOME="$root/usr/share"
[ -f "$root/etc/fonts/fonts.conf" ] && export FONTCONFIG_PATH="$root/etc/fonts"
exec "$root/{path}" "$@"
"""


class Missing(Exception):
    """Something that a test needs cannot be had. The message says what to do."""


@cache
def program(name):
    """The program's path. A test that cannot have it fails, and is not skipped."""
    if found := shutil.which(name) or shutil.which(name, path="/usr/sbin"):
        return found
    if name not in CONDA_FORGE | DEBIAN:
        raise Missing(f"{name} is not on PATH; install it")
    origin, fetch = ("apt", _unpack) if name in DEBIAN else ("conda-forge", _install)
    try:
        return str(cached(name, lambda folder: fetch(name, folder)) / "bin" / name)
    except Exception as error:  # rattler's errors share no narrower base.
        raise Missing(
            f"{name} is not on PATH, and fetching it from {origin} failed; "
            f"install it, or mend this and try again: {error}"
        ) from None


def cached(name, fill):
    """A folder of the cache that `fill` has completed, once among all test processes."""
    make_passable(CACHE)
    folder, marker = CACHE / name, CACHE / f"{name}.installed"
    with (CACHE / f"{name}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (marker.exists() and folder.exists()):
            print(f"Fetching {name} into {folder}", file=sys.stderr)
            marker.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            fill(folder)
            marker.touch()
    return folder


def _install(name, folder):
    async def install():
        # The embedded Postgres keeps its downloads in the same places.
        records = await rattler.solve(
            ["conda-forge"],
            [CONDA_FORGE[name]],
            gateway=rattler.Gateway(cache_dir=cache_folder() / "repodata"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        packages = cache_folder() / "packages"
        await rattler.install(records, folder, cache_dir=packages, show_progress=False)

    # The caller's thread may be running a test's event loop.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, install()).result()


def _unpack(name, folder):
    """Unpack its packages, and those that they need and the system lacks. No service starts."""
    if not shutil.which("apt-get"):
        raise Missing("this system has no apt-get")
    path, packages = DEBIAN[name]
    with tempfile.TemporaryDirectory(prefix="followd-apt-") as downloads:
        Path(downloads, "lists").mkdir()
        (settings := Path(downloads, "apt.conf")).write_text(_APT_SETTINGS.format(folder=downloads))
        apt = ["apt-get", "--config-file", settings, "--quiet=2"]
        # One unreachable source among the system's need not matter, so only the download decides.
        updated = subprocess.run([*apt, "update"], capture_output=True, text=True)
        download = ["install", "--download-only", "--reinstall", "--no-install-recommends"]
        done = subprocess.run([*apt, *download, *packages], capture_output=True, text=True)
        if done.returncode:
            raise Missing(updated.stderr + done.stderr)
        for package in Path(downloads).glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, folder], check=True)
    if not (folder / path).exists():
        raise Missing(f"its packages hold no {path}")
    architecture = sysconfig.get_config_var("MULTIARCH")
    launcher = folder / "bin" / name
    launcher.parent.mkdir(exist_ok=True)
    launcher.write_text(
        _LAUNCHER.format(root=shlex.quote(str(folder)), architecture=architecture, path=path)
    )
    # Under root, a server runs as another account.
    for each in (folder, launcher.parent, launcher):
        each.chmod(0o755)


if __name__ == "__main__":
    os.umask(0o022)
    try:
        find_binaries(None, None, Account.for_data(CACHE))
    except FollowdError as error:
        sys.exit(f"error: {error}")
    for name in sys.argv[1:]:
        try:
            program(name)
        except Missing as error:
            print(f"The tests that need {name} will fail: {error}", file=sys.stderr)
