"""Opens a model of any format as a `Source`.

The readers of checkpoints and graphs are imported when they are needed, which keeps the others quick to start.
"""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from restride import limits
from restride.errors import InputError, error_context, sanitize, warn
from restride.formats import bundle, safetensors
from restride.formats.companions import CONFIG
from restride.formats.detect import Format, detect
from restride.formats.npz import read_npy, read_npz
from restride.formats.prepared import has_manifest, open_prepared_shards
from restride.formats.shards import read_index, read_shards
from restride.formats.source import RunInitNet, Source, StoredTensor
from restride.io.memory_map import map_read_only, open_weights, read_chunks, reading
from restride.manifest.maps import storage_of
from restride.manifest.marks import SHARD_KEY
from restride.reasons import Reason

_OTHER_FORMATS = "Restride also reads safetensors, .npz, .npy and PyTorch checkpoints."
_DEEPSPEED_KEYS = frozenset(("ds_version", "ds_config", "param_shapes"))
_CONSOLIDATE = (
    "Consolidate the checkpoint with the script that DeepSpeed saved in its folder, and use the result: "
    "python zero_to_fp32.py CHECKPOINT_FOLDER OUTPUT_FOLDER"
)


def open_model(
    path: Path,
    run_init_net: RunInitNet,
    as_original: Callable[[bundle.Prepared], Source] | None = None,
    key: str | None = None,
) -> Source:
    """The model at a path that `locate` gave, with the config.json beside it.

    A prepared model opens as the tensors that it stores, or if it lost nothing, as what `as_original` makes of it.
    `key` chooses an entry of a PyTorch checkpoint.
    """

    def resolved(source: Source) -> Source:
        prepared = source.prepared
        return as_original(prepared) if as_original and prepared and not prepared.manifest.losses else source

    format = detect(path)
    if key is not None and format is not Format.PYTORCH:
        raise InputError(
            Reason.INVALID_ARGUMENT,
            f"{sanitize(path)}: a key chooses an entry of one PyTorch checkpoint, which this is not. To leave tensors "
            "out of any model, use a rule with `drop`.",
        )
    if format is not Format.INDEX:
        source = _open_file(path, run_init_net, key)
    elif has_manifest(index := read_index(path)):
        source = stored_source(open_prepared_shards(index))
    else:
        source = read_shards(index, lambda shard: resolved(_open_file(shard, run_init_net)))
    with error_context(path):
        if source.prepared is None and source.graph is None:
            _check_not_placeholders(source, is_checkpoint=format is Format.PYTORCH)
        _check_names(source := resolved(source))
    # A manifest has its original's config. The tensors that a folder stores go with the folder's own.
    is_folder = source.prepared is not None and CONFIG in source.prepared.manifest.file.folder_files
    has_config = (source.config_json and not is_folder) or source.graph is not None
    if has_config or not os.path.lexists(config := path.parent / CONFIG):
        return source
    return replace(source, config_json=read_config(config))


def read_config(path: Path) -> str:
    """The text of a config.json."""
    with reading(path):
        limits.HEADER_BYTES.check(path.stat().st_size)
    content = b"".join(read_chunks(path))
    text = content.decode(json.detect_encoding(content), errors="replace")
    if not text:
        warn(f"{sanitize(path)}: the file is empty, so the model has no config.")
    elif "\ufffd" in text:
        warn(f"{sanitize(path)}: some characters are not valid UTF-8, and are read as U+FFFD. Save the file as UTF-8.")
    return text


def irreplaceable_files(path: Path) -> Iterator[Path]:
    """The model's files that `restore` cannot give back byte for byte: all but a lone safetensors file."""
    yield path.parent / CONFIG
    match detect(path):
        case Format.SAFETENSORS:
            pass
        case Format.INDEX:
            yield from (path, *(path.parent / name for name in read_index(path).files))
        case Format.NPY | Format.NPZ | Format.PYTORCH:
            yield path
        case _:
            from restride.formats.graphs import files_of

            yield from files_of(path)


