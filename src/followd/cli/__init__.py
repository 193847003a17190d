"""The `followd` command. Its subcommands are in the modules that are listed below."""

import sys
from importlib import import_module

import click

from followd.errors import FollowdError
from followd.text import locate


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="followd")
def followd() -> None:
    """Follow WAMP Cloud and Wardrik, and run your handlers on each Event exactly once.

    Settings come from the environment or .env: WAMP_API and WAMP_TOKEN (or WARDRIK_API and
    WARDRIK_TOKEN), and FOLLOWD_DATABASE_URL.

    \b
    Examples:
      followd demo
      followd run handlers:app
      followd status --watch
    """


# Every click command in these modules is registered.
for module in (
    "run",
    "demo",
    "status",
    "console",
    "doctor",
    "tail",
    "export",
    "interaction_commands",
    "failures",
    "trial",
    "failure_commands",
    "handler_commands",
    "replay",
    "log_commands",
    "verify",
):
    for command in vars(import_module(f"followd.cli.{module}")).values():
        if isinstance(command, click.Command):
            followd.add_command(command)


def main() -> None:
    try:
        followd()
    except FollowdError as error:
        click.echo(f"followd: {error}", err=True)
        sys.exit(1)
    except Exception as error:
        # No traceback and no message: either could hold a token or an Event.
        click.echo(f"followd: stopped by an unexpected {locate(error)}", err=True)
        sys.exit(70)
