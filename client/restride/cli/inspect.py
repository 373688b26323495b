"""`restride inspect`."""

from typing import Annotated

import typer

from restride.cli.options import All, Json, Key, Server, open_client


def command(
    file: Annotated[str, typer.Argument(help="A prepared file, or anything that `restride prepare` reads.")],
    key: Key = None,
    show_all: All = False,
    server: Server = None,
    json: Json = False,
) -> None:
    """Show what was done to each tensor of a prepared file, and why. For any other model, list its tensors."""
    from restride.cli import plan
    from restride.formats.locate import locate
    from restride.formats.opening import manifest_of

    path = locate(file)
    manifest = manifest_of(path) if key is None else None
    if manifest is None:
        with open_client(server) as client:
            manifest = client.convert(path, key=key, dry_run=True)
        manifest.file.format = ""
    if json:
        plan.print_as_json(manifest)
    elif manifest.file.format:
        plan.print_plan(manifest, show_all=show_all)
    else:
        plan.print_tensors(manifest)
