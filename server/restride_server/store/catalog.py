"""The versions of each model, and their numbers.

A version exists once its record does, and a record is only ever created where there is none. A publisher tries the
numbers in turn, so they have no gaps and no two publishers get the same. Deleting leaves a tombstone in the record's
place: if the key were freed, a slow publisher could create it again.

A repeated publish must not make a second version, even if its first attempt is still running on another server. So each
attempt starts from a number that was taken before the first began, and reads every record that it passes. For example,
attempts A and B of one publish both start from 4, and another publisher takes 5. Both read 5 and try to create 6. A
wins. B reads 6, finds its own id there, and answers 6.

With no gaps, and tombstones that stay, a process need list a name only once. From then on it reads the next number.
"""

import itertools
import random
import secrets
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from restride.errors import Error, InputError, sanitize
from restride.reasons import Reason
from restride_server.store import records
from restride_server.store.objects import PARTIAL_SUFFIX, Listed, Objects, cannot_create
from restride_server.store.records import TOMBSTONE_SIZES_BYTES, Record, Tombstone

_MOST_HISTORIES = 10_000
_MOST_READS = 16
"""Of one name's records, to catch up with it or to check its listing."""
_MOST_MISSED = 256
_USUAL_TOMBSTONE_BYTES = len(Tombstone("0" * 32).serialized())
_CONFLICT_PAUSES_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 0.0)
_LISTED_VERSIONS = 8


class Version(NamedTuple):
    number: int
    """0 until it is committed."""
    record: Record

    def __str__(self) -> str:
        return f"{self.record.name}@{self.number}" if self.number else self.record.name


class _History(NamedTuple):
    highest: int
    numbers: list[int]
    """Those that were not deleted when they were last seen, ascending."""


