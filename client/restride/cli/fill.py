"""`restride fill`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from restride.cli.options import Json, Server, open_client
from restride.cli.output import Row, counted, format_bytes, print_json, print_table, print_text, progress_bar
from restride.errors import sanitize

if TYPE_CHECKING:
    from restride.api.fill import Evidence
    from restride.tensors.dtypes import Array

_Value = TypeVar("_Value")
_Repeated = list[str] | None


def _flag(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


def command(
    model: Annotated[
        str, typer.Argument(help="An ONNX model, a Caffe2 net or folder, or hf:owner/name with an optional /file.")
    ],
    output: Annotated[str, typer.Argument(help="The .npz file to write.")],
    shape: Annotated[_Repeated, _flag("NAME=1,3,224,224", "A tensor's shape. NAME= is a scalar.")] = None,
    dim: Annotated[_Repeated, _flag("NAME=4", "The size of a symbolic dimension.")] = None,
    dtype: Annotated[_Repeated, _flag("NAME=int64", "A tensor's dtype.")] = None,
    range: Annotated[_Repeated, _flag("NAME=0,9", "A tensor's least and greatest value.")] = None,
    init_net: Annotated[str | None, _flag("FILE", "The Caffe2 net that writes the parameters.")] = None,
    data_net: Annotated[str | None, _flag("FILE", "The Caffe2 net whose fill operators write the inputs.")] = None,
    include_parameters: Annotated[
        bool, typer.Option("--include-parameters", help="Fill every blob that no operator produces.")
    ] = False,
    seed: Annotated[
        int, typer.Option(metavar="N", help="The same seed gives the same bytes.", min=0, max=2**64 - 1)
    ] = 0,
    server: Server = None,
    json: Json = False,
) -> None:
    """Generate inputs that a model can run on.

    The output shows how their values were chosen.

    \b
    Example:
      restride fill model.onnx inputs.npz --dim batch=4 --seed 1
    """
    import numpy as np

    from restride.formats.locate import locate
    from restride.formats.numpy_files import write_npz
    from restride.formats.table import detect
    from restride.io.atomic import check_not_a_source, output_path

    overrides: dict[str, Any] = {
        "shapes": _by_name("--shape", shape, _sizes, "NAME=1,3,224,224"),
        "dims": _by_name("--dim", dim, int, "NAME=4"),
        "dtypes": _by_name("--dtype", dtype, str.strip, "NAME=int64"),
        "ranges": _by_name("--range", range, _bounds, "NAME=LOW,HIGH"),
    }
    target = output_path(output)
    with open_client(server) as client, progress_bar("Filling"):
        predict, init, data = paths = [
            None if name is None else locate(name, prefer_graph=True) for name in (model, init_net, data_net)
        ]
        filled = client.fill_inputs(
            predict, data_net=data, include_parameters=include_parameters, init_net=init, seed=seed, **overrides
        )
        arrays = {name: np.asarray(getattr(tensor, "array", tensor)) for name, tensor in filled.tensors.items()}
        check_not_a_source(target, (file for path in paths if path for file in detect(path).files(path)))
        write_npz(target, arrays)
    if json:
        tensors = [_described(array, filled.evidence[name]) for name, array in arrays.items()]
        print_json({"output": output, "nbytes": filled.nbytes, "seed": seed, "tensors": tensors})
        return
    print_table(["name", "dtype", "shape", "range"], [_row(own, filled.evidence[name]) for name, own in arrays.items()])
    print_text(["Wrote", f"{output}:", f"{counted(len(arrays), 'tensor')},", f"{format_bytes(filled.nbytes)}."])
    if unproven := [name for name, evidence in filled.evidence.items() if not evidence.proven]:
        print_text(["Set an unproven range with, for example,", f"--range {unproven[0]}=LOW,HIGH."])


def _by_name(flag: str, texts: _Repeated, parse: Callable[[str], _Value], form: str) -> dict[str, _Value]:
    parsed: dict[str, _Value] = {}
    for text in texts or ():
        name, _, rest = text.rpartition("=")
        try:
            value = parse(rest)
        except ValueError:
            name = ""
        if not (name := name.strip()):
            raise typer.BadParameter(f"found {sanitize(text)}, but expected {form}.", param_hint=flag)
        if parsed.setdefault(name, value) is not value and parsed[name] != value:
            raise typer.BadParameter(f"{sanitize(name)} is given twice, with different values.", param_hint=flag)
    return parsed


def _parts(text: str) -> list[str]:
    inside = text.strip().strip("()[]").strip().removesuffix(",")
    return inside.split(",") if inside else []


def _sizes(text: str) -> list[int]:
    return [int(size) for size in _parts(text.lower().replace("x", ","))]


def _bounds(text: str) -> tuple[float, float]:
    low, high = (int(part) if part.strip().lstrip("+-").isdecimal() else float(part) for part in _parts(text))
    return low, high


def _described(array: "Array", evidence: "Evidence") -> dict[str, Any]:
    return {
        "name": evidence.name,
        "dtype": array.dtype.name,
        "shape": list(array.shape),
        "range": evidence.range,
        "proven": evidence.proven,
        "reason": evidence.reason,
        "shape_reason": evidence.shape_reason,
    }


def _row(array: "Array", evidence: "Evidence") -> Row:
    ends = [str(end) if isinstance(end, int) else f"{end:.4g}" for end in dict.fromkeys(evidence.range or ())]
    return Row([[evidence.name], array.dtype.name, str(array.shape), [" to ".join(ends)]], [str(evidence)])
