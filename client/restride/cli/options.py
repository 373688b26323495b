"""The options that several commands share."""

import re
from enum import StrEnum
from fractions import Fraction
from typing import TYPE_CHECKING, Annotated

import typer

import restride
from restride.errors import sanitize

if TYPE_CHECKING:
    from restride.api.client import Client


class Format(StrEnum):
    BUNDLE = "bundle"
    SAFETENSORS = "safetensors"
    FOLDER = "folder"


Server = Annotated[
    str | None,
    typer.Option(
        envvar="RESTRIDE_SERVER", metavar="HOST:PORT", help="Do the work on this server, not in this process."
    ),
]
Key = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The entry of a PyTorch checkpoint that holds the model, such as ema."),
]
All = Annotated[bool, typer.Option("--all", help="List the unchanged tensors too.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Dtype = Annotated[
    str | None,
    typer.Option("--dtype", metavar="NAME", help="Cast floating-point tensors to this dtype, such as bfloat16."),
]
Overflow = Annotated[
    str | None,
    typer.Option(
        "--overflow", metavar="MODE", help="For values too large for a cast: refuse (default), saturate or ieee."
    ),
]
Shard = Annotated[
    str | None, typer.Option("--shard", metavar="RANK/WORLD", help="Write only the shard for one rank, such as 0/2.")
]
Like = Annotated[
    str | None, typer.Option("--like", metavar="PATH", help="A model whose names and shapes the result must have.")
]
Output = Annotated[
    str, typer.Argument(help="The file or folder to write. Optional with --dry-run.", show_default=False)
]
Preset = Annotated[
    str | None,
    typer.Option(
        help="The layouts to convert to: channels-last, mlx, flax, keras, onednn-8 or onednn-16.", metavar="NAME"
    ),
]
Recipe = Annotated[
    str | None, typer.Option(help="A TOML file of rules, or a name that `restride recipes` lists.", metavar="FILE")
]
Config = Annotated[str | None, typer.Option(help="Use this in place of the model's config.json.", metavar="FILE")]
Alignment = Annotated[int, typer.Option(help="Each tensor of a bundle starts on a multiple of this many bytes.")]
OutputFormat = Annotated[
    Format,
    typer.Option(
        help="bundle: aligned buckets. safetensors: one entry per tensor. folder: weights, config and tokenizer."
    ),
]
MaxBucketSize = Annotated[
    str | None, typer.Option(help="The largest size of a bucket, such as 512MiB.", metavar="SIZE")
]
MaxFileSize = Annotated[
    str | None,
    typer.Option(help="Split a folder's weights into files of at most this size.  [default: 5GB]", metavar="SIZE"),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the plan and write nothing.")]

_SIZE = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*(?:([kmgt])(i?))?b?\s*", re.ASCII | re.IGNORECASE)


def open_client(server: str | None) -> "Client":
    return restride.connect(server or None)


def parse_shard(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)):
        raise typer.BadParameter(f"{sanitize(text)} is no shard. Expected a rank and the number of ranks, such as 0/2.")
    return int(found[1]), int(found[2])


def parse_size(text: str) -> int:
    """Bytes, from text such as 4096, 512MiB, 512Mi or 1.5GB."""
    found = _SIZE.fullmatch(text)
    if not found:
        raise typer.BadParameter(f"{sanitize(text)} is no size. Expected bytes, or a form such as 512MiB or 2GB.")
    number, prefix, binary = found.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Fraction(number) * (1024 if binary else 1000) ** power)
