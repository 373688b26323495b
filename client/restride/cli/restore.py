"""`restride restore`."""

from typing import Annotated

import typer

from restride.cli.options import Json, MaxFileSize, OutputFormat, Server, open_client, parse_size
from restride.cli.output import counted, print_json, print_text, progress_bar
from restride.errors import printable


def command(
    prepared: Annotated[str, typer.Argument(help="A file or folder that `restride prepare` wrote.")],
    output: Annotated[str, typer.Argument(help="A name that ends in .safetensors or .pt, or else a folder.")],
    format: OutputFormat = None,
    max_file_size: MaxFileSize = None,
    server: Server = None,
    json: Json = False,
) -> None:
    """Write the original tensors of a prepared file. A single safetensors source comes back byte for byte."""
    from restride.pipeline.outputs import output_of

    most_bytes = None if max_file_size is None else parse_size(max_file_size)
    format_name = output_of(output, format and format.value).format_name
    with open_client(server) as client, progress_bar("Restoring") as report:
        manifest = client.restore(prepared, output, format=format_name, max_file_size=most_bytes, progress=report)
    verbatim = format_name == "safetensors" and manifest.file.HasField("source_header")
    if json:
        print_json({"output": output, "tensors": len(manifest.sources), "byte_for_byte": verbatim})
    else:
        result = "the source, byte for byte" if verbatim else "the source's names, shapes, dtypes and values"
        print_text(f"Wrote {printable(output)}: {counted(len(manifest.sources), 'tensor')}, {result}.")
