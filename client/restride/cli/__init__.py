"""The `restride` command: one module a command."""

import sys

_CLI_LIBRARIES = ("typer", "rich", "click")


def main() -> None:
    try:
        from restride.cli.app import run
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _CLI_LIBRARIES:
            raise
        sys.exit("restride: the command line needs the extra `cli`. In a clone, run: pip install './client[cli]'")
    run()
