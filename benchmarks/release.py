"""Release 0.1 as one more follower. It runs on today's dependencies, simulator and handlers."""

import subprocess
import sys
from collections.abc import Mapping
from functools import cache
from tempfile import TemporaryDirectory

from .follower import RELEASE


@cache
def _folder() -> TemporaryDirectory[str]:
    """Installed from git on first use, and deleted when the process ends."""
    from tests.support.releases import FIRST_RELEASE, install_from_git

    folder = TemporaryDirectory(prefix="followd-release-")
    install_from_git(FIRST_RELEASE, folder.name)
    probe = [sys.executable, "-c", "import followd; print(followd.__file__)"]
    found = subprocess.check_output(probe, env={"PYTHONPATH": folder.name}, text=True)
    if not found.startswith(folder.name):
        raise RuntimeError(f"{RELEASE} would be measured on the code in {found}")
    return folder


def settings_of(follower: str) -> Mapping[str, str]:
    """The variables that make `followd` run that follower's code."""
    return {"PYTHONPATH": _folder().name} if follower == RELEASE else {}
