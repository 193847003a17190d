"""`python -m benchmarks [WORKLOAD...]`"""

import os
import platform
import traceback
from pathlib import Path

import click
import msgspec

from followd.postgres.embedded.server import EmbeddedPostgres

from .checks import CHECKS, IDLE_FLEET
from .features import CELLS
from .follower import FOLLOWERS
from .report import Row, table
from .runner import Runner
from .workloads import WORKLOADS

_ALL = WORKLOADS | CHECKS
_POSTGRES = {"fsync": "on", "track_commit_timestamp": "on", "max_connections": "200"}


@click.command(epilog=f"Workloads: {', '.join(WORKLOADS)}.\n\nChecks: {', '.join(CHECKS)}.")
@click.argument("names", nargs=-1, type=click.Choice(list(_ALL)), metavar="[WORKLOAD]...")
@click.option("--only", multiple=True, type=click.Choice(FOLLOWERS), help="Skip other followers.")
@click.option(
    "--rounds",
    default=3,
    type=click.IntRange(min=1),
    show_default=True,
    help="Runs of a CPU-bound trial, of which the median counts.",
)
@click.option(
    "--installations",
    default=IDLE_FLEET,
    type=click.IntRange(1, 5_000),
    show_default=True,
    help="How many installations `idle-fleet` has.",
)
@click.option(
    "--replicas",
    default=1,
    type=click.IntRange(1, 8),  # Postgres has connections for no more.
    show_default=True,
    help="How many replicas follow them.",
)
@click.option(
    "--cell",
    "cells",
    multiple=True,
    type=click.Choice(CELLS),
    help="Narrow `features` to a feature, an input or a set-up. May repeat.",
)
@click.option(
    "--json",
    "json_path",
    default=Path(__file__).with_name("results.json"),
    type=click.Path(dir_okay=False, path_type=Path),
    help="Where to write every figure; by default benchmarks/results.json.",
)
def main(
    names: tuple[str, ...],
    only: tuple[str, ...],
    rounds: int,
    installations: int,
    replicas: int,
    cells: tuple[str, ...],
    json_path: Path,
) -> None:
    """Run the named workloads and checks, by default every workload, and print a table of ratios.

    A missed target shows in the table. A figure that is worse than release 0.1's by up to a
    tenth shows as "within noise". The status is 1 if a follower died or its rows were wrong.
    """
    rows: list[Row] = []
    failed = []
    with EmbeddedPostgres.temporary(_POSTGRES) as server:
        runner = Runner(server.url, only or FOLLOWERS, rounds, installations, replicas, cells)
        for name in names or WORKLOADS:
            runner.workload = name
            try:
                rows += _ALL[name](runner)
            except Exception:  # The other workloads' figures are still worth having.
                traceback.print_exc()
                failed.append(name)
    machine = {"cores": len(os.sched_getaffinity(0)), "python": platform.python_version()}
    results = {"machine": machine, "rows": rows, "trials": runner.trials, "failed": failed}
    json_path.write_bytes(msgspec.json.format(msgspec.json.encode(results)))
    click.echo(table(rows))
    if failed:
        raise click.ClickException(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
