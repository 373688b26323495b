"""Shows a manifest to a person, grouped by pattern, or to a program."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from restride.cli.output import counted, format_bytes, print_json, print_table, print_text
from restride.errors import sanitize
from restride.formats.safetensors import bundle
from restride.manifest.entries import sources_of, stored_losses, unencoded
from restride.manifest.text import to_fields
from restride.mapping.validate import LossKind, describe_losses
from restride.recipes.casting import SPARED
from restride.recipes.roles.candidates import NAME_EVIDENCE
from restride.tensors import dtypes
from restride.tensors.device import Device
from restride.v1.device_pb2 import DeviceOption
from restride.v1.map_pb2 import MapSource
from restride.v1.pack_pb2 import Manifest, ManifestEntry

# What a file keeps in order to be restored or prepared again is long, and no part of the plan.
_BULKY_FIELDS = ("source_header", "config_json", "converted_config_json", "graph")
_SHOWN_NAMES = 50
HEADER = ("count", "sources", "result", "reason")
_NUMBER = re.compile(r"(\d+)")
_LONE_NUMBER = re.compile(r"(?<![A-Za-z0-9])\d+")
_RULE_PATTERNS = re.compile(r"^(rule \d+) \(.*?\)(?=;|$)")
_RULE = re.compile(r"^rule \d+")
_BACKWARDS = re.compile(r"the recipe backwards, from (.*)")


def summary(manifest: Manifest) -> str:
    changes = changes_of(manifest)
    changed = sum(change.is_change * change.tensor_count for change in changes)
    parts = [counted(len(manifest.tensors), "tensor"), f"{changed:,} changed"]
    size = format_bytes(bundle.place(manifest).data_bytes)
    parts.append(f"{size} in {counted(len(manifest.buckets), 'bucket')}" if manifest.file.format == "bundle" else size)
    if manifest.source_bytes:
        parts[-1] += f" from {format_bytes(manifest.source_bytes)}"
    if guessed := sum(map(_rests_on_name, unencoded(manifest))):
        parts.insert(2, f"{counted(guessed, 'role')} from names alone")
    if spared := sum(entry.reason.endswith(SPARED.partition("}")[2]) for entry in manifest.tensors):
        parts.append(f"{counted(spared, 'vector')} kept wider, as the model has them")
    if manifest.HasField("shard"):
        parts.append(f"rank {manifest.shard.rank} of {manifest.shard.world}")
    if manifest.preset:
        parts.append(f"preset {sanitize(manifest.preset)}")
    if manifest.HasField("device_option"):
        parts.append(f"for {_device(manifest)}")
    return ", ".join(parts)


def print_plan(manifest: Manifest, *, show_all: bool = False) -> None:
    """Each change once for all the layers that have it, then the buckets and the summary."""
    changes = changes_of(manifest, all_roles=show_all)
    if shown := [change for change in changes if show_all or change.is_listed]:
        print_table(HEADER, rows(shown))
    for cast, count in Counter(change.cast for change in changes if not show_all and not change.is_listed).items():
        fate = f"only cast to {cast}" if cast else "unchanged"
        print_text(f"{counted(count, 'other tensor' if shown else 'tensor')}: {fate}. --all lists them.")
    if manifest.file.format == "bundle":
        print_text("")
        print_table(
            ["bucket", "dtype", "tensors", "size", "padding"],
            [
                [str(index), dtypes.from_code(bucket.dtype).name, f"{count:,}", *map(format_bytes, sizes_bytes)]
                for index, (bucket, (count, *sizes_bytes)) in enumerate(
                    zip(manifest.buckets, _bucket_figures(manifest), strict=True)
                )
            ],
        )
    print_text(f"\n{summary(manifest)}.")
    print_left_out(manifest)


def print_tensors(manifest: Manifest) -> None:
    """The tensors of a model that is not prepared."""
    groups = defaultdict(list)
    for entry in manifest.tensors:
        facts = [dtypes.of_message(entry).name]
        if entry.HasField("quantization"):
            facts.append("quantized")
        if entry.format:
            facts.append(entry.format)
        if entry.HasField("tied_to"):
            facts.append(f"tied to {entry.tied_to}")
        cells = entry.name, str(tuple(entry.shape)), ", ".join(facts)
        groups[masked(cells[0]), cells[1], facts[0], masked(cells[2])].append(cells)
    table = [[f"{len(group):,}", *map(pattern, zip(*group, strict=True))] for group in groups.values()]
    print_table(["count", "tensor", "shape", "dtype"], table)
    size = format_bytes(sum(entry.size_bytes for entry in manifest.tensors if not entry.HasField("tied_to")))
    print_text(f"\n{counted(len(manifest.tensors), 'tensor')}, {size}, not prepared.")
    print_text("To see what a preset would do, run `restride prepare` with --preset and --dry-run.")
    print_left_out(manifest)


def print_left_out(manifest: Manifest) -> None:
    """What was computed, and what the result lacks of its source."""
    for line in _computed(manifest):
        print_text(line)
    if lost := [loss for loss in stored_losses(manifest) if loss.kind != LossKind.COMPUTED]:
        print_text(f"Lost: {describe_losses(lost)}.")
    if (files := manifest.file.folder_files) and not ("config.json" in files or "adapter_config.json" in files):
        print_text("The folder has no config.json, which loaders need. --config takes one, or a model's folder.")
    if names := manifest.file.left_out:
        more = f" and {len(names) - _SHOWN_NAMES:,} more, which --json lists" if len(names) > _SHOWN_NAMES else ""
        print_text(f"Left out, as no part of the model: {', '.join(map(sanitize, names[:_SHOWN_NAMES]))}{more}")


def _computed(manifest: Manifest) -> Iterator[str]:
    def by_kind(kinds: Iterable[str], noun: str, phrase: str) -> str:
        counts = Counter(filter(None, kinds)).most_common()
        return "; ".join(phrase.format(counted(count, noun), sanitize(kind)) for kind, count in counts)

    sources = manifest.sources
    if decoded := by_kind((source.decoded_from for source in sources), "weight", "{} from {}"):
        yield f"Decoded: {decoded}."
    if merged := sum(source.is_merged for source in sources):
        yield f"Merged: the adapter changed {counted(merged, 'tensor')}."
    formats = (manifest.tensors[encoding.tensors[0]].format for encoding in manifest.encodings)
    if encoded := by_kind(formats, "weight", "{} as {}"):
        yield f"Encoded: {encoded}."
    if left := by_kind((entry.left_alone for entry in manifest.tensors), "weight", "{} ({})"):
        yield f"Left alone: {left}."
    if not manifest.encodings and '"quantization_config"' in manifest.file.config_json:
        yield "The model is quantized, and its codes are kept. --dequantize makes plain weights of them."
    if manifest.HasField("encoding_error"):
        error = manifest.encoding_error
        worst = f"{error.worst:.2%} ({sanitize(error.worst_name)})"
        yield f"Relative error, in a sample: mean {error.mean:.2%}, worst {worst}."


def print_as_json(manifest: Manifest, **more: object) -> None:
    fields: dict[str, Any] = {"preset": "", "buckets": [], "tensors": [], **to_fields(manifest)}
    fields["file"] = {key: value for key, value in fields.get("file", {}).items() if key not in _BULKY_FIELDS}
    fields["device"] = _device(manifest) if manifest.HasField("device_option") else None
    fields["roles_from_names_alone"] = sum(map(_rests_on_name, manifest.tensors))
    for entry, described in zip(manifest.tensors, fields["tensors"], strict=True):
        # Protobuf leaves out what is zero or empty, and a script should not have to know that.
        described.get("source", {}).setdefault("shape", [])
        for key in ("name", "role", "reason", "bucket", "offset_bytes", "size_bytes"):
            described.setdefault(key, getattr(entry, key))
        described.setdefault("shape", [])
    for bucket, (_, _, padding_bytes) in zip(fields["buckets"], _bucket_figures(manifest), strict=True):
        bucket.update(size_bytes=bucket.get("size_bytes", 0), padding_bytes=padding_bytes)
    print_json(more | fields)


def _rests_on_name(entry: ManifestEntry) -> bool:
    """Whether the entry's role is a guess from its name, which no shape, graph, module or rule confirms."""
    return bool(entry.role) and NAME_EVIDENCE in entry.reason


