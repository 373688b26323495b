import math
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from restride.errors import InputError
from restride.formats.graphs import read_model
from restride.formats.model import values_of
from restride.formats.onnx.format import external_locations, read_onnx
from restride.tensors import dtypes
from restride.v1 import tensor_pb2
from tests.formats.wire_format import header, integer, sized

NUMERIC_TYPES = [name for name, number in TensorProto.DataType.items() if 0 < number <= 28 and name != "STRING"]
WEIGHT = np.arange(1200, dtype=np.float32).reshape(30, 40)


def graph_of(nodes=(), initializers=(), inputs=(), outputs=(), **more):
    return helper.make_graph(list(nodes), "g", list(inputs), list(outputs), list(initializers), **more)


def model_of(*parts, functions=(), **more):
    return helper.make_model(graph_of(*parts, **more), functions=list(functions)).SerializeToString()


def arrays(source):
    return {tensor.name: tensor.read() for tensor in source.tensors}


def refusal(model, read=read_onnx):
    with pytest.raises(InputError) as caught:
        read(model)
    return caught.value


@pytest.mark.parametrize("shape", [(), (0, 2), (3,), (101, 131)])
@pytest.mark.parametrize("raw", [True, False], ids=["raw", "typed"])
@pytest.mark.parametrize("type_name", NUMERIC_TYPES)
def test_every_type_reads_as_the_onnx_package_reads_it(type_name, raw, shape):
    number = TensorProto.DataType.Value(type_name)
    dtype = helper.tensor_dtype_to_np_dtype(number)
    values = np.random.default_rng(0).integers(-100, 100, shape).astype(dtype)
    proto = numpy_helper.from_array(values, "w") if raw else helper.make_tensor("w", number, shape, values.ravel())
    expected = numpy_helper.to_array(proto)

    (tensor,) = read_onnx(model_of([], [proto])).tensors

    assert (dtypes.from_code(tensor.dtype.code).numpy, tensor.shape) == (dtype, shape)
    if tensor.dtype.has_blocks:
        assert tensor.read().tobytes() == numpy_helper.from_array(expected).raw_data
        assert len(tensor.read()) == math.ceil(values.size * tensor.dtype.fields["packed_bits"] / 8)
    else:
        assert (tensor.read().shape, tensor.read().tobytes()) == (shape, expected.tobytes())


@pytest.mark.parametrize("count", [2, 2000])
def test_float_data_keeps_the_payload_of_a_signalling_nan(count):
    bits = np.full(count, 0x7F800123, np.uint32).tobytes()
    tensor = sized(5, integer(1, count), integer(2, 1), sized(4, bits), sized(8, "w"))
    assert arrays(read_onnx(integer(1, 2) + sized(7, tensor)))["w"].tobytes() == bits


def test_the_graph_has_small_values_and_integer_tables_but_no_weights():
    given = {"weight": WEIGHT, "scale": np.float32([2.5]), "positions": np.arange(512), "huge": np.arange(20_000)}
    graph = read_onnx(model_of([], [numpy_helper.from_array(array, name) for name, array in given.items()])).graph
    found = {named.name: values_of(named.tensor) for named in graph.initializers}

    assert found["weight"] is None and found["huge"] is None
    assert found["scale"].tolist() == [2.5] and found["positions"].tolist() == list(range(512))
    assert (list(graph.initializers[0].tensor.shape), graph.initializers[0].tensor.size_bytes) == ([30, 40], 4800)


