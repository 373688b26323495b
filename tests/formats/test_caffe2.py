import functools
import hashlib
import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from restride.errors import InputError
from restride.formats.caffe2.format import read_net
from restride.formats.graphs import read_model
from restride.formats.model import values_of
from restride.pipeline.open import open_source
from restride.remote.transport.interface import Session
from restride_server.embedded.transport import EmbeddedTransport
from tests.formats.wire_format import floats, integer, ints, operator, sized, varint

CONV = 'op { input: "x" input: "w" output: "y" type: "Conv" arg { name: "order" s: "NHWC" } }'
WEIGHT = 'op { output: "w" type: "GivenTensorFill" arg { name: "shape" ints: 1 } arg { name: "values" floats: 2 } }'


@pytest.fixture
def source_of():
    return functools.partial(open_source, Session(EmbeddedTransport()))


def test_every_blob_of_the_reference_models_is_what_caffe2_makes(shared, embedded):
    cases = json.loads((shared / "reference/vectors/model_init_blobs.json").read_text())["cases"]
    for init_net in {case["init_net"] for case in cases}:
        filled = embedded.fill_parameters(None, init_net=shared / "reference/models" / init_net).tensors
        expected = {case["name"]: case for case in cases if case["init_net"] == init_net}
        assert filled.keys() == expected.keys()
        for name, case in expected.items():
            check_blob(filled[name], case)


def check_blob(tensor, case):
    array, quantization = np.asarray(getattr(tensor, "array", tensor)), getattr(tensor, "quantization", None)
    assert (array.dtype.name, list(array.shape)) == (case["dtype"], case["shape"])
    assert hashlib.sha256(array.tobytes()).hexdigest() == case["sha256"]
    if case["scale"] is not None:
        assert (quantization.scale, quantization.zero_point) == (case["scale"], case["zero_point"])


@pytest.mark.parametrize("name", ["", "init_net.pb", "predict_net.pb"])
def test_a_folder_or_either_net_gives_the_weights_and_the_predict_net(shared, source_of, name):
    cases = json.loads((shared / "reference/vectors/model_init_blobs.json").read_text())["cases"]
    for model in ("crayon", "mask_rcnn_2go_int8"):
        source = source_of(shared / "reference/models" / model / name)
        found = {
            tensor.name: (
                hashlib.sha256(tensor.read().tobytes()).hexdigest(),
                tensor.quantization and tensor.quantization.scale[0],
                tensor.quantization and tensor.quantization.zero_point[0],
            )
            for tensor in source.tensors
        }
        assert found == {
            case["name"]: (case["sha256"], case["scale"], case["zero_point"])
            for case in cases
            if case["model"] == model
        }
        assert any("Conv" in node.op_type for node in source.graph.nodes)


def test_an_init_net_leaves_its_large_values_out_of_the_graph(shared):
    path = shared / "reference/models/mask_rcnn_2go_int8/init_net.pb"
    assert read_net(path).graph.ByteSize() < path.stat().st_size / 20


def test_every_reference_net_reads_with_all_its_operators(shared):
    paths = sorted((shared / "reference/models").glob("*/*.pbtxt"))
    assert len(paths) > 15
    for path in paths:
        assert len(read_model(path).graph.nodes) == path.read_text().count("op {")


@pytest.mark.parametrize("predict", ["style_predict.pbtxt", "style.pbtxt"])
def test_nets_are_paired_by_their_names(tmp_path, source_of, predict):
    (tmp_path / "style_init.pbtxt").write_text(WEIGHT)
    (tmp_path / predict).write_text(CONV)
    for path in tmp_path.iterdir():
        source = source_of(path)
        assert (source.tensors[0].name, source.graph.nodes[0].attributes[0].s) == ("w", b"NHWC")


def test_a_lone_net_of_fills_is_a_source_with_no_graph(tmp_path, source_of):
    (tmp_path / "weights").write_text(WEIGHT)
    source = source_of(tmp_path / "weights")
    assert source.graph is None and source.tensors[0].read().tolist() == [2]


def test_a_model_with_no_init_net_has_no_weights_to_give(shared, source_of):
    with pytest.raises(InputError, match="init_net") as caught:
        source_of(shared / "reference/models/squeezenet")
    assert caught.value.reason == "FILE_NOT_FOUND"


def test_binary_is_preferred_and_two_unknown_suffixes_are_ambiguous(shared, tmp_path):
    (tmp_path / "predict_net.new").write_text(CONV)
    (tmp_path / "predict_net.old").write_text(CONV)
    with pytest.raises(InputError) as caught:
        read_model(tmp_path)
    assert caught.value.reason == "AMBIGUOUS_SOURCE"

    (tmp_path / "predict_net.pbtxt").write_text(CONV)
    shutil.copy(shared / "reference/models/squeezenet/predict_net.pb", tmp_path)
    assert len(read_model(tmp_path).graph.nodes) > 1


