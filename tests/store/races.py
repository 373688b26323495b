"""Actors that race on one model, and an object store in memory that lets them take turns, one request at a time.

The actors drive the store's real code. What must hold is checked from the stored bytes, after every write.
"""

import gzip
import json
import random
import secrets
import threading
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial

import numpy as np
import xxhash

from fuzz.store import SESSION, Memory, item, store_on, tensors_of
from restride import Error
from restride.v1.model_pb2 import PublishHeader, TagRequest
from restride_server.store import catalog, objects, publishing, receiving, retention, transfers
from restride_server.store.objects import Listed
from restride_server.store.planner import Planner

NAME = "m"
SHAPE = 2, 48
"""A difference is about half as large as a row, so pieces are soon stored whole again."""
DAY_SECONDS = 25 * 3600


def live_records(contents):
    found = {int(key[-17:-5]): json.loads(data) for key, data in contents.items() if key.startswith("versions/m/")}
    return {number: record for number, record in sorted(found.items()) if "deleted" not in record}


def needed_keys(contents, record):
    key = f"bundles/m/{record['upload_id']}-index.json.gz"
    assert key in contents, "a live version lacks an object"
    index = json.loads(gzip.decompress(contents[key]))
    names = [piece["object"] for pieces in index["tensors"].values() for piece in pieces]
    names += [file["object"] for file in index["files"].values()]
    names += [name for generation in index["history"] for name in generation["differences"]]
    return {key, *(f"bundles/m/{name}" for name in names)}


def check_sound(contents):
    records = live_records(contents)
    for record in records.values():
        assert needed_keys(contents, record) <= contents.keys(), "a live version lacks an object"
    steps = [record["step"] for record in records.values() if record["step"] is not None]
    assert steps == sorted(set(steps)), "steps are out of order"
    for key, data in contents.items():
        assert not key.startswith("tags/") or json.loads(data)["version"] in records, "a tag names a deleted version"
        assert not key.startswith("damaged/"), "a race was taken for damage"


def check_tidy(contents):
    needed = set().union(*(needed_keys(contents, record) for record in live_records(contents).values()))
    left = [key for key in contents if not key.startswith(("versions/m/", "tags/")) and key not in needed]
    assert not left, f"something is left behind: {left}"