def test_many_integer_tables_do_not_swell_the_graph():
    tables = [numpy_helper.from_array(np.arange(10_000), f"t{index}") for index in range(50)]
    assert read_onnx(model_of([], tables)).graph.ByteSize() < 1.1 * (1 << 20)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_weight_of_3_gib_is_not_read_and_the_onnx_package_is_not_needed(tmp_path):
    size = 3 << 30
    tensor = integer(1, size) + integer(2, 2) + sized(8, "w") + header(9, size)
    graph = header(5, len(tensor) + size) + tensor
    with (tmp_path / "m.onnx").open("wb") as file:
        file.write(integer(1, 2) + header(7, len(graph) + size) + graph)
        file.seek(size - 1, 1)
        file.write(b"\x07")
    program = (
        "import sys; sys.modules['onnx'] = None; from restride.formats.onnx.format import read_onnx\n"
        "print(read_onnx(sys.argv[1]).tensors[0].read()[-1])\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    last, peak_kib = subprocess.check_output([sys.executable, "-c", program, tmp_path / "m.onnx"]).split()
    assert int(last) == 7 and int(peak_kib) < 200 << 10


def test_nodes_keep_their_attributes_and_values_their_types():
    node = helper.make_node("Op", ["x", "", "s"], ["y"], "n", domain="ai.onnx", i=0, f=0.5, s="t", ints=[1, -2])
    inputs = [
        helper.make_tensor_value_info("x", TensorProto.INT64, ["batch", 3, None, -1]),
        helper.make_tensor_value_info("scalar", TensorProto.FLOAT, []),
        helper.make_tensor_value_info("text", TensorProto.STRING, None),
        helper.make_tensor_sequence_value_info("s", TensorProto.FLOAT, [1]),
    ]
    graph = read_onnx(model_of([node], [], inputs)).graph
    (found,), (x, scalar, text, sequence) = graph.nodes, graph.inputs
    attributes = {attribute.name: attribute for attribute in found.attributes}

    assert (found.domain, found.name, list(found.inputs)) == ("", "n", ["x", "", "s"])
    assert graph.opset == onnx.defs.onnx_opset_version()
    assert attributes["i"].HasField("i") and list(attributes["ints"].ints) == [1, -2]
    assert (attributes["f"].f, attributes["s"].s) == (0.5, b"t")
    assert x.dtype == tensor_pb2.DATA_TYPE_INT64
    assert [each.WhichOneof("known") for each in x.shape.dimensions] == ["name", "size", None, None]
    assert scalar.HasField("shape") and not text.HasField("shape")
    assert (text.unsupported_type, sequence.unsupported_type) == ("string", "sequence")


def test_a_constant_is_a_weight_unless_it_is_a_scalar_or_a_shape():
    nodes = [
        helper.make_node("Constant", [], ["w"], value=numpy_helper.from_array(WEIGHT, "another name")),
        helper.make_node("Constant", [], ["bias"], value_floats=[1.0, 2.0]),
        helper.make_node("Constant", [], ["shape"], value_ints=[-1, 4]),
        helper.make_node("Constant", [], ["half"], value_float=0.5),
    ]
    source = read_onnx(model_of(nodes))
    values = [values_of(node.attributes[0].tensor) for node in source.graph.nodes]

    assert list(arrays(source)) == ["w", "bias"] and np.array_equal(arrays(source)["w"], WEIGHT)
    assert [None if each is None else each.tolist() for each in values] == [None, [1.0, 2.0], [-1, 4], 0.5]


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_initializer_reads_as_a_dense_one(indices):
    values = numpy_helper.from_array(np.float32([7, 9]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2, 3])
    assert arrays(read_onnx(model_of(sparse_initializer=[sparse])))["w"].tolist() == [[0, 7, 0], [0, 0, 9]]


@pytest.mark.parametrize("indices", [[1, 6], [-1, 2], [[0, 3], [1, 2]], [1]])
def test_sparse_indices_that_do_not_fit_are_refused(indices):
    values = numpy_helper.from_array(np.float32([7, 9]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2, 3])
    assert refusal(model_of(sparse_initializer=[sparse])).reason == "INVALID_FILE"


def test_two_branches_may_each_have_a_weight_of_one_name():
    def branch(weight):
        product = helper.make_node("MatMul", ["x", "w"], ["out"])
        return graph_of([product], [numpy_helper.from_array(weight, "w")])

    node = helper.make_node("If", ["c"], ["y"], else_branch=branch(WEIGHT), then_branch=branch(-WEIGHT))
    source = read_onnx(model_of([node]))
    read_by = {each.name: each.graphs[0].nodes[0].inputs[1] for each in source.graph.nodes[0].attributes}

    assert np.array_equal(arrays(source)[read_by["else_branch"]], WEIGHT)
    assert np.array_equal(arrays(source)[read_by["then_branch"]], -WEIGHT)


def function(name, nodes, **more):
    return helper.make_function("local", name, ["a", "b"], ["c"], nodes, [], **more)


def call(name, inputs=("a", "b"), output="c", **attributes):
    return helper.make_node(name, inputs, [output], domain="local", **attributes)


def test_functions_are_inlined_with_their_arguments_and_defaults():
    gemm = helper.make_node("Gemm", ["a", "b"], ["t"])
    gemm.attribute.add(name="transB", ref_attr_name="flip", type=onnx.AttributeProto.INT)
    body = [gemm, helper.make_node("Relu", ["t"], ["c"])]
    functions = [
        function("Dense", body, attribute_protos=[helper.make_attribute("flip", 0)]),
        function("Outer", [call("Dense", flip=1)]),
    ]
    nodes = [call("Outer", ["x", "w1"], "t"), call("Dense", ["t", "w2"], "y")]
    first, relu, second, last = read_onnx(model_of(nodes, functions=functions)).graph.nodes

    assert (list(first.inputs), first.attributes[0].name, first.attributes[0].i) == (["x", "w1"], "transB", 1)
    assert (list(second.inputs), second.attributes[0].i) == (["t", "w2"], 0)
    assert (relu.inputs, last.inputs) == (first.outputs, second.outputs)
    assert (relu.outputs[0], last.outputs[0]) == ("t", "y")
    assert len({first.outputs[0], second.outputs[0], "t"}) == 3


def test_a_function_that_calls_itself_is_refused():
    assert refusal(model_of([call("F")], functions=[function("F", [call("F")])])).reason == "LIMIT_EXCEEDED"


def test_functions_that_would_make_a_billion_nodes_are_refused_before_they_do():
    functions = [function(f"F{level}", [call(f"F{level + 1}")] * 10) for level in range(9)]
    assert "nodes in a graph" in refusal(model_of([call("F0")], functions=functions)).message


@pytest.mark.parametrize(
    ("tensors", "reason", "words"),
    [
        ([TensorProto(name="w", data_type=1, dims=[3], raw_data=bytes(8))], "INVALID_FILE", "w: found 8 bytes"),
        ([TensorProto(name="w", data_type=1, dims=[3], float_data=[1] * 900)], "INVALID_FILE", "w: found 900 values"),
        ([TensorProto(name="w", data_type=1, dims=[-1])], "INVALID_FILE", "negative"),
        ([TensorProto(name="w", data_type=1, dims=[0, 1 << 62])], "LIMIT_EXCEEDED", "w: "),
        ([numpy_helper.from_array(WEIGHT, "w")] * 2, "INVALID_FILE", "two tensors"),
        ([helper.make_tensor("w", TensorProto.STRING, [1], [b"a"])], "UNSUPPORTED_DTYPE", "w: its type is string"),
    ],
)
def test_a_bad_initializer_is_refused_by_name(tensors, reason, words):
    error = refusal(model_of([], tensors))
    assert error.reason == reason and words in error.message


def external(name="w", **entries):
    tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=WEIGHT.shape, data_location=TensorProto.EXTERNAL)
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def saved(folder, *tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(model_of([], tensors))
    return folder / "model.onnx"


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data_reads_as_it_was_saved(tmp_path, one_file):
    given = {"a": WEIGHT, "b": np.arange(5), "c": WEIGHT.astype(np.float16)}
    model = helper.make_model(graph_of([], [numpy_helper.from_array(array, name) for name, array in given.items()]))
    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, all_tensors_to_one_file=one_file, size_threshold=0)
    source = read_onnx(path)

    assert {name: array.tobytes() for name, array in arrays(source).items()} == {
        name: array.tobytes() for name, array in given.items()
    }
    assert values_of(source.graph.initializers[1].tensor).tolist() == [0, 1, 2, 3, 4]
    assert set(external_locations(path)) == {file.name for file in tmp_path.iterdir()} - {"model.onnx"}