def stored_source(prepared: bundle.Prepared) -> Source:
    """The tensors as a prepared file holds them. Reading one checks its digest."""
    tensors = []
    owners: dict[object, str] = {}
    for index, (entry, output) in enumerate(zip(prepared.manifest.tensors, prepared.tensor_map.outputs, strict=True)):
        name, (dtype, shape, _, packed_bits) = output.name, output.spec
        owner = owners.setdefault(storage_of(entry), name)
        quantization = entry.quantization if entry.HasField("quantization") else None
        read = partial(prepared.read, index)
        tensors.append(
            StoredTensor(name, dtype, shape, read, packed_bits, quantization, None if owner == name else owner)
        )
    file, shard = prepared.manifest.file, prepared.manifest.shard
    metadata = dict(file.metadata) | ({SHARD_KEY: f"{shard.rank}/{shard.world}"} if shard.world else {})
    return Source(tensors, config_json=file.config_json, metadata=metadata, prepared=prepared)


def _open_file(path: Path, run_init_net: RunInitNet, key: str | None = None) -> Source:
    match detect(path):
        case Format.SAFETENSORS:
            return _open_safetensors(path)
        case Format.NPY:
            return read_npy(path)
        case Format.NPZ:
            return read_npz(path)
        case Format.PYTORCH:
            from restride.formats.pytorch.reader import read_checkpoint

            return read_checkpoint(path, key)
        case format:
            from restride.formats.caffe2.reader import read_caffe2
            from restride.formats.onnx.reader import read_onnx

            try:
                return read_onnx(path) if format is Format.ONNX else read_caffe2(path, run_init_net)
            except InputError as error:
                if error.reason != Reason.NOT_A_MODEL:
                    raise
                raise InputError(error.reason, f"{error.message} {_OTHER_FORMATS}") from None


def _open_safetensors(path: Path) -> Source:
    with open_weights(path) as file:
        header = safetensors.read_header(file)
        mapped = map_read_only(file)
        if bundle.MANIFEST_KEY not in header.metadata:
            return safetensors.as_source(header, mapped)
        return stored_source(bundle.as_prepared(path, header, mapped))


def _check_not_placeholders(source: Source, *, is_checkpoint: bool) -> None:
    """ZeRO-3 keeps the weights with the optimizer's state. The model itself holds tensors of shape (0,)."""
    empty = [tensor.name for tensor in source.tensors if tensor.shape == (0,)]
    weights = [name for name in empty if name.endswith("weight")]
    matrices = sum(len(tensor.shape) > 1 for tensor in source.tensors)
    is_deepspeed = not _DEEPSPEED_KEYS.isdisjoint(name.partition(".")[0] for name in source.left_out)
    if len(weights) > (0 if is_deepspeed else matrices) or (is_checkpoint and len(empty) == len(source.tensors)):
        raise InputError(
            Reason.PARTIAL_CHECKPOINT,
            f"its weights, such as {sanitize((weights or empty)[0])}, have the shape (0,) and hold no data, as in one "
            f"rank's file of DeepSpeed ZeRO-3. {_CONSOLIDATE}",
        )
    if is_deepspeed and all(tensor.name.startswith("optimizer_state_dict.") for tensor in source.tensors):
        raise InputError(
            Reason.PARTIAL_CHECKPOINT,
            f"it holds only one rank's share of a DeepSpeed ZeRO optimizer, and no model. {_CONSOLIDATE}",
        )
    if weights:
        warn(
            f"{sanitize(weights[0])} has the shape (0,) and holds no data. DeepSpeed ZeRO-3 saves such placeholders if "
            "the model was not consolidated."
        )


def _check_names(source: Source) -> None:
    names = [tensor.name for tensor in source.tensors]
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise InputError(Reason.DUPLICATE_NAME, f"{count} tensors are named {sanitize(name)}.")
    for name in (*names, *source.left_out):
        if not name.isascii() and name.encode(errors="replace").decode() != name:
            raise InputError(Reason.INVALID_FILE, f"the name {sanitize(name)} is not valid Unicode.")
