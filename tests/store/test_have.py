"""`fetch(into=, have=)`: its result is that of `convert`, and its cost that of the changes."""

import asyncio
import sys
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import grpc
import ml_dtypes
import numpy as np
import pytest
import torch
import xxhash

import restride
from restride.api.store import updating
from restride.pipeline import sinks
from restride.remote.transport.model_streams import Download
from restride.v1 import model_pb2, model_pb2_grpc
from restride_server.service.engine import NativeEngine
from tests.arrays import ranks
from tests.arrays.test_distributed import last_of_four  # noqa: F401
from tests.refusals import failed, refused
from tests.servers import start_server, wait_until
from tests.store.models import SHARDED, assert_same, layers
from tests.store.test_damage import damage_in_place, flipped
from tests.values.test_differences import as_specified

CONFIG = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "vocab_size": 128,
}
FORMS = {
    "published": {},
    "cast": {"dtype": "float32"},
    "fused": {"recipe": "llama-fused", "shard": (1, 2)},
    "fp8": {"quantize": "fp8-block"},
    "packed": {"quantize": "mlx4"},
    "int4": {"quantize": "int4"},
    "gguf": {"quantize": "q8_0"},
}


def llama():
    shapes = {f"layers.0.self_attn.{kind}_proj": (256 if kind in "qo" else 128, 256) for kind in "qkvo"}
    shapes |= {f"layers.0.mlp.{kind}_proj": (256, 256) for kind in ("gate", "up", "down")}
    shapes |= dict.fromkeys(["layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"], (256,))
    random, shapes["embed_tokens"] = np.random.default_rng(0), (128, 256)
    return {f"model.{key}.weight": random.normal(size=own).astype(ml_dtypes.bfloat16) for key, own in shapes.items()}


def stepped(model, seed=1, share=0.015):
    """Some elements of each tensor move by one unit in the last place."""
    random, result = np.random.default_rng(seed), {}
    for key, tensor in model.items():
        bits = (own := np.array(tensor)).reshape(-1).view(f"i{tensor.itemsize}")
        bits += random.choice(np.array([-1, 1], bits.dtype), len(bits)) * (random.random(len(bits)) < share)
        result[key] = own
    return result


def copied(model):
    return {key: np.array(tensor) for key, tensor in model.items()}


def size_bytes(model):
    return sum(tensor.nbytes for tensor in model.values())


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def server(cache, tmp_path_factory):
    with start_server("--store", tmp_path_factory.mktemp("store"), "--cache-dir", cache) as server:
        yield server


@pytest.fixture
def far(server):
    with restride.connect(server.address, shared_memory=False) as client:
        yield client


@pytest.fixture(params=["embedded", "mapped", "streamed"])
def client(request, server, tmp_path):
    if request.param == "embedded":
        client = restride.connect(store=tmp_path / "store", cache_dir=tmp_path / "cache")
    else:
        client = restride.connect(server.address, shared_memory=request.param == "mapped")
    with client:
        yield client


@pytest.fixture
def received(monkeypatch):
    """The size of each chunk that arrives."""
    sizes, accept = [], Download._accept
    monkeypatch.setattr(Download, "_accept", lambda self, at, data: sizes.append(len(data)) or accept(self, at, data))
    return sizes


@pytest.fixture
def pair(far, name):
    """Versions 1 and 2."""
    models = (old := layers(width=512)), stepped(old)
    assert [far.publish(name, model) for model in models] == [1, 2]
    return models


@pytest.mark.parametrize(
    ("client", "form"),
    [("embedded", "fp8"), ("mapped", "fused"), *(("streamed", own) for own in FORMS)],
    indirect=["client"],
)
def test_an_earlier_result_follows_the_versions_forwards_and_back(form, client, embedded, name, received):
    models = {1: (first := llama()), 2: (second := stepped(first)), 3: stepped(second, 2)}
    for model in models.values():
        client.publish(name, model, config=CONFIG)
    weights, untouched = (client.fetch(name, 1, **FORMS[form]) for _ in range(2))
    tensors, whole_bytes = list(weights.values()), sum(entry.size_bytes for entry in weights.manifest.tensors)
    for version in 2, 3, 3, 1:
        received.clear()
        result = client.fetch(name, version, into=weights, have=weights.version, **FORMS[form])
        assert sum(received) < whole_bytes / 8
        assert_same(result, embedded.convert(models[version], config=CONFIG, **FORMS[form]))
        assert result.version == weights.version == version
        assert all(own is tensor for own, tensor in zip(result.values(), tensors, strict=True))
    assert_same(untouched, embedded.convert(first, config=CONFIG, **FORMS[form]))


