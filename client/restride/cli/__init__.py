"""The `restride` command."""

import signal
import sys

_CLI_LIBRARIES = ("typer", "rich", "click")


def main() -> None:
    """Ctrl-C ends it quietly, even within an import that turns the interruption into an error of its own."""
    is_interrupted = False

    def interrupt(number: int, frame: object) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # A shell's background jobs ignore it.
        signal.signal(signal.SIGINT, interrupt)
    try:
        from restride.cli.app import run

        run()
    except (KeyboardInterrupt, Exception) as error:
        if is_interrupted:
            sys.exit(128 + signal.SIGINT)
        if isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] in _CLI_LIBRARIES:
            sys.exit("restride: the command line needs the extra `cli`. In a clone, run: pip install './client[cli]'")
        raise
