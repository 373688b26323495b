"""The commands that write and read prepared files: `prepare`, `restore`, `inspect` and `verify`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

import restride
from restride.cli import options
from restride.cli.options import All, DryRun, Json, Key, MaxFileSize, OutputFormat, Server, open_client, parse_size
from restride.cli.output import counted, listed, print_json, print_text, progress_bar
from restride.errors import Error, printable
from restride.reasons import Reason


@contextmanager
def _naming_output(output: str, reverse: bool) -> Iterator[None]:
    """A shard that seems to be missing may have been taken for the output."""
    try:
        yield
    except Error as error:
        if not (reverse and os.path.exists(output) and error.reason in (Reason.MISSING_SHARD, Reason.TARGET_MISMATCH)):
            raise
        note = f"The last path, {printable(output)}, was taken as the output. After shards, even --dry-run needs one."
        raise type(error)(error.reason, f"{error.message} {note}", error.status) from None


@options.with_conversion
def prepare(
    source: Annotated[str, typer.Argument(help="A file, a folder, s3://bucket/key, or hf:owner/name.")],
    output: options.Output = "",
    more: Annotated[
        list[str] | None,
        typer.Argument(help="With --reverse: list the shards in rank order, and the output last.", show_default=False),
    ] = None,
    *,
    keywords: dict[str, Any],
    adapter: options.Adapter = None,
    reverse: Annotated[
        bool, typer.Option("--reverse", help="Run the recipe backwards. --like is the original model.")
    ] = False,
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="A device to record in the manifest, such as cuda:0.")
    ] = None,
    key: Key = None,
    dry_run: DryRun = False,
    show_all: All = False,
    server: Server = None,
    json: Json = False,
) -> None:
    """Convert a model's names, layouts, dtypes and shards.

    The result is a file or a model folder, as the output's name says.

    \b
    Examples:
      restride prepare hf:openai-community/gpt2 gpt2-bf16 --dtype bf16
      restride prepare base tuned --adapter lora --quantize fp8-row
      restride prepare model --recipe llama-fused --shard 0/2 --dry-run
    """
    from restride.cli import plan

    if more and not reverse:
        raise typer.BadParameter("only --reverse takes several sources.", param_hint="SOURCE")
    paths = [source, output, *(more or [])]
    sources, output = paths[:-1], paths[-1]
    if not output and not dry_run:
        raise typer.BadParameter("name the output, or pass --dry-run.", param_hint="OUTPUT")
    with open_client(server) as client, progress_bar("Preparing") as report, _naming_output(output, reverse):
        manifest = client.prepare(
            sources if more else source,
            output,
            adapter=adapter,
            reverse=reverse,
            device=device,
            key=key,
            dry_run=dry_run,
            progress=report,
            **keywords,
        )
    request = plan.Request(keywords["like"], has_unasked_casts=reverse and not keywords["dtype"])
    if json:
        plan.print_as_json(manifest)
    elif dry_run:
        plan.print_plan(manifest, request, show_all=show_all)
    else:
        plan.print_written(manifest, ["Wrote", f"{output}:"], request)


def restore(
    prepared: Annotated[str, typer.Argument(help="A file or folder that `restride prepare` wrote.")],
    output: Annotated[str, typer.Argument(help="A name that ends in .safetensors or .pt, or else a folder.")],
    format: OutputFormat = None,
    max_file_size: MaxFileSize = None,
    server: Server = None,
    json: Json = False,
) -> None:
    """Write the original tensors of a prepared file.

    A single safetensors source comes back byte for byte.

    \b
    Example:
      restride restore flax.safetensors original.safetensors
    """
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
        print_text(["Wrote", f"{output}:", *listed([counted(len(manifest.sources), "tensor"), result], ".")])


def inspect(
    file: Annotated[str, typer.Argument(help="A prepared file, or anything that `restride prepare` reads.")],
    key: Key = None,
    show_all: All = False,
    server: Server = None,
    json: Json = False,
) -> None:
    """List a model's tensors, or what was done to them and why.

    For a prepared file or folder, it shows the plan that made it, and says what `restride restore` cannot undo.

    \b
    Examples:
      restride inspect hf:openai-community/gpt2
      restride inspect flax.safetensors --all
    """
    from restride.cli import plan
    from restride.formats.locate import locate
    from restride.formats.opening import manifest_of
    from restride.formats.table import DISTRIBUTED, DTENSORS, detect

    with progress_bar("Reading"):
        path = locate(file)
        manifest = manifest_of(path) if key is None else None
        if manifest is None:
            with open_client(server) as client:
                source = file if detect(path) in (DISTRIBUTED, DTENSORS) else path
                manifest = client.convert(source, key=key, dry_run=True)
            manifest.file.format = ""
    if json:
        plan.print_as_json(manifest)
    elif manifest.file.format:
        plan.print_plan(manifest, plan.Request(), show_all=show_all)
    else:
        plan.print_tensors(manifest, show_all=show_all)


def verify(
    prepared: Annotated[str, typer.Argument(help="A file or folder that `restride prepare` wrote.")],
    # A script may pass --server to every command.
    server: Annotated[str | None, typer.Option(hidden=True)] = None,
    json: Json = False,
) -> None:
    """Check a prepared file for damage.

    This covers its header, padding and tensors, and needs no server.

    \b
    Example:
      restride verify flax.safetensors
    """
    from restride.cli.plan import print_summary

    with progress_bar("Verifying") as report:
        manifest = restride.verify(prepared, progress=report)
    if json:
        print_json({"file": prepared, "intact": True, "tensors": len(manifest.tensors)})
    else:
        print_summary(manifest, prepared, "is intact:")
