"""Opens a model of any format as a `Source`, with its config."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from restride.errors import InputError, error_context, prefixed, sanitize
from restride.formats.choosing import one_rank
from restride.formats.folder.index import read_index
from restride.formats.safetensors.header import open_file
from restride.formats.safetensors.prepared import has_manifest, of_file, of_index
from restride.formats.source import Opening, Source, StoredTensor
from restride.formats.table import CAFFE2, FOLDER, GGUF, NUMPY, ONNX, PYTORCH, SAFETENSORS, Format, detect
from restride.io.s3 import is_s3, not_on_s3
from restride.reasons import Reason
from restride.v1.graph_pb2 import Graph
from restride.v1.pack_pb2 import Manifest

_OTHER_FORMATS = "Restride also reads safetensors, GGUF, .npz, .npy and PyTorch checkpoints."
_DEEPSPEED_KEYS = frozenset(("ds_version", "ds_config", "param_shapes"))
_CONSOLIDATE = (
    "Consolidate the checkpoint with the script that DeepSpeed saved in its folder, and use the result: "
    "python zero_to_fp32.py CHECKPOINT_FOLDER OUTPUT_FOLDER"
)


def open_model(
    path: Path, run_init_net: Callable[[Graph], Mapping[str, StoredTensor]], key: str | None = None
) -> Source:
    """The model at a path that `locate` gave. `key` chooses an entry of a checkpoint."""

    def read(path: Path, format: Format, key: str | None) -> Source:
        if is_s3(path) and format in (CAFFE2, GGUF, NUMPY, ONNX):
            raise prefixed(path, not_on_s3())
        try:
            return format.module.read(path, Opening(run_init_net, read_shard, key))
        except InputError as error:
            if error.reason != Reason.NOT_A_MODEL:
                raise
            raise InputError(error.reason, f"{error.message} {_OTHER_FORMATS}") from None

    def read_shard(shard: Path) -> Source:
        if (format := detect(shard)) is FOLDER:
            raise InputError(Reason.INVALID_FILE, f"{sanitize(shard)}: expected a shard, but this is an index.")
        return read(shard, format, None)

    format = detect(path)
    if key is not None and not format.has_entries:
        raise InputError(
            Reason.INVALID_ARGUMENT,
            f"{sanitize(path)}: a key chooses an entry of one PyTorch checkpoint, which this is not. To leave tensors "
            "out of any model, use a rule with `drop`.",
        )
    source = read(path, format, key)
    if source.manifest is None:
        _check_not_pieces(source, path)
    if source.manifest is None and source.graph is None:
        source = noting_placeholders(source, path, is_checkpoint=format is PYTORCH)
    with error_context(path):
        _check_names(source)
    return replace(source, path=path)


def manifest_of(path: Path) -> Manifest | None:
    """The manifest of a model that Restride wrote, or None for any other."""
    format = detect(path)
    if format is FOLDER and has_manifest((index := read_index(path)).metadata):
        return of_index(index).manifest
    if format is SAFETENSORS and has_manifest((file := open_file(path)).header.metadata):
        return of_file(file).manifest
    return None


def _check_not_pieces(source: Source, path: Path) -> None:
    """torch also writes this key into a whole model, where every tensor starts at 0."""
    starts_inside = False
    with suppress(KeyError, ValueError, TypeError, AttributeError, RecursionError):
        pieces = json.loads(source.metadata["DCP_SHARDING_INFO"])
        starts_inside = any(any(piece["saved_offsets"]) for piece in pieces.values())
    if starts_inside:
        raise one_rank(sanitize(path))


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


def noting_placeholders(source: Source, title: object, *, is_checkpoint: bool) -> Source:
    """A few empty weights among whole ones may be unused, so only a job that keeps them is refused."""
    with error_context(title):
        _check_not_placeholders(source, is_checkpoint=is_checkpoint)
    placeholders = {
        tensor.name: InputError(
            Reason.PARTIAL_CHECKPOINT,
            f"{sanitize(title)}: {sanitize(tensor.name)} has the shape (0,) and holds no data, as on one rank of "
            f"DeepSpeed ZeRO-3. If it is unused, leave it out with a `drop` rule. Otherwise: {_CONSOLIDATE}",
        )
        for tensor in source.tensors
        if tensor.shape == (0,) and tensor.name.rpartition(".")[2] == "weight"
    }
    return replace(source, without_data={**source.without_data, **placeholders})


def _check_names(source: Source) -> None:
    names = [tensor.name for tensor in source.tensors]
    if len(set(names)) < len(names):
        [(name, count)] = Counter(names).most_common(1)
        raise InputError(Reason.DUPLICATE_NAME, f"{count} tensors are named {sanitize(name)}.")
    for name in (*names, *source.left_out):
        if not name.isascii() and name.encode(errors="replace").decode() != name:
            raise InputError(Reason.INVALID_FILE, f"the name {sanitize(name)} is not valid Unicode.")
