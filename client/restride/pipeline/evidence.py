"""Tells the planner how a source is laid out already, so that nothing is permuted twice.

A file says so in its manifest or its format mark. An array cannot, so the arrays that Restride hands out are
remembered, by identity, for as long as they live.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

from restride.arrays.trees import known_layers
from restride.formats.source import Source
from restride.manifest import marks
from restride.tensors.tensor import Tensor
from restride.v1.evidence_pb2 import RoleEvidence, TensorOrigin
from restride.v1.pack_pb2 import Manifest


class _Remembered(NamedTuple):
    tensor: weakref.ref[Any]
    """Its callback forgets the tensor, before another object can have its id."""
    names: list[str]
    """Tied tensors are one object with several names."""
    origins: Callable[[], Mapping[str, TensorOrigin]]


_REMEMBERED: dict[int, _Remembered] = {}


def evidence_of(source: Source) -> RoleEvidence:
    """What is known of a source's roles and layouts, besides its names, shapes, config and graph."""
    evidence = tensor_evidence(source.given.items(), source.module)
    if source.manifest is not None:
        evidence.MergeFrom(RoleEvidence(origins=_origins(source.manifest)))
    else:
        evidence.stored_for = marks.stored_for(source.metadata)
    return evidence


def tensor_evidence(tensors: Iterable[tuple[str, Any]], module: Any) -> RoleEvidence:
    """What is remembered of tensors in memory, and what the classes of a module's layers say."""
    origins = {name: origin for name, tensor in (tensors if _REMEMBERED else ()) if (origin := _origin(name, tensor))}
    return RoleEvidence(origins=origins, layers=None if module is None else known_layers(module))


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
        preset, is_labelled = manifest.preset or source_preset, bool(source_preset or entry.source.layout)
        if preset and entry.role and not entry.steps:
            origin = TensorOrigin(preset=preset, role=entry.role, reason=entry.reason, groups=entry.groups)
        elif manifest.preset or entry.HasField("transform") or (entry.layout and is_labelled):
            origin = TensorOrigin(preset=manifest.preset, by_rule=True, layout=entry.layout)
        elif entry.layout or source_preset:
            # A rule named its axes, and left them in their order.
            origin = TensorOrigin(preset=source_preset, layout=entry.layout)
        else:
            continue
        origins[entry.name] = origin
    return origins
