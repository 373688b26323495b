"""What the store keeps: tags, deleting versions, and freeing the objects that nothing needs any more.

Versions share objects, and there is no lock. But every write is seen by every later read, so where two processes could
conflict, each writes first and reads second, and at least one sees the other:

- A publisher writes a marker that holds the objects it may use, and then checks that the version or the part from which
  it takes them still exists. It removes the marker once its own record exists.
- Whoever removes a version or a marker reads the records, then the markers, and then looks for new records. An object
  that none of them names can never be named again, and is deleted.
- If a publisher's marker is in its way, it leaves a marker of its own, and looks once more. A publisher removes its
  marker, and then finishes the work of those that it finds.
- A tagger writes a marker that names its version, and then looks for a deleter's. A deleter does the same the other way
  round. The deleter gives way, and the tagger waits.

A marker also accounts for its objects if its writer is killed. Nothing is ever removed for its age alone.
"""

import json
import math
import re
import secrets
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple, TypedDict

from restride.errors import Error
from restride.reasons import Reason
from restride.remote.protocol.models import NAME, TAG, Item
from restride_server.store import records
from restride_server.store.catalog import Catalog, Version
from restride_server.store.index import Indexes, are_counts, index_name
from restride_server.store.objects import PARTIAL_SUFFIX, Argument, Listed, Objects, Result, side_by_side
from restride_server.store.records import BUNDLES, MARKERS, OBJECT_NAME, TAGS, Record, Tombstone

GARBAGE_SECONDS = 24 * 3600
PUBLISH_SECONDS = GARBAGE_SECONDS // 2
"""No publish commits after this long. The other half of a marker's life allows for clocks that differ."""
CLAIM_SECONDS = 60.0
"""For how long a marker's claim on a version counts. Its writer renews it, unless it was killed."""

_HOLDS, _FREES = "holds", "frees"
_MARKER_KEY = re.compile(rf"{MARKERS}/({NAME.pattern})/({records.UPLOAD_ID.pattern})\.({_HOLDS}|{_FREES})\.json")
_TAG_KEY = re.compile(rf"{TAGS}/{NAME.pattern}/({TAG.pattern})\.json")
_DIGEST = re.compile(r"[0-9a-f]{32}")
_PAUSE_SECONDS = 0.05


class StoredPart(TypedDict):
    """What one rank has stored of a version."""

    base: int
    """The version that its items refer to, or 0."""
    differences: dict[str, int]
    tensors: dict[str, str]
    """The dtype and the shape of each whole tensor."""
    pieces: list[Sequence[Any]]
    """Each is a tensor's name, a start, a shape, and the fields of a `Sent`."""


class Marker(NamedTuple):
    """Names objects to hold or to free. It also stands for every object of the upload whose id is in its key."""

    highest: int = 0
    """The model's highest number when it was written."""
    objects: Collection[str] = ()
    uploads: Collection[str] = ()
    versions: Collection[int] = ()
    """Those that are being tagged, or deleted."""
    part: StoredPart | None = None
    """Set once a rank has finished."""


def _parse_marker(serialized: bytes) -> Marker:
    """A damaged marker comes back empty, and so still stands for its own upload."""
    with suppress(ValueError, TypeError, LookupError, RecursionError):
        values = json.loads(serialized)
        marker = Marker(*(values[key] for key in Marker._fields))
        names = [*map(OBJECT_NAME.fullmatch, marker.objects), *map(records.UPLOAD_ID.fullmatch, marker.uploads)]
        if all(names) and all(type(number) is int for number in (marker.highest, *marker.versions)):
            return marker if _is_part(marker.part) else marker._replace(part=None)
    return Marker()


def _is_part(part: Any) -> bool:
    """Whether it has the form of a `StoredPart`. The digests of its pieces check what it says."""
    with suppress(ValueError, TypeError, LookupError, AttributeError):
        numbers, objects = [part["base"], *part["differences"].values()], [*part["differences"]]
        for name, start, shape, kind, digest, changes_bytes, object_name, offset_bytes in part["pieces"]:
            if not (type(name) is str and _DIGEST.fullmatch(digest) and (kind == Item.WHOLE or object_name == "")):
                return False
            numbers += [*start, *shape, Item(kind).value, changes_bytes, offset_bytes]
            objects += [object_name] if kind == Item.WHOLE else []
        return type(part["tensors"]) is dict and are_counts(numbers) and all(map(OBJECT_NAME.fullmatch, objects))
    return False


