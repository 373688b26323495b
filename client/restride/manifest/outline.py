"""Checks the text of a manifest of repeated layers, and says where its tensors lie, without parsing all of it.

Alike entries differ only in their names, offsets and digests, and in which of some alike sources they read. Those are
cut out of the text as columns, and checked as columns. One entry of each kind stays, with its sources, and that
*sample* is read and checked as any manifest is.

This is a shortcut for text in the spelling of `to_text`. It refuses nothing: at any doubt it gives up, and the caller
reads the whole manifest, which finds the fault if there is one.
"""

import json
import re
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from restride import limits
from restride.manifest.entries import LOSS_KINDS, MOVES_VERSION, stored_ties
from restride.manifest.read import StoredMap, read_manifest
from restride.manifest.text import is_sealed, parse_unsealed, to_text
from restride.mapping.tensor_map import check_names, spare_boxes
from restride.tensors.spec import TensorSpec
from restride.tensors.ties import ties_of
from restride.v1.map_pb2 import LossKind
from restride.v1.pack_pb2 import Manifest

# Inside a JSON string every quote has a backslash, so these match only the structure. None scans past its own entry.
_NUMBER = r"(0|[1-9][0-9]{0,17})"
_ENTRY = re.compile(
    r',\{"name":"([^"]*)"(?:,"source_name":"([^"]*)")?'
    r'((?:,(?!"offset_bytes"|"size_bytes"|"tied_to"|"digest"|\{)[^,]*)*)'
    rf'(?:,"offset_bytes":{_NUMBER})?(,"size_bytes":[0-9]+|)(?:,"tied_to":"([^"]*)")?'
    r',"digest":"[0-9a-f]{16}"([^\[{]*\[)([^\]]*)'
)
_SOURCE = re.compile(r',\{"name":"([^"]*)"')
_SOURCE_INDEX = re.compile(rf'"source":{_NUMBER}')
_TIED_INDEX = re.compile(rf'"tied_to":{_NUMBER}')
_LOSS = re.compile(rf',\{{"kind":"(?:{"|".join(map(LossKind.Name, LOSS_KINDS.values()))})","source":"[^"]*"\}}')
_HEADER_KEY = ',"source_header":'


class Outline(NamedTuple):
    sample: Manifest
    """The manifest with only some of its entries and sources, and without its losses and its source's header."""
    names: Sequence[str]
    specs: Sequence[TensorSpec]
    buckets: Sequence[int]
    offsets_bytes: Sequence[int]
    tied_to: dict[int, int]
    """By the index of each entry that is the same array as an earlier one."""
    source_names: Sequence[str]
    source_specs: Sequence[TensorSpec]
    source_header: str | None


def outline_of(text: str) -> Outline | None:
    """None unless the manifest is sound, only moves and casts, and is mostly repetition."""
    try:
        return _outline(text)
    except (ValueError, LookupError):  # An InputError is one too.
        return None


def _outline(text: str) -> Outline:
    _require(text.startswith(f'{{"format_version":{MOVES_VERSION},'))
    front, entries_text, at = _list_at(text, 0, '"tensors":[', '],"file":{')
    format_end, source_header = text.index('",', at) + 1, None
    middle, at = text[at:format_end], format_end
    if text.startswith(_HEADER_KEY, at):
        source_header, at = json.JSONDecoder().raw_decode(text, at + len(_HEADER_KEY))
        _require(isinstance(source_header, str))
    file, sources_text, at = _list_at(text, at, '"sources":[', '],"regions":[')
    back = _without_losses(text, at)

    start, *cut = _SOURCE.split(sources_text)
    source_names, source_rests = cut[::2], cut[1::2]
    source_kinds = ties_of(source_rests)
    entries = _Entries(entries_text, source_kinds)
    _require(not start and _is_plain(source_names))
    check_names(source_names)

    tied = {index: entries.positions[name] for index, name in entries.tied_to.items()}
    kept = sorted({*entries.kinds, *tied, *tied.values()})
    _require(2 * len(kept) <= len(entries.names))
    sources = {*source_kinds, *(int(at) for index in kept for at in _SOURCE_INDEX.findall(entries.parts[index]))}
    sources.update(int(at) for rest in set(source_rests) for at in _TIED_INDEX.findall(rest))
    numbers = {index: number for number, index in enumerate(sorted(sources))}
    listed = ",".join(f'{{"name":"{source_names[index]}"{source_rests[index]}' for index in numbers)
    sample_text = f"{front}{','.join(map(entries.text, kept))}{middle}{file}{listed}{back}"
    sample = parse_unsealed(sample_text)
    _require(to_text(sample) == sample_text and is_sealed(text, sample.file.digest))
    _require((len(sample.tensors), len(sample.sources)) == (len(kept), len(numbers)))
    stored = _read(sample, numbers)

    outputs, inputs = stored.tensor_map.outputs, stored.tensor_map.inputs
    _require(max(spare_boxes(output.parts) for output in outputs) * len(entries.names) <= limits.MAP_PIECES.most)
    kinds = list(map({index: number for number, index in enumerate(kept)}.__getitem__, entries.kinds))
    _check_spans(sample, stored, kept, kinds, entries.offsets_bytes)
    return Outline(
        sample,
        entries.names,
        list(map([output.spec for output in outputs].__getitem__, kinds)),
        list(map([entry.bucket for entry in sample.tensors].__getitem__, kinds)),
        entries.offsets_bytes,
        {kept[number]: kept[first] for number, first in enumerate(stored_ties(sample)) if first != number},
        source_names,
        list(map({index: inputs[number].spec for index, number in numbers.items()}.__getitem__, source_kinds)),
        source_header,
    )


