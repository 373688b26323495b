"""Changes to what a sound store holds, and to the items of a sound publish. The store is in memory."""

import gzip
import json
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import xxhash

from fuzz.differences import changed_bytes
from fuzz.requests import Below
from restride import Error
from restride.remote.protocol.models import Item
from restride.remote.transport.interface import Session
from restride.v1.model_pb2 import PublishHeader, PublishResponse, VersionsRequest
from restride.values import differences
from restride_server.store import models, records
from restride_server.store.models import ModelStore
from restride_server.store.objects import Listed
from restride_server.store.planner import Planner
from restride_server.store.publishing import new_attempt

SESSION = Session(None)  # type: ignore[arg-type]

_OLD = np.arange(256, dtype=np.uint8).reshape(2, 128)
_NEW = np.where(_OLD % 100 == 7, 0, _OLD).astype(np.uint8)
_TENSORS = [{"name": name, "tensor": {"dtype": "DATA_TYPE_UINT8", "shape": _OLD.shape}} for name in "ab"]
_ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2,
    129,
    1 << 39,
    1 << 70,
    0.5,
    "",
    "a",
    "../a",
    "0" * 32,
    [],
    [0],
    [[]],
    {},
    {"a": 1},
]


class Memory:
    """An object store."""

    def __init__(self, contents: dict[str, bytes] | None = None) -> None:
        self.contents = dict(contents or {})

    def read(self, key: str) -> bytes | None:
        return self.contents.get(key)

    def read_range(self, key: str, begin: int, end: int) -> bytes | None:
        return None if (data := self.read(key)) is None else data[begin:end]

    def create(self, key: str, data: bytes) -> bool:
        return key not in self.contents and self.contents.setdefault(key, data) is data

    def replace(self, key: str, data: bytes) -> None:
        self.contents[key] = data

    def delete(self, key: str) -> None:
        self.contents.pop(key, None)

    def list(self, prefix: str) -> Iterator[Listed]:
        found = [(key, len(data)) for key, data in self.contents.copy().items() if key.startswith(f"{prefix}/")]
        return (Listed(key, size_bytes, time.time()) for key, size_bytes in found)

    def path_of(self, key: str) -> Path | None:
        return None

    def upload(self, key: str, parts: Iterable[memoryview], most_bytes: int) -> None:
        self.replace(key, b"".join(parts))


def store_on(objects: object, cache_dir: Path) -> ModelStore:
    with mock.patch.object(models, "open_objects", lambda _: objects):
        return ModelStore("", cache_dir)


def item(new: bytes, old: bytes | None = None) -> bytes:
    """The shortest for at most one segment, where the base has `old`."""
    if old is None:
        kind, body = Item.WHOLE, new
    elif old == new:
        kind, body = Item.KEPT, b""
    else:
        kind, body = Item.DIFFERENCE, differences.encode(np.frombuffer(old, np.uint8), np.frombuffer(new, np.uint8), 1)
    return bytes([kind]) + body + xxhash.xxh3_128_digest(new)


def tensors_of(store: ModelStore, name: str, number: int) -> dict[str, bytes]:
    """By way of a local copy, as for a fetch."""
    version = store.catalog.find(name, number)
    with store.copies.opened(version, store.indexes.of(version, Planner()), lambda: None) as copy:
        return {own.name: copy.bundle.bits(at).tobytes() for at, own in enumerate(copy.bundle.manifest.tensors)}


def _publish(store: ModelStore, data: bytes, **fields: Any) -> PublishResponse:
    with closing(new_attempt(store, PublishHeader(name="m", tensors=_TENSORS, sends_items=True, **fields))) as attempt:
        if (outcome := attempt.begin(SESSION, Planner())) is None:
            attempt.receive(SESSION, [memoryview(data)])
        return outcome or attempt.commit(SESSION, Planner())


def _store_part(store: ModelStore, row: int, data: bytes) -> str:
    pieces = [{"tensor": tensor, "start": [row, 0], "shape": [1, _OLD.shape[1]]} for tensor in range(2)]
    return _publish(store, data, part={"pieces": pieces}).part_id


def _row_items(row: int) -> bytes:
    return item(_NEW[row].tobytes(), _OLD[row].tobytes()) + item(_OLD[row].tobytes(), _OLD[row].tobytes())


@cache
def _sound() -> tuple[dict[str, bytes], list[str]]:
    """Version 1 is whole, in rows. Version 2 has differences, and a tag. Two parts wait to make it once more."""
    with tempfile.TemporaryDirectory() as folder:
        store = store_on(memory := Memory(), Path(folder))
        ids = [_store_part(store, row, 2 * item(_OLD[row].tobytes())) for row in range(2)]
        _publish(store, item(b"text"), part_ids=ids, sent_files=[{"name": "vocab.txt", "size_bytes": 4}])
        ids, waiting = ([_store_part(store, row, _row_items(row)) for row in range(2)] for _ in range(2))
        _publish(store, b"", part_ids=ids)
        store.retention.tag("m", "prod", 2)
    return memory.contents, waiting


