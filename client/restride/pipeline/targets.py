"""`like` and `into`: the names and shapes that a result must have, and the report of how it differs."""

import difflib
import re
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from restride import arguments
from restride.arrays.gate import tie_key
from restride.arrays.trees import flattened, is_tree, wrapped_names
from restride.errors import InputError, error_context, sanitize
from restride.formats.source import Source, StoredTensor
from restride.manifest.entries import FORMAT_VERSION, stored_ties, unencoded
from restride.manifest.placement import place
from restride.manifest.read import read_manifest
from restride.manifest.write import entry_fields
from restride.mapping.interfaces import Conversion
from restride.mapping.tensor_map import Input, Output, check_names, whole
from restride.pipeline.memory import memory_source
from restride.pipeline.open import open_source
from restride.reasons import Reason
from restride.recipes.matching import matching_any
from restride.remote.transport.interface import Session
from restride.tensors import dtypes
from restride.tensors.dtypes import DType
from restride.tensors.tensor import Tensor
from restride.v1.pack_pb2 import Manifest, ManifestEntry
from restride.values.ggml import value_shape
from restride.values.table import is_gguf_type

COPIED = "copied from like"
Value = TypeVar("Value")
_LISTED = 20
_NAMES_TO_COMPARE = 10_000


class TargetTensor(NamedTuple):
    shape: tuple[int, ...]
    tie_key: Hashable
    dtype: DType | None = None
    """Compared only if both sides have one."""


Target = Mapping[str, TargetTensor]


class Like:
    """The model whose names and shapes a result must have. Only the tensors that a recipe copies need data."""

    def __init__(self, session: Session, like: Any) -> None:
        self._source = None if is_tree(like) else open_source(session, like)
        self._given = {} if self._source else flattened("like", like)
        self.path = self._source.path if self._source else None
        self.target: dict[str, TargetTensor] = {}
        for tensor in self._source.tensors if self._source else ():
            self.target[tensor.name] = TargetTensor(_shape(tensor.format, tensor.shape), tensor.tied_to or tensor.name)
        for name, value in self._given.items():
            with error_context(name):
                shape = getattr(value.array if isinstance(value, Tensor) else value, "shape", None)
                if shape is None:
                    raise arguments.wrong_type("this entry of like", value, "a tensor, or anything else with a shape")
                self.target[name] = TargetTensor(arguments.shape(shape), tie_key(value))
        self.target = with_wrapped_names(self.target, like)

    def check(self, manifest: Manifest, subject: str) -> set[str]:
        """Compares a result before it is encoded. Gives the names that `from_like` takes from here."""
        found = {own.name: TargetTensor(_shape(own.format, _whole(own)), own.name) for own in unencoded(manifest)}
        _check_not_encoded(manifest, [name for name in self.target if name not in found])
        return _check_rest(manifest, found, self.target, subject, "`like`")

    def tensors(self, names: Container[str]) -> list[StoredTensor]:
        source = self._source or memory_source({name: value for name, value in self._given.items() if name in names})
        for name, error in source.without_data.items():
            if name in names:
                raise error
        return [tensor._replace(tied_to=None) for tensor in source.tensors if tensor.name in names]


def with_wrapped_names(target: dict[str, Value], tree: Any) -> dict[str, Value]:
    """A module in a wrapper also takes the names of its own state dict, as if they were tied to the plain ones."""
    return {key: target[name] for key, name in wrapped_names(tree).items() if name in target} | target


def target_of(source: Source) -> Target:
    return {own.name: TargetTensor(own.shape, own.tied_to or own.name, own.dtype) for own in source.tensors}


def check_fits(manifest: Manifest, target: Target, subject: str, reference: str) -> None:
    """Refuses a result that has not exactly the names and shapes of the tensors that it is written into.

    Of either side's tied names, one is enough.
    """
    entries = manifest.tensors
    keys: Sequence[Hashable] = [entry.name for entry in entries]
    if any(name not in target for name in keys):
        made_by = read_manifest(manifest).tensor_map
        keys = [
            (made_by.uncast_tie_key(output), entry.arithmetic.SerializeToString()) if output.sources else output.name
            for output, entry in zip(made_by.outputs, entries, strict=True)
        ]
    found = {
        entry.name: TargetTensor(_whole(entry), key, dtypes.of_message(entry))
        for entry, key in zip(entries, keys, strict=True)
    }
    _check_rest(manifest, found, target, subject, reference)


def _check_not_encoded(manifest: Manifest, missing: Sequence[str]) -> None:
    """Refuses a `like` that has scales beside a weight which the result encodes."""
    modules = {encoding.weight.name.rpartition(".")[0] for encoding in manifest.encodings}
    for name in missing:
        module, _, own = name.rpartition(".")
        if module in modules and "scale" in own and not matching_any(manifest.from_like, [name]):
            raise InputError(
                Reason.TARGET_MISMATCH,
                f"`like` is quantized, as its {sanitize(name)} shows, but it is compared with the result before that "
                "is encoded. Give a plain model as `like`, which dequantize makes of this one. Or leave it out, and "
                "compare the result with `restride diff`.",
            )