@pytest.mark.parametrize("on_device", [False, True])
def test_into_may_be_strided_tied_or_on_a_device(on_device, client, name, received, monkeypatch):
    monkeypatch.setattr(sinks, "is_on_device", torch.is_tensor if on_device else sinks.is_on_device)
    old = {key: np.random.default_rng(0).random((700, 400), np.float32) for key in "abcd"}
    for model in old, (new := stepped(old)):
        client.publish(name, model | {"tied": model["a"], "apart": model["a"]})
    into = {"a": torch.zeros(400, 700).T, "b": torch.zeros(700, 400, dtype=torch.bfloat16)}
    into |= {"c": np.zeros((700, 400), ">f4"), "d": np.zeros((700, 800), np.float32)[::-1, ::2]}
    into |= {"tied": into["a"], "apart": torch.zeros(700, 400)}
    client.fetch(name, 1, into=into)
    received.clear()
    writes = into["b"]._version
    client.fetch(name, into=into, have=1)
    assert sum(received) < size_bytes(old) / 100 and into["b"]._version > writes
    assert torch.equal(into["b"], torch.from_numpy(new["b"]).bfloat16())
    assert all(np.array_equal(into[key], new.get(key, new["a"])) for key in into if key != "b")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's mappings")
def test_two_mappings_of_the_same_bytes_do_not_get_a_difference_twice(far, name, tmp_path):
    old = {"a": np.random.default_rng(0).random(100_000, np.float32)}
    for model in old, stepped(old):
        far.publish(name, model | {"tied": model["a"]})
    old["a"].tofile(tmp_path / "shared")
    into = {key: np.memmap(tmp_path / "shared", np.float32, "r+") for key in ("a", "tied")}
    with refused("DESTINATION_OVERLAPS", "same bytes"):
        far.fetch(name, into=into, have=1)
    assert np.array_equal(into["a"], old["a"])


def test_a_rank_gets_the_changes_of_its_own_part_of_a_dtensor(far, name, pair, received, last_of_four):  # noqa: F811
    old, new = ({key: torch.from_numpy(model[key]) for key in model if "weight" in key} for model in pair)
    far.publish(name, old), far.publish(name, new)
    into = ranks.zeros_like(old, last_of_four, [ranks.Shard(1)])
    far.fetch(name, 3, into=into)
    received.clear()
    far.fetch(name, into=into, have=3)
    assert all(into[key].to_local().equal(new[key].chunk(4, 1)[3]) for key in new)
    assert sum(received) < size_bytes(new) / 4 / 100


def test_only_a_tensor_that_is_not_as_claimed_comes_whole(far, name, pair, received):
    into = copied(pair[0]) | {"layers.2.weight": pair[1]["layers.2.weight"].copy()}
    into["layers.1.weight"][5, 5] += 1
    assert_same(far.fetch(name, into=into, have=1), pair[1])
    assert 1 < sum(received) / into["layers.1.weight"].nbytes < 1.02


def test_many_scattered_tensors_take_a_bounded_number_of_calls(far, name, monkeypatch):
    model = {f"w{index}": np.full(5000, index, np.float32) for index in range(40)}
    far.publish(name, model)
    into = {key: tensor * (index % 2) for index, (key, tensor) in enumerate(model.items())}
    calls, start = [], Download.__init__
    monkeypatch.setattr(Download, "__init__", lambda *arguments: calls.append(start(*arguments)))
    monkeypatch.setattr(updating, "_MOST_CALLS", 4)
    assert_same(far.fetch(name, into=into, have=1), model)
    assert len(calls) == 1 + 4


