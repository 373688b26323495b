"""Converts a model into a file or a folder, and undoes that."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Unpack

from restride.errors import error_context
from restride.formats.folder.companions import check_copies_fit
from restride.formats.folder.listing import CONFIG, on_disk
from restride.formats.locate import Located, find_model
from restride.formats.safetensors.format import write_verbatim
from restride.formats.safetensors.prepared import open_prepared
from restride.formats.source import Companions, Contents, Source, within_memory
from restride.formats.table import FOLDER, PYTORCH, SAFETENSORS, detect
from restride.io.watching import watching_sources
from restride.manifest.entries import check_nothing_computed
from restride.manifest.marks import FINGERPRINT_KEY
from restride.manifest.text import BLANK_DIGEST
from restride.mapping.interfaces import Conversion
from restride.mapping.invert import invert
from restride.mapping.tensor_map import keeps_tensors
from restride.pipeline.adapter import AdapterArgument
from restride.pipeline.apply import ApplyArgument
from restride.pipeline.configs import config_files
from restride.pipeline.describe import original_of, plan_model
from restride.pipeline.memory import watch_tensors
from restride.pipeline.open import ConfigArgument, companions_of
from restride.pipeline.options import Options, checked_options
from restride.pipeline.outputs import OutputPath, output_of
from restride.pipeline.plan import Given, PlannedConversion, plan_conversion
from restride.pipeline.rounding import measure_error
from restride.pipeline.run import Progress, Runner
from restride.pipeline.shards import mark_shard
from restride.remote.transport.interface import Session
from restride.tensors.device import Device
from restride.v1.pack_pb2 import Manifest, PackOptions
from restride.v1.recipe_pb2 import Recipe


def prepare(
    session: Session,
    source: Any,
    output: str | os.PathLike[str],
    *,
    reverse: bool = False,
    config: ConfigArgument = None,
    module: Any = None,
    adapter: AdapterArgument = None,
    apply: ApplyArgument = None,
    device: Device | str | None = None,
    alignment: int | None = None,
    format: str | None = None,
    max_bucket_size: int | None = None,
    max_file_size: int | None = None,
    key: str | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
    **options: Unpack[Options],
) -> Manifest:
    """Converts a model as `convert` does, and writes it as a file or a folder. Memory stays bounded at any size.

    Args:
        source: A file, a folder, `s3://bucket/key`, `hf:owner/name[/file]`, or tensors as `convert` takes them.
        output: A name that ends in .safetensors, .pt or .gguf, or else a folder. It appears whole or not at all.
        reverse: Runs the recipe backwards. `like` is then the original model, and a list as `source` its shards.
        config: A dict or a file, in place of the model's config.json. A model's folder or `hf:owner/name` also gives
            its tokenizer and other small files.
        module: A `torch.nn.Module` on any device, whose layers' classes decide roles.
        adapter: A PEFT LoRA folder or `hf:owner/name`, which is merged into the source before any rule.
        apply: From a pattern to a function, which gets each source tensor that matches as a NumPy array, and returns
            its new values. It runs after the adapter, and before any rule.
        device: The device to record in the manifest. It moves nothing.
        alignment: Makes a safetensors file a bundle, in which each tensor starts on a multiple of this many bytes.
        format: "safetensors", "bundle", "pytorch", "gguf" or "folder". By default the output's name says which.
        max_bucket_size: Makes a bundle too. A bucket ends before it would outgrow this many bytes.
        max_file_size: A folder's weights are written as shards above this many bytes. The default is 5 GB.
        key: The entry of a PyTorch checkpoint that holds the model.
        dry_run: Plans and checks, the output too if it is named, but writes nothing, and needs no engine.
            The manifest then has no digests.
        progress: Called with the bytes that are done and the bytes in all.
        **options: `preset`, `recipe`, `dtype`, `overflow`, `dequantize`, `quantize`, `shard` and `like`. See `Options`.

    Returns:
        The manifest: what was done to each tensor, why, and what was lost.

    Raises:
        restride.Error: The source cannot be read, the recipe does not fit it, the result does not fit `like`, or the
            output cannot be written.

    Example:
        >>> import numpy as np, restride
        >>> weights = {"fc.weight": np.ones((4, 3), np.float32), "fc.bias": np.ones(4, np.float32)}
        >>> _ = restride.prepare(weights, "flax.safetensors", preset="flax")
        >>> restride.load("flax.safetensors")["fc.weight"].shape
        (3, 4)
    """
    destination = output_of(
        output,
        format,
        alignment=alignment,
        max_bucket_size=max_bucket_size,
        max_file_size=max_file_size,
        dry_run=dry_run,
    )
    checked = checked_options(options, device=device, alignment=alignment, max_bucket_size=max_bucket_size)
    with within_memory(source), watching_sources():
        given = Given(source, reverse, config, module, key, adapter, apply)
        planned = plan_conversion(session, given, checked, with_companions=destination.has_companions)
        contents = _contents(destination, planned, checked.message.recipe, reverse=reverse)
        if destination.path is not None:
            if not reverse:
                planned.model.check_has_data(planned.conversion.tensor_map)
            files = _irreplaceable(destination, planned, checked.message.recipe, reverse=reverse)
            destination.check_replaceable(
                chain([checked.recipe_title, checked.like], config_files(config, planned.model.path), files)
            )
            if dry_run:
                destination.check_dry_run()
            else:
                _write(session, destination, planned, contents, checked.message.recipe, progress)
    return planned.manifest


def _contents(destination: OutputPath, planned: PlannedConversion, recipe: Recipe, *, reverse: bool) -> Contents:
    """What the output holds besides the tensors. Refuses a result that would not load."""
    manifest, model = planned.manifest, planned.model
    companions = suspects = model.companions
    if reverse:
        left_out = [*manifest.file.left_out, *(name for shard in planned.sources for name in shard.left_out)]
        manifest.file.left_out[:] = dict.fromkeys(left_out)
        companions = _as_trained(model.companions, planned.sources[0])
        # The original's own files fit the result. The trained model's may be in the recipe's form.
        suspects = Companions({name: path for name, path in suspects.paths.items() if path != companions.paths[name]})
    manifest.file.file_stem, manifest.file.left_behind[:] = model.file_stem, model.companions.left_out
    with error_context(model.title or "the model"):
        check_copies_fit(manifest, recipe, suspects.files(), planned.conversion.tensor_map)
        # In reverse, a folder has the original's config as it is.
        contents = destination.contents(
            manifest, Recipe() if reverse else recipe, companions.files(), planned.like_path
        )
        destination.check_loads(manifest, contents, has_foreign_config=model.has_base or model.is_of_ranks)
    return contents


def _write(
    session: Session,
    destination: OutputPath,
    planned: PlannedConversion,
    contents: Contents,
    recipe: Recipe,
    progress: Progress | None,
) -> None:
    conversion, manifest, model, path = planned.conversion, planned.manifest, planned.model, destination.path
    if model.safetensors_header and model.path and path and path.exists() and path.samefile(model.path):
        # Elsewhere a source's own manifest is left out, since it would grow with each conversion.
        manifest.file.source_header = model.safetensors_header
    in_memory = [source for source in (model, *planned.sources) if source.given]
    for source in in_memory:
        watch_tensors(source)
    mark = partial(mark_shard, manifest, conversion, recipe)
    # A safetensors file gets its header last, so its fingerprint is taken while the disk is busy with the tensors.
    if marks_last := destination.format is SAFETENSORS and manifest.shard.world > 0:
        manifest.file.metadata[FINGERPRINT_KEY] = BLANK_DIGEST
    else:
        mark()
    measure_error(manifest, conversion, session.engine(), session.cancellation)
    runner = Runner(session.engine(), session.cancellation, copies=bool(in_memory))
    destination.write(runner, conversion, manifest, contents, progress, after_tensors=mark if marks_last else None)


def _as_trained(original: Companions, trained: Source) -> Companions:
    """No recipe touches a model's further weights, so in reverse the source's own are the current ones."""
    names = [name for name in original.paths if name.endswith((".safetensors", *PYTORCH.suffixes))]
    if not names or trained.path is None:
        return original
    folder = Located(trained.path, on_disk(trained.title, trained.path.parent), trained.path.name, is_folder=True)
    own = companions_of(trained, folder).paths
    return original._replace(paths={**original.paths, **{name: own[name] for name in names if name in own}})


def _irreplaceable(
    destination: OutputPath, planned: PlannedConversion, recipe: Recipe, *, reverse: bool
) -> Iterator[os.PathLike[str]]:
    """The files that the output may not replace. It may replace a source only if `restore` can give that back."""
    # A file that stays beside its source's config must still fit that config.
    needs_other_config = recipe.HasField("config_json") and not keeps_tensors(planned.conversion.tensor_map)
    outdates_config = bool(planned.model.config_json) and needs_other_config
    is_restorable = not (reverse or destination.format is FOLDER or planned.manifest.losses or outdates_config)
    yield from planned.files
    for source in (planned.model, *planned.sources):
        if source.path is None:
            continue
        yield source.path.parent / CONFIG
        yield from source.companions.paths.values()
        # A bundle's header cannot be recorded, and the manifest in it may be the only way back to its own original.
        loses_manifest = source.made_by and not source.safetensors_header and not keeps_tensors(source.made_by)
        if (format := detect(source.path)) is not SAFETENSORS or loses_manifest or not is_restorable:
            yield from format.files(source.path)


@watching_sources()
def restore(
    session: Session,
    prepared: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    format: str | None = None,
    max_file_size: int | None = None,
    progress: Progress | None = None,
) -> Manifest:
    """Writes the tensors of a prepared file or folder as they were before it was prepared. Every digest is checked.

    The result has the source's names, shapes, dtypes and values. If the source was one plain safetensors file and so is
    the output, it comes back byte for byte.

    Args:
        prepared: A file or folder that `prepare` wrote.
        output: A name that ends in .safetensors, .pt or .gguf, or else a folder.
        format: As in `prepare`.
        max_file_size: As in `prepare`.
        progress: Called with the bytes that are done and the bytes in all.

    Returns:
        The manifest of `prepared`.

    Raises:
        restride.Error: `prepared` is damaged, its conversion lost something (`NOT_REVERSIBLE`), or `output` cannot be
            written. An existing `output` is then left as it was.

    Example:
        >>> import numpy as np, restride
        >>> client = restride.connect()
        >>> np.save("w.npy", np.zeros((2, 3)))
        >>> _ = client.prepare("w.npy", "io.safetensors", recipe={"rule": [{"match": "w", "from": "OI", "to": "IO"}]})
        >>> _ = client.restore("io.safetensors", "original.safetensors")
        >>> restride.load("original.safetensors")["w"].shape
        (2, 3)
    """
    destination = output_of(output, format, max_file_size=max_file_size)
    located = find_model(prepared)
    stored = open_prepared(located.path)
    with error_context(stored.path):
        check_nothing_computed(stored.manifest)
        inverse = invert(stored.tensor_map)
    # What was copied from `like` is no part of the original.
    conversion = Conversion(inverse._replace(outputs=inverse.outputs[: len(stored.manifest.sources)]), stored.open)
    stored.check_padding()
    # A lone file may give way to its original, but a folder's file goes with its config and its other files.
    is_lone = len(stored.files) == 1 and not stored.manifest.file.folder_files and destination.format is SAFETENSORS
    companions = Companions()
    if destination.has_companions:
        companions = companions_of(replace(stored.source(), config_json=stored.manifest.file.config_json), located)
    files = [stored.path, *(file.path for file in stored.files), *companions.paths.values()]
    path = destination.check_replaceable([] if is_lone else files)
    runner, outputs = Runner(session.engine(), session.cancellation), conversion.tensor_map.outputs
    if destination.format_name == "safetensors" and stored.manifest.file.HasField("source_header"):
        runner.report_to(progress, sum(output.spec.size_bytes for output in outputs))
        names = [output.name for output in outputs]
        write_verbatim(path, stored.manifest.file.source_header, names, partial(runner.fill, conversion))
    else:
        with error_context(stored.path):
            manifest = plan_model(original_of(stored.manifest), PackOptions()).manifest
            manifest.file.left_behind[:] = [name for name in companions.left_out if name not in manifest.file.left_out]
            contents = destination.contents(manifest, Recipe(), companions.files())
        destination.write(runner, conversion, manifest, contents, progress)
    return stored.manifest