class _Entries:
    """The list of entries, as columns."""

    def __init__(self, text: str, source_kinds: Sequence[int]) -> None:
        cut, count = _ENTRY.split(text), _ENTRY.groups + 1
        names, source_names, heads, offsets, sizes, tied_to, middles, parts, tails = (
            cut[first::count] for first in range(1, count + 1)
        )
        _require(not cut[0] and _is_plain(names) and _is_plain(filter(None, source_names)))
        check_names(names)
        self.names, self.parts, self._columns = names, parts, (heads, sizes, middles, tails)
        self.offsets_bytes = [int(offset) if offset else 0 for offset in offsets]
        self.tied_to = {index: name for index, name in enumerate(tied_to) if name is not None}
        self.positions = {name: index for index, name in enumerate(names)} if self.tied_to else {}
        pieces = _SOURCE_INDEX.split("]".join(parts))
        labels = {kind: f"\0{kind}\0" for kind in set(source_kinds)}
        pieces[1::2] = [labels[source_kinds[int(index)]] for index in pieces[1::2]]
        _require("\0" not in text)
        keys: Iterable[Hashable] = zip(*self._columns, "".join(pieces).split("]"), strict=True)
        self.kinds = ties_of(keys)
        """For each entry, the index of the first that is like it."""

    def text(self, index: int) -> str:
        head, size, middle, tail = (column[index] for column in self._columns)
        offset = f',"offset_bytes":{self.offsets_bytes[index]}' if self.offsets_bytes[index] else ""
        tie = f',"tied_to":"{self.tied_to[index]}"' if index in self.tied_to else ""
        return f'{{"name":"{self.names[index]}"{head}{offset}{size}{tie},"digest":"0"{middle}{self.parts[index]}{tail}'


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


def _is_plain(texts: Iterable[str]) -> bool:
    """Whether JSON spells each as it is."""
    joined = "".join(texts)
    return "\\" not in joined and joined.isprintable()


def _list_at(text: str, at: int, opening: str, closing: str) -> tuple[str, str, int]:
    """The text from `at` to the first item of a list, the items with a comma before each, and where they end."""
    begin = text.index(opening, at) + len(opening)
    end = text.index(closing, begin)
    return text[at:begin], "," + text[begin:end], end


def _without_losses(text: str, at: int) -> str:
    """The rest of the text. Nothing in a manifest depends on its losses, so they need only be well formed."""
    if (begin := text.find(opening := ',"losses":[', at)) < 0:
        return text[at:]
    end = text.index('"}]', begin) + len('"}')
    losses = "," + text[begin + len(opening) : end]
    _require(_is_plain([losses]) and not _LOSS.sub("", losses))
    return text[at:begin] + text[end + 1 :]


def _read(sample: Manifest, numbers: dict[int, int]) -> StoredMap:
    """`numbers` has the place in the sample of each source that it kept."""
    _require(not (sample.encodings or sample.losses or sample.file.HasField("source_header")))
    for part in chain.from_iterable(entry.parts for entry in sample.tensors):
        if part.HasField("source"):
            part.source = numbers[part.source]
    for source in sample.sources:
        _require(not any(part.HasField("source") for part in source.padding))
        if source.HasField("tied_to"):
            source.tied_to = numbers[source.tied_to]
    return read_manifest(sample)


def _check_spans(
    sample: Manifest, stored: StoredMap, kept: Sequence[int], kinds: Sequence[int], offsets_bytes: Sequence[int]
) -> None:
    """Each entry is aligned, lies in its bucket, and overlaps only what it is tied to."""
    of_kinds = [
        (entry.bucket, entry.size_bytes, sample.buckets[entry.bucket].size_bytes, output.spec.dtype.width_bytes)
        for entry, output in zip(sample.tensors, stored.tensor_map.outputs, strict=True)
    ]
    buckets, sizes, bucket_sizes, widths = np.array(of_kinds, np.int64)[kinds].T
    begins = np.array(offsets_bytes, np.int64)
    ends, is_own = begins + sizes, sizes > 0
    _require(bool((ends <= bucket_sizes).all()) and not (begins % widths).any())
    is_own[[kept[number] for number, first in enumerate(stored.ties) if first != number]] = False
    order = np.flatnonzero(is_own)[np.lexsort((begins[is_own], buckets[is_own]))]
    earlier, later = order[:-1], order[1:]
    _require(not ((buckets[earlier] == buckets[later]) & (ends[earlier] > begins[later])).any())
