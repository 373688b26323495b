"""Brings a manifest that an earlier release wrote up to date, so that no other code meets an old one.

Version 1 has no `sources` and no `parts`. It describes each tensor as one layout change of its own `source`, and
`tied_to` ties those sources. Version 2 as Restride 0.2 wrote it lacks some of the fields that only inform.
"""

import re

from restride.errors import InputError, prefixed
from restride.manifest.entries import MOVES_VERSION, PartWriter, check_format_version, describe_only_source, sources_of
from restride.mapping.tensor_map import Part
from restride.mapping.validate import inconsistent
from restride.recipes.arranging import Arrangement, arrange
from restride.recipes.steps import Steps, changing_layout
from restride.tensors import layout
from restride.tensors.ties import ties_of
from restride.v1.pack_pb2 import Manifest, ManifestEntry
from restride.v1.tensor_pb2 import NamedTensor

_LAYOUTS_IN_STEPS = re.compile(r"([A-Za-z0-9()]+) to ([A-Za-z0-9()]+)(?:, (?:un)?stacked along ([A-Z]))?(?:,|$)")


def upgrade(manifest: Manifest) -> None:
    check_format_version(manifest.format_version)
    if manifest.format_version < MOVES_VERSION:
        _from_version_1(manifest)
    elif manifest.format_version == MOVES_VERSION and not any(entry.HasField("source") for entry in manifest.tensors):
        for entry in manifest.tensors:
            _complete(manifest, entry)


def _from_version_1(manifest: Manifest) -> None:
    for field in ("sources", "regions", "losses", "shard", "overflow"):
        manifest.ClearField(field)
    manifest.format_version, manifest.overflow = MOVES_VERSION, "refuse"
    writer, positions = PartWriter(manifest.regions), dict[str, int]()
    arrangements: dict[tuple[bytes, bytes], Arrangement] = {}
    tie_keys = []
    for index, entry in enumerate(manifest.tensors):
        key = entry.source.SerializeToString(), entry.transform.SerializeToString()
        try:
            if key not in arrangements:
                steps = changing_layout(entry.transform) if entry.HasField("transform") else Steps()
                arrangements[key] = arrange(steps, [[NamedTensor(tensor=entry.source)]])
            [output], [explanation], [padding], _ = arrangements[key]
            if entry.dtype or entry.parts or output.spec.shape != tuple(entry.shape[:]):
                raise inconsistent(f"its source and transform make shape {output.spec.shape}, not its own")
        except InputError as error:
            raise prefixed(entry.name, error) from None
        # An entry that names no earlier one is tied to itself, which `validate` refuses.
        tied_to = positions.get(entry.tied_to, index) if entry.HasField("tied_to") else None
        name = entry.source_name if entry.HasField("source_name") else entry.name
        writer.write(padding, manifest.sources.add(name=name, tensor=entry.source, tied_to=tied_to).padding)
        data, *constants = output.parts
        writer.write([Part(index, data.boxes), *constants], entry.parts)
        entry.dtype, entry.packed_bits, entry.layout = entry.source.dtype, entry.source.packed_bits, explanation.layout
        entry.sizes.update(explanation.sizes)
        positions[entry.name] = index
        tie_keys.append((index if tied_to is None else tied_to, entry.bucket, entry.offset_bytes, output))
    for index, (entry, tied_to) in enumerate(zip(manifest.tensors, ties_of(tie_keys), strict=True)):
        if tied_to == index:
            entry.ClearField("tied_to")
        else:
            entry.tied_to = manifest.tensors[tied_to].name


def _complete(manifest: Manifest, entry: ManifestEntry) -> None:
    sources = sources_of(entry)
    if len(sources) == 1 and 0 <= sources[0] < len(manifest.sources):
        describe_only_source(manifest, entry, sources[0])
    if entry.HasField("transform"):
        sizes = dict(entry.transform.sizes)
    else:
        sizes = dict(entry.source.sizes) if entry.layout == entry.source.layout and not entry.steps else {}
        if found := _LAYOUTS_IN_STEPS.match(entry.steps):
            before, after = (layout.parse(text).without(found[3] or "") for text in (found[1], found[2]))
            if before != after:
                entry.transform.source_layout, entry.transform.target_layout = found[1], found[2]
    if entry.layout and not entry.sizes and not (stored := layout.parse(entry.layout)).is_plain:
        entry.sizes.update({letter: sizes[letter] for letter in stored.letters if letter in sizes})
