"""A tensor that is cut, into slabs for the file or into calls for the server, comes out as if it were not."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import restride
from restride.pipeline import run as pipeline
from restride_server.embedded.transport import EmbeddedTransport
from restride_server.service.engine import NativeEngine
from tests.formats.models import assert_same, iota, read_raw, write_raw
from tests.mapping.oracle import LAYOUTS, laid_out
from tests.servers import start_server


def cut_finely(monkeypatch, slab_bytes, call_bytes):
    monkeypatch.setattr(pipeline, "_LARGEST_SLAB_BYTES", slab_bytes)
    monkeypatch.setattr(pipeline, "_BATCH_BYTES", slab_bytes)
    monkeypatch.setattr(EmbeddedTransport, "engine", lambda *_: NativeEngine(1 << 30, call_bytes))


@settings(max_examples=80)
@given(
    shape=st.tuples(*[st.integers(1, 13)] * 3),
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 2),
    flip=st.sets(st.sampled_from("ABC")),
    slab_bytes=st.sampled_from([1, 200, 1 << 20]),
    call_bytes=st.sampled_from([300, 1500, 1 << 20]),
)
def test_any_change_can_be_cut(embedded, tmp_path, monkeypatch, shape, layouts, flip, slab_bytes, call_bytes):
    cut_finely(monkeypatch, slab_bytes, call_bytes)
    logical = iota(*shape, dtype=np.int16) + 1
    stored = laid_out(logical, layouts[0])
    header = {"w": {"dtype": "I16", "shape": stored.shape, "data_offsets": [0, stored.nbytes]}}
    source = write_raw(tmp_path / "m", header, stored.tobytes())
    sizes = dict(zip("ABC", shape, strict=True))
    rule = {"match": "w", "from": layouts[0], "to": layouts[1], "sizes": sizes, "flip": sorted(flip)}

    embedded.prepare(source, tmp_path / "p.safetensors", recipe={"rule": [rule]})
    embedded.restore(tmp_path / "p.safetensors", tmp_path / "r.safetensors")
    flipped = np.flip(logical, ["ABC".index(letter) for letter in flip])
    assert_same(restride.load(tmp_path / "p.safetensors"), {"w": laid_out(flipped, layouts[1])})
    assert (tmp_path / "r.safetensors").read_bytes() == source.read_bytes()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("flip", [[], ["O"]])
def test_each_piece_is_padded_with_its_own_zero_points(embedded, tmp_path, monkeypatch, flip):
    torch = pytest.importorskip("torch")
    cut_finely(monkeypatch, 8, 8)
    zero_points = torch.arange(1, 6)
    weight = torch.quantize_per_channel(torch.rand(5, 3), torch.full([5], 0.01), zero_points, 0, torch.quint8)
    torch.save({"w": weight}, tmp_path / "m.pt")
    rule = {"match": "w", "from": "OI", "to": "OI4i", "flip": flip}
    embedded.prepare(tmp_path / "m.pt", tmp_path / "p.safetensors", recipe={"rule": [rule]})
    embedded.restore(tmp_path / "p.safetensors", tmp_path / "r.safetensors")
    expected = np.column_stack([weight.int_repr(), zero_points])[:: -1 if flip else 1]
    assert restride.load(tmp_path / "p.safetensors")["w"].array.reshape(5, 4).tolist() == expected.tolist()
    assert read_raw(tmp_path / "r.safetensors")[1] == weight.int_repr().numpy().tobytes()


@pytest.mark.parametrize("shared_memory", [False, True])
def test_a_tensor_larger_than_the_servers_budget_goes_through(tmp_path, shared_memory):
    generator = np.random.default_rng(0)
    model = {"large": generator.random((3001, 3000), np.float32), "medium": generator.random((400, 3001), np.float32)}
    model |= {f"small{index}": iota(100, 90) + index for index in range(200)}
    np.savez(tmp_path / "m.npz", **model)
    with (
        start_server("--memory-limit", "4MiB") as server,
        restride.connect(server.address, shared_memory=shared_memory) as client,
    ):
        client.prepare(
            tmp_path / "m.npz", tmp_path / "p.safetensors", recipe={"rule": [{"match": "*", "from": "OI", "to": "IO"}]}
        )
        client.restore(tmp_path / "p.safetensors", tmp_path / "r.safetensors")
    assert_same(restride.load(tmp_path / "p.safetensors"), {name: array.T for name, array in model.items()})
    assert_same(restride.load(tmp_path / "r.safetensors"), model)


def test_values_in_a_sources_padding_are_never_dropped(embedded, tmp_path):
    np.save(tmp_path / "w.npy", iota(2, 4) + 1)
    rule = {"match": "w", "from": "C4c", "to": "C", "sizes": {"C": 7}}
    with pytest.raises(restride.Error, match="w: it has values beyond the stated sizes") as caught:
        embedded.prepare(tmp_path / "w.npy", tmp_path / "p.safetensors", recipe={"rule": [rule]})
    assert caught.value.reason == "PADDING_HOLDS_DATA"
