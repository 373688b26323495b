"""`restride layout`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from restride.cli.options import Json, Overflow, Server, open_client
from restride.cli.output import print_json, print_text, progress_bar
from restride.errors import InputError, sanitize, warn
from restride.reasons import Reason


def command(
    input: Annotated[str, typer.Argument(metavar="IN.npy", help="The array to read.")],
    output: Annotated[str, typer.Argument(metavar="OUT.npy", help="The file to write.")],
    source: Annotated[str, typer.Option("--from", metavar="LAYOUT", help="The layout of IN.npy, such as NCHW.")],
    target: Annotated[str, typer.Option("--to", metavar="LAYOUT", help="The layout to write, such as NCHW16c.")],
    size: Annotated[
        list[str] | None,
        typer.Option(metavar="C=7", help="The true size of an axis that --from blocks or merges. Repeatable."),
    ] = None,
    dtype: Annotated[str | None, typer.Option(metavar="NAME", help="Cast to this float type, such as fp16.")] = None,
    overflow: Overflow = None,
    scale: Annotated[
        str | None, typer.Option(metavar="A[,B,...]", help="Multiply by this number, or by a vector along --axis.")
    ] = None,
    shift: Annotated[
        str | None, typer.Option(metavar="A[,B,...]", help="Then add this number, or a vector along --axis.")
    ] = None,
    axis: Annotated[str | None, typer.Option(metavar="LETTER", help="The axis that the vectors run along.")] = None,
    server: Server = None,
    json: Json = False,
) -> None:
    """Change the layout of one array, and its dtype if asked.

    \b
    Example:
      restride layout in.npy out.npy --from NCHW --to NHWC --dtype fp16
    """
    import numpy as np

    from restride.formats.numpy_files import read_npy
    from restride.io.atomic import replacing
    from restride.tensors import dtypes
    from restride.tensors.tensor import Tensor

    sizes = dict(map(_size, size or ()))
    cast: dict[str, Any] = {
        "dtype": dtype,
        "overflow": overflow,
        "scale": _numbers("--scale", scale),
        "shift": _numbers("--shift", shift),
    }
    with open_client(server) as client, progress_bar("Converting"):
        array = read_npy(Path(input)).tensors[0].read()
        try:
            result = client.convert_layout(Tensor(array, sizes=sizes), source, target, axis=axis, **cast)
        except InputError as error:
            hint = " On the command line, that is --size C=7." if error.reason == Reason.SIZES_NEEDED else ""
            raise InputError(error.reason, f"{sanitize(input)}: {error.message}{hint}", error.status) from None
        element = dtypes.from_numpy(result.array.dtype)
        stored = result.array.view(element.numpy if element.is_builtin else f"V{element.width_bytes}")
        with replacing(output) as file:
            np.save(file, stored, allow_pickle=False)
    if not element.is_builtin:
        warn(
            f"a .npy file cannot name the dtype {element.name}, so it holds the elements as raw bytes. "
            f"Read it with np.load(path).view(ml_dtypes.{element.name})."
        )
    shape = result.array.shape
    if json:
        print_json({"output": output, "dtype": element.name, "layout": target, "shape": shape, "sizes": result.sizes})
    else:
        cast_to = f", as {element.name}" if dtype else ""
        print_text(["Wrote", f"{output}:", f"{source} {array.shape}", f"to {target} {shape}{cast_to}."])


def _size(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"\s*([A-Za-z])\s*=\s*([0-9]{1,18})\s*", text)
    if not found:
        raise typer.BadParameter(f"{sanitize(text)} is not a letter and a size, such as C=7.", param_hint="--size")
    return found[1], int(found[2])


def _numbers(flag: str, text: str | None) -> float | list[float] | None:
    if text is None:
        return None
    try:
        return [float(part) for part in text.split(",")] if "," in text else float(text)
    except ValueError:
        message = f"{sanitize(text)} is not a number, or numbers with commas between them."
        raise typer.BadParameter(message, param_hint=flag) from None