def test_a_blob_holds_what_was_written_last(tmp_path, source_of):
    copy = 'op { input: "w" output: "copy" type: "Copy" }'
    overwrite = 'op { output: "w" type: "ConstantFill" arg { name: "value" f: 5 } }'
    (tmp_path / "init_net.pbtxt").write_text(WEIGHT + copy + overwrite)
    assert {tensor.name: tensor.read().tolist() for tensor in source_of(tmp_path).tensors} == {"w": 5, "copy": [2]}


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CONV.replace(" }", "\r\n}"),
        "\n# it's a comment\n" + CONV,
        'future { x: 1 y: "z" } device_option { device_type: 1 } type: "dag" '
        + CONV.replace("type", 'engine: "E" type'),
        CONV.replace("op {", "op: {").replace('input: "x" input: "w"', "input: ['x', 'w'],"),
    ],
)
def test_text_reads_alike_however_it_is_typed(text):
    assert read_net(text.encode()).graph == read_net(CONV.encode()).graph


def test_a_net_inside_an_argument_is_a_subgraph():
    text = f'op {{ type: "If" arg {{ name: "then_net" n {{ {CONV} }} }} }} arg {{ name: "P" strings: "w" }}'
    graph = read_net(text.encode()).graph
    assert graph.nodes[0].attributes[0].graphs[0].nodes[0].op_type == "Conv"
    assert list(graph.attributes[0].strings) == [b"w"]


def test_long_arguments_that_are_no_weights_stay_in_the_graph():
    names = [f"parameter{index}".encode() for index in range(1000)]
    net = operator("SparseToDenseMask", "y", mask=ints(range(-5, 5000)), text=sized(4, "a" * 5000))
    graph = read_net(net + sized(6, sized(1, "PredictorParameters"), *(sized(7, name) for name in names))).graph
    mask, text = graph.nodes[0].attributes
    assert (list(mask.ints), text.s) == (list(range(-5, 5000)), b"a" * 5000)
    assert list(graph.attributes[0].strings) == names


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 3000), st.integers(1, 64), st.sampled_from(["tagged", "packed", "mixed"]), st.booleans())
def test_binary_values_read_alike_in_any_encoding(count, bits, encoding, is_float):
    numbers = np.random.default_rng(count).integers(-(1 << bits - 1), 1 << bits - 1, count)
    values = numbers.astype(np.float32) if is_float else numbers
    cut = {"tagged": count, "packed": 0, "mixed": count // 2}[encoding]
    if is_float:
        fields = floats(values[:cut]) + integer(99, 1) + sized(5, values[cut:].tobytes())
    else:
        fields = ints(values[:cut]) + integer(99, 1) + sized(6, *(varint(int(value)) for value in values[cut:]))
    net = operator("GivenTensorFill" if is_float else "GivenTensorInt64Fill", "w", values=fields, shape=ints([count]))
    assert read_net(net).stored["w"].read().tolist() == values.tolist()


def test_values_longer_than_one_scan_are_read_whole():
    values = np.arange(400_000)
    net = operator("GivenTensorFill", "f", shape=ints([len(values)]), values=floats(values))
    net += operator("GivenTensorIntFill", "i", shape=ints([len(values)]), values=ints(values))
    model = read_net(net)
    assert np.array_equal(model.stored["f"].read(), values) and np.array_equal(model.stored["i"].read(), values)
    assert all(values_of(node.attributes[-1].tensor) is None for node in model.graph.nodes)


@pytest.mark.parametrize(
    ("op_type", "field", "last", "expected"),
    [
        ("GivenTensorFill", "floats", "-1.5e-3", np.float32(-1.5e-3)),
        ("GivenTensorFill", "floats", "-inf", -np.inf),
        ("GivenTensorFill", "floats", "1e99", np.inf),
        ("GivenTensorFill", "floats", "2.5f", 2.5),
        ("GivenTensorFill", "floats", "3 # floats: 4\n", 3),
        ("GivenTensorInt64Fill", "ints", "-9007199254740993", -9007199254740993),
        ("GivenTensorInt64Fill", "ints", "010", 8),
        ("GivenTensorInt64Fill", "ints", "0x10", 16),
        ("GivenTensorInt64Fill", "ints", "9223372036854775808", None),
        ("GivenTensorInt64Fill", "ints", "1.5", None),
        ("GivenTensorFill", "floats", "1 2", None),
    ],
)
def test_a_long_list_in_text_follows_protobufs_rules(op_type, field, last, expected):
    listed = "".join(f"{field}: {value}\n" for value in [*range(999), last])
    text = (
        f'op {{ output: "w" type: "{op_type}" arg {{ name: "shape" ints: 1000 }} arg {{ name: "values" {listed} }} }}'
    )
    if expected is None:
        with pytest.raises(InputError, match=r"line 100[01]"):
            read_net(text.encode())
    else:
        assert read_net(text.encode()).stored["w"].read().tolist() == [*range(999), expected]


def test_a_large_value_that_does_not_fit_is_refused_by_name_when_it_is_read():
    net = read_net(operator("GivenTensorInt16Fill", "w", shape=ints([40_000]), values=ints(range(40_000))))
    with pytest.raises(InputError, match=r"w \(GivenTensorInt16Fill\).*39999"):
        net.stored["w"].read()
