"""Roles from the operators that read a tensor."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import restride
from restride.v1.graph_pb2 import Attribute, Graph, GraphFormat, Node, Value
from tests.fillers.graphs import model
from tests.recipes.plans import change, packed, plan, refusal

KERNEL, MATRIX = (6, 4, 3, 3), (4, 4)
_FIELDS = {int: "i", bytes: "s", list: "ints", tuple: "graphs"}


def node(op_type, inputs, output="y", **attributes):
    stated = [Attribute(name=name, **{_FIELDS[type(value)]: value}) for name, value in attributes.items()]
    return Node(op_type=op_type, inputs=inputs.split(), outputs=[output], attributes=stated)


def in_onnx(*nodes, inputs=()):
    return Graph(format=GraphFormat.GRAPH_FORMAT_ONNX, nodes=nodes, inputs=[Value(name=name) for name in inputs])


def in_caffe2(*nodes):
    return Graph(format=GraphFormat.GRAPH_FORMAT_CAFFE2, nodes=nodes)


@pytest.mark.parametrize(
    ("graph", "shape", "role", "expected"),
    [
        (in_onnx(node("Conv", "x w")), KERNEL, "conv", ("OIHW", "HWIO")),
        (in_onnx(node("Conv", "x w")), (6, 1, 3), "conv", ("OIW", "WIO")),
        (in_onnx(node("Conv", "x w", group=3)), (6, 1, 3), "depthwise", ("(CM)IW", "WC(IM)")),
        (in_onnx(node("ConvTranspose", "x w")), KERNEL, "conv_transpose", ("IOHW", "HWOI")),
        (in_onnx(node("QLinearConv", "x s s w s s s s")), KERNEL, "conv", ("OIHW", "HWIO")),
        (in_onnx(node("Gemm", "x w", transB=1)), MATRIX, "dense", ("OI", "IO")),
        (in_onnx(node("Gemm", "x w")), MATRIX, "dense_io", None),
        (in_onnx(node("MatMul", "x w")), MATRIX, "dense_io", None),
        (in_onnx(node("MatMul", "w x")), MATRIX, "dense", ("OI", "IO")),
        (in_onnx(node("MatMul", "x w")), (2, 4, 4), "other", None),
        (in_onnx(node("Gather", "w x")), MATRIX, "embedding", None),
        (in_onnx(node("Add", "x w")), KERNEL, "other", None),
        (in_onnx(node("Relu", "x")), KERNEL, "other", None),
        (in_onnx(node("Shape", "w", "n"), node("Conv", "x w")), KERNEL, "conv", ("OIHW", "HWIO")),
        (in_onnx(node("Constant", "", "w"), node("Conv", "x w")), KERNEL, "conv", ("OIHW", "HWIO")),
        (
            in_onnx(node("DequantizeLinear", "w s", "a"), node("Cast", "a", "b"), node("Conv", "x b")),
            KERNEL,
            "conv",
            ("OIHW", "HWIO"),
        ),
        (in_onnx(node("Transpose", "w", "a"), node("MatMul", "x a")), MATRIX, "dense", ("OI", "IO")),
        (
            in_onnx(node("Transpose", "w", "a", perm=[0, 3, 1, 2]), node("Conv", "x a")),
            KERNEL,
            "conv",
            ("OHWI", "HWIO"),
        ),
        (in_onnx(node("If", "x", then_branch=(in_onnx(node("Conv", "x w")),))), KERNEL, "conv", ("OIHW", "HWIO")),
        (in_onnx(node("Loop", "x", body=(in_onnx(node("Conv", "x w"), inputs=["w"]),))), KERNEL, "other", None),
        (in_caffe2(node("Conv", "x w", order=b"NHWC")), KERNEL, "conv", ("OHWI", "HWIO")),
        (in_caffe2(node("Int8Conv", "x w", group=6, order=b"NHWC")), (6, 3, 3, 1), "depthwise", ("(CM)HWI", "HWC(IM)")),
        (in_caffe2(node("ConvTranspose", "x w", order=b"NHWC")), KERNEL, "conv_transpose", ("IHWO", "HWOI")),
        (in_caffe2(node("FC", "x w")), MATRIX, "dense", ("OI", "IO")),
        (in_caffe2(node("FCTransposed", "x w")), MATRIX, "dense_io", None),
        (in_caffe2(node("Relu", "x", "w"), node("FC", "x w")), MATRIX, "other", None),
    ],
)
def test_the_operator_and_its_attributes_decide(graph, shape, role, expected):
    decision = plan({"w": shape, "s": ()}, "keras", graph=graph)["w"]
    assert (decision.role, change(decision)) == (role, expected)


def test_the_graph_overrides_the_name():
    graph = in_onnx(node("MatMul", "x fc.weight"))
    assert change(plan({"fc.weight": MATRIX}, "mlx", graph=graph)["fc.weight"]) == ("IO", "OI")


@pytest.mark.parametrize(
    ("graph", "shape", "words"),
    [
        (in_onnx(node("Gather", "w x"), node("Gemm", "x w", transB=1)), MATRIX, "Gather, and also input 1 of Gemm"),
        (in_onnx(node("Conv", "x w"), node("ConvTranspose", "x w")), KERNEL, "ConvTranspose"),
        (in_onnx(node("Reshape", "w s", "a"), node("Conv", "x a")), MATRIX, "only after Reshape"),
        (in_onnx(node("Einsum", "x w")), MATRIX, "Einsum"),
        (in_onnx(node("VendorConv", "x w")), KERNEL, "VendorConv"),
        (in_onnx(node("DequantizeLinear", "w blocks", "a"), node("MatMul", "x a")), MATRIX, "blocks"),
    ],
)
def test_a_use_that_is_not_plain_stops_the_job(graph, shape, words):
    shapes = {"w": shape, "s": (4,), "blocks": (2, 4)}
    assert words in refusal("ROLE_UNDECIDED", plan, shapes, "flax", graph=graph)


def test_readers_that_disagree_stop_nothing_where_the_preset_treats_them_alike():
    graph = in_onnx(node("Gather", "w x"), node("Gemm", "x w", transB=1))
    assert change(plan({"w": MATRIX}, "mlx", graph=graph)["w"]) is None


def test_a_rules_role_keeps_the_graphs_order_and_groups():
    graph = in_caffe2(node("Conv", "x w", group=6, order=b"NHWC"))
    decision = plan({"w": (6, 3, 3, 1)}, "onednn-8", graph=graph, rules=[{"match": "w", "role": "conv"}])["w"]
    assert (change(decision), decision.transform.sizes["G"]) == (("(GO)HWI", "GOIHW8i8o"), 6)


def test_a_graph_without_a_format_is_refused():
    refusal("INVALID_GRAPH", plan, {"w": KERNEL}, "flax", graph=Graph(nodes=[node("Conv", "x w")]))


def test_an_onnx_file_is_prepared_as_its_pytorch_layers_are(embedded, tmp_path):
    torch.manual_seed(0)
    layers = {"conv": nn.Conv2d(4, 4, 3), "deconv": nn.ConvTranspose2d(4, 4, 3), "fc": nn.Linear(4, 4)}
    weights = {f"{name}.weight": layer.weight.detach().numpy() for name, layer in layers.items()}
    stored = [onnx.numpy_helper.from_array(array, name) for array, name in zip(weights.values(), "abc", strict=True)]
    nodes = [
        onnx.helper.make_node("Conv", ["x", "a"], ["p"]),
        onnx.helper.make_node("ConvTranspose", ["p", "b"], ["q"]),
        onnx.helper.make_node("Gemm", ["z", "c"], ["r"], transB=1),
    ]
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph(nodes, "g", [], [], stored)), tmp_path / "m.onnx")
    embedded.prepare(tmp_path / "m.onnx", tmp_path / "out.safetensors", preset="flax")
    expected = packed(embedded, weights, preset="flax")
    np.testing.assert_equal(list(restride.load(tmp_path / "out.safetensors").values()), list(expected.values()))


def test_an_int8_caffe2_model_is_already_channels_last(embedded, shared, tmp_path):
    source = shared / "reference/models/mask_rcnn_2go_int8"
    manifest = embedded.prepare(source, tmp_path / "out.safetensors", preset="channels-last")
    assert {"conv", "depthwise"} <= {entry.role for entry in manifest.tensors}
    assert not any(entry.HasField("transform") for entry in manifest.tensors)


@pytest.mark.parametrize("rules", [[], [{"match": "w", "role": "conv_transpose"}]])
def test_a_window_is_flipped_even_if_a_graph_stores_its_axes_in_the_targets_order(embedded, tmp_path, rules):
    stored = np.arange(72, dtype=np.float32).reshape(3, 3, 2, 4)
    text = "(float[1, 2, 5, 5] x) => (y) { t = Transpose<perm = [2, 3, 0, 1]>(w) y = ConvTranspose(x, t) }"
    (tmp_path / "m.onnx").write_bytes(model(text, w=stored))
    embedded.prepare(tmp_path / "m.onnx", tmp_path / "p.safetensors", preset="flax", recipe={"rule": rules})
    assert np.array_equal(restride.load(tmp_path / "p.safetensors")["w"], stored[::-1, ::-1])


def test_a_weight_that_comes_out_of_a_branch_is_not_left_alone_in_silence():
    branch = in_onnx(node("Identity", "w", "inner"))
    branch.outputs.add(name="inner")
    choice = node("If", "x", "chosen", then_branch=(branch,), else_branch=(branch,))
    graph = in_onnx(choice, node("Conv", "x chosen"))
    assert "Conv reads it only after If" in refusal("ROLE_UNDECIDED", plan, {"w": KERNEL}, "flax", graph=graph)
    assert plan({"w": KERNEL}, "flax", graph=in_onnx(choice, node("Add", "x chosen")))["w"].role == "other"
