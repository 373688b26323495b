"""How the commands of the model store name a store, and a version in it."""

import os
import re
from typing import TYPE_CHECKING, Annotated

import typer

import restride
from restride.cli.options import parse_size
from restride.errors import sanitize

if TYPE_CHECKING:
    from restride.api.client import Client

StoreServer = Annotated[
    str | None,
    typer.Option("--server", metavar="HOST:PORT", help="Use this server's store.  [env var: RESTRIDE_SERVER]"),
]
Store = Annotated[
    str | None,
    typer.Option(
        "--store",
        metavar="PLACE",
        help="Use this folder or s3://bucket/prefix, with no server.  [env var: RESTRIDE_STORE]",
    ),
]


def open_store(server: str | None, store: str | None) -> "Client":
    """Either flag beats both variables."""
    if not (server or store):
        server, store = os.environ.get("RESTRIDE_SERVER"), os.environ.get("RESTRIDE_STORE")
        if server and store:
            raise typer.BadParameter(
                "RESTRIDE_SERVER and RESTRIDE_STORE are both set. Choose with --server or --store."
            )
    if bool(server) == bool(store):
        raise typer.BadParameter("pass either --server HOST:PORT or --store PLACE.")
    if server:
        return restride.connect(server)
    limit = os.environ.get("RESTRIDE_CACHE_LIMIT")
    return restride.connect(store=store, cache_limit=parse_size(limit) if limit else None)


def parse_model(text: str) -> tuple[str, int | None]:
    name, at, version = text.partition("@")
    if at and not re.fullmatch(r"[0-9]{1,18}", version):
        raise typer.BadParameter(f"{sanitize(text)} is no model. Expected NAME, or NAME@VERSION such as policy@3.")
    return name, int(version) if at else None