def _device(manifest: Manifest) -> str:
    option = DeviceOption.FromString(manifest.device_option)
    index = next((getattr(option, name) for name in ("device_id", "numa_node_id") if option.HasField(name)), None)
    return str(Device(option.device_type, index))  # type: ignore[arg-type]


def _bucket_figures(manifest: Manifest) -> list[tuple[int, int, int]]:
    """For each bucket: its tensors, its bytes in the file, and how many of those are padding."""
    counts = Counter(entry.bucket for entry in manifest.tensors)
    used_bytes = [0] * len(manifest.buckets)
    for bucket, _, size_bytes in {(entry.bucket, entry.offset_bytes, entry.size_bytes) for entry in manifest.tensors}:
        used_bytes[bucket] += size_bytes
    sizes_bytes = used_bytes
    if manifest.file.format == "bundle":
        sizes_bytes = [entry.end - entry.begin for entry in bundle.place(manifest).entries.values()]
    return [(counts[index], size, size - used_bytes[index]) for index, size in enumerate(sizes_bytes)]


class Change(NamedTuple):
    """What happened to make one tensor, or to drop one. Names come with their shapes."""

    sources: tuple[str, ...]
    result: str
    steps: str
    """Besides a cast."""
    cast: str
    reason: str
    tensor_count: int = 1
    """How many of the result's tensors it makes."""
    is_left_alone: bool = False

    @property
    def is_listed(self) -> bool:
        return bool(self.steps) or self.is_left_alone

    @property
    def is_change(self) -> bool:
        return bool(self.steps or self.cast)


