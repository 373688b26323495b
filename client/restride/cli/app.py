"""Gathers the commands, and turns a failure into one message and exit status 1."""

import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from restride.cli import compare, device, fill, health, layout, prepare, recipes, serve, stores
from restride.cli.output import print_json, print_message
from restride.errors import Error
from restride.version import __version__

_GROUPS: dict[str, dict[str, Callable[..., None]]] = {
    "Convert a model": {"prepare": prepare.prepare, "recipes": recipes.command, "restore": prepare.restore},
    "Examine and compare": {
        "inspect": prepare.inspect,
        "verify": prepare.verify,
        "diff": compare.diff,
        "draft": compare.draft,
    },
    "Keep versions in a store": {
        "push": stores.push,
        "pull": stores.pull,
        "list": stores.list_models,
        "tag": stores.tag,
        "untag": stores.untag,
        "delete": stores.delete,
    },
    "Run a server": {"serve": serve.command, "health": health.command},
    "Arrays, devices and inputs": {"layout": layout.command, "device": device.command, "fill": fill.command},
}
# Names that people try, most of them from the Python API.
_HINTS = {
    "convert": "restride prepare SOURCE OUTPUT",
    "fetch": "restride pull NAME OUTPUT",
    "publish": "restride push SOURCE NAME",
    "help": "restride [COMMAND] --help",
}


class _Commands(TyperGroup):
    """The types are left open, since newer versions of typer have a private copy of click."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title, names in _GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), self.commands[name].get_short_help_str(80)) for name in names])

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] in _HINTS:
            ctx.fail(f"No such command '{args[0]}'. Use: {_HINTS[args[0]]}")
        return super().resolve_command(ctx, args)


app = typer.Typer(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _commands in _GROUPS.values():
    for _name, _command in _commands.items():
        app.command(_name)(_command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"restride {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Convert the names, layouts, dtypes and shards of a model's tensors, and publish models for workers to pull.

    \b
    Examples:
      restride prepare hf:openai-community/gpt2 gpt2-bf16 --dtype bf16
      restride prepare --help
    """


def _print_warning(message: Warning | str, *origin: object, **more: object) -> None:
    print_message(f"warning: {message}")


def invoke(arguments: Sequence[str]) -> None:
    """Runs a command, and ends with SystemExit."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _print_warning
            app(list(arguments), prog_name="restride")
    except Error as error:
        if "--json" in arguments:
            print_json({"error": {"reason": error.reason, "code": error.status, "message": error.message}})
        print_message(*f"restride: {error.reason}: {error.message}".split("\n"))
        sys.exit(1)


def run() -> None:
    # Unwinding, as Ctrl-C does, removes a half-written output. `serve` sets a handler of its own.
    for stop in (signal.SIGTERM, getattr(signal, "SIGHUP", None)):
        if stop and signal.getsignal(stop) != signal.SIG_IGN:  # nohup ignores SIGHUP.
            signal.signal(stop, lambda number, frame: sys.exit(128 + number))
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    invoke(sys.argv[1:])