def _check_rest(manifest: Manifest, found: Target, target: Target, subject: str, reference: str) -> set[str]:
    """As `check_same`, without the names that the recipe's `from_like` leaves to the target. It gives those."""
    lacking = set[str]()
    if manifest.from_like:
        # A name that is tied to one of the result's needs no values of its own.
        covered = {target[name].tie_key for name in found if name in target}
        lacking = matching_any(manifest.from_like, [name for name in target if target[name].tie_key not in covered])
    check_same(found, {name: target[name] for name in target if name not in lacking}, subject, reference)
    return lacking


def _whole(entry: ManifestEntry) -> tuple[int, ...]:
    return tuple(entry.whole_shape[:] or entry.shape[:])


def _shape(format: str, shape: Sequence[int]) -> tuple[int, ...]:
    """GGUF's blocks count as the values that they hold."""
    return value_shape(format, tuple(shape)) if is_gguf_type(format) else tuple(shape)


def with_copies(
    manifest: Manifest, conversion: Conversion, copied: Sequence[StoredTensor], max_bucket_bytes: int
) -> Conversion:
    """Adds tensors of `like` to a conversion and to its manifest."""
    tensor_map, count = conversion.tensor_map, len(conversion.tensor_map.inputs)
    inputs = [Input(tensor.name, tensor.spec) for tensor in copied]
    outputs = [Output(name, spec, whole(index, spec)) for index, (name, spec, *_) in enumerate(inputs, count)]
    ties = [*stored_ties(manifest), *range(len(tensor_map.outputs), len(tensor_map.outputs) + len(outputs))]
    tensor_map = tensor_map._replace(inputs=[*tensor_map.inputs, *inputs], outputs=[*tensor_map.outputs, *outputs])
    check_names([output.name for output in tensor_map.outputs])
    for output, tensor in zip(outputs, copied, strict=True):
        manifest.tensors.add(
            **entry_fields(output), format=tensor.format, quantization=tensor.quantization, reason=COPIED
        )
    manifest.format_version = FORMAT_VERSION
    manifest.ClearField("buckets")
    for entry, where in zip(manifest.tensors, place(manifest, tensor_map.outputs, ties, max_bucket_bytes), strict=True):
        entry.bucket, entry.offset_bytes = where
    return conversion._replace(
        tensor_map=tensor_map,
        open=lambda index: copied[index - count].open() if index >= count else conversion.open(index),
    )


def check_same(found: Target, expected: Target, subject: str, reference: str) -> None:
    """Never pairs tensors by itself: it only offers the nearest names."""
    shared = [name for name in expected if name in found]
    covered, used = {expected[name].tie_key for name in shared}, {found[name].tie_key for name in shared}
    missing = [name for name, tensor in expected.items() if tensor.tie_key not in covered]
    left_over = [name for name, tensor in found.items() if tensor.tie_key not in used]
    misshapen = [name for name in shared if found[name].shape != expected[name].shape]
    mistyped = [name for name in shared if len({found[name].dtype, expected[name].dtype} - {None}) > 1]
    if not (missing or left_over or misshapen or mistyped):
        return

    def unpaired(own: Target, others: Sequence[str], name: str) -> str:
        return f"{sanitize(name)} {own[name].shape}{_nearest(name, others)}"

    def differing(field: str, name: str) -> str:
        own, other = (getattr(side[name], field) for side in (found, expected))
        return f"{sanitize(name)} is {getattr(own, 'name', own)}, but {reference} has {getattr(other, 'name', other)}"

    lines = [f"{subject} does not fit {reference}."]
    for title, names, describe in (
        ("missing", missing, partial(unpaired, expected, left_over)),
        ("left over", left_over, partial(unpaired, found, missing)),
        ("misshapen", misshapen, partial(differing, "shape")),
        ("of another dtype", mistyped, partial(differing, "dtype")),
    ):
        if names:
            lines += [f"{len(names):,} {title}:", *(f"  {line}" for line in _listed(names, describe))]
    if missing or left_over:
        lines.append("In a recipe, `[names]` and `rename` change a name, and `drop` leaves a tensor out.")
    if misshapen:
        lines.append("In a recipe, keys such as `from`, `to` and `shard` change a shape.")
    raise InputError(Reason.TARGET_MISMATCH, "\n".join(lines))


def _listed(names: Sequence[str], describe: Callable[[str], str]) -> Iterator[str]:
    """In a long list, one name stands for all that differ from it only in their numbers."""
    by_pattern: dict[str, list[str]] = {}
    for name in names:
        by_pattern.setdefault(re.sub(r"\d+", "0", name) if len(names) > _LISTED else name, []).append(name)
    groups = list(by_pattern.values())
    for first, *alike in groups[:_LISTED]:
        yield f"{describe(first)} (and {len(alike):,} like it)" if alike else describe(first)
    if rest := sum(map(len, groups[_LISTED:])):
        yield f"and {rest:,} more"


def _nearest(name: str, others: Sequence[str]) -> str:
    """Among the names that share most parts with this one, since comparing characters is slow."""
    parts = set(name.split("."))
    likely = sorted(others[:_NAMES_TO_COMPARE], key=lambda other: -len(parts.intersection(other.split("."))))
    nearest = difflib.get_close_matches(sanitize(name), map(sanitize, likely[:_LISTED]), n=1, cutoff=0.4)
    return f", nearest {nearest[0]}" if nearest else ""