def changes_of(manifest: Manifest, *, all_roles: bool = False) -> list[Change]:
    """A role that changed nothing is given as a reason only with `all_roles`."""
    encodings = {encoding.weight.name: encoding.tensors for encoding in manifest.encodings}
    changes, read, sources = [], set[int](), list(manifest.sources)
    for entry in unencoded(manifest):
        read.update(made_of := [*entry.arithmetic.magnitudes, *sources_of(entry)])
        change = _change(entry, [sources[index] for index in made_of], all_roles)
        if indices := encodings.get(entry.name):
            steps = _joined(change.steps, f"encoded as {manifest.tensors[indices[0]].format}")
            change = change._replace(steps=steps, tensor_count=len(indices))
        changes.append(change)
    dropped = (source for index, source in enumerate(sources) if index not in read)
    return changes + [Change((_titled(own.name, own.tensor.shape),), "", "dropped", "", "", 0) for own in dropped]


def _joined(*phrases: str) -> str:
    return ", ".join(filter(None, phrases))


def _kind(change: Change, number: re.Pattern[str]) -> Hashable:
    sources = tuple(dict.fromkeys(number.sub("0", source) for source in change.sources))
    reason = masked(change.reason), *_RULE.findall(change.reason)
    return sources, number.sub("0", change.result), change.steps, change.cast, reason


def _groups(changes: Sequence[Change]) -> Iterable[list[Change]]:
    """Numbers that are parts of a word, as in fc1 and fc2, may differ only if the shapes are alike too."""
    by_layer: dict[Hashable, list[Change]] = defaultdict(list)
    groups: dict[Hashable, list[Change]] = defaultdict(list)
    for change in changes:
        by_layer[_kind(change, _LONE_NUMBER)].append(change)
    for group in by_layer.values():
        shape = pattern([change.result for change in group]).rpartition(" (")[2]
        groups[_kind(group[0], _NUMBER), shape] += group
    return groups.values()


