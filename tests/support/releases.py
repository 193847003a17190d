"""Other releases of followd, each in a folder to put on PYTHONPATH."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import followd
from followd.postgres.release import SCHEMA_VERSION
from tests.support.processes import ROOT
from tests.support.programs import Missing, program

FIRST_RELEASE = "c4d7ff1"

# Adds to every table and view, as freely as a migration may.
_NEXT_MIGRATION = """
DO $$ DECLARE each record; BEGIN
    FOR each IN SELECT oid::regclass AS name, relkind FROM pg_class
                WHERE relnamespace = (SELECT relnamespace FROM pg_class
                                      WHERE oid = '@schema.logs'::regclass)
    LOOP
        IF each.relkind = 'r' THEN
            EXECUTE format('ALTER TABLE %s ADD added_{version} text NOT NULL DEFAULT ''''',
                           each.name);
        ELSIF each.relkind = 'v' THEN
            EXECUTE format(
                'CREATE OR REPLACE VIEW %s AS SELECT *, 1 AS added_{version} FROM (%s) v',
                each.name, rtrim(pg_get_viewdef(each.name), ';'));
        END IF;
    END LOOP;
END $$;
"""


def in_history(commit):
    """The commit's full name, which a shallow clone or an archive cannot give."""
    command = [program("git"), "rev-parse", "--verify", "--quiet", f"{commit}^{{commit}}"]
    found = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if found.returncode:
        raise Missing(
            f"commit {commit} is not in this copy's history; "
            "run `git fetch --unshallow` in a shallow clone, or clone the repository"
        )
    return found.stdout.strip()


def install_from_git(commit, folder):
    """Install that commit of this repository, without its dependencies."""
    full = in_history(commit)
    uv = os.environ.get("UV") or shutil.which("uv") or ROOT / ".tools/uv/bin/uv"
    options = ["--quiet", "--no-deps", "--python", sys.executable, "--target", folder]
    subprocess.run([uv, "pip", "install", *options, f"git+{ROOT.as_uri()}@{full}"], check=True)


def make_successor(folder, steps=1):
    """This release with that many more migrations, and a `claim` that this one could not call."""
    package = folder / "followd"
    shutil.copytree(Path(followd.__file__).parent, package)
    sql = package / "store/sql"
    for version in range(SCHEMA_VERSION + 1, SCHEMA_VERSION + 1 + steps):
        (sql / f"migrations/{version:04}_next.sql").write_text(
            _NEXT_MIGRATION.format(version=version)
        )
    for file in package.rglob("*"):
        if file.suffix in (".sql", ".py") and "@fn.claim(" in (text := file.read_text()):
            file.write_text(text.replace("@fn.claim(", "@fn.take("))


def running(folder):
    """The settings that make a command or a replica run the release in that folder."""
    return {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}"}
