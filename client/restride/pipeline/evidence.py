"""Tells the planner how a source is laid out already, so that nothing is permuted twice.

A file says so in its manifest or its format mark. An array cannot, so the arrays that Restride hands out are
remembered, by identity, for as long as they live.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

from restride.arrays.trees import known_layers
from restride.formats.source import Source, labels_of
from restride.manifest import marks
from restride.tensors.tensor import Tensor
from restride.v1.evidence_pb2 import RoleEvidence, TensorOrigin
from restride.v1.pack_pb2 import Manifest, ManifestEntry


class _HandedOut:
    """What describes the tensors of one call. Few callers pass them back, so it is read only when one does."""

    def __init__(self, read: Callable[[], Manifest] | None, preset: str = "") -> None:
        self._read, self._preset = read, preset

    @cached_property
    def manifest(self) -> Manifest | None:
        return self._read() if self._read else None

    @cached_property
    def entries(self) -> dict[str, ManifestEntry]:
        return {entry.name: entry for entry in self.manifest.tensors} if self.manifest else {}

    @cached_property
    def _origins(self) -> dict[str, TensorOrigin]:
        return _origins(self.manifest) if self.manifest else {}

    def origin(self, name: str) -> TensorOrigin | None:
        return TensorOrigin(preset=self._preset) if self._preset else self._origins.get(name)


class _Remembered(weakref.ref[Any]):
    """Its callback forgets the tensor, before another object can have its id."""

    __slots__ = ("call", "key", "names")
    call: _HandedOut
    key: int
    names: list[str]
    """Tied tensors are one object with several names."""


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


def remembered_labels(tensors: Iterable[tuple[str, Any]]) -> dict[str, dict[str, Any]]:
    """The layout and the format that a file of these tensors would state, by name, unless they have a label."""
    labels = {}
    for name, tensor in tensors if _REMEMBERED else ():
        array = tensor.array if isinstance(tensor, Tensor) and not tensor.layout else tensor
        entry = known.call.entries.get(known.names[0]) if (known := _REMEMBERED.get(id(array))) else None
        # A tensor can be given another shape in place.
        if entry and (entry.layout or entry.format) and tuple(getattr(array, "shape", ())) == tuple(entry.shape):
            labels[name] = labels_of(entry)
    return labels


def remembered_manifest(tensors: Iterable[Any]) -> Manifest | None:
    """That of the one call which handed out all these tensors, if one did."""
    known = [_REMEMBERED.get(id(tensor.array if isinstance(tensor, Tensor) else tensor)) for tensor in tensors]
    manifests = {id(own): own for own in (None if one is None else one.call.manifest for one in known)}
    return manifests.popitem()[1] if len(manifests) == 1 else None


def remember(tensors: Mapping[str, Any], described_by: Manifest | Mapping[str, str]) -> None:
    """Notes the layouts of tensors that are about to be handed out, from their manifest or their file's metadata."""
    if isinstance(described_by, Manifest):
        # Of names that are tied, either side may have only one.
        names = [entry.name for entry in described_by.tensors]
        remember_lazily({name: tensors[name] for name in names if name in tensors}, lambda: described_by)
    elif preset := marks.stored_for(described_by):
        _remember(tensors, _HandedOut(None, preset))


def remember_lazily(tensors: Mapping[str, Any], read_manifest: Callable[[], Manifest]) -> None:
    """As `remember`, for tensors in the order of a manifest that has not been read."""
    _remember(tensors, _HandedOut(read_manifest))


def _remember(tensors: Mapping[str, Any], call: _HandedOut) -> None:
    def forget(known: _Remembered, remembered: dict[int, _Remembered] = _REMEMBERED) -> None:
        remembered.pop(known.key, None)

    for name, tensor in tensors.items():
        if (known := _REMEMBERED.get(key := id(tensor))) is not None and known.call is call:
            known.names.append(name)
        elif type(tensor).__weakrefoffset__:  # A bytearray, which `into` may hold, cannot be referred to weakly.
            known = _Remembered(tensor, forget)
            known.call, known.key, known.names = call, key, [name]
            _REMEMBERED[key] = known


def _origin(name: str, tensor: Any) -> TensorOrigin | None:
    known = _REMEMBERED.get(id(tensor))
    if known is None and isinstance(tensor, Tensor) and not tensor.layout:
        return _origin(name, tensor.array)
    return known.call.origin(name if name in known.names else known.names[0]) if known else None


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