def rows(changes: Sequence[Change]) -> Iterator[list[str]]:
    """Tensors are alike if they differ only in the numbers of their names and shapes, which then show as *."""
    for group in _groups(changes):
        first, by_kind = group[0], defaultdict(list)
        for source in (source for change in group for source in change.sources):
            by_kind[masked(source)].append(source)
        counts = Counter(map(masked, first.sources))
        sources = [pattern(each) + f" x{counts[kind]}" * (counts[kind] > 1) for kind, each in by_kind.items()]
        what = ", ".join(filter(None, [first.steps, first.cast and f"cast to {first.cast}"])) or "unchanged"
        why = pattern([change.reason for change in group])
        what = "" if first.is_left_alone and not first.is_change else what
        lines = [what, why] if len(sources) > 1 else [": ".join(filter(None, [what, why]))]
        columns = [f"{len(group):,}"], sources, [pattern([change.result for change in group])], lines
        yield from map(list, zip_longest(*columns, fillvalue=""))


def masked(text: str) -> str:
    return _NUMBER.sub("0", text)


def pattern(texts: Sequence[str]) -> str:
    """The texts with a * for each number in which they differ."""
    columns = zip(*map(_NUMBER.split, set(texts)), strict=True)
    return "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)


def _titled(name: str, shape: Sequence[int]) -> str:
    return f"{name} {tuple(shape)}"


def _change(entry: ManifestEntry, sources: Sequence[MapSource], all_roles: bool) -> Change:
    result, dtype, change = _titled(entry.name, entry.shape), dtypes.of_message(entry), entry.transform
    if backwards := _BACKWARDS.fullmatch(entry.reason):
        return Change((backwards[1],), result, "the recipe backwards", "", "")
    steps = entry.steps
    if not steps and entry.HasField("transform"):
        flip = f", {' and '.join(change.flip)} reversed" if change.flip else ""
        steps = f"{change.source_layout} to {change.target_layout}{flip}"
    elif not steps and [source.name for source in sources] != [entry.name] and not entry.arithmetic.magnitudes:
        steps = "renamed" if sources else "added"
    steps = _joined(*_arithmetic(entry, sources), steps)
    is_cast = any(dtypes.of_message(source.tensor) is not dtype for source in sources)
    reason = _RULE_PATTERNS.sub(r"\1", entry.reason.removeprefix("no rule matches it"))
    facts = [f"{entry.role} ({reason})" if entry.role else reason]
    if entry.role and steps == "renamed" and not all_roles:
        facts = _RULE.findall(reason)
    if entry.left_alone:
        facts.append(f"left alone: {entry.left_alone}")
    if entry.HasField("tied_to"):
        facts.append(f"tied to {entry.tied_to}")
    titles = tuple(_titled(source.name, source.tensor.shape) for source in sources)
    return Change(
        titles, result, steps, dtype.name if is_cast else "", "; ".join(filter(None, facts)), 1, bool(entry.left_alone)
    )


def _arithmetic(entry: ManifestEntry, sources: Sequence[MapSource]) -> Iterator[str]:
    yield from (f"decoded from {name}" for name in sorted({source.decoded_from for source in sources} - {""}))
    if any(source.is_merged for source in sources):
        yield "merged with the adapter"
    if any(source.is_applied for source in sources):
        yield "changed by a function"
    if entry.arithmetic.magnitudes:
        yield "weight norm folded"
    if entry.HasField("arithmetic") and entry.arithmetic.scale != 1:
        yield f"times {entry.arithmetic.scale:g}"
    if entry.arithmetic.shift:
        yield f"plus {entry.arithmetic.shift:g}"
