"""Each format's values, against the decoder of the library that encoded them."""

import sys

import gguf
import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

import restride
from restride.cancellation import Cancellation
from restride.formats.source import Source, StoredTensor, loading
from restride.mapping.interfaces import Window
from restride.pipeline.decode import decoded
from restride.pipeline.open import open_source
from restride.tensors import dtypes
from restride.v1.pack_pb2 import PackOptions
from restride.values import decoding, ggml
from tests.refusals import failed, refused
from tests.values.encoded import CASES, assert_decoded, encoded, weight

BLOCK_TYPES = [kind for kind, (values, _) in gguf.GGML_QUANT_SIZES.items() if values > 1]
UNDECODABLE = ("Q8_1", "Q8_K", "Q1_0")


@pytest.fixture(scope="module")
def session(embedded):
    return embedded._session


def only_tensor(session, source, dtype="float32"):
    (tensor,) = decoded(source, PackOptions(dequantize=True, dtype=dtype), session.engine, Cancellation()).tensors
    return tensor


def gguf_source(blocks, format):
    return Source([StoredTensor("w", dtypes.UINT8, blocks.shape, loading(lambda: blocks), format=format)])


def assert_windows_agree(reader, whole):
    """Rectangles, runs that cross rows and matrices, and steps."""
    random, width = np.random.default_rng(0), whole.shape[-1]
    rows = whole.size // width
    for _ in range(12):
        (top, bottom), (left, right) = (sorted(random.choice(size + 1, 2, replace=False)) for size in (rows, width))
        begin, end = sorted(random.choice(whole.size, 2, replace=False))
        for shape, offset, strides in (
            ((bottom - top, right - left), top * width + left, (width, 1)),
            ((right - left, bottom - top), top * width + left, (1, width)),
            ((end - begin,), begin, (1,)),
            (((end - begin) // 97,), begin, (97,)),
        ):
            window = Window(tuple(map(int, shape)), int(offset), strides)
            expected = as_strided(whole.reshape(-1)[offset:], shape, [whole.itemsize * step for step in strides])
            np.testing.assert_array_equal(reader.read(window), expected)


@pytest.mark.parametrize("case", CASES)
def test_a_layer_has_the_values_that_its_library_gives(embedded, case):
    layer = encoded(case)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        result = embedded.convert(layer.tensors, config=layer.config, dequantize=True, dtype=dtype)
        assert list(result) == [layer.name]
        assert_decoded(result[layer.name], layer, dtype)


@pytest.mark.parametrize("case", ["ragged fp8", "reordered int4", "gpt-oss", "mlx3", "modelopt", "gptq", "awq"])
def test_every_transport_decodes(client, case):
    layer = encoded(case)
    assert_decoded(
        client.convert(layer.tensors, config=layer.config, dequantize=True)[layer.name], layer, torch.bfloat16
    )


@pytest.mark.parametrize("case", CASES)
def test_a_window_is_that_part_of_the_whole(session, case, monkeypatch):
    layer = encoded(case)
    tensor = only_tensor(session, open_source(session, layer.tensors, config=layer.config))
    whole = tensor.read()
    monkeypatch.setattr(decoding, "_BAND_VALUES", whole.size // 3)
    assert_windows_agree(tensor.open(), whole)


@pytest.mark.parametrize("case", ["ragged fp8", "asymmetric int3 in words", "gpt-oss", "gptq4 with g_idx", "awq"])
def test_tensors_may_lie_in_any_order_in_memory(embedded, case):
    layer = encoded(case)
    tensors = {name: own.transpose(0, -1).contiguous().transpose(0, -1) for name, own in layer.tensors.items()}
    assert_decoded(embedded.convert(tensors, config=layer.config, dequantize=True)[layer.name], layer, torch.bfloat16)


def test_ggufs_types_are_those_of_its_package():
    for kind, (values, size_bytes) in gguf.GGML_QUANT_SIZES.items():
        format = ggml.format_of(kind)
        if values == 1:
            assert not format
        else:
            assert format.removeprefix("gguf-") == kind.name.lower()
            assert (ggml.ggml_type(format), ggml.value_shape(format, (3, 2 * size_bytes))) == (kind, (3, 2 * values))


@pytest.mark.parametrize(
    "kind", [kind for kind in BLOCK_TYPES if kind.name not in UNDECODABLE], ids=lambda own: own.name
)
def test_ggufs_blocks_have_the_values_that_its_package_gives(session, kind):
    try:
        blocks = gguf.quantize(weight(2, 5, 512).numpy(), kind)
    except NotImplementedError:  # Bytes with no bit 6 are finite as the upper half of any scale.
        shape = gguf.quant_shape_to_byte_shape((2, 5, 512), kind)
        blocks = np.random.default_rng(0).integers(0, 256, shape, np.uint8) & 0xBF
    source, expected = gguf_source(blocks, ggml.format_of(kind)), gguf.dequantize(blocks, kind)
    tensor = only_tensor(session, source, dtype="")
    assert (tensor.dtype.name, tensor.decoded_from) == ("float32", ggml.format_of(kind))
    np.testing.assert_array_equal(tensor.read(), expected)
    assert_windows_agree(tensor.open(), expected)
    narrow = only_tensor(session, source, "bfloat16").read()
    np.testing.assert_array_equal(narrow, expected.astype(narrow.dtype))


def test_a_gguf_file_is_decoded_by_its_types(tmp_path):
    writer, expected = gguf.GGUFWriter(path := tmp_path / "model.gguf", "llama"), {}
    for name, kind in (("a.weight", "Q4_0"), ("b.weight", "Q5_1"), ("c.weight", "MXFP4")):
        blocks = gguf.quantize(weight(4, 64).numpy(), kind := gguf.GGMLQuantizationType[kind])
        writer.add_tensor(name, blocks, raw_dtype=kind)
        expected[name] = gguf.dequantize(blocks, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    np.testing.assert_equal(dict(restride.convert(path, dequantize=True)), expected)


def test_a_vector_of_blocks_is_decoded(session):
    blocks = gguf.quantize(weight(1, 64).numpy()[0], gguf.GGMLQuantizationType.Q8_0)
    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0)
    np.testing.assert_array_equal(only_tensor(session, gguf_source(blocks, "q8_0")).read(), expected, strict=True)


def test_damaged_and_unknown_blocks_are_refused(session):
    for format, size_bytes in (("q8_0", 34), ("q4_k", 144)):
        with refused("NOT_FINITE", "w"):
            only_tensor(session, gguf_source(np.full((2, size_bytes), 255, np.uint8), format)).read()
    with refused("INVALID_QUANTIZATION", "w:", "34 bytes"):
        only_tensor(session, gguf_source(np.zeros((2, 35), np.uint8), "q8_0"))
    for format in ("q8_k", "q9_z"):
        with refused("UNKNOWN_QUANTIZATION", "w:", format):
            only_tensor(session, gguf_source(np.zeros((2, 292), np.uint8), format))


def test_only_types_without_a_native_decoder_need_the_package(session, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    decoding.package_decoder.cache_clear()
    assert not only_tensor(session, gguf_source(np.zeros((2, 18), np.uint8), "q4_0")).read().any()
    with failed("MISSING_DEPENDENCY", "restride[gguf]"):
        only_tensor(session, gguf_source(np.zeros((2, 144), np.uint8), "q4_k"))


@pytest.mark.parametrize(
    ("version", "other", "word"), [("gptq", "gptq_v2", 0x77777777), ("gptq_v2", "gptq", -0x77777778)]
)
def test_a_symmetric_model_that_states_the_wrong_version_is_refused(version, other, word):
    tensors, config, *_ = encoded("gptq")
    tensors = tensors | {"fc.qzeros": torch.full_like(tensors["fc.qzeros"], word)}

    def convert(stated):
        settings = config["quantization_config"] | {"sym": True, "checkpoint_format": stated}
        return restride.convert(tensors, config={"quantization_config": settings}, dequantize=True, dtype="float32")

    assert (convert(version)["fc.weight"][:, :64] / tensors["fc.scales"][0, :, None]).unique().tolist() == [
        *range(-8, 8)
    ]
    with refused("INVALID_QUANTIZATION", "fc.qzeros", f"checkpoint_format to {version}."):
        convert(other)


@pytest.mark.parametrize(
    ("case", "name", "value", "reason"),
    [
        ("fp8-block", "fc.weight_scale_inv", torch.nan, "NOT_FINITE"),
        ("modelopt", "fc.weight_scale_2", torch.inf, "NOT_FINITE"),
        ("nvfp4", "fc.weight_global_scale", 0, "NOT_FINITE"),
        ("gptq", "fc.g_idx", 4, "INVALID_QUANTIZATION"),
        ("gptq", "fc.g_idx", -1, "INVALID_QUANTIZATION"),
    ],
)
def test_damaged_scales_and_groups_are_refused_and_leave_no_output(tmp_path, case, name, value, reason):
    tensors, config, *_ = encoded(case)
    damaged = tensors | {name: torch.full_like(tensors[name], value)}
    with refused(reason, "fc."):
        restride.prepare(damaged, tmp_path / "out", config=config, dequantize=True)
    assert not list(tmp_path.iterdir())
