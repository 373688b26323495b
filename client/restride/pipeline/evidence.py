"""Tells the planner how a source is laid out already, so that nothing is permuted twice.

A file says so in its manifest or its format mark. An array cannot, so the arrays that Restride hands out are
remembered, by identity, for as long as they live.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

from restride.formats.source import Source
from restride.manifest import marks
from restride.tensors.tensor import Tensor
from restride.v1.evidence_pb2 import TensorOrigin
from restride.v1.pack_pb2 import Manifest, ManifestEntry, PackOptions

NAME_EVIDENCE = "its name says"
"""In the reason for every role that rests on a name alone, and in no other."""


class _Remembered(NamedTuple):
    tensor: weakref.ref[Any]
    """Its callback forgets the tensor, before another object can have its id."""
    names: list[str]
    """Tied tensors are one object with several names."""
    origins: Callable[[], Mapping[str, TensorOrigin]]


_REMEMBERED: dict[int, _Remembered] = {}


def rests_on_name(entry: ManifestEntry) -> bool:
    """Whether the entry's role is a guess from its name, which no shape, graph, module or rule confirms."""
    return bool(entry.role) and NAME_EVIDENCE in entry.reason


def describe_source(source: Source, options: PackOptions) -> None:
    """Adds what a file says of its layouts to options that have their recipe."""
    if not options.recipe.preset:
        return
    if source.prepared is not None:
        for name, origin in _origins(source.prepared.manifest).items():
            options.evidence.origins[name].CopyFrom(origin)
    elif preset := marks.stored_for(source.metadata):
        options.evidence.stored_for = preset


def describe_tensors(tensors: Iterable[tuple[str, Any]], options: PackOptions) -> None:
    """Adds what is remembered of these tensors to options that have their recipe."""
    if not options.recipe.preset or not _REMEMBERED:
        return
    for name, tensor in tensors:
        if origin := _origin(name, tensor):
            options.evidence.origins[name].CopyFrom(origin)


def remembered_marks(tensors: Mapping[str, Any]) -> dict[str, str]:
    """The format mark that a file of these tensors should have, if their weights are known to have left PyTorch's."""
    origins = [_origin(name, tensor) for name, tensor in tensors.items() if _REMEMBERED and _rank(tensor) > 1]
    presets = {origin.preset if origin else "" for origin in origins}
    return marks.marks_of(presets.pop()) if len(presets) == 1 and "" not in presets else {}


def remember(tensors: Mapping[str, Any], described_by: Manifest | Mapping[str, str]) -> None:
    """Notes the layouts of tensors that are about to be handed out, from their manifest or their file's metadata."""
    origins: Callable[[], Mapping[str, TensorOrigin]]
    if isinstance(described_by, Manifest):
        origins = cache(partial(_origins, described_by))
    elif preset := marks.stored_for(described_by):
        names = list(tensors)
        origins = cache(lambda: dict.fromkeys(names, TensorOrigin(preset=preset)))
    else:
        return
    for name, tensor in tensors.items():
        key = id(tensor)
        if key in _REMEMBERED and _REMEMBERED[key].origins is origins:
            _REMEMBERED[key].names.append(name)
        elif type(tensor).__weakrefoffset__:  # A bytearray, which `into` may hold, cannot be referred to weakly.
            _REMEMBERED[key] = _Remembered(weakref.ref(tensor, partial(_REMEMBERED.pop, key)), [name], origins)


def _origin(name: str, tensor: Any) -> TensorOrigin | None:
    known = _REMEMBERED.get(id(tensor))
    if known is None and isinstance(tensor, Tensor) and not tensor.layout:
        return _origin(name, tensor.array)
    return known.origins().get(name if name in known.names else known.names[0]) if known else None


def _rank(tensor: Any) -> int:
    return len(getattr(getattr(tensor, "array", tensor), "shape", ()))


def _origins(manifest: Manifest) -> dict[str, TensorOrigin]:
    """The manifest outranks the file's own mark, which 0.1 copied from the source whatever it changed."""
    source_preset = marks.stored_for(marks.source_metadata(manifest))
    origins = {}
    for entry in manifest.tensors:
        layout = entry.layout or entry.transform.target_layout
        if manifest.preset and entry.role:
            origins[entry.name] = TensorOrigin(preset=manifest.preset, role=entry.role, reason=entry.reason)
        elif manifest.preset or layout:
            origins[entry.name] = TensorOrigin(preset=manifest.preset, by_rule=True, layout=layout)
        elif source_preset:
            origins[entry.name] = TensorOrigin(preset=source_preset)
    return origins
