"""`restride prepare`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from restride.cli import options
from restride.cli.options import (
    open_client,
)
from restride.cli.output import print_text, progress_bar
from restride.errors import Error, printable, warn
from restride.reasons import Reason


@contextmanager
def _naming_output(output: str, reverse: bool) -> Iterator[None]:
    """A shard that seems to be missing may have been taken for the output."""
    try:
        yield
    except Error as error:
        if not (reverse and os.path.exists(output) and error.reason in (Reason.MISSING_SHARD, Reason.TARGET_MISMATCH)):
            raise
        note = f"The last path, {printable(output)}, was taken as the output. After shards, even --dry-run needs one."
        raise type(error)(error.reason, f"{error.message} {note}", error.status) from None


@options.with_conversion
def command(
    source: Annotated[str, typer.Argument(help="A file, a folder, or hf:owner/name with an optional /file.")],
    output: options.Output = "",
    more: Annotated[
        list[str] | None,
        typer.Argument(help="With --reverse: list the shards in rank order, and the output last.", show_default=False),
    ] = None,
    *,
    keywords: dict[str, Any],
    reverse: Annotated[
        bool, typer.Option("--reverse", help="Run the recipe backwards. --like is the original model.")
    ] = False,
    device: Annotated[str | None, typer.Option(help="A device to record in the manifest, such as cuda:0.")] = None,
    key: options.Key = None,
    dry_run: options.DryRun = False,
    show_all: options.All = False,
    server: options.Server = None,
    json: options.Json = False,
) -> None:
    """Convert a model's names, layouts, dtypes and shards. The result is written as a file or a folder."""
    from restride.cli import plan

    if more and not reverse:
        raise typer.BadParameter("only --reverse takes several sources.", param_hint="SOURCE")
    paths = [source, output, *(more or [])]
    sources, output = paths[:-1], paths[-1]
    if not output and not dry_run:
        raise typer.BadParameter("name the output, or pass --dry-run.", param_hint="OUTPUT")
    if reverse and keywords["dtype"]:
        warn("with --reverse, the result has the dtypes of --like, whatever --dtype says.")
    with open_client(server) as client, progress_bar("Preparing") as report, _naming_output(output, reverse):
        manifest = client.prepare(
            sources if more else source,
            output,
            reverse=reverse,
            device=device,
            key=key,
            dry_run=dry_run,
            progress=report,
            **keywords,
        )
    if json:
        plan.print_as_json(manifest)
    elif dry_run:
        plan.print_plan(manifest, show_all=show_all)
    else:
        print_text(f"Wrote {printable(output)}: {plan.summary(manifest)}.")
        plan.print_left_out(manifest)
