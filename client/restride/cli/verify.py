"""`restride verify`."""

from typing import Annotated

import typer

from restride.cli.options import Json, Server
from restride.cli.output import print_json, print_text, progress_bar
from restride.errors import printable


def command(
    prepared: Annotated[str, typer.Argument(help="A file or folder that `restride prepare` wrote.")],
    server: Server = None,
    json: Json = False,
) -> None:
    """Check a prepared file for damage. This covers its header, padding and tensors, and needs no server."""
    from restride.api.verify import verify
    from restride.cli.plan import summary

    with progress_bar("Verifying") as report:
        manifest = verify(prepared, progress=report)
    if json:
        print_json({"file": prepared, "intact": True, "tensors": len(manifest.tensors)})
    else:
        print_text(f"{printable(prepared)} is intact: {summary(manifest)}.")
