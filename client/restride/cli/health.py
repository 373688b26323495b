"""`restride health`."""

import os
import re
from typing import Annotated

import typer

from restride.cli.options import Json
from restride.cli.output import print_json, print_text
from restride.cli.serve import DEFAULT_ADDRESS
from restride.errors import Error, sanitize
from restride.reasons import Reason


def command(
    server: Annotated[
        str | None,
        typer.Option(
            envvar="RESTRIDE_SERVER",
            metavar="HOST:PORT",
            help="A server, or a comma-separated list. Default: where `restride serve` would listen.",
        ),
    ] = None,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=0.001, max=3600, help="How long to wait for each server.")
    ] = 3,
    json: Json = False,
) -> None:
    """Ask a server whether it is serving.

    The exit status is 0 if it is, and 1 otherwise.

    \b
    Example:
      restride health --server 127.0.0.1:50051
    """
    from restride.remote.transport.channels import health_of, parse_addresses

    listen = os.environ.get("RESTRIDE_LISTEN") or DEFAULT_ADDRESS
    targets = parse_addresses(server or re.sub(r"^(0\.0\.0\.0|\[::\]|):", "localhost:", listen))
    for target in targets:
        status = health_of(target, timeout)
        if status != "SERVING":
            raise Error(Reason.NOT_SERVING, f"the health of {sanitize(target)} is {status}.", "UNAVAILABLE")
    if json:
        print_json({"status": "SERVING", "servers": targets})
    else:
        print_text("SERVING")