def _changed_json(text: bytes, below: Below) -> bytes:
    """Replaces or removes a few values, at any depth."""
    root = [json.loads(text)]
    for _ in range(1 + below(2)):
        places = [(root, 0)]
        for holder, key in places:
            if isinstance(value := holder[key], dict | list):
                places += [(value, own) for own in (value if isinstance(value, dict) else range(len(value)))]
        holder, key = places[below(len(places))]
        if below(8) or holder is root:
            holder[key] = json.loads(json.dumps(_ODD_VALUES[below(len(_ODD_VALUES))]))
        else:
            del holder[key]
    return json.dumps(root[0]).encode()


def _changed_text(text: bytes, below: Below) -> bytes:
    return _changed_json(text, below) if below(4) else changed_bytes(text, below)


def _rewrite_index(contents: dict[str, bytes], change: Callable[[bytes], bytes]) -> None:
    """As a faulty writer would, with digests that match."""
    values = json.loads(contents[key := records.record_key("m", 2)])
    index_key = records.object_key("m", f"{values['upload_id']}-index.json.gz")
    data = contents[index_key] = gzip.compress(text := change(gzip.decompress(contents[index_key])))
    values |= {"index_digest": xxhash.xxh3_64_hexdigest(data), "index_bytes": len(text)}
    del values["format_version"], values["digest"]
    contents[key] = records.Record(**values).serialized()


def _change_listing(contents: dict[str, bytes], below: Below) -> None:
    for key in [key for key in contents if key.endswith("-changes.bin")]:
        data = contents[key]
        begin = len(data) - 8 - int.from_bytes(data[-8:], "little")
        listing = gzip.compress(_changed_text(gzip.decompress(data[begin:-8]), below))
        contents[key] = data[:begin] + listing + len(listing).to_bytes(8, "little")
        before, after = (f'{key.rpartition("/")[2]}":{len(own)}'.encode() for own in (data, contents[key]))
        _rewrite_index(contents, lambda text, before=before, after=after: text.replace(before, after))


def use_changed_store(below: Below) -> None:
    """Each call fails with an `Error`, or is right."""
    sound, part_ids = _sound()
    contents, expected = dict(sound), {"a": _NEW.tobytes(), "b": _OLD.tobytes()}
    match below(4):
        case 0:
            _rewrite_index(contents, lambda text: _changed_text(text, below))
        case 1:
            _change_listing(contents, below)
        case 2:
            key = f"markers/m/{part_ids[below(2)]}.holds.json"
            contents[key] = _changed_text(contents[key], below)
        case _:
            key = ["tags/m/prod.json", records.record_key("m", 1 + below(2))][below(2)]
            contents[key] = _changed_text(contents[key], below)
    with tempfile.TemporaryDirectory() as folder:
        store = store_on(Memory(contents), Path(folder))
        with suppress(Error):
            assert tensors_of(store, "m", 2) == expected
        with suppress(Error):
            store.versions(VersionsRequest(name="m", tag="prod"))
        for fields in {"part_ids": part_ids}, {"keep": 1}:
            with suppress(Error):
                data = b"" if "part_ids" in fields else item(expected["a"]) + item(expected["b"])
                number = _publish(store, data, **fields).version
                assert tensors_of(store_on(store.objects, Path(folder, str(number))), "m", number) == expected
        with suppress(Error):
            store.delete("m", None)


def publish_changed_items(below: Below) -> None:
    """Only sound items make a version, and a refused publish leaves nothing."""
    old, new, in_parts = _OLD.tobytes(), _NEW.tobytes(), below(2)
    with tempfile.TemporaryDirectory() as folder:
        store, ids = store_on(memory := Memory(), Path(folder)), list[str]()
        if in_parts:
            _publish(store, b"", part_ids=[_store_part(store, row, 2 * item(_OLD[row].tobytes())) for row in range(2)])
        else:
            _publish(store, 2 * item(old))
        before = set(memory.contents)
        try:
            for row in range(2 * in_parts):
                ids.append(_store_part(store, row, changed_bytes(_row_items(row), below)))
            data = b"" if ids else item(new, [old, None][below(2)]) + item(old, [old, None][below(2)])
            _publish(store, changed_bytes(data, below), part_ids=ids)
        except Error:
            _publish(store, b"", part_ids=ids, abandons_parts=True)
            assert set(memory.contents) == before, "a refused publish left something"
        else:
            assert tensors_of(store_on(memory, Path(folder, "cold")), "m", 2) == {"a": new, "b": old}
