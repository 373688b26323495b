"""Shows a manifest to a person, grouped by pattern, or to a program."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from restride.cli.output import Row, Text, counted, format_bytes, listed, print_json, print_table, print_text
from restride.compare.names import grouped, kind_of, layer_kind_of, pattern_of
from restride.errors import abridged, alternatives, sanitize
from restride.formats.safetensors import bundle
from restride.manifest.entries import sources_of, stored_losses, unencoded
from restride.manifest.marks import SHARD_KEY, stated_metadata
from restride.manifest.text import to_fields
from restride.mapping.validate import LossKind, describe_losses
from restride.recipes.phrases import BACKWARDS, NAME_EVIDENCE, NO_RULE, RULE_NUMBER, RULE_TITLE, SPARED
from restride.tensors import dtypes
from restride.tensors.device import Device
from restride.v1.device_pb2 import DeviceOption
from restride.v1.map_pb2 import MapSource
from restride.v1.pack_pb2 import Manifest, ManifestEntry

# What a file keeps in order to be restored or prepared again is long, and no part of the plan.
_BULKY_FIELDS = ("source_header", "config_json", "converted_config_json", "graph")
_SHOWN_FILES, _SHOWN_TENSORS = 50, 3
_IRREVERSIBLE = {
    LossKind.CAST: "the narrowing casts",
    LossKind.DROP: "the drops",
    LossKind.CUT: "the cuts",
    LossKind.SHARD: "the sharding",
    LossKind.COMPUTED: "the changes of values",
}


class Request(NamedTuple):
    """What the user asked for, where the manifest does not show it."""

    like: str | None = None
    has_unasked_casts: bool = False
    """A recipe that runs backwards casts to the original's dtypes, unless it is given another."""


def print_summary(manifest: Manifest, *opening: str) -> None:
    """One line, after the opening words."""
    print_text([*opening, *_summary(manifest, _changes_of(manifest))])


def print_written(manifest: Manifest, opening: Sequence[str], request: Request) -> None:
    """The summary after the opening words, and then what was done."""
    changes = _changes_of(manifest)
    print_text([*opening, *_summary(manifest, changes)])
    for line in chain(_done(manifest, changes, request), _remarks(manifest)):
        print_text(line)


def _summary(manifest: Manifest, changes: Sequence["Change"]) -> list[str]:
    changed = sum(change.tensor_count for change in changes if change.is_change)
    parts = [counted(len(manifest.tensors), "tensor"), f"{changed:,} changed"]
    size = format_bytes(bundle.place(manifest).data_bytes)
    parts.append(f"{size} in {counted(len(manifest.buckets), 'bucket')}" if manifest.file.format == "bundle" else size)
    if manifest.source_bytes:
        parts[-1] += f" from {format_bytes(manifest.source_bytes)}"
    if guessed := sum(map(_rests_on_name, unencoded(manifest))):
        parts.insert(2, f"{counted(guessed, 'role')} from names alone")
    if spared := sum(entry.reason.endswith(SPARED) for entry in manifest.tensors):
        parts.append(f"{counted(spared, 'vector')} kept wider, as the model has them")
    parts += _rank(manifest)
    if manifest.preset:
        parts.append(f"preset {sanitize(manifest.preset)}")
    if manifest.HasField("device_option"):
        parts.append(f"for {_device(manifest)}")
    return listed(parts, ".")


def _rank(manifest: Manifest) -> list[str]:
    """Says which shard it is, whether this conversion made that or an earlier one."""
    rank, _, world = stated_metadata(manifest).get(SHARD_KEY, "").partition("/")
    return [sanitize(f"rank {rank} of {world}")] if world else []


def print_plan(manifest: Manifest, request: Request, *, show_all: bool) -> None:
    """Each change once for all the layers that have it, then the buckets and the summary."""
    changes = _changes_of(manifest, all_roles=show_all)
    if shown := [change for change in changes if show_all or change.is_listed]:
        groups = ([change] for change in shown) if show_all else _groups(shown)
        print_table(["tensor"], (_row(group, show_all) for group in groups), with_counts=not show_all)
    for cast, count in Counter(change.cast for change in changes if not show_all and not change.is_listed).items():
        fate = f"only cast to {cast}" if cast else "unchanged"
        print_text(f"{counted(count, 'other tensor' if shown else 'tensor')}: {fate}. --all lists them.")
    if manifest.file.format == "bundle":
        print()
        rows = [
            Row([str(index), dtypes.from_code(bucket.dtype).name, f"{count:,}", *map(format_bytes, sizes_bytes)])
            for index, (bucket, (count, *sizes_bytes)) in enumerate(
                zip(manifest.buckets, _bucket_figures(manifest), strict=True)
            )
        ]
        print_table(["bucket", "dtype", "tensors", "size", "padding"], rows)
    print()
    print_text(_summary(manifest, changes))
    for line in chain(_done(manifest, changes, request), _irreversible(manifest), _remarks(manifest)):
        print_text(line)