@pytest.mark.parametrize("have", ["deleted", "never published", "the same", "another model"])
def test_a_have_that_is_of_no_use_gives_the_plain_result(have, client, embedded, name):
    client.publish(name, old := layers() if have != "another model" else {"layers.0.weight": np.ones((3, 3))})
    client.publish(name, new := stepped(layers()))
    if have == "deleted":
        client.delete(name, 1)
    into = embedded.convert(old if have != "another model" else layers(1), recipe=SHARDED, shard=(0, 2))
    number = {"never published": 99, "the same": 2}.get(have, 1)
    result = client.fetch(name, recipe=SHARDED, shard=(0, 2), into=into, have=number)
    assert_same(result, embedded.convert(new, recipe=SHARDED, shard=(0, 2)))


def test_a_have_that_is_deleted_during_the_fetch_gives_the_plain_result(far, name, pair, monkeypatch):
    ranges = updating._ranges

    def deleting_first(*arguments):
        if far.list_models()[name] == [1, 2]:
            far.delete(name, 1)
        return ranges(*arguments)

    monkeypatch.setattr(updating, "_ranges", deleting_first)
    assert_same(far.fetch(name, into=copied(pair[0]), have=1), pair[1])


def test_a_tensor_that_changed_beyond_recognition_comes_whole(far, name, received):
    old, new = ({"w": np.random.default_rng(seed).integers(0, 1 << 32, 1 << 19, np.uint32)} for seed in (0, 1))
    far.publish(name, old), far.publish(name, new)
    assert_same(far.fetch(name, into=old, have=1), new)
    assert sum(received) == size_bytes(new)


def test_have_is_a_version_and_needs_into(far, name):
    with refused("INVALID_ARGUMENT", "have"):
        far.fetch(name, have=1)
    for have in 0, -1, "1", 1.5:
        with refused("INVALID_ARGUMENT", "have"):
            far.fetch(name, into=layers(), have=have)


def test_a_damaged_file_of_differences_is_made_again(far, cache, name, received):
    for model in (pair := ((old := layers(seed=10, width=512)), stepped(old))):
        far.fetch(name, far.publish(name, model))
    before = set(cache.glob("*.safetensors"))
    far.fetch(name, into=copied(pair[0]), have=1)
    [path] = set(cache.glob("*.safetensors")) - before
    damage_in_place(path, lambda data: flipped(data, len(data) - 1000))
    received.clear()
    assert_same(far.fetch(name, into=copied(pair[0]), have=1), pair[1])
    assert sum(received) < size_bytes(pair[1]) / 20
    restride.verify(path)