def test_tensors_with_the_same_external_bytes_are_tied(tmp_path):
    (tmp_path / "data").write_bytes(WEIGHT.tobytes() * 2)
    tensors = [external(name, location="data", offset=at) for name, at in (("a", 0), ("b", 4800), ("c", 0))]
    assert [tensor.tied_to for tensor in read_onnx(saved(tmp_path, *tensors)).tensors] == [None, None, "a"]


@pytest.mark.parametrize("read", [read_onnx, read_model])
@pytest.mark.parametrize(
    "location", ["../outside", "sub/../../outside", "..\\outside", "{}/outside", "link", "up/outside"]
)
def test_external_data_may_not_leave_the_folder(tmp_path, location, read):
    (tmp_path / "outside").write_bytes(WEIGHT.tobytes())
    path = saved(tmp_path / "model", external(location=location.format(tmp_path)))
    (path.parent / "link").symlink_to(tmp_path / "outside")
    (path.parent / "up").symlink_to(tmp_path)
    assert refusal(path, read).reason == "EXTERNAL_DATA_OUTSIDE_FOLDER"


def test_a_snapshot_in_the_hub_cache_may_link_to_its_blobs_and_nowhere_else(tmp_path):
    blobs = tmp_path / "models--owner--name" / "blobs"
    snapshot = blobs.parent / "snapshots" / "0123" / "onnx"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to(saved(blobs, external(location="model.onnx_data")))
    (snapshot / "model.onnx_data").symlink_to("../../../blobs/abcd")
    (blobs / "abcd").write_bytes(WEIGHT.tobytes())
    assert np.array_equal(arrays(read_onnx(snapshot / "model.onnx"))["w"], WEIGHT)

    (blobs / "abcd").rename(tmp_path / "outside")
    (blobs / "abcd").symlink_to(tmp_path / "outside")
    assert refusal(snapshot / "model.onnx").reason == "EXTERNAL_DATA_OUTSIDE_FOLDER"


