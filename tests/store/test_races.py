"""Publishing, `keep`, deleting, tagging and collecting, in many interleavings, and with actors killed at any step."""

import itertools
import random
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest

from fuzz.store import SESSION
from restride import Error
from restride_server.store import retention
from restride_server.store.catalog import Catalog
from restride_server.store.models import ModelStore
from restride_server.store.planner import Planner
from restride_server.store.publishing import new_attempt
from restride_server.store.retention import Marker, Retention
from tests.refusals import refused
from tests.store.races import DAY_SECONDS, Actors, World, check_sound, check_tidy, live_records

pytestmark = pytest.mark.filterwarnings("ignore:.*older versions still take up space")

FOLDERS = "versions", "bundles", "markers", "tags", "damaged"
ROLES = ["plain", "differences", "keep", "keep", "ranks", "repeat", "delete", "delete", "delete_all", "tag", "untag"]
# Who goes first, one after another, and who then races.
SCENES = {
    "publish and delete": ("plain", "differences delete"),
    "keep": ("plain differences", "keep keep differences"),
    "tag and delete": ("plain", "tag delete"),
    "tag and keep": ("plain differences", "tag tag keep untag"),
    "steps": ("", "plain plain plain"),
    "repeats": ("plain", "keep repeat repeat delete"),
    "ranks": ("ranks", "ranks repeat keep delete"),
    "join and abandon": ("parts", "join abandon"),
    "parts used twice": ("ranks parts", "join join abandon delete"),
}


