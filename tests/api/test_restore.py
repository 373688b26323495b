"""Models with a graph, which come back as one safetensors file."""

import hashlib
import json
from collections import defaultdict

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import helper, numpy_helper

import restride
from tests.formats.models import assert_same, iota


def save_onnx(path, initializers, nodes=(), **options):
    graph = helper.make_graph(nodes, "g", [helper.make_tensor_value_info("x", 1, [1, 3])], [], initializers)
    onnx.save(helper.make_model(graph), path, **options)
    return path


@pytest.mark.parametrize("format", ["bundle", "safetensors"])
def test_an_odd_number_of_4_bit_elements_rounds_up_and_survives(client, tmp_path, format):
    nibbles = helper.make_tensor("q", onnx.TensorProto.INT4, [5], b"\x21\x43\x05", raw=True)
    source = save_onnx(tmp_path / "m.onnx", [nibbles, numpy_helper.from_array(iota(2), "after")])
    client.prepare(source, tmp_path / "p.safetensors", format=format)
    client.restore(tmp_path / "p.safetensors", tmp_path / "r.safetensors")
    expected = {"q": np.array([0x21, 0x43, 0x05], np.uint8), "after": iota(2)}
    assert_same(restride.load(tmp_path / "r.safetensors"), expected)
    assert_same(safetensors.numpy.load_file(tmp_path / "r.safetensors"), expected)
    entry = client.prepare(tmp_path / "r.safetensors", tmp_path / "again.safetensors").tensors[0]
    assert (entry.source.shape, entry.source.packed_bits, entry.size_bytes) == ([5], 4, 3)


def test_the_graph_still_decides_once_the_model_is_gone(embedded, tmp_path):
    weights = {"a": iota(3, 3), "b": iota(3, 3) + 1}
    nodes = [helper.make_node("MatMul", ["x", "a"], ["y"]), helper.make_node("Gemm", ["y", "b"], ["z"], transB=1)]
    initializers = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    external = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
    source = save_onnx(tmp_path / "m.onnx", initializers, nodes, **external)
    embedded.prepare(source, tmp_path / "direct.safetensors", preset="mlx")
    embedded.prepare(source, tmp_path / "flax.safetensors", preset="flax")
    with pytest.raises(restride.Error, match="part of the source"):
        embedded.prepare(source, tmp_path / "m.data", format="safetensors")
    source.unlink()

    embedded.restore(tmp_path / "flax.safetensors", tmp_path / "restored.safetensors")
    assert_same(safetensors.numpy.load_file(tmp_path / "restored.safetensors"), weights)
    for name in ("flax", "restored"):
        embedded.prepare(tmp_path / f"{name}.safetensors", tmp_path / "again.safetensors", preset="mlx")
        assert_same(restride.load(tmp_path / "again.safetensors"), {"a": weights["a"].T, "b": weights["b"]})
    assert (tmp_path / "again.safetensors").read_bytes() == (tmp_path / "direct.safetensors").read_bytes()


def test_caffe2_models_restore_to_the_blobs_that_caffe2_computes(embedded, shared, tmp_path):
    models = defaultdict(list)
    for case in json.loads((shared / "reference/vectors/model_init_blobs.json").read_text())["cases"]:
        models[case["model"]].append(case)
    assert len(models) >= 10
    for model, cases in models.items():
        embedded.prepare(shared / "reference/models" / model, tmp_path / "p.safetensors", preset="onednn-8")
        embedded.restore(tmp_path / "p.safetensors", tmp_path / "r.safetensors")
        restored = restride.load(tmp_path / "r.safetensors")
        assert set(restored) == {case["name"] for case in cases}, model
        for case in cases:
            array = restored[case["name"]]
            if case["scale"] is not None:
                assert np.float32(array.quantization.scale) == np.float32(case["scale"])
                assert array.quantization.zero_point == case["zero_point"]
                array = array.array
            assert (array.dtype.name, list(array.shape)) == (case["dtype"], case["shape"])
            assert hashlib.sha256(array.tobytes()).hexdigest() == case["sha256"], (model, case["name"])
