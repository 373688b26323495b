"""The commands that compare two models by their values: `diff` and `draft`."""

import math
import os
import sys
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from restride.cli.options import Config, Json, Key, open_client
from restride.cli.output import Row, Text, counted, listed, print_json, print_table, print_text, progress_bar, wrapped
from restride.cli.stores import Store, StoreServer, open_store, parse_model
from restride.compare.names import grouped, layer_kind_of, layer_numbers, pattern_of
from restride.errors import abridged

if TYPE_CHECKING:
    from restride.api.client import Client
    from restride.compare.diff import Diff, TensorDiff

_MODEL = "A file, a folder, s3://bucket/key, hf:owner/name, or NAME@VERSION in a store."
_STATUSES = ("changed", "new", "derived", "equal")
_MOST_ROWS, _MOST_SOURCES = 40, 6
_TargetKey = Annotated[str | None, typer.Option(metavar="NAME", help="The same as --key, for the second model.")]


@contextmanager
def _opened(names: Sequence[str], server: str | None, store: str | None) -> Iterator[tuple["Client", list[Any]]]:
    """A name that is no path is a published model, if either has a version or a store is named."""
    bare = [name for name in names if ":" not in name and "/" not in name and not os.path.exists(name)]
    published = bare if server or store or any("@" in name for name in bare) else []
    with open_store(server, store) if published else open_client(server or os.environ.get("RESTRIDE_SERVER")) as client:
        yield client, [client.fetch(*parse_model(name)) if name in published else name for name in names]


def diff(
    a: Annotated[str, typer.Argument(help=f"The original. {_MODEL}")],
    b: Annotated[str, typer.Argument(help="The model to explain, likewise.")],
    show_all: Annotated[
        bool, typer.Option("--all", help="List every tensor by its own name, the equal ones too.")
    ] = False,
    key: Key = None,
    target_key: _TargetKey = None,
    server: StoreServer = None,
    store: Store = None,
    json: Json = False,
) -> None:
    """Compare two models by their values.

    Their names, layouts and formats may differ. The exit status is 0 only if the models are equal.

    \b
    Examples:
      restride diff original converted
      restride diff policy@41 policy@42 --store models
    """
    with progress_bar("Comparing") as report, _opened([a, b], server, store) as (client, models):
        result = client.diff(*models, key=key, target_key=target_key, progress=report)
    if json:
        tensors = {name: _as_json(tensor) for name, tensor in result.tensors.items()}
        print_json({"equal": result.equal, "unused": result.unused, "tensors": tensors})
    else:
        _print_diff(result, show_all)
    raise typer.Exit(0 if result.equal else 1)


def _as_json(tensor: "TensorDiff") -> dict[str, Any]:
    """JSON has no NaN and no infinity."""
    fields = asdict(tensor).items()
    return {key: None if isinstance(own, float) and not math.isfinite(own) else own for key, own in fields}


def _print_diff(result: "Diff", show_all: bool) -> None:
    rows = list(_rows(result, show_all))
    if shown := rows if show_all else rows[:_MOST_ROWS]:
        has_errors = any(tensor.status == "changed" for tensor in result.tensors.values())
        header = ["tensor", "status", "relative", "largest"] if has_errors else ["tensor", "status"]
        print_table(header, (row._replace(cells=row.cells[: len(header)]) for row in shown), with_counts=not show_all)
    if len(shown) < len(rows):
        print_text(f"And {counted(len(rows) - len(shown), 'more row')}. --all lists every tensor.")
    counts = Counter[str](tensor.status for tensor in result.tensors.values())
    facts = [f"{counts[status]:,} {status}" for status in _STATUSES if counts[status]]
    facts += [f"{len(result.unused):,} unused"] if result.unused else []
    if shown:
        print()
    if result.equal:
        print_text(f"The models are equal: {counted(len(result.tensors), 'tensor')}.")
    else:
        print_text(["The models differ:", *listed(facts, ".")])


def _rows(result: "Diff", show_all: bool) -> Iterator[Row]:
    """The table's rows. Without `show_all`, tensors that differ only in their layer share one."""
    mask = str if show_all else layer_kind_of

    def kind(name: str) -> Hashable:
        tensor = result.tensors[name]
        return tensor.status, tensor.how, mask(name), _origin(name, tensor)

    def worst(names: Sequence[str], field: str) -> float:
        errors = (getattr(result.tensors[name], field) or 0.0 for name in names)
        return max(errors, key=lambda error: (math.isnan(error), error))

    def rank(names: Sequence[str]) -> tuple[int, bool, float, int]:
        tensor, error = result.tensors[names[0]], worst(names, "relative_error")
        return _STATUSES.index(tensor.status), not math.isnan(error), -error, len(names)

    shown = (name for name, tensor in result.tensors.items() if show_all or tensor.status != "equal")
    for names in sorted(grouped(shown, kind), key=rank):
        first, notes = result.tensors[names[0]], list[Text]()
        errors = [
            f"{worst(names, field):.2e}" if first.status == "changed" else ""
            for field in ("relative_error", "max_error")
        ]
        if first.status == "derived":
            origins = (source for name in names for source in result.tensors[name].sources)
            sources = list(map(pattern_of, grouped(origins, mask)))
            if first.sources != names[:1]:
                most = len(sources) if show_all else _MOST_SOURCES
                lines = abridged(sources, most)
                notes += [*(["from", source] for source in lines[:most]), *lines[most:]]
            notes.append(first.how)
        yield Row([[pattern_of(names)], first.status, *errors], notes, len(names))
    for names in grouped(result.unused, mask):
        yield Row([[pattern_of(names)], "unused", "", ""], stands_for=len(names))


def _origin(name: str, tensor: "TensorDiff") -> Hashable:
    """Two layers that were swapped must not fold into one row that shows no change."""
    kinds = tuple(dict.fromkeys(map(layer_kind_of, tensor.sources)))
    if kinds != (layer_kind_of(name),):
        return kinds
    numbers = zip(layer_numbers(name), layer_numbers(tensor.sources[0]), strict=True)
    return tuple(own != theirs and (own, theirs) for own, theirs in numbers)


def draft(
    source: Annotated[str, typer.Argument(help=f"The original. {_MODEL}")],
    target: Annotated[str, typer.Argument(help="What the recipe should make of it, likewise.")],
    config: Config = None,
    key: Key = None,
    target_key: _TargetKey = None,
    server: StoreServer = None,
    store: Store = None,
    json: Json = False,
) -> None:
    """Print the recipe that turns one model into another.

    The exit status is 0 only if the recipe makes every tensor.

    \b
    Example:
      restride draft original converted > recipe.toml
    """
    with progress_bar("Drafting") as report, _opened([source, target], server, store) as (client, models):
        result = client.draft(models[0], models[1], config, key=key, target_key=target_key, progress=report)
    if json:
        print_json(asdict(result))
    else:
        print(result.text.rstrip("\n"))
    if result.unexplained:
        print(f"The recipe does not make {counted(len(result.unexplained), 'tensor')}:", file=sys.stderr)
    for name in result.unexplained:
        words = [f"{name},", "nearest", result.nearest[name]] if name in result.nearest else [name]
        print(wrapped(words, indent=2), file=sys.stderr)
    raise typer.Exit(1 if result.unexplained else 0)
