"""Shows a manifest to a person, grouped by pattern, or to a program."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from restride.cli.output import counted, format_bytes, print_json, print_table, print_text
from restride.errors import sanitize
from restride.formats.safetensors import bundle
from restride.manifest.entries import sources_of, stored_losses
from restride.manifest.text import to_fields
from restride.mapping.validate import describe_losses
from restride.recipes.casting import SPARED
from restride.recipes.roles.candidates import NAME_EVIDENCE
from restride.tensors import dtypes
from restride.tensors.device import Device
from restride.v1.device_pb2 import DeviceOption
from restride.v1.pack_pb2 import Manifest, ManifestEntry
from restride.v1.tensor_pb2 import Tensor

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
    changed = sum(change.is_change for change in changes_of(manifest)[: len(manifest.tensors)])
    parts = [counted(len(manifest.tensors), "tensor"), f"{changed:,} changed"]
    size = format_bytes(bundle.place(manifest).data_bytes)
    parts.append(f"{size} in {counted(len(manifest.buckets), 'bucket')}" if manifest.file.format == "bundle" else size)
    if guessed := sum(map(_rests_on_name, manifest.tensors)):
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
    if shown := [change for change in changes if show_all or change.steps]:
        print_table(HEADER, rows(shown))
    for cast, count in Counter(change.cast for change in changes if not show_all and not change.steps).items():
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
    """What the result lacks of its source."""
    if manifest.losses:
        print_text(f"Lost: {describe_losses(stored_losses(manifest))}.")
    if names := manifest.file.left_out:
        more = f" and {len(names) - _SHOWN_NAMES:,} more, which --json lists" if len(names) > _SHOWN_NAMES else ""
        print_text(f"Left out, as no part of the model: {', '.join(map(sanitize, names[:_SHOWN_NAMES]))}{more}")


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

    @property
    def is_change(self) -> bool:
        return bool(self.steps or self.cast)


def changes_of(manifest: Manifest, *, all_roles: bool = False) -> list[Change]:
    """A role that changed nothing is given as a reason only with `all_roles`."""
    sources = [(source.name, source.tensor) for source in manifest.sources]
    made_of = list(map(sources_of, manifest.tensors))
    changes = [
        _change(entry, [sources[at] for at in own], all_roles)
        for entry, own in zip(manifest.tensors, made_of, strict=True)
    ]
    read = {index for own in made_of for index in own}
    dropped = (source for index, source in enumerate(sources) if index not in read)
    return changes + [Change((_titled(name, tensor.shape),), "", "dropped", "", "") for name, tensor in dropped]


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


def _change(entry: ManifestEntry, sources: Sequence[tuple[str, Tensor]], all_roles: bool) -> Change:
    result, dtype, change = _titled(entry.name, entry.shape), dtypes.of_message(entry), entry.transform
    if backwards := _BACKWARDS.fullmatch(entry.reason):
        return Change((backwards[1],), result, "the recipe backwards", "", "")
    steps = entry.steps
    if not steps and entry.HasField("transform"):
        flip = f", {' and '.join(change.flip)} reversed" if change.flip else ""
        steps = f"{change.source_layout} to {change.target_layout}{flip}"
    elif not steps and [name for name, _ in sources] != [entry.name]:
        steps = "renamed"
    is_cast = any(dtypes.of_message(tensor) is not dtype for _, tensor in sources)
    reason = _RULE_PATTERNS.sub(r"\1", entry.reason.removeprefix("no rule matches it"))
    facts = [f"{entry.role} ({reason})" if entry.role else reason]
    if entry.role and steps == "renamed" and not all_roles:
        facts = _RULE.findall(reason)
    if entry.HasField("tied_to"):
        facts.append(f"tied to {entry.tied_to}")
    titles = tuple(_titled(name, tensor.shape) for name, tensor in sources)
    return Change(titles, result, steps, dtype.name if is_cast else "", "; ".join(filter(None, facts)))
