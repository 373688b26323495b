"""`restride device`."""

import sys
from typing import Annotated

import typer

from restride.cli.options import Json, Server, open_client
from restride.cli.output import print_json

_DIALECTS = "The dialect to read: torch, paddle, megengine, tensorflow, jax, dlpack or onnxruntime."


def command(
    text: Annotated[str, typer.Argument(help="A device, such as cuda:1.")],
    source: Annotated[str, typer.Option("--from", metavar="DIALECT", help=_DIALECTS)] = "torch",
    target: Annotated[str, typer.Option("--to", metavar="DIALECT", help="The dialect to write.")] = "torch",
    index: Annotated[
        int | None, typer.Option(metavar="N", help="The device index, for dlpack and onnxruntime.")
    ] = None,
    server: Server = None,
    json: Json = False,
) -> None:
    """Translate a device name for another framework.

    Anything lost in translation is reported on stderr.

    \b
    Example:
      restride device gpu:1 --from paddle --to tensorflow
    """
    with open_client(server) as client:
        result = client.convert_device(text, source=source, target=target, index=index)
    if json:
        print_json(
            {
                "text": result.text,
                "index": result.index,
                "device": {"type": result.device.type.name, "index": result.device.index},
                "option_hex": result.option.SerializeToString().hex(),
                "lost": result.lost,
            }
        )
        return
    is_beside = result.index is not None and str(result.index) not in result.text
    print(f"{result.text} {result.index}" if is_beside else result.text)
    if result.lost:
        print(f"{target} cannot say: {', '.join(result.lost)}", file=sys.stderr)
