import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import restride
from restride.tensors import dtypes
from restride.v1.tensor_pb2 import Tensor
from tests.refusals import refused


def imports_ml_dtypes(program, *arguments):
    """Runs the program in a new interpreter."""
    text = f"import sys, restride\n{program}\nprint('ml_dtypes' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", text, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()[-1] == "True"


@pytest.mark.parametrize("dtype", [dtype for dtype in dtypes.ALL if dtype.in_numpy], ids=lambda dtype: dtype.name)
def test_each_type_agrees_with_numpy(dtype):
    expected = np.dtype(vars(ml_dtypes).get(dtype.name, dtype.name))
    assert (dtype.numpy, dtype.width_bytes, dtype.is_builtin) == (expected, expected.itemsize, expected.isbuiltin == 1)
    assert dtypes.from_numpy(expected) is dtypes.from_numpy(expected.newbyteorder()) is dtype


@pytest.mark.parametrize("numpy", ["V2", "U1", "O", "datetime64[s]", [("x", "f4")]], ids=str)
def test_other_numpy_types_are_refused(numpy):
    with refused("UNSUPPORTED_DTYPE"):
        dtypes.from_numpy(np.dtype(numpy))


def test_calls_on_builtin_types_do_not_import_ml_dtypes():
    assert not imports_ml_dtypes(
        "import restride.cli.app, restride.remote.transport.channels\n"
        "client = restride.connect()\n"
        "client.convert_device('cuda:1', source='torch', target='jax')\n"
        "client.convert_layout(client.empty((2, 3), 'float16'), 'HW', 'WH')"
    )


def test_a_type_of_ml_dtypes_can_be_asked_for_by_name():
    assert imports_ml_dtypes("assert restride.connect().empty(3, 'bfloat16').dtype.name == 'bfloat16'")


def test_a_torch_load_does_not_import_ml_dtypes(embedded, tmp_path):
    torch = pytest.importorskip("torch")
    save_file = pytest.importorskip("safetensors.torch").save_file
    tensors = {"a": torch.ones(2, 3, dtype=torch.bfloat16), "b": torch.ones(4).to(torch.float8_e4m3fn)}
    save_file(tensors, tmp_path / "plain.safetensors")
    embedded.prepare(tmp_path / "plain.safetensors", tmp_path / "bundle.safetensors", format="bundle")
    assert not imports_ml_dtypes(
        "for path in sys.argv[1:]:\n"
        "    for device in None, 'meta':\n"
        "        assert str(restride.load(path, framework='torch', device=device)['a'].dtype) == 'torch.bfloat16'",
        *tmp_path.glob("*.safetensors"),
    )


def test_preparing_a_file_of_bfloat16_does_not_import_ml_dtypes(embedded, tmp_path):
    safetensors.numpy.save_file({"fc.weight": np.ones((4, 3), ml_dtypes.bfloat16)}, source := tmp_path / "in")
    program = (
        f"restride.connect().prepare({str(source)!r}, {str(tmp_path / 'out.st')!r}, preset='flax', dtype='float16')"
    )
    assert not imports_ml_dtypes(program)


@pytest.mark.parametrize(
    ("name", "bits", "block"), [("int4", 4, (2, 1)), ("uint2", 2, (4, 1)), ("float6_e2m3fn", 6, (4, 3))]
)
def test_packed_elements_share_blocks_and_take_the_bytes_that_numpy_packs_them_in(name, bits, block):
    element = dtypes.from_name(name)
    packed = dtypes.packed(element, bits)
    assert (packed.block_elements, packed.block_bytes) == block
    assert packed.has_blocks and packed.holds_several and not element.has_blocks
    assert (packed.width_bytes, packed.numpy) == (1, np.uint8)
    for count in range(20):
        assert packed.size_bytes(count) == np.packbits(np.ones(count * bits, bool)).size
        assert element.size_bytes(count) == np.zeros(count, element.numpy).nbytes
    assert packed.fields["packed_bits"] == bits
    assert dtypes.of_message(Tensor(**packed.fields)) is packed


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=lambda dtype: dtype.name)
def test_a_block_of_any_other_type_is_one_element(dtype):
    assert (dtype.block_elements, dtype.size_bytes(3)) == (1, np.zeros(3, dtype.numpy).nbytes)
    assert dtypes.of_message(Tensor(**dtype.fields)) is dtypes.packed(dtype, 0) is dtype


@pytest.mark.parametrize(("name", "bits"), [("float32", 4), ("int4", 8), ("int4", -1)])
def test_a_packing_that_a_type_cannot_have_is_refused(name, bits):
    with refused("UNSUPPORTED_DTYPE", name):
        dtypes.packed(dtypes.from_name(name), bits)


@pytest.mark.parametrize(("short", "name"), [("bf16", "bfloat16"), ("fp16", "float16"), ("fp32", "float32")])
def test_a_short_name_stands_wherever_a_dtype_does(embedded, tmp_path, short, name):
    model = {"w": np.ones((2, 3))}
    with restride.connect(store=tmp_path) as store:
        store.publish("plain", model)
        store.publish("cast", model, dtype=short)
        results = [
            embedded.convert(model, dtype=short)["w"],
            embedded.convert(model, recipe={"dtype": short})["w"],
            embedded.convert(model, recipe={"rule": [{"match": "w", "dtype": short}]})["w"],
            embedded.convert_layout(model["w"], "HW", "WH", dtype=short),
            embedded.empty(3, short),
            store.fetch("plain", dtype=short)["w"],
            store.fetch("cast")["w"],
        ]
    assert {result.dtype.name for result in results} == {name}