class Catalog:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._histories: dict[str, _History] = {}
        """Threads replace an entry, and never change one. An older entry is still true, and only costs reads."""
        self._is_probed = False

    def models(self) -> dict[str, list[int]]:
        found = _record_sizes(self._objects.list(records.VERSIONS))
        return {name: numbers for name in sorted(found) if (numbers := self.note_listing(name, found[name]))}

    def versions(self, name: str) -> list[int]:
        return self._listed(name).numbers

    def highest_number(self, name: str) -> int:
        """The highest number that any version has had, even a deleted one."""
        return self._history(name).highest

    def known(self, name: str) -> tuple[int, list[int]]:
        """The highest number, and the versions up to it, of which other processes may have deleted some."""
        return self._history(name)

    def newest_number(self, name: str) -> int:
        """0 if the model has no version."""
        numbers = self._history(name).numbers
        return numbers[-1] if numbers else 0

    def superseded(self, name: str, published: int, count: int) -> list[int]:
        """The versions before the newest `count` up to `published`, provided that it still exists."""
        numbers = [number for number in self._history(name).numbers if number <= published]
        if len(numbers) <= count or not self.has(name, published):
            return []
        # Another process may have deleted one that would count as kept.
        kept = list(itertools.islice((number for number in reversed(numbers) if self.has(name, number)), count))
        return [number for number in numbers if number < min(kept, default=0)]

    def has(self, name: str, number: int) -> bool:
        """Whether the version exists, even if it is damaged."""
        return _is_live(self._raw(name, number))

    def is_whole(self, name: str, highest: int) -> bool:
        """Whether every number has its record or a true tombstone, up to `highest` at least. It reads them all."""
        known, numbers = self._listed(name)
        others = (self._raw(name, number) for number in {*range(1, max(highest, known) + 1)}.difference(numbers))
        return all(serialized is not None and not _is_live(serialized) for serialized in others)

    def note_listing(self, name: str, sizes_bytes: dict[int, int]) -> list[int]:
        """Remembers and returns the versions in a listing. A record that was cut short looks like a tombstone."""
        numbers = {number for number, size_bytes in sizes_bytes.items() if size_bytes not in TOMBSTONE_SIZES_BYTES}
        newest, small = max(numbers, default=0), sorted(sizes_bytes.keys() - numbers)
        later = [number for number in small if number > newest]
        unusual = [number for number in small if sizes_bytes[number] != _USUAL_TOMBSTONE_BYTES]
        # A folder's listing may miss a record that came meanwhile, and yet show the next.
        highest = max(sizes_bytes, default=0)
        missed = set(range(1, highest)[-_MOST_MISSED:]) - sizes_bytes.keys()
        doubtful = {*later[-_MOST_READS:], *unusual[-_MOST_READS:], *missed}
        numbers |= {number for number in doubtful if self.has(name, number)}
        if len(self._histories) >= _MOST_HISTORIES:
            self._histories.clear()
        self._histories[name] = _History(highest, sorted(numbers))
        return sorted(numbers)

    def _listed(self, name: str) -> _History:
        sizes_bytes = _record_sizes(self._objects.list(f"{records.VERSIONS}/{name}")).get(name, {})
        return _History(max(sizes_bytes, default=0), self.note_listing(name, sizes_bytes))

    def _history(self, name: str) -> _History:
        """What is known of a name, with its highest number and its newest version brought up to date."""
        known, numbers = self._histories.get(name, (0, []))
        # If the record is gone, the store was replaced.
        if not known or (last := self._raw(name, known)) is None:
            return self._listed(name)
        read = {known: last}
        while (following := self._raw(name, known + len(read))) is not None:
            if len(read) > _MOST_READS:
                return self._listed(name)
            read[known + len(read)] = following
        highest, numbers = max(read), numbers[: bisect_left(numbers, known)]
        numbers += [number for number, serialized in read.items() if _is_live(serialized)]
        for _ in range(_MOST_READS):
            if not numbers or numbers[-1] in read or self.has(name, numbers[-1]):
                history = self._histories[name] = _History(highest, numbers)
                return history
            numbers.pop()
        return self._listed(name)

    def find(self, name: str, number: int) -> Version:
        """The version with this number, or for 0 the newest."""
        while True:
            wanted = number or self.newest_number(name)
            record = self.read(name, wanted) if wanted else None
            if isinstance(record, Record):
                return Version(wanted, record)
            # Otherwise the newest was deleted just now.
            if number or not wanted:
                raise self.not_found(name, number)

    def read(self, name: str, number: int) -> Record | Tombstone | None:
        serialized = self._raw(name, number)
        return None if serialized is None else records.parse(name, number, serialized)

    def number_of(self, name: str, publish_id: str, after: int) -> int | None:
        """The version that an earlier attempt of this publish made."""
        for number in itertools.count(after + 1):
            if (serialized := self._raw(name, number)) is None:
                break
            if _was_made_by(serialized, publish_id):
                return number
        return None

    def commit(self, record: Record, after: int, step: int | None = None) -> tuple[int, bool]:
        """Makes a version visible. Returns its number, and whether its record is this one or an earlier attempt's.

        A number is taken only after every lower one has been, so no version can slip in after the step is checked.
        """
        serialized, number = record.serialized(), after + 1
        while True:
            found = self._raw(record.name, number)
            if found is None:
                self.check_step(record.name, step, number - 1)
                found = self._create(records.record_key(record.name, number), serialized)
            if _was_made_by(found, record.publish_id):
                return number, found == serialized
            number += 1

    def check_step(self, name: str, step: int | None, highest: int) -> None:
        """Refuses a step that is not above that of the newest version with one, among those up to `highest`."""
        if step is None:
            return
        for number in reversed(self._history(name).numbers):
            record = self.read_if_sound(name, number) if number <= highest else None
            if isinstance(record, Record) and record.step is not None:
                if step > record.step:
                    return
                raise InputError(
                    Reason.STALE_STEP,
                    f"the step is {step}, but {name}@{number} is of step {record.step}. If another trainer publishes "
                    "under this name, stop it. To go back to an earlier step, pass force=True (--force).",
                    "FAILED_PRECONDITION",
                )

    def read_if_sound(self, name: str, number: int) -> Record | Tombstone | None:
        with records.ignoring(Reason.DAMAGED_STORE):
            return self.read(name, number)
        return None

    def probe(self) -> None:
        """Refuses a store that would let two publishers create one record. Only the first call costs anything."""
        if self._is_probed:
            return
        key = f"{records.VERSIONS}/{secrets.token_hex(8)}{PARTIAL_SUFFIX}"
        try:
            self._create(key, b"first")
            if self._objects.create(key, b"second"):
                raise cannot_create(self._objects, "it ignores If-None-Match, and overwrites an object that exists")
        finally:
            with suppress(Error):
                self._objects.delete(key)
        self._is_probed = True

    def _create(self, key: str, data: bytes) -> bytes:
        """Returns what the key then holds. S3 also turns a writer away while another is at work, which may yet fail."""
        for pause_seconds in _CONFLICT_PAUSES_SECONDS:
            if self._objects.create(key, data):
                return data
            if (found := self._objects.read(key)) is not None:
                return found
            time.sleep(pause_seconds * random.uniform(0.5, 1))
        message = f"the store at {sanitize(self._objects)} keeps reporting a conflict for {key}, which does not exist."
        raise Error(Reason.STORE_UNAVAILABLE, f"{message} Publish again later.", "UNAVAILABLE")

    def bury(self, name: str, number: int, publish_id: str) -> None:
        """Replaces a record with a tombstone."""
        self._objects.replace(records.record_key(name, number), Tombstone(publish_id).serialized())
        self.forget(name, number)

    def forget(self, name: str, number: int) -> None:
        """Notes that a version has been deleted."""
        highest, numbers = self._histories.get(name, (0, []))
        if number in numbers:
            at = numbers.index(number)
            self._histories[name] = _History(highest, numbers[:at] + numbers[at + 1 :])

    def not_found(self, name: str, number: int) -> InputError:
        versions = self.versions(name)
        if not versions:
            message = f"the store has no model named {name}. `restride list` shows those that it has."
        else:
            listed = ", ".join(map(str, versions[-_LISTED_VERSIONS:]))
            listed = f"..., {listed}" if len(versions) > _LISTED_VERSIONS else listed
            noun = "versions" if len(versions) > 1 else "version"
            fate = "does not exist" if self._raw(name, number) is None else "was deleted"
            message = f"version {number} of {name} {fate}. The store has {noun} {listed}."
        return InputError(Reason.MODEL_NOT_FOUND, message, "NOT_FOUND")

    def _raw(self, name: str, number: int) -> bytes | None:
        return self._objects.read(records.record_key(name, number))


def _record_sizes(listing: Iterable[Listed]) -> dict[str, dict[int, int]]:
    """The size of each record and tombstone, by name and number."""
    sizes_bytes: dict[str, dict[int, int]] = defaultdict(dict)
    for listed in listing:
        if key := records.RECORD_KEY.fullmatch(listed.key):
            sizes_bytes[key[1]][int(key[2])] = listed.size_bytes
    return sizes_bytes


def _is_live(serialized: bytes | None) -> bool:
    if serialized is not None and len(serialized) in TOMBSTONE_SIZES_BYTES:
        with suppress(Error):
            return not isinstance(records.parse("", 0, serialized), Tombstone)
    return serialized is not None


def _was_made_by(serialized: bytes, publish_id: str) -> bool:
    """Whether a record is this publish's. It is not parsed, since another's may be damaged or of a newer format."""
    return any(f'"{key}": "{publish_id}"'.encode() in serialized for key in ("publish_id", "deleted"))