def print_tensors(manifest: Manifest, *, show_all: bool) -> None:
    """The tensors of a model that is not prepared."""
    groups = defaultdict(list)
    for entry in manifest.tensors:
        shape, dtype = str(tuple(entry.shape)), dtypes.of_message(entry).name
        note = _joined(
            "quantized" if entry.HasField("quantization") else "",
            entry.format,
            f"tied to {entry.tied_to}" if entry.HasField("tied_to") else "",
        )
        kind = entry.name if show_all else (kind_of(entry.name), shape, dtype, entry.format, kind_of(note))
        groups[kind].append((entry.name, shape, dtype, note))
    rows = []
    for group in groups.values():
        name, shape, dtype, note = map(pattern_of, zip(*group, strict=True))
        rows.append(Row([[name], shape, dtype], [note] if note else [], len(group)))
    print_table(["tensor", "shape", "dtype"], rows, with_counts=not show_all)
    size = format_bytes(sum(entry.size_bytes for entry in manifest.tensors if not entry.HasField("tied_to")))
    print()
    print_text(listed([counted(len(manifest.tensors), "tensor"), size, *_rank(manifest), "not prepared"], "."))
    print_text("To see what a preset would do, run `restride prepare --preset NAME --dry-run`.")
    for line in _remarks(manifest):
        print_text(line)


def _done(manifest: Manifest, changes: Sequence["Change"], request: Request) -> Iterator[Text]:
    """What was done besides moving elements, in the order in which it happens."""

    def by_kind(kinds: Iterable[str], noun: str, phrase: str) -> str:
        counts = Counter(filter(None, kinds)).most_common()
        return "; ".join(phrase.format(counted(count, noun), sanitize(kind)) for kind, count in counts)

    sources, losses = manifest.sources, stored_losses(manifest)
    if decoded := by_kind((source.decoded_from for source in sources), "weight", "{} from {}"):
        yield f"Decoded: {decoded}."
    if merged := sum(source.is_merged for source in sources):
        yield f"Merged: the adapter changed {counted(merged, 'tensor')}."
    for title, kind in ("Dropped:", LossKind.DROP), ("Cut:", LossKind.CUT):
        if names := [loss.source for loss in losses if loss.kind == kind]:
            first, *others = [*names[:_SHOWN_TENSORS], "..."] if len(names) > _SHOWN_TENSORS else names
            yield [title, counted(len(names), "tensor"), *listed([f"({first}", *others], ").")]
    if sharded := sum(loss.kind == LossKind.SHARD for loss in losses):
        yield f"Sharded: {counted(sharded, 'tensor')} of the source."
    if request.has_unasked_casts and (narrowed := [loss for loss in losses if loss.kind == LossKind.CAST]):
        yield f"Lost: {describe_losses(narrowed)}, as in the original. To avoid that, pass --dtype keep."
    elif cast := by_kind((change.cast for change in changes), "tensor", "{} to {}"):
        yield f"Cast: {cast}."
    formats = (manifest.tensors[encoding.tensors[0]].format for encoding in manifest.encodings)
    if encoded := by_kind(formats, "weight", "{} as {}"):
        yield f"Encoded: {encoded}."
    if left := by_kind((entry.left_alone for entry in manifest.tensors), "weight", "{} ({})"):
        yield f"Left alone: {left}."
    if manifest.HasField("encoding_error"):
        error = manifest.encoding_error
        worst = f"worst {error.worst:.2%}", f"({error.worst_name})."
        yield ["Relative error, in a sample:", f"mean {error.mean:.2%},", *worst]
    if request.like:
        yield ["Fits", f"{request.like}."]


def _irreversible(manifest: Manifest) -> Iterator[Text]:
    kinds = {loss.kind for loss in stored_losses(manifest)}
    if phrases := [phrase for kind, phrase in _IRREVERSIBLE.items() if kind in kinds]:
        yield f"`restride restore` cannot undo {alternatives(phrases)}."


