"""Gathers the commands, and turns a failure into one message and exit status 1."""

import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from restride.cli import (
    compare,
    device,
    fill,
    health,
    layout,
    prepare,
    recipes,
    serve,
    stores,
)
from restride.cli.output import print_json, print_text
from restride.errors import Error, printable
from restride.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("prepare")(prepare.prepare)
app.command("recipes")(recipes.command)
app.command("restore")(prepare.restore)
app.command("inspect")(prepare.inspect)
app.command("verify")(prepare.verify)
app.command("diff")(compare.diff)
app.command("draft")(compare.draft)
app.command("push")(stores.push)
app.command("pull")(stores.pull)
app.command("list")(stores.list_models)
app.command("tag")(stores.tag)
app.command("untag")(stores.untag)
app.command("delete")(stores.delete)
app.command("layout")(layout.command)
app.command("device")(device.command)
app.command("fill")(fill.command)
app.command("serve")(serve.command)
app.command("health")(health.command)


def _print_version(asked: bool) -> None:
    if asked:
        print_text(f"restride {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Convert the names, layouts, dtypes and shards of a model's tensors, and publish models for workers to pull."""


def _print_warning(message: Warning | str, *origin: object, **more: object) -> None:
    print(f"warning: {printable(str(message))}", file=sys.stderr)


def invoke(arguments: Sequence[str]) -> None:
    """Runs a command, and ends with SystemExit."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _print_warning
            app(list(arguments), prog_name="restride")
    except Error as error:
        if "--json" in arguments:
            print_json({"error": {"reason": error.reason, "code": error.status, "message": error.message}})
        message = "\n".join(map(printable, error.message.split("\n")))
        print(f"restride: {error.reason}: {message}", file=sys.stderr)
        sys.exit(1)


def run() -> None:
    # Unwinding, as Ctrl-C does, removes a half-written output. `serve` sets a handler of its own.
    for stop in (signal.SIGTERM, getattr(signal, "SIGHUP", None)):
        if stop and signal.getsignal(stop) != signal.SIG_IGN:  # nohup ignores SIGHUP.
            signal.signal(stop, lambda number, frame: sys.exit(128 + number))
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    invoke(sys.argv[1:])