@pytest.mark.parametrize(
    ("entries", "reason"),
    [
        ({"location": "absent"}, "EXTERNAL_DATA_MISSING"),
        ({"location": "."}, "EXTERNAL_DATA_MISSING"),
        ({"location": "data", "offset": 4}, "TRUNCATED_FILE"),
        ({"location": "data", "offset": -4}, "INVALID_FILE"),
        ({"location": "data", "length": 12}, "INVALID_FILE"),
        ({}, "INVALID_FILE"),
    ],
)
def test_external_data_that_is_not_there_is_refused_at_once(tmp_path, entries, reason):
    (tmp_path / "data").write_bytes(WEIGHT.tobytes())
    error = refusal(saved(tmp_path, external(**entries)))
    assert error.reason == reason and "model.onnx: w: " in error.message


def test_the_graph_is_read_without_its_external_data(tmp_path):
    model = read_model(saved(tmp_path, external(location="absent")))
    assert list(model.graph.initializers[0].tensor.shape) == [30, 40]
    assert model.unreadable.reason == "EXTERNAL_DATA_MISSING"


def test_bytes_never_reach_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").write_bytes(WEIGHT.tobytes())
    small = external(location="data")
    small.dims[:] = [2]
    model = read_model(model_of([], [small]))

    assert values_of(model.graph.initializers[0].tensor) is None
    assert refusal(model, lambda model: model.stored["w"].read()).reason == "EXTERNAL_DATA_MISSING"


@pytest.mark.real_model
def test_a_real_model_reads_as_the_onnx_package_reads_it(hub):
    path = hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    source, expected = read_onnx(path), onnx.load(path).graph
    found = arrays(source)

    assert list(found) == [tensor.name for tensor in expected.initializer]
    assert all(np.array_equal(found[tensor.name], numpy_helper.to_array(tensor)) for tensor in expected.initializer)
    assert [(node.op_type, list(node.inputs), list(node.outputs)) for node in source.graph.nodes] == [
        (node.op_type, list(node.input), list(node.output)) for node in expected.node
    ]
    assert source.graph.ByteSize() < path.stat().st_size / 500
