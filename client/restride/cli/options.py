"""The options that several commands share."""

import functools
import inspect
import re
from collections.abc import Callable
from enum import StrEnum
from fractions import Fraction
from typing import TYPE_CHECKING, Annotated, Any

import typer

from restride.errors import sanitize

if TYPE_CHECKING:
    from restride.api.client import Client


class FormatName(StrEnum):
    SAFETENSORS = "safetensors"
    BUNDLE = "bundle"
    PYTORCH = "pytorch"
    GGUF = "gguf"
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
All = Annotated[bool, typer.Option("--all", help="List every tensor by its own name, the unchanged ones too.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Dtype = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Cast floating-point tensors to this dtype, such as bf16, fp16 or fp32."),
]
Overflow = Annotated[
    str | None,
    typer.Option(metavar="MODE", help="For values too large for a cast: refuse (default), saturate or ieee."),
]
Dequantize = Annotated[
    bool, typer.Option("--dequantize", help="Decode the quantized layers, to --dtype or else the config's dtype.")
]
Quantize = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="Encode the linear layers: fp8-block, fp8-row, int4, mxfp4, mlx4, mlx8, q8_0 or q4_0."
    ),
]
Shard = Annotated[
    str | None, typer.Option(metavar="RANK/WORLD", help="Write only the shard for one rank, such as 0/2.")
]
Like = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="A model whose names and shapes the result must have, before --quantize."),
]
Output = Annotated[
    str,
    typer.Argument(
        help="A name that ends in .safetensors, .pt or .gguf, or else a folder. Optional with --dry-run.",
        show_default=False,
    ),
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
Config = Annotated[
    str | None,
    typer.Option(
        help="A config.json to use, or a model's folder or hf: name, which also gives its tokenizer.", metavar="PATH"
    ),
]
Adapter = Annotated[
    str | None, typer.Option(help="Merge this PEFT LoRA adapter: a folder, or hf:owner/name.", metavar="FOLDER")
]
Alignment = Annotated[
    int | None,
    typer.Option(metavar="BYTES", help="Write a bundle, whose tensors start on multiples of this many bytes."),
]
OutputFormat = Annotated[
    FormatName | None,
    typer.Option(
        metavar="NAME",
        help=f"One of {', '.join(FormatName)}. By default, the output's name says which.",
        show_default=False,
    ),
]
MaxBucketSize = Annotated[
    str | None, typer.Option(help="Write a bundle with buckets of at most this size, such as 512MiB.", metavar="SIZE")
]
MaxFileSize = Annotated[
    str | None,
    typer.Option(help="Split a folder's weights into files of at most this size.  [default: 5GB]", metavar="SIZE"),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the plan and write nothing.")]

_SIZE = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*(?:([kmgt])(i?))?b?\s*", re.ASCII | re.IGNORECASE)


def open_client(server: str | None) -> "Client":
    from restride.api.client import connect, local_client

    return connect(server) if server else local_client()


def conversion(
    preset: Preset = None,
    recipe: Recipe = None,
    dtype: Dtype = None,
    overflow: Overflow = None,
    dequantize: Dequantize = False,
    quantize: Quantize = None,
    shard: Shard = None,
    like: Like = None,
    config: Config = None,
    alignment: Alignment = None,
    format: OutputFormat = None,
    max_bucket_size: MaxBucketSize = None,
    max_file_size: MaxFileSize = None,
) -> dict[str, Any]:
    """The flags that `prepare` and `pull` share, as the keywords of their calls."""
    return {
        "preset": preset,
        "recipe": recipe,
        "dtype": dtype,
        "overflow": overflow,
        "dequantize": dequantize or None,
        "quantize": quantize,
        "shard": _parse_shard(shard),
        "like": like,
        "config": config,
        "alignment": alignment,
        "format": format and format.value,
        "max_bucket_size": None if max_bucket_size is None else parse_size(max_bucket_size),
        "max_file_size": None if max_file_size is None else parse_size(max_file_size),
    }


def with_conversion(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the flags of `conversion` in place of its parameter `keywords`."""
    shared, own = inspect.signature(conversion).parameters, inspect.signature(command).parameters

    @functools.wraps(command)
    def with_flags(**flags: Any) -> None:
        command(keywords=conversion(**{name: flags.pop(name) for name in shared}), **flags)

    parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name in own
        for parameter in (shared.values() if name == "keywords" else [own[name]])
    ]
    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_flags


def _parse_shard(text: str | None) -> tuple[int, int] | None:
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