def _remarks(manifest: Manifest) -> Iterator[Text]:
    if not manifest.encodings and '"quantization_config"' in manifest.file.config_json:
        yield "The model is quantized, and its codes are kept. --dequantize makes plain weights of them."
    if (files := manifest.file.folder_files) and not ("config.json" in files or "adapter_config.json" in files):
        yield "The folder has no config.json, which loaders need. --config takes one, or a model's folder."
    if names := manifest.file.left_out:
        hint = ["which --json lists"] if len(names) > _SHOWN_FILES else []
        yield ["Left out, not part of the model:", *listed([*abridged(names, _SHOWN_FILES), *hint])]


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


def _changes_of(manifest: Manifest, *, all_roles: bool = False) -> list[Change]:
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
    return changes + [Change((), _titled(own.name, own.tensor.shape), "dropped", "", "", 0) for own in dropped]


def _joined(*phrases: str) -> str:
    return ", ".join(filter(None, phrases))


def _kind(change: Change, mask: Callable[[str], str]) -> Hashable:
    sources = tuple(dict.fromkeys(mask(source) for source in change.sources))
    reason = kind_of(change.reason), *RULE_NUMBER.findall(change.reason)
    return sources, mask(change.result), change.steps, change.cast, reason


def _groups(changes: Sequence[Change]) -> Iterable[list[Change]]:
    """Numbers that are parts of a word, as in fc1 and fc2, may differ only if the shapes are alike too."""
    groups: dict[Hashable, list[Change]] = defaultdict(list)
    for group in grouped(changes, lambda change: _kind(change, layer_kind_of)):
        shape = pattern_of([change.result for change in group]).rpartition(" (")[2]
        groups[_kind(group[0], kind_of), shape] += group
    return groups.values()


def _row(group: Sequence[Change], show_all: bool) -> Row:
    """The numbers in which the tensors' names and shapes differ show as *."""
    first, result = group[0], _parted(pattern_of([change.result for change in group]))
    mask = str if show_all else kind_of
    by_kind, counts = defaultdict(list), Counter(map(mask, first.sources))
    for source in (source for change in group for source in change.sources):
        by_kind[mask(source)].append(source)
    sources = [
        [*_parted(pattern_of(titles)), f"x{counts[kind]}" if counts[kind] > 1 else ""]
        for kind, titles in by_kind.items()
    ]
    notes: list[Text] = [["from", *source] for source in sources]
    if len(first.sources) == 1 and all(_parted(own.sources[0])[0] == _parted(own.result)[0] for own in group):
        name, shape, _ = sources[0]
        result, notes = (result if shape == result[1] else [name, f"{shape} -> {result[1]}"]), []
    what = _joined(first.steps, first.cast and f"cast to {first.cast}") or ("" if first.is_left_alone else "unchanged")
    why = pattern_of([change.reason for change in group])
    return Row([result], [*notes, ": ".join(filter(None, [what, why]))], len(group))


def _parted(title: str) -> list[str]:
    """The inverse of `_titled`."""
    name, _, shape = title.rpartition(" (")
    return [name, f"({shape}"]


def _titled(name: str, shape: Sequence[int]) -> str:
    return f"{name} {tuple(shape)}"


def _change(entry: ManifestEntry, sources: Sequence[MapSource], all_roles: bool) -> Change:
    result, dtype, change = _titled(entry.name, entry.shape), dtypes.of_message(entry), entry.transform
    cast = dtype.name if any(dtypes.of_message(source.tensor) is not dtype for source in sources) else ""
    if entry.reason.startswith(BACKWARDS):
        return Change((), result, BACKWARDS, cast, entry.reason.removeprefix(f"{BACKWARDS}, "))
    steps = entry.steps
    if not steps and entry.HasField("transform"):
        flip = f", {' and '.join(change.flip)} reversed" if change.flip else ""
        steps = f"{change.source_layout} to {change.target_layout}{flip}"
    elif not steps and [source.name for source in sources] != [entry.name] and not entry.arithmetic.magnitudes:
        steps = "renamed" if sources else "added"
    steps = _joined(*_arithmetic(entry, sources), steps)
    reason = RULE_TITLE.sub(r"\1", entry.reason.removeprefix(NO_RULE))
    facts = [f"{entry.role} ({reason})" if entry.role else reason]
    if entry.role and steps == "renamed" and not all_roles:
        facts = RULE_NUMBER.findall(reason)
    if entry.left_alone:
        facts.append(f"left alone: {entry.left_alone}")
    if entry.HasField("tied_to"):
        facts.append(f"tied to {entry.tied_to}")
    titles = tuple(_titled(source.name, source.tensor.shape) for source in sources)
    return Change(titles, result, steps, cast, "; ".join(filter(None, facts)), is_left_alone=bool(entry.left_alone))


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
