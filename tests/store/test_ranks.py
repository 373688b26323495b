"""Publishing DTensors, in real gloo processes."""

import json
import multiprocessing

import numpy as np
import pytest

import restride
from tests.servers import start_server
from tests.store import trainers
from tests.store.test_format import described, read

WORLD = 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Once the ranks have run."""
    folder, context = tmp_path_factory.mktemp("trainers"), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torch._inductor", trainers.__name__])
    with start_server("--store", folder / "store", "--cache-dir", folder / "cache") as server:
        given = WORLD, folder, server.address, folder / "store"
        processes = [context.Process(target=trainers.run, args=(rank, *given), daemon=True) for rank in range(WORLD)]
        for process in processes:
            process.start()
        for process in processes:
            process.join(180)
            process.kill()
    return folder


@pytest.mark.parametrize("case", [case.__name__ for case in trainers.CASES])
def test_every_rank_gets_the_same_outcome(folder, case):
    ranks = [rank for rank in range(WORLD) if rank != 1 or "dies" not in case]
    failures = [json.loads((folder / f"{rank}.json").read_text()).get(case, "it did not run") for rank in ranks]
    assert not any(failures), "\n".join(dict.fromkeys(failures))


@pytest.mark.parametrize("name", ["net", "placed", "dense"])
@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_the_pieces_in_the_store_give_what_the_server_joined(folder, name, kind, tmp_path, request):
    location = request.getfixturevalue("s3").upload(folder / "store") if kind == "s3" else folder / "store"
    joined = restride.connect(store=folder / "store", cache_dir=folder / "cache").fetch(name)
    fetched = restride.connect(store=location, cache_dir=tmp_path).fetch(name)
    assert all(np.array_equal(fetched[key], joined[key]) for key in joined)


@pytest.mark.parametrize(("name", "version"), [("net", 3), ("placed", 3), ("dense", 6)])
def test_the_pieces_of_many_ranks_are_read_as_specified(folder, name, version):
    joined = restride.connect(store=folder / "store", cache_dir=folder / "cache").fetch(name, version)
    assert described(read(folder / "store", name, version)[-1]) == described(joined)
