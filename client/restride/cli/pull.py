"""`restride pull`."""

from typing import Annotated, Any

import typer

from restride.cli import options
from restride.cli.output import print_text, progress_bar
from restride.cli.stores import Store, StoreServer, open_store, parse_model
from restride.errors import printable


@options.with_conversion
def command(
    model: Annotated[
        str, typer.Argument(metavar="NAME[@VERSION]", help="The model to pull. Without @VERSION, its newest version.")
    ],
    output: options.Output = "",
    *,
    keywords: dict[str, Any],
    device: Annotated[
        str | None,
        typer.Option(
            help="A device, such as cuda:0. Without a recipe or preset, it selects a target that was set by push."
        ),
    ] = None,
    dry_run: options.DryRun = False,
    show_all: options.All = False,
    server: StoreServer = None,
    store: Store = None,
    json: options.Json = False,
) -> None:
    """Write a published model as a file or a folder. The store converts it."""
    from restride.cli import plan

    if not output and not dry_run:
        raise typer.BadParameter("name the output, or pass --dry-run.", param_hint="OUTPUT")
    name, wanted = parse_model(model)
    with open_store(server, store) as client, progress_bar("Fetching") as report:
        version, manifest = client.pull(
            name,
            output,
            wanted,
            device,
            dry_run=dry_run,
            progress=report,
            **keywords,
        )
    if json:
        plan.print_as_json(manifest, name=name, version=version)
    elif dry_run:
        plan.print_plan(manifest, show_all=show_all)
    else:
        print_text(f"Wrote {name}@{version} to {printable(output)}: {plan.summary(manifest)}.")
        plan.print_left_out(manifest)
