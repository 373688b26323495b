"""Format marks: what the `__metadata__` of a safetensors file says about the layouts of its weights.

Loaders act on `format`, so it has to be true. transformers 4 also refuses a value that it doesn't know, which is why a
layout that has no mark of its own is written as `pt`, with a key of ours beside it.
"""

import re
from collections.abc import Mapping, Sequence

from restride.v1.pack_pb2 import Manifest, ManifestEntry

FORMAT_KEY = "format"
LAYOUT_KEY = "restride.layout"
"""The preset that changed the layouts, or `BY_RULES`, where `format` cannot say it."""
BY_RULES = "rules"
SHARD_KEY = "restride.shard"
"""Such as "0/2", in a file that was made from one rank's shard."""

FINGERPRINT_KEY = "restride.shard_of"
"""In the metadata of a shard. It is equal for the shards of one model."""
UNFIT_CONFIG_KEY = "restride.unfit_config"
"""Set if the tensors have a config to take sizes from, but would not load with it."""

_PYTORCH = "pt"
_MARKS = {"mlx": "mlx", "flax": "flax", "keras": "tf"}
_PRESETS = {mark: preset for preset, mark in _MARKS.items()}
_SOURCE_KEYS = {FORMAT_KEY: "restride.source_format", LAYOUT_KEY: "restride.source_layout"}
_WEIGHT_LAYOUT = re.compile(r"(?=.*O)(?=.*I)[OIDHW]+|.*\d.*")
_OWN_LAYOUTS = {
    "mlx": re.compile(r"OD?H?W?I"),
    "flax": re.compile(r"D?H?W?IO"),
    "tf": re.compile(r"D?H?W?IO|D?H?WOI"),
}


def stored_for(metadata: Mapping[str, str]) -> str:
    """The preset whose layouts a file with this metadata has, or `BY_RULES`. Empty for PyTorch's layouts."""
    return metadata.get(LAYOUT_KEY) or _PRESETS.get(metadata.get(FORMAT_KEY, "").strip().lower(), "")


def marks_of(preset: str) -> dict[str, str]:
    """The metadata of a file that is laid out for this preset, or `BY_RULES`."""
    return {FORMAT_KEY: _MARKS[preset]} if preset in _MARKS else {FORMAT_KEY: _PYTORCH, LAYOUT_KEY: preset}


def mark_file(manifest: Manifest, entries: Sequence[ManifestEntry]) -> None:
    """Turns `manifest.file.metadata`, which is the source's, into what the prepared file should say.

    `entries` has at least one of each kind of its entries, before they were encoded.
    """
    metadata = manifest.file.metadata
    for key in _SOURCE_KEYS.values():
        metadata.pop(key, None)
    metadata.setdefault(FORMAT_KEY, _PYTORCH)
    mark = _MARKS.get(manifest.preset or stored_for(metadata))
    changed = [entry for entry in entries if entry.HasField("transform")]
    if not (changed or (mark and any(entry.steps for entry in entries))):
        return
    if mark and not any(_contradicts(entry, mark) for entry in changed):
        marks = {FORMAT_KEY: mark, LAYOUT_KEY: ""}
    else:
        by_preset = all(entry.role for entry in changed)
        marks = {FORMAT_KEY: _PYTORCH, LAYOUT_KEY: manifest.preset if by_preset and manifest.preset else BY_RULES}
    before = {key: metadata.pop(key, "") for key in marks}
    metadata.update({key: value for key, value in marks.items() if value})
    metadata.update({_SOURCE_KEYS[key]: value for key, value in before.items() if value != marks[key]})


def stated_metadata(manifest: Manifest) -> dict[str, str]:
    """What the tensors of a manifest carry into the next conversion."""
    shard = manifest.shard
    return {**manifest.file.metadata, **({SHARD_KEY: f"{shard.rank}/{shard.world}"} if shard.world else {})}


def source_metadata(manifest: Manifest) -> dict[str, str]:
    """The metadata of the source that a prepared file was made from."""
    metadata = dict(manifest.file.metadata)
    for key, source_key in _SOURCE_KEYS.items():
        if value := metadata.pop(source_key, None):
            metadata[key] = value
        elif value is not None:
            metadata.pop(key, None)
    return metadata


def _contradicts(entry: ManifestEntry, mark: str) -> bool:
    """Whether a rule gave a weight a layout that the mark's framework does not use."""
    layout = entry.layout
    return not entry.role and bool(_WEIGHT_LAYOUT.fullmatch(layout)) and not _OWN_LAYOUTS[mark].fullmatch(layout)