@contextmanager
def new_world(seed, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        world = World(seed, tmp_path / "caches", patch)
        try:
            yield world
        except BaseException as error:
            error.add_note("\n".join([f"The seed is {seed}. The last requests were:", *world.trace[-150:]]))
            raise
        finally:
            shutil.rmtree(world.folder, ignore_errors=True)


def play(scene, seed, tmp_path, has_faults):
    with new_world(seed, tmp_path) as world:
        chance = world.chance
        if scene in SCENES:
            first, racing = map(str.split, SCENES[scene])
        else:
            first = chance.choices(["plain", "differences", "ranks", "tag"], k=chance.randrange(4))
            racing = chance.choices(ROLES, k=chance.randint(2, 5))
        for role in first:
            world.race([role])
        world.race(racing, 0.01 * has_faults)
        if world.fault_count:
            # Collectors meet what the dead left, while others go on, and may be killed in their turn.
            world.sleep(chance.choice([0, DAY_SECONDS, DAY_SECONDS]))
            world.race(["collect", "collect", *chance.choices([*racing, *ROLES], k=2)], chance.choice([0, 0.01]))
            world.sleep(DAY_SECONDS)
            world.race(["collect"])
        check_tidy(world.contents)


@pytest.mark.parametrize("has_faults", [False, True], ids=["sound", "faults"])
@pytest.mark.parametrize("scene", [*SCENES, "any"])
@pytest.mark.parametrize(
    "seeds", [range(20), pytest.param(range(20, 600), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_no_interleaving_harms_a_version_or_leaves_garbage(seeds, scene, has_faults, tmp_path):
    for seed in seeds:
        play(scene, seed, tmp_path, has_faults)


def skipped(owner, name, caller, answer=lambda *_: None):
    """Has a method give `answer` in place of its own, where `caller` calls it."""
    real = getattr(owner, name)
    return owner, name, lambda *given: (answer if sys._getframe(1).f_code.co_name == caller else real)(*given)


def stale(owner, name):
    """Has a method repeat its first answer to each call of a function."""
    real, answers = getattr(owner, name), {}
    return owner, name, lambda *given: answers.setdefault(sys._getframe(1), real(*given))


def bare_hold(self, name, marker_id, marker, hold=Retention.hold):
    hold(self, name, marker_id, Marker(marker.highest, part=marker.part))


LACKS, STRAY_TAG, LEFT = "lacks an object|is damaged", "tag names a deleted", "left behind"
OMISSIONS = {
    "the base in a marker": ((Retention, "hold", bare_hold), "publish and delete", LACKS),
    "the parts in a marker": ((Retention, "hold", bare_hold), "join and abandon", LACKS),
    "the check of the base": (skipped(Catalog, "has", "_take_base", lambda *_: True), "publish and delete", LACKS),
    "the check of the parts": ((Retention, "are_held", lambda *_: True), "join and abandon", LACKS),
    "the look for new records": (stale(Catalog, "known"), "publish and delete", LACKS),
    "the tagger's marker": (skipped(Retention, "_write", "_claim"), "tag and delete", STRAY_TAG),
    "the tagger's wait": (skipped(Retention, "_claimed", "_claim", lambda *_: ()), "tag and delete", STRAY_TAG),
    "the tagger's check": (skipped(Catalog, "find", "_claim"), "tag and delete", STRAY_TAG),
    "the deleter's marker": (skipped(Retention, "_announce", "delete"), "tag and delete", STRAY_TAG),
    "the check of the step": (skipped(Catalog, "check_step", "commit"), "steps", "out of order"),
    "the work of others": (skipped(Retention, "_marker_keys", "release", lambda *_: []), "join and abandon", LEFT),
}


@pytest.mark.parametrize("omission", OMISSIONS)
def test_the_races_find_the_harm_of_leaving_out(omission, tmp_path, monkeypatch):
    change, scene, harm = OMISSIONS[omission]
    monkeypatch.setattr(*change)
    for seed in range(1000):
        try:
            play(scene, seed, tmp_path, has_faults=False)
        except (AssertionError, Error) as error:
            if re.search(harm, str(error)):  # One omission may do several kinds.
                return
    pytest.fail("no race shows it")


def test_parts_that_are_joined_again_while_their_first_version_is_freed_stay_whole(tmp_path, monkeypatch):
    """Chance would take too long to find this order."""
    with new_world(0, tmp_path) as world, ExitStack() as stack:
        store, actors, keys_of, joins = world.replicas[0], world.actors, Retention._marker_keys, []
        actors.parts(store)
        with monkeypatch.context() as patch:
            patch.setattr(Retention, "release", lambda *_: None)
            actors.join(store)

        def listing(self, *given):
            keys = keys_of(self, *given)
            monkeypatch.setattr(Retention, "_marker_keys", keys_of)
            joins.append(stack.enter_context(closing(new_attempt(store, actors.unjoined[0]))))
            joins[0].begin(SESSION, Planner())
            joins[0].receive(SESSION, [])
            actors.abandon(store)
            return keys

        actors.unjoined[0].ClearField("step")
        monkeypatch.setattr(Retention, "_marker_keys", listing)
        store.delete("m", 1)
        assert joins[0].commit(SESSION, Planner()).version == 2
        stack.close()
        check_sound(world.contents)
        check_tidy(world.contents)


def test_a_tagger_that_outlasts_its_claim_does_not_acknowledge_a_deleted_version(tmp_path, monkeypatch):
    with new_world(0, tmp_path) as world:
        world.race(["plain"])
        store, replace = world.replicas[0], world.replace

        def stalling(key, data):
            if key.startswith("tags/"):
                world.sleep(2 * retention.CLAIM_SECONDS)
                store.delete("m", 1)
            replace(key, data)

        monkeypatch.setattr(world, "replace", stalling)
        with refused("MODEL_NOT_FOUND"):
            store.retention.tag("m", "prod", 1)


def test_what_waits_for_a_damaged_record_has_one_marker_and_goes_with_that_record(tmp_path):
    with new_world(0, tmp_path) as world:
        store, actors = world.replicas[0], world.actors
        actors.plain(store)
        actors.plain(store)
        world.contents["versions/m/000000000001.json"] = b"damaged"
        for number in range(2, 8):
            actors.differences(store)
            store.delete("m", number)
            assert len(list(world.list("markers"))) <= 2
        store.delete("m", 1)
        actors.differences(store)
        check_sound(world.contents)
        check_tidy(world.contents)


def test_the_same_actors_race_on_s3(s3, tmp_path):
    location, actors = s3.new_store(), Actors(random.Random(0))
    replicas = [ModelStore(location, tmp_path / str(number)) for number in range(3)]
    objects = replicas[0].objects
    actors.ranks(replicas[0])
    with ThreadPoolExecutor(4) as pool:
        for roles in "keep tag delete differences", "ranks delete tag keep", "keep repeat untag collect":
            list(pool.map(actors.perform, roles.split(), itertools.cycle(replicas)))
            keys = [listed.key for folder in FOLDERS for listed in objects.list(folder)]
            contents = dict(zip(keys, pool.map(objects.read, keys), strict=True))
            check_sound(contents)
            check_tidy(contents)
            actors.check_outcomes(contents)
            for number, record in live_records(contents).items():
                actors.check_tensors(ModelStore(location, tmp_path / f"cold-{number}"), number, record)
    assert len(actors.acknowledged) > 2
