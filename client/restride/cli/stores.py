"""The commands of the model store: `push`, `pull`, `list`, `tag`, `untag` and `delete`."""

import os
import re
from collections.abc import Sequence
from itertools import groupby
from json import dumps, loads
from typing import TYPE_CHECKING, Annotated, Any

import typer

import restride
from restride.cli import options
from restride.cli.options import Config, Json, Key, parse_size
from restride.cli.output import Row, counted, format_bytes, print_json, print_table, print_text, progress_bar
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


def parse_model(text: str) -> tuple[str, int | str | None]:
    name, at, version = text.partition("@")
    if at and not re.fullmatch(r"[0-9]{1,18}|[A-Za-z].*", version):
        message = f"{sanitize(text)} is no model. Expected NAME, or NAME@VERSION such as policy@3 or policy@prod."
        raise typer.BadParameter(message)
    return name, int(version) if version.isdigit() else version or None


def push(
    source: Annotated[str, typer.Argument(help="A file, a folder, s3://bucket/key, or hf:owner/name.")],
    name: Annotated[str, typer.Argument(help="The model's name in the store.")],
    target: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TYPE=RECIPE", help="The recipe for one type of device, such as cuda=half.toml. Repeatable."
        ),
    ] = None,
    no_targets: Annotated[
        bool, typer.Option("--no-targets", help="Do not carry over the targets of the newest version.")
    ] = False,
    keep: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Keep only the N newest versions, and delete the others.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="NAME", help="Cast the floats before they are sent, as to bf16.")
    ] = None,
    step: Annotated[
        int | None, typer.Option(metavar="N", help="The step of training. It must be above the newest version's.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Take a step that is not a later one.")] = False,
    metadata: Annotated[
        str | None, typer.Option(metavar="JSON", help="A JSON object to keep with the version.")
    ] = None,
    config: Config = None,
    no_config: Annotated[
        bool, typer.Option("--no-config", help="Store no config, and carry over no files of the newest version.")
    ] = False,
    adapter: options.Adapter = None,
    key: Key = None,
    server: StoreServer = None,
    store: Store = None,
    json: Json = False,
) -> None:
    """Publish a model to a store, as a new version.

    \b
    Example:
      restride push checkpoint policy --store models --dtype bf16 --keep 3
    """
    if (no_targets and target) or (no_config and config):
        flag = "--target and --no-targets" if no_targets and target else "--config and --no-config"
        raise typer.BadParameter(f"{flag} contradict each other. Pass only one.")
    targets = _parse_targets(target or []) if target or no_targets else None
    with open_store(server, store) as client, progress_bar("Publishing") as report:
        version = client.publish(
            name,
            source,
            config={} if no_config else config,
            targets=targets,
            keep=keep,
            dtype=dtype,
            step=step,
            metadata=None if metadata is None else _parse_metadata(metadata),
            force=force,
            adapter=adapter,
            key=key,
            progress=report,
        )
    if json:
        print_json({"name": name, "version": version})
    else:
        print_text(f"Published {name}@{version}.")


def _parse_metadata(text: str) -> Any:
    try:
        return loads(text)
    except (ValueError, RecursionError):
        message = f'{sanitize(text)} is not JSON. Expected an object, such as {{"reward": 0.7}}.'
        raise typer.BadParameter(message, param_hint="--metadata") from None


def _parse_targets(texts: list[str]) -> dict[str, str]:
    targets = {}
    for text in texts:
        kind, _, recipe = text.partition("=")
        if kind in targets:
            raise typer.BadParameter(f"{sanitize(kind)} is given twice.", param_hint="--target")
        if not recipe:
            message = f"{sanitize(text)} is not a target. Expected TYPE=RECIPE, such as cuda=half.toml."
            raise typer.BadParameter(message, param_hint="--target")
        targets[kind] = recipe
    return targets


@options.with_conversion
def pull(
    model: Annotated[
        str, typer.Argument(metavar="NAME[@VERSION]", help="The model to pull. Without @VERSION, its newest version.")
    ],
    output: options.Output = "",
    *,
    keywords: dict[str, Any],
    device: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="A device, such as cuda:0. Without a recipe or preset, it selects a target that was set by push.",
        ),
    ] = None,
    dry_run: options.DryRun = False,
    show_all: options.All = False,
    server: StoreServer = None,
    store: Store = None,
    json: Json = False,
) -> None:
    """Write a published model as a file or a folder.

    The store converts it, with the same flags as `restride prepare`.

    \b
    Example:
      restride pull policy@prod served --store models --quantize fp8-block
    """
    from restride.cli import plan

    if not output and not dry_run:
        raise typer.BadParameter("name the output, or pass --dry-run.", param_hint="OUTPUT")
    name, wanted = parse_model(model)
    with open_store(server, store) as client, progress_bar("Fetching") as report:
        version, manifest = client.pull(name, output, wanted, device, dry_run=dry_run, progress=report, **keywords)
    request = plan.Request(keywords["like"])
    if json:
        plan.print_as_json(manifest, name=name, version=version)
    elif dry_run:
        plan.print_plan(manifest, request, show_all=show_all)
    else:
        plan.print_written(manifest, ["Wrote", f"{name}@{version}", "to", f"{output}:"], request)