class Actors:
    """Each public method takes a `ModelStore`, and does what a server does for one client."""

    def __init__(self, chance):
        self.chance, self.published, self.acknowledged = chance, {}, {}
        self.may_delete = set()
        self._pieces, self._attempts, self.unjoined = {}, [], []

    def plain(self, store):
        self._publish(store, self._header(), has_differences=False)

    def differences(self, store):
        self._publish(store, self._header())

    def keep(self, store):
        self._publish(store, self._header(keep=self.chance.choice([1, 1, 2])))

    def ranks(self, store):
        header = self._header(keep=self.chance.choice([0, 0, 1]))
        try:
            self._store_parts(store, header)
            self._publish(store, header)
        except Error:
            self._abandon(store, header)
            raise

    def parts(self, store):
        """Leaves them for `join` and `abandon`."""
        self._store_parts(store, header := self._header())
        self.unjoined.append(header)

    def join(self, store):
        """Each call makes a version of its own."""
        for given in self.unjoined[-1:]:
            header = self._header(part_ids=given.part_ids)
            self.published[header.publish_id] = self.published[given.publish_id]
            self._publish(store, header)

    def abandon(self, store):
        for header in self.unjoined[-1:]:
            self._abandon(store, header)

    def repeat(self, store):
        """Makes another attempt of the latest publish, whose first may still be running."""
        for header in self._attempts[-1:]:
            self._publish(store, header)

    def delete(self, store):
        self.may_delete.add(number := self._recent(store))
        store.delete(NAME, number)

    def delete_all(self, store):
        self.may_delete.update(range(100))
        store.delete(NAME, None)

    def tag(self, store):
        store.tag(TagRequest(name=NAME, tag=self.chance.choice(["prod", "best"]), version=self._recent(store)))

    def untag(self, store):
        store.tag(TagRequest(name=NAME, tag="prod", removes=True))

    def collect(self, store):
        store.retention.collect_garbage()

    def perform(self, role, store):
        try:
            getattr(self, role)(store)
        except Error as error:
            reasons = {"STORE_UNAVAILABLE", "STALE_STEP"}
            if role in ("ranks", "join", "repeat"):
                reasons |= {"BASE_CHANGED", "PUBLISH_EXPIRED"}
            if role in ("delete", "delete_all", "tag", "untag"):
                reasons |= {"MODEL_NOT_FOUND", "VERSION_TAGGED"}
            if error.reason not in reasons:
                raise

    def check_outcomes(self, contents):
        made = {int(key[-17:-5]): json.loads(data) for key, data in contents.items() if key.startswith("versions/m/")}
        ids = {number: record.get("publish_id") or record["deleted"] for number, record in made.items()}
        assert sorted(ids) == list(range(1, len(ids) + 1)), "the numbers have a gap"
        assert len(set(ids.values())) == len(ids), "a publish made two versions"
        assert self.acknowledged.items() <= ids.items(), "an acknowledged version is another's"
        assert made.keys() - live_records(contents).keys() <= self.may_delete, "a version is lost"

    def check_tensors(self, store, number, record):
        expected = {name: tensor.tobytes() for name, tensor in self.published[record["publish_id"]].items()}
        assert tensors_of(store, NAME, number) == expected, "a version differs from what was published"

    def _recent(self, store):
        return max(1, store.catalog.highest_number(NAME) - self.chance.choice([0, 0, 0, 1]))

    def _header(self, **fields):
        serial, publish_id = len(self.published) + 1, secrets.token_hex(16)
        model = {name: np.full(SHAPE, ord(name[0]), np.uint8) for name in ("frozen", "trained")}
        model["trained"][: self.chance.choice([1, 2]), 0] = serial
        self.published[publish_id] = model
        tensors = [{"name": name, "tensor": {"dtype": "DATA_TYPE_UINT8", "shape": SHAPE}} for name in model]
        step = self.chance.choice([None, serial, serial])
        return PublishHeader(name=NAME, publish_id=publish_id, tensors=tensors, sends_items=True, step=step, **fields)

    def _store_parts(self, store, header):
        for row in range(SHAPE[0]):
            pieces = [{"tensor": tensor, "start": [row, 0], "shape": [1, SHAPE[1]]} for tensor in range(2)]
            part = PublishHeader(name=NAME, tensors=header.tensors, sends_items=True, part={"pieces": pieces})
            rows = [tensor[row] for tensor in self.published[header.publish_id].values()]
            header.part_ids.append(self._call(store, part, rows).part_id)

    def _abandon(self, store, header):
        self._call(store, PublishHeader(name=NAME, part_ids=header.part_ids, sends_items=True, abandons_parts=True), [])

    def _publish(self, store, header, has_differences=True):
        pieces = [] if header.part_ids else self.published[header.publish_id].values()
        number = self._call(store, header, pieces, has_differences).version
        assert self.acknowledged.setdefault(number, header.publish_id) == header.publish_id
        if header.keep:
            self.may_delete.update(range(number - header.keep + 1))
        store.keep_newest(NAME, header.keep, number)

    def _call(self, store, header, pieces, has_differences=True):
        with closing(publishing.new_attempt(store, PublishHeader.FromString(header.SerializeToString()))) as attempt:
            if outcome := attempt.begin(SESSION, Planner()):
                return outcome
            if header.publish_id and not header.HasField("after_version"):
                self._attempts.append(again := PublishHeader(after_version=attempt.after_version))
                again.MergeFrom(header)
            items, digests = [], attempt.base_digests
            for at, new in enumerate(piece.tobytes() for piece in pieces):
                old = self._pieces.get(digests[16 * at : 16 * at + 16])
                items.append(memoryview(item(new, old if has_differences or old == new else None)))
                self._pieces[xxhash.xxh3_128_digest(new)] = new
            attempt.receive(SESSION, items)
            return attempt.commit(SESSION, Planner())


class Killed(BaseException):
    pass


class _Turn(threading.Thread):
    def __init__(self, role, work):
        super().__init__(target=work, name=role, daemon=True)
        self.go, self.is_dead, self.is_asleep = threading.Semaphore(0), False, False


class _Deferred:
    """A thread pool whose tasks run in the thread that waits for them, so that a seed fixes their order."""

    def __init__(self, *_):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    shutdown, map = lambda *_, **__: None, staticmethod(map)

    def submit(self, work, *arguments):
        future = Future()
        future.work = partial(work, *arguments)
        return future

    @staticmethod
    def wait(futures, *_):
        for future in futures:
            if not future.done():
                future.set_result(future.work())