@pytest.mark.parametrize("version", [1, 2])
def test_differences_of_a_decayed_form_are_never_applied(version, far, cache, name, received):
    models = (old := layers(seed=10 + version, width=512)), stepped(old)
    for number, model in enumerate(models, 1):
        before = set(cache.glob("*.safetensors"))
        far.fetch(name, far.publish(name, model))
        if number == version:
            [path] = set(cache.glob("*.safetensors")) - before
    damage_in_place(path, lambda data: flipped(data, len(data) // 2))
    received.clear()
    assert_same(far.fetch(name, into=copied(old), have=1), models[1])
    assert sum(received) < size_bytes(old) / 20
    restride.verify(path)


def test_nothing_is_written_while_the_link_damages_or_breaks(far, name, pair, monkeypatch):
    into, accept = copied(pair[0]), Download._accept
    into["layers.2.weight"][0] = 0
    held = copied(into)

    def breaking(self, at, data):
        if len(data) > 100_000:  # The whole tensor, which comes after the differences.
            raise restride.Error("DEADLINE_EXCEEDED", "it is too late.", "DEADLINE_EXCEEDED")
        return accept(self, at, data)

    def damaging(self, at, data):
        return accept(self, at, memoryview(flipped(bytes(data), len(data) // 2)))

    for reason, fault in ("DEADLINE_EXCEEDED", breaking), ("DAMAGED_TENSOR", damaging):
        with monkeypatch.context() as patch, failed(reason):
            patch.setattr(Download, "_accept", fault)
            far.fetch(name, into=into, have=1)
        assert_same(into, held)
    assert_same(far.fetch(name, into=into, have=1), pair[1])


def test_a_range_resumes_where_it_broke_off(far, name, monkeypatch):
    far.publish(name, model := {key: np.ones(1 << 20, np.float32) for key in "ab"})
    sizes, accept = [], Download._accept

    def breaking_once(self, at, data):
        sizes.append(len(data))
        if len(sizes) == 3:
            raise restride.Error("SERVER_UNAVAILABLE", "it is gone.", "UNAVAILABLE")
        return accept(self, at, data)

    monkeypatch.setattr(Download, "_accept", breaking_once)
    assert_same(far.fetch(name, into=copied(model) | {"a": np.zeros(1 << 20, np.float32)}, have=1), model)
    assert sum(sizes) == 5 << 20


def test_repeating_a_fetch_that_was_interrupted_as_it_wrote_repairs_into(far, name, monkeypatch):
    old = {key: np.random.default_rng(0).random(1 << 19, np.float32) for key in "abc"}
    far.publish(name, old), far.publish(name, new := stepped(old))
    into, apply, writes = copied(old), updating.differences.apply, []

    def interrupted(read, piece):
        if np.shares_memory(piece, into["b"]):
            writes.append(piece)
        if len(writes) == 2:
            raise KeyboardInterrupt
        apply(read, piece)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="mix of old and new"):
        patch.setattr(updating.differences, "apply", interrupted)
        far.fetch(name, into=into, have=1)
    assert not any(np.array_equal(into["b"], model["b"]) for model in (old, new))
    assert_same(far.fetch(name, into=into, have=1), new)


def test_large_changes_wait_in_a_temporary_file(far, name, monkeypatch, tmp_path):
    far.publish(name, model := {"w": np.ones(8 << 20, np.float32)})
    into = {"w": np.zeros(8 << 20, np.float32)}
    monkeypatch.setattr(updating, "_IN_MEMORY_BYTES", 2 << 20)
    with monkeypatch.context() as patch, failed("DISK_FULL", "TMPDIR"):
        patch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
        far.fetch(name, into=into, have=1)
    assert not into["w"].any()
    tracemalloc.start()
    try:
        far.fetch(name, into=into, have=1)
        assert tracemalloc.get_traced_memory()[1] < 12 << 20
    finally:
        tracemalloc.stop()
    assert_same(into, model)


def test_readers_share_one_file_and_the_log_and_the_metrics_tell(far, server, cache, name):
    far.publish(name, old := layers(seed=20, width=512)), far.publish(name, new := stepped(old))
    files, saved = len(list(cache.iterdir())), server.metric("restride_saved_bytes_total")
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: far.fetch(name, into=copied(old), have=1), range(4)):
            assert_same(result, new)
    assert len(list(cache.iterdir())) == files + 1

    def sending():
        lines = [line for line in server.logs("call") if line.get("model") == name and line["output_bytes"]]
        return len(lines) == 4 and lines

    [(*versions, sent)] = {(own["version"], own["have_version"], own["output_bytes"]) for own in wait_until(sending)}
    assert versions == [2, 1]
    assert server.metric("restride_saved_bytes_total") - saved == 4 * (size_bytes(new) - sent)


def test_an_async_client_takes_have(server, name, pair):
    async def follow():
        async with restride.connect_async(server.address, shared_memory=False) as client:
            weights = await client.fetch(name, 1)
            return await client.fetch(name, into=weights, have=weights.version)

    assert_same(asyncio.run(follow()), pair[1])


def test_a_plain_stub_gets_differences_or_else_the_form(server, name, pair):
    with grpc.insecure_channel(server.address) as channel:

        def fetch(have):
            request = model_pb2.FetchRequest(name=name, have_version=have, with_manifest=True)
            responses = list(model_pb2_grpc.ModelServiceStub(channel).Fetch(request))
            [header] = (response.header for response in responses if response.HasField("header"))
            return header, b"".join(response.chunk.data for response in responses)

        (header, file), (whole, form) = fetch(1), fetch(7)
        assert not whole.HasField("differences") and form == fetch(0)[1]
        with pytest.raises(grpc.RpcError, match="have_version"):
            fetch(-1)
    assert len(header.differences.tensors) >= 6
    for listed in header.differences.tensors:
        entry = header.manifest.tensors[listed.tensor]
        old, new = (model[entry.name].tobytes() for model in pair)
        difference = file[header.differences.start_bytes + listed.offset_bytes :][: listed.size_bytes]
        assert listed.base_digest == xxhash.xxh3_64_hexdigest(old)
        assert (as_specified(old, difference) if difference else old) == new


@pytest.fixture
def encoded(monkeypatch):
    """The names of the weights that the engine encodes, apart from the small samples that measure the error."""
    names, encode = set(), NativeEngine.encode

    def noting(self, calls, stop):
        names.update(call.name.split(".")[-2] for call in calls if len(call.values) > 16)
        encode(self, calls, stop)

    monkeypatch.setattr(NativeEngine, "encode", noting)
    return names


@pytest.mark.parametrize("as_target", [False, True])
def test_a_tensor_whose_sources_did_not_change_is_not_converted_again(as_target, embedded, encoded, tmp_path):
    def connect():
        return restride.connect(store=tmp_path / "store", cache_dir=tmp_path / "cache")

    recipe, model = {"quantize": "mlx4"}, llama()
    for changed in [], ["model.layers.0.mlp.up_proj.weight"], ["model.norm.weight"]:
        model |= stepped({key: model[key] for key in changed}, share=0.5)
        expected = embedded.convert(model, config=CONFIG, recipe=recipe)
        encoded.clear()
        connect().publish("m", model, config=CONFIG, **({"targets": {"cpu": recipe}, "keep": 1} if as_target else {}))
        weights = connect().fetch("m", recipe=recipe)
        assert encoded == {key.split(".")[-2] for key in changed if "proj" in key} if changed else len(encoded) >= 7
        assert_same(weights, expected)
        assert (
            weights.manifest.encoding_error
            == embedded.prepare(model, tmp_path / "prepared.safetensors", config=CONFIG, recipe=recipe).encoding_error
        )


def test_every_source_of_a_tensor_counts(embedded, tmp_path):
    """One of those that are joined, the magnitudes of a weight norm, or just the scales of a quantized layer."""
    client, fp8 = restride.connect(store=tmp_path / "store"), {"quant_method": "fp8", "weight_block_size": [128, 128]}
    normed = {"c.weight_v": np.ones((4, 3), np.float32), "c.weight_g": np.ones((4, 1), np.float32), "b": np.ones(2)}
    fold = {"rule": [{"match": ["*.weight_v", "*.weight_g"], "fold": "weight_norm", "rename": "*.weight"}]}
    cases = [
        (llama(), CONFIG, {"recipe": "llama-fused"}, "model.layers.0.self_attn.v_proj.weight"),
        (normed, None, {"recipe": fold}, "c.weight_g"),
        (
            dict(embedded.convert(llama(), config=CONFIG, quantize="fp8-block")),
            CONFIG | {"quantization_config": fp8},
            {"dequantize": True},
            "model.layers.0.mlp.up_proj.weight_scale_inv",
        ),
    ]
    for number, (old, config, options, key) in enumerate(cases):
        for model in old, old | {key: old[key] + old[key]}:
            client.publish(f"m{number}", model, config=config)
            assert_same(client.fetch(f"m{number}", **options), embedded.convert(model, config=config, **options))


@pytest.mark.parametrize("way", ["published again", "given to pull"])
def test_the_same_codes_are_decoded_again_under_another_config(way, tmp_path):
    """Every code is 9 and every stored zero point is 7, which GPTQ's first format reads as 8."""
    client, output = restride.connect(store=tmp_path / "store"), tmp_path / "pulled.safetensors"
    model = {
        "fc.qweight": np.full((4, 8), 0x99999999, np.uint32).view(np.int32),
        "fc.qzeros": np.full((1, 1), 0x77777777, np.int32),
        "fc.scales": np.ones((1, 8), np.float16),
    }
    for format, value in ("gptq", 1), ("gptq_v2", 2):
        settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "checkpoint_format": format}
        config = {"quantization_config": settings}
        if way == "published again" or value == 1:
            client.publish("m", model, config=config)
        client.pull("m", output, dequantize=True, dtype="float32", config=config if way == "given to pull" else None)
        assert np.array_equal(restride.load(output)["fc.weight"], np.full((8, 32), value))


def test_nothing_is_copied_from_a_decayed_form(embedded, tmp_path):
    client = restride.connect(store=tmp_path / "store", cache_dir=tmp_path / "cache")
    client.publish("m", model := layers())
    client.fetch("m", dtype="bfloat16")
    [form] = (tmp_path / "cache").glob("*.safetensors")
    damage_in_place(form, lambda data: flipped(data, len(data) - 1000))
    client.publish("m", model := model | {"steps": np.array(1)})
    assert_same(client.fetch("m", dtype="bfloat16"), embedded.convert(model, dtype="bfloat16"))