def list_models(
    name: Annotated[str | None, typer.Argument(help="A model, whose versions are then described.")] = None,
    server: StoreServer = None,
    store: Store = None,
    json: Json = False,
) -> None:
    """List the published models, or the versions of one.

    \b
    Examples:
      restride list --store models
      restride list policy --server 127.0.0.1:50051
    """
    with open_store(server, store) as client:
        if name is not None:
            _print_versions(client.versions(name), as_json=json)
            return
        models = client.list_models()
    if json:
        print_json(models)
    elif models:
        print_table(["model", "versions"], [Row([name, _spelled(versions)]) for name, versions in models.items()])
    else:
        print_text("The store has no models.")
        if store and "://" not in store and not os.path.exists(os.path.expanduser(store)):
            print_text(["The folder", store, "does not exist."])


def _print_versions(versions: "Sequence[restride.VersionInfo]", *, as_json: bool) -> None:
    if as_json:
        print_json([own._asdict() | {"published_at": own.published_at.isoformat()} for own in versions])
        return
    rows = [
        Row(
            [
                str(own.version),
                f"{own.published_at:%Y-%m-%d %H:%M:%S}",
                format_bytes(own.size_bytes),
                "" if own.step is None else str(own.step),
                ", ".join(own.tags),
                sanitize(dumps(own.metadata, ensure_ascii=False)) if own.metadata else "",
            ]
        )
        for own in versions
    ]
    print_table(["version", "published (UTC)", "size", "step", "tags", "metadata"], rows)


def _spelled(versions: Sequence[int]) -> str:
    """Such as "1, 4-9"."""
    runs = ([version for _, version in run] for _, run in groupby(enumerate(versions), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def tag(
    model: Annotated[str, typer.Argument(metavar="NAME@VERSION", help="The version, by its number or by another tag.")],
    tag: Annotated[str, typer.Argument(help="A name that starts with a letter, such as prod.")],
    server: StoreServer = None,
    store: Store = None,
    json: Json = False,
) -> None:
    """Point a tag at a version.

    Workers that watch the tag follow it, backwards too.

    \b
    Example:
      restride tag policy@41 prod --store models
    """
    name, version = parse_model(model)
    if version is None:
        raise typer.BadParameter(f"say which version, as in {sanitize(name)}@3.", param_hint="NAME@VERSION")
    with open_store(server, store) as client:
        number = client.tag(name, tag, version)
    if json:
        print_json({"name": name, "tag": tag, "version": number})
    else:
        print_text(f"{name}@{tag} is now version {number}.")


def untag(
    name: Annotated[str, typer.Argument(help="The model's name in the store.")],
    tag: Annotated[str, typer.Argument(help="The tag to remove.")],
    server: StoreServer = None,
    store: Store = None,
    json: Json = False,
) -> None:
    """Remove a tag.

    Its version stays.

    \b
    Example:
      restride untag policy prod --store models
    """
    with open_store(server, store) as client:
        client.untag(name, tag)
    if json:
        print_json({"name": name, "tag": tag})
    else:
        print_text(f"Removed the tag {tag} of {name}.")


def delete(
    model: Annotated[
        str, typer.Argument(metavar="NAME[@VERSION]", help="The version to delete, or with --all a model.")
    ],
    every: Annotated[bool, typer.Option("--all", help="Delete every version of the model, and its tags.")] = False,
    server: StoreServer = None,
    store: Store = None,
    json: Json = False,
) -> None:
    """Remove one version of a published model, or all its versions.

    \b
    Examples:
      restride delete policy@3 --store models
      restride delete policy --all --store models
    """
    name, version = parse_model(model)
    if every == (version is not None):
        raise typer.BadParameter(
            f"either name one version, as in {sanitize(name)}@3, or pass --all to delete them all."
        )
    with open_store(server, store) as client, progress_bar("Deleting"):
        deleted = client.delete(name, version)
    if json:
        print_json({"name": name, "versions": deleted})
    else:
        print_text(f"Deleted {counted(len(deleted), 'version')} of {name}." if every else f"Deleted {name}@{version}.")