class Retention:
    def __init__(self, objects: Objects, catalog: Catalog, indexes: Indexes) -> None:
        self._objects, self._catalog, self._indexes = objects, catalog, indexes

    def tagged(self, name: str, tag: str) -> int:
        """The version that a tag names, or 0 if there is no such tag."""
        if (serialized := self._objects.read(_tag_key(name, tag))) is None:
            return 0
        with suppress(ValueError, TypeError, LookupError, RecursionError):
            if type(number := json.loads(serialized)["version"]) is int and 0 < number < 1 << 63:
                return number
        message = f"the tag {tag} of {name} is damaged in the store, so nothing can tell its version."
        raise Error(Reason.DAMAGED_STORE, f"{message} Set it again, or remove it.", "DATA_LOSS")

    def tags(self, name: str) -> dict[str, int]:
        tags = self.tag_names(name)
        numbers = self._each(partial(self.tagged, name), tags)
        return {tag: number for tag, number in zip(tags, numbers, strict=True) if number}

    def tag_names(self, name: str) -> list[str]:
        return sorted(key[1] for own in self._objects.list(f"{TAGS}/{name}") if (key := _TAG_KEY.fullmatch(own.key)))

    def tag(self, name: str, tag: str, number: int) -> None:
        self._catalog.find(name, number)
        key = _marker_key(name, secrets.token_hex(16), _HOLDS)
        try:
            claimed_at = self._claim(name, key, number)
            self._objects.replace(_tag_key(name, tag), json.dumps({"version": number}).encode() + b"\n")
            if time.monotonic() > claimed_at + CLAIM_SECONDS / 2:  # A deleter may have taken it for a dead writer's.
                self._claim(name, key, number)
        finally:
            with suppress(Error):
                self._objects.delete(key)

    def _claim(self, name: str, key: str, number: int) -> float:
        """Waits until no deleter can miss the claim, and raises if the version is gone. Returns when it was made."""
        given_up = time.monotonic() + 2 * CLAIM_SECONDS
        while True:
            claimed_at = time.monotonic()
            self._write(key, Marker(versions=[number]))
            is_claimed = number in self._claimed(name, _FREES, key)
            self._catalog.find(name, number)
            if not is_claimed or claimed_at > given_up:
                return claimed_at
            time.sleep(_PAUSE_SECONDS)

    def untag(self, name: str, tag: str | None) -> bool:
        """Removes a tag, or for None every tag. Returns False if there was none to remove."""
        tags = [own for own in self.tag_names(name) if tag in (None, own)]
        for own in tags:
            self._objects.delete(_tag_key(name, own))
        return bool(tags)

    def _claimed(self, name: str, kind: str, own_key: str) -> set[int]:
        """The versions that taggers, or deleters, are at work on. The caller's new marker shows the store's clock."""
        written = {own.key: own.modified for own in self._objects.list(f"{MARKERS}/{name}")}
        oldest = written.get(own_key, time.time()) - CLAIM_SECONDS
        recent = [key for key, modified in written.items() if _is_marker(key, kind) and modified > oldest]
        return {number for marker in self._each(self._marker, recent) if marker for number in marker.versions}

    def delete(self, name: str, numbers: Iterable[int]) -> tuple[dict[int, Record | None], list[int]]:
        """Returns the versions that it deleted, with None for a damaged record, and those that it spared for a tag."""
        tagged, doomed, spared = set(self.tags(name).values()), dict[int, Record | None](), []
        for number in numbers:
            if number in tagged:
                spared.append(number)
            elif isinstance(record := self._catalog.read_if_sound(name, number), Tombstone):
                self._catalog.forget(name, number)
            else:
                doomed[number] = record
        if not doomed:
            return doomed, spared
        marker, checked_at = Marker(objects=self._objects_of(name, doomed), versions=list(doomed)), -math.inf
        key = _marker_key(name, secrets.token_hex(16), _FREES)
        for number, record in list(doomed.items()):
            if time.monotonic() > checked_at + CLAIM_SECONDS / 3:
                checked_at = time.monotonic()
                self._announce(name, key, marker)
                # A tagger writes its tag before it removes its marker.
                tagged = self._claimed(name, _HOLDS, key) | set(self.tags(name).values())
            if number in tagged:
                spared.append(number)
                del doomed[number]
            else:
                self._bury(name, number, record)
                if record and record.index_digest:  # Its publisher may have been killed before it could do this.
                    self._objects.delete(_marker_key(name, record.upload_id, _HOLDS))
        self._finish(name, {key: marker})
        return doomed, spared

    def _objects_of(self, name: str, versions: dict[int, Record | None]) -> set[str]:
        """The objects that these versions needed. For a damaged one that is not known, so it may be any."""
        sound = [Version(number, record) for number, record in versions.items() if record]
        known = self._each(self._needs, sound)
        names = set[str]().union(*filter(None, known))
        if (None in known or len(sound) < len(versions)) and self._catalog.is_whole(name, 0):
            # Format 1 has no markers, so a recent upload of that format may be a publish that is still running.
            oldest = time.time() - GARBAGE_SECONDS
            names |= {own for own, listed in self._listed_objects(name) if "-" in own or listed.modified < oldest}
        return names

    def _needs(self, version: Version) -> set[str] | None:
        """The objects that a version needs, or None if its index is damaged."""
        try:
            return self._indexes.objects_of(version)
        except Error as error:
            if error.reason not in (Reason.DAMAGED_STORE, Reason.MODEL_NOT_FOUND):
                raise
            return None if error.reason == Reason.DAMAGED_STORE else set()

    def _bury(self, name: str, number: int, record: Record | None) -> None:
        """Writes a tombstone. No object goes before that, unless the disk is full and it needs the room."""
        try:
            self._catalog.bury(name, number, record.publish_id if record else "")
        except Error as error:
            if error.reason != Reason.DISK_FULL or record is None:
                raise
            own = index_name(record.upload_id) if record.index_digest else f"{record.upload_id}.safetensors"
            self._objects.delete(records.object_key(name, own))
            self._catalog.bury(name, number, record.publish_id)

    def hold(self, name: str, marker_id: str, marker: Marker) -> None:
        """Writes a marker. Nothing that it names is freed from now on, though some may be gone already."""
        self._write(_marker_key(name, marker_id, _HOLDS), marker)

    def parts(self, name: str, marker_ids: Collection[str]) -> list[StoredPart | None]:
        """What these ranks stored. None for one that has not finished, or whose objects are no longer held."""
        keys = [_marker_key(name, marker_id, _HOLDS) for marker_id in marker_ids]
        return [marker.part if marker else None for marker in self._each(self._marker, keys)]

    def are_held(self, name: str, marker_ids: Collection[str]) -> bool:
        keys = set(self._marker_keys(name, _HOLDS) if marker_ids else ())
        return all(_marker_key(name, marker_id, _HOLDS) in keys for marker_id in marker_ids)

    def release(
        self, name: str, marker_ids: Collection[str], objects: Collection[str] = (), uploads: Collection[str] = ()
    ) -> None:
        """Removes markers, and frees whichever of these objects, and of these uploads' objects, nothing else needs."""
        work = {}
        if objects or uploads:
            key = _marker_key(name, secrets.token_hex(16), _FREES)
            work[key] = Marker(objects=objects, uploads=uploads)
            self._announce(name, key, work[key])
        self._each(self._objects.delete, [_marker_key(name, marker_id, _HOLDS) for marker_id in marker_ids])
        keys = [key for key in (self._marker_keys(name, _FREES) if marker_ids else ()) if key not in work]
        others = zip(keys, self._each(self._marker, keys), strict=True)
        # One that names versions is a deleter's, which may not have written its tombstones yet.
        self._finish(name, work | {key: marker for key, marker in others if marker and not marker.versions})

    def _announce(self, name: str, key: str, marker: Marker) -> bool:
        """Writes a marker of what is to be freed. False on a full disk, where deleting must work without one."""
        with records.ignoring(Reason.DISK_FULL):
            self._write(key, marker._replace(highest=max(marker.highest, self._catalog.highest_number(name))))
            return True
        return False

    def _finish(self, name: str, work: dict[str, Marker]) -> int:
        """Frees what these markers name, and leaves one marker for all that must wait. Returns how many it deleted."""
        if not work:
            return 0
        markers = list(work.values())
        objects = {own for marker in markers for own in marker.objects}
        if uploads := {own for marker in markers for own in marker.uploads}:
            objects |= {own for own, _ in self._listed_objects(name) if _upload_of(own) in uploads}
        unneeded, waiting = self._unneeded(name, objects)
        self._each(self._objects.delete, [records.object_key(name, own) for own in sorted(unneeded)])
        rest = {}
        if waiting:
            key = _marker_key(name, secrets.token_hex(16), _FREES)
            rest[key] = Marker(max(marker.highest for marker in markers), waiting)
            if (len(markers) == 1 and not markers[0].versions) or not self._announce(name, key, rest[key]):
                return len(unneeded)
        self._each(self._objects.delete, list(work))
        return len(unneeded) + self._finish(name, rest)

    def _unneeded(self, name: str, objects: set[str]) -> tuple[set[str], set[str]]:
        """Those that can be deleted, and those that must wait for a marker, or for a record that cannot be read."""
        unneeded, held, seen = set(objects), set[str](), 0
        highest, numbers = self._catalog.known(name)
        while unneeded:
            for needed in self._each(partial(self._needed_by, name), [number for number in numbers if number > seen]):
                if needed is None:
                    return set(), unneeded
                unneeded -= needed
            # A part's marker may go, and that of the publish which joins it come, unseen by one listing.
            for _ in range(2):
                held |= self._held(name, unneeded)
            seen, (highest, numbers) = highest, self._catalog.known(name)
            if highest == seen:
                break
        return unneeded - held, unneeded & held

    def _held(self, name: str, objects: set[str]) -> set[str]:
        keys, names, uploads = self._marker_keys(name, _HOLDS), set[str](), set[str]()
        for key, marker in zip(keys, self._each(self._marker, keys), strict=True):
            if marker:
                names.update(marker.objects)
                uploads.update(marker.uploads, [_upload_of(key.rpartition("/")[2])])
        return {own for own in objects if own in names or _upload_of(own) in uploads}

    def _needed_by(self, name: str, number: int) -> set[str] | None:
        """The objects that the version with this number needs, or None if that cannot be told."""
        record = None
        with records.ignoring(Reason.DAMAGED_STORE, Reason.NEWER_FORMAT):
            record = self._catalog.read(name, number)
        if isinstance(record, Tombstone):
            self._catalog.forget(name, number)
            return set()
        return self._needs(Version(number, record)) if record else None

    def collect_garbage(self) -> int:
        """Finishes the work of writers that were killed a day ago. Returns how many files it removed."""
        oldest, removed, abandoned = time.time() - GARBAGE_SECONDS, 0, dict[str, dict[str, Marker]]()
        is_whole = cache(self._catalog.is_whole)
        folders = MARKERS, TAGS, records.DAMAGED, records.VERSIONS
        for listed in [own for folder in folders for own in self._objects.list(folder) if own.modified < oldest]:
            if listed.key.endswith(PARTIAL_SUFFIX):
                self._objects.delete(listed.key)
                removed += 1
            elif (key := _MARKER_KEY.fullmatch(listed.key)) and (marker := self._marker(listed.key)):
                name, marker_id, kind = key.groups()
                if not is_whole(name, marker.highest):  # As in a store that is still being copied.
                    continue
                if kind == _HOLDS:
                    marker = Marker(marker.highest, marker.objects, [marker_id])
                    self._write(_marker_key(name, marker_id, _FREES), marker)
                    self._objects.delete(listed.key)
                abandoned.setdefault(name, {})[_marker_key(name, marker_id, _FREES)] = marker
        return removed + sum(self._finish(name, work) for name, work in abandoned.items())

    def _listed_objects(self, name: str) -> list[tuple[str, Listed]]:
        named = ((own.key.removeprefix(f"{BUNDLES}/{name}/"), own) for own in self._objects.list(f"{BUNDLES}/{name}"))
        return [(own, listed) for own, listed in named if OBJECT_NAME.fullmatch(own)]

    def _marker_keys(self, name: str, kind: str) -> list[str]:
        return [own.key for own in self._objects.list(f"{MARKERS}/{name}") if _is_marker(own.key, kind)]

    def _marker(self, key: str) -> Marker | None:
        serialized = self._objects.read(key)
        return None if serialized is None else _parse_marker(serialized)

    def _write(self, key: str, marker: Marker) -> None:
        self._objects.replace(key, json.dumps(marker._asdict(), default=sorted).encode())

    def _each(self, work: Callable[[Argument], Result], items: Collection[Argument]) -> list[Result]:
        return side_by_side(self._objects, work, items)


def _tag_key(name: str, tag: str) -> str:
    return f"{TAGS}/{name}/{tag}.json"


def _marker_key(name: str, marker_id: str, kind: str) -> str:
    return f"{MARKERS}/{name}/{marker_id}.{kind}.json"


def _is_marker(key: str, kind: str) -> bool:
    return (found := _MARKER_KEY.fullmatch(key)) is not None and found[3] == kind


def _upload_of(object_name: str) -> str:
    return object_name[:32]