class World(Memory):
    """The object store, the clock and the scheduler. Only one actor runs at a time.

    A listing takes several turns, and may or may not show a key that comes or goes meanwhile. With faults, any request
    may be an actor's last, or fail, before or after it takes effect.
    """

    def __init__(self, seed, folder, patch):
        super().__init__()
        self.chance, self.folder, self.trace = random.Random(seed), folder, []
        self.actors, self.fault_count = Actors(self.chance), 0
        self._now, self._modified, self._turns, self._failures = 1e9, {}, [], []
        self._is_folder, self._fault_share = self.chance.random() < 0.5, 0
        self._skew_seconds = self.chance.choice([0, -600, 600])
        self._switch_share = self.chance.choice([0.05, 0.1, 0.2, 0.4])
        patch.setattr(secrets, "token_hex", lambda size_bytes: self.chance.randbytes(size_bytes).hex())
        for module in objects, transfers:
            patch.setattr(module, "ThreadPoolExecutor", _Deferred)
        patch.setattr(transfers, "wait", _Deferred.wait)
        patch.setattr(receiving, "_LEAST_FILE_BYTES", 1)
        for module in retention, publishing, catalog:
            patch.setattr(module, "time", self)
        # Actors on one replica share what it remembers.
        self.replicas = [store_on(self, folder / str(number)) for number in range(self.chance.choice([1, 2, 4]))]

    def race(self, roles, fault_share=0):
        self._fault_share, self._ended = fault_share, threading.Semaphore(0)
        self._turns = [_Turn(role, partial(self._act, role, self.chance.choice(self.replicas))) for role in roles]
        threads = self._turns.copy()
        for thread in threads:
            thread.start()
        self._pass_on()
        assert self._ended.acquire(timeout=120), "the actors wait for each other"
        for thread in threads:
            thread.join()
        if self._failures:
            raise self._failures[0]
        self.actors.check_outcomes(self.contents)

    def _act(self, role, store):
        (turn := threading.current_thread()).go.acquire()
        try:
            with suppress(Killed):
                self.actors.perform(role, store)
        except BaseException as error:
            self._failures.append(error)
        self._turns.remove(turn)
        self._pass_on()

    def _pass_on(self):
        (self.chance.choice(self._turns).go if self._turns else self._ended).release()

    def _yield(self):
        self._pass_on()
        threading.current_thread().go.acquire()

    def _request(self, verb, key, effect):
        if (turn := threading.current_thread()) not in self._turns:
            return effect()
        is_write = verb not in ("read", "list")
        # Most reads commute with most requests, so a turn ends more often beside a write or a listing.
        if not turn.is_dead and self.chance.random() < self._switch_share * (1 if verb == "read" else 2):
            self._yield()
        if turn.is_dead or self._failures:
            raise Killed
        has_fault = self.chance.random() < self._fault_share * (3 if is_write else 1)
        if not has_fault or self.chance.random() < 0.5:
            self.trace.append(f"{turn.name}#{turn.native_id % 100} {verb} {key}")
            result = effect()
            if is_write:
                self._check(verb, key)
        if has_fault:
            self.fault_count += 1
            turn.is_dead = self.chance.random() < 0.7
            self.trace.append(f"{turn.name}#{turn.native_id % 100} {'is killed' if turn.is_dead else 'fails'}")
            raise Killed if turn.is_dead else Error("STORE_UNAVAILABLE", "the answer is lost.", "UNAVAILABLE")
        return result

    def _check(self, verb, key):
        if verb == "upload" or key.startswith("markers/") or key.endswith(".partial"):
            return
        try:
            check_sound(self.contents)
            # No object ever changes, so a version that is right once stays so while it has them all.
            if verb == "create" and (record := live_records(self.contents).get(number := int(key[-17:-5]))):
                self.actors.check_tensors(
                    store_on(_Folder(self.contents), self.folder / f"cold-{number}"), number, record
                )
        except BaseException as error:
            self._failures.append(error)
            raise Killed from None

    def _write(self, key, data, only_new=False):
        if key in self.contents and only_new:
            return False
        self.contents[key], self._modified[key] = data, self._now + self._skew_seconds
        return True

    def read(self, key):
        return self._request("read", key, partial(self.contents.get, key))

    def create(self, key, data):
        return self._request("create", key, partial(self._write, key, data, only_new=True))

    def replace(self, key, data):
        self._request("replace", key, partial(self._write, key, data))

    def delete(self, key):
        self._request("delete", key, partial(self.contents.pop, key, None))

    def upload(self, key, parts, most_bytes):
        assert self._request("upload", key, partial(self._write, key, b"".join(parts), only_new=True))

    def list(self, prefix):
        def page(parity):
            keys = [key for key in self.contents if key.startswith(f"{prefix}/")]
            keys = [key for key in keys if xxhash.xxh32_intdigest(key.encode(), salt) % 2 == parity]
            return [Listed(key, len(self.contents[key]), self._modified[key]) for key in keys]

        salt = self.chance.getrandbits(32)
        return iter([listed for parity in (0, 1) for listed in self._request("list", prefix, partial(page, parity))])

    def path_of(self, key):
        return self.folder.parent / key if self._is_folder else None

    def time(self):
        return self._now

    monotonic = time

    def sleep(self, seconds):
        """Time passes only while no actor has anything else to do, so none outlasts its claim."""
        if (turn := threading.current_thread()) not in self._turns:
            self._now += seconds
            return
        turn.is_asleep = True
        self._now += 10 * all(own.is_asleep for own in self._turns)
        self._yield()
        turn.is_asleep = False


class _Folder(Memory):
    """Its readers need no threads."""

    def path_of(self, key):
        return key or "."
