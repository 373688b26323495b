"""GGUF as a source and as an output, against the `gguf` package and llama.cpp's programs."""

import struct
import sys

import gguf
import ml_dtypes
import numpy as np
import pytest

import restride
from tests.formats.gguf_files import TYPES, keys_of, run, tensors_of, trained_tokenizer, write_gguf

RANDOM = np.random.default_rng(0)
MATRIX = RANDOM.standard_normal((6, 64), np.float32)
PLAIN = {
    dtype: (100 * RANDOM.standard_normal((2, 3, 5))).astype(dtype)
    for dtype in ("float32", "float16", "float64", "int8", "int16", "int32", "int64")
}
BFLOAT16 = MATRIX.astype(ml_dtypes.bfloat16)
RECIPE = {"gguf": {"general.architecture": "mine"}}


def some_keys(writer):
    writer.add_name("näme")
    writer.add_token_list(["a", "", "é"])
    writer.add_token_scores([0.5, 1.5, 2.5])
    writer.add_uint64("big", 2**40)
    writer.add_bool("flag", True)


def refused(call, *arguments, **options):
    with pytest.raises(restride.Error) as caught:
        call(*arguments, **options)
    return caught.value


@pytest.fixture
def mixed(tmp_path):
    def keys(writer):
        some_keys(writer)
        writer.add_custom_alignment(128)
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_S)
        writer.add_string("quantize.imatrix.file", "imatrix.dat")

    blocks = RANDOM.integers(0, 256, (3, 288), np.uint8)
    return write_gguf(tmp_path / "mixed.gguf", {"k": (blocks, TYPES.Q4_K), "w": MATRIX}, keys)


def test_plain_tensors_are_read_in_numpys_order(embedded, tmp_path):
    def keys(writer):
        some_keys(writer)
        writer.add_array("nested", [["a", "bc"], ["d"]])

    path = write_gguf(tmp_path / "no-suffix", PLAIN | {"b": (BFLOAT16.view(np.uint8), TYPES.BF16)}, keys)
    found = embedded.convert(path)
    assert list(found) == [*PLAIN, "b"]
    for name, expected in (PLAIN | {"b": BFLOAT16}).items():
        np.testing.assert_array_equal(found[name], expected, strict=True)


def test_every_type_of_blocks_is_read_as_its_rows_bytes_and_written_again(embedded, tmp_path):
    tensors = {
        kind.name: (RANDOM.integers(0, 256, (2, 3, 2 * size_bytes), np.uint8), kind)
        for kind, (values, size_bytes) in gguf.GGML_QUANT_SIZES.items()
        if values > 1
    }
    found = embedded.convert(path := write_gguf(tmp_path / "m.gguf", tensors))
    for name, (expected, _) in tensors.items():
        np.testing.assert_array_equal(found[name], expected, strict=True)
    manifest = embedded.prepare(path, tmp_path / "copy.gguf")
    assert {"q4_k", "gguf-mxfp4", "gguf-nvfp4"} < {entry.format for entry in manifest.tensors}
    assert tensors_of(tmp_path / "copy.gguf") == tensors_of(path)


def test_the_package_reads_what_is_written(client, tmp_path):
    tensors = PLAIN | {"b": BFLOAT16, "tied": BFLOAT16, "turned": MATRIX.T, "scalar": np.array(3, np.float32)}
    client.prepare(tensors, tmp_path / "m.gguf", recipe=RECIPE)
    kinds = ["F32", "F16", "F64", "I8", "I16", "I32", "I64", "BF16", "BF16", "F32", "F32"]
    expected = {
        name: (kind, array.shape, array.tobytes()) for kind, (name, array) in zip(kinds, tensors.items(), strict=True)
    }
    assert tensors_of(tmp_path / "m.gguf") == expected
    assert keys_of(tmp_path / "m.gguf") == {
        "general.architecture": ("mine", "STRING"),
        "general.quantization_version": (2, "UINT32"),
        "general.file_type": (gguf.LlamaFileType.MOSTLY_BF16, "UINT32"),
    }


def test_known_keys_get_llama_cpps_types_and_others_their_values(embedded, tmp_path):
    table = {
        "general": {"architecture": "{model_type}"},
        "{arch}.rope.freq_base": "{rope_theta}",
        "m": {"block_count": 2.0, "rope": {"scaling.factor": 4}, "attention.head_count": [1, 2]},
        "tokenizer.ggml.scores": [0, -1],
        "own": {"count": 3, "below": -3, "huge": 2**40, "ratio": 1.0, "flag": False, "text": "", "absent": "{x?}"},
        "general.file_type": 7,
    }
    config = {"model_type": "m", "rope_theta": 100000}
    embedded.prepare({"w": MATRIX}, tmp_path / "m.gguf", recipe={"gguf": table}, config=config)
    assert keys_of(tmp_path / "m.gguf") == {
        "general.architecture": ("m", "STRING"),
        "general.quantization_version": (2, "UINT32"),
        "general.file_type": (gguf.LlamaFileType.ALL_F32, "UINT32"),
        "m.rope.freq_base": (100000, "FLOAT32"),
        "m.block_count": (2, "UINT32"),
        "m.rope.scaling.factor": (4, "FLOAT32"),
        "m.attention.head_count": ([1, 2], "INT32"),
        "tokenizer.ggml.scores": ([0, -1], "FLOAT32"),
        "own.count": (3, "UINT32"),
        "own.below": (-3, "INT32"),
        "own.huge": (2**40, "INT64"),
        "own.ratio": (1, "FLOAT32"),
        "own.flag": (False, "BOOL"),
        "own.text": ("", "STRING"),
    }


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("mine.block_count", value) for value in (-1, 2.5, "2", True, 2**32, ["2"], float("nan"))),
        ("mine.rope.freq_base", 1e300),
        ("general.name", 3),
        ("general.alignment", 48),
        ("own", [1, "a"]),
        ("own", [[1]]),
        ("own", 10**400),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_value_that_its_key_cannot_have_is_refused(embedded, tmp_path, key, value):
    recipe = {"gguf": RECIPE["gguf"] | {key: value}}
    assert key in refused(embedded.prepare, {"w": MATRIX}, tmp_path / "m.gguf", recipe=recipe).message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "tensor", "reason"),
    [
        ("bytes", np.zeros(3, np.uint8), "UNSUPPORTED_DTYPE"),
        ("fp8", np.zeros(3, ml_dtypes.float8_e4m3fn), "UNSUPPORTED_DTYPE"),
        ("deep", np.zeros((1, 2, 1, 2, 1), np.float32), "LIMIT_EXCEEDED"),
        ("é" * 32, MATRIX, "LIMIT_EXCEEDED"),
    ],
)
def test_a_tensor_that_ggml_cannot_hold_is_refused(embedded, tmp_path, name, tensor, reason):
    error = refused(embedded.prepare, {name: tensor}, tmp_path / "m.gguf", recipe=RECIPE, dry_run=True)
    assert error.reason == reason and name in error.message


def test_an_output_with_no_metadata_or_no_package_is_refused(embedded, tmp_path, monkeypatch):
    assert "llama-gguf" in refused(embedded.prepare, {"w": MATRIX}, tmp_path / "m.gguf").message
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert refused(embedded.prepare, {"w": MATRIX}, tmp_path / "m.gguf", recipe=RECIPE).reason == "MISSING_DEPENDENCY"


def test_only_a_gguf_file_is_replaced_and_never_the_source_or_like(embedded, mixed, tmp_path):
    (output := tmp_path / "out.gguf").write_text("notes")
    assert refused(embedded.prepare, mixed, output).reason == "OUTPUT_HAS_OTHER_FORMAT"
    write_gguf(output, {"old": MATRIX})
    assert refused(embedded.prepare, {"old": MATRIX}, output, like=output).reason == "OUTPUT_IS_SOURCE"
    assert refused(embedded.prepare, mixed, mixed).reason == "OUTPUT_IS_SOURCE"
    too_large = {"w": np.full((2, 2), 1e30, np.float32)}
    assert refused(embedded.prepare, too_large, output, recipe=RECIPE, dtype="float16").reason == "CAST_OVERFLOW"
    assert sorted(tmp_path.iterdir()) == [mixed, output] and list(tensors_of(output)) == ["old"]
    embedded.prepare(mixed, output)
    assert tensors_of(output) == tensors_of(mixed)


@pytest.mark.parametrize("name", ["m.safetensors", "m.pt", "folder"])
def test_blocks_go_to_no_other_file(embedded, mixed, tmp_path, name):
    assert "dequantize" in refused(embedded.prepare, mixed, tmp_path / name).message
    assert embedded.prepare(mixed, "", dry_run=True).tensors


def test_a_gguf_source_keeps_its_metadata_and_a_table_amends_it(embedded, run_cli, mixed, tmp_path):
    assert run_cli("prepare", mixed, tmp_path / "copy", "--format", "gguf").exit_code == 0
    assert (tmp_path / "copy").read_bytes() == mixed.read_bytes()
    recipe = {"gguf": {"general.name": "new", "flag": None}, "rule": [{"match": "k", "drop": True}]}
    embedded.prepare(mixed, tmp_path / "amended.gguf", recipe=recipe)
    expected = {key: value for key, value in keys_of(mixed).items() if key not in ("flag", "quantize.imatrix.file")}
    assert keys_of(tmp_path / "amended.gguf") == expected | {
        "general.name": ("new", "STRING"),
        "general.file_type": (gguf.LlamaFileType.ALL_F32, "UINT32"),
        "general.quantization_version": (2, "UINT32"),
    }


def test_like_gives_the_metadata_but_not_the_file_type(embedded, mixed, tmp_path):
    tensors = {"k": np.ones((3, 512), np.float16), "w": MATRIX}
    embedded.prepare(tensors, tmp_path / "m.gguf", like=mixed, recipe={"gguf": {"general.name": "{unused}"}})
    expected = {key: value for key, value in keys_of(mixed).items() if not key.startswith("quantize.")}
    assert keys_of(tmp_path / "m.gguf") == expected | {
        "general.file_type": (gguf.LlamaFileType.MOSTLY_F16, "UINT32"),
        "general.quantization_version": (2, "UINT32"),
    }
    assert tensors_of(tmp_path / "m.gguf")["w"] == tensors_of(mixed)["w"]


@pytest.mark.parametrize("name", ["m.safetensors", "folder"])
def test_restore_gives_a_gguf_source_back(embedded, tmp_path, name):
    source = write_gguf(tmp_path / "m.gguf", {"w": MATRIX}, some_keys)
    embedded.prepare(source, tmp_path / name, recipe={"rule": [{"match": "w", "from": "OI", "to": "IO"}]})
    embedded.restore(tmp_path / name, back := tmp_path / "back.gguf")
    assert tensors_of(back) == tensors_of(source) and keys_of(source).items() <= keys_of(back).items()


def test_a_published_gguf_file_is_pulled_as_it_was(mixed, tmp_path):
    with restride.connect(store=tmp_path / "store") as client:
        client.publish("m", mixed)
        client.pull("m", tmp_path / "pulled.gguf")
    assert (tmp_path / "pulled.gguf").read_bytes() == mixed.read_bytes()


def test_a_folder_stands_for_its_one_gguf_model_unless_it_has_other_weights(embedded, tmp_path):
    write_gguf(tmp_path / "a.gguf", {"a": MATRIX})
    write_gguf(tmp_path / "mmproj-a.gguf", {"projector": MATRIX})
    assert list(embedded.convert(tmp_path)) == ["a"]
    write_gguf(tmp_path / "b.gguf", {"b": MATRIX})
    assert refused(embedded.convert, tmp_path).reason == "AMBIGUOUS_SOURCE"
    embedded.prepare({"own": MATRIX}, tmp_path / "model.safetensors")
    assert list(embedded.convert(tmp_path)) == ["own"]


def test_a_split_model_is_read_whole_or_not_at_all(embedded, tmp_path):
    whole = write_gguf(tmp_path / "whole.gguf", PLAIN, some_keys)
    (folder := tmp_path / "split").mkdir()
    write_gguf(folder / "m.gguf", PLAIN, some_keys, split_max_tensors=3)
    first, second, third = sorted(folder.iterdir())
    embedded.prepare(whole, tmp_path / "expected.gguf")
    for source in (first, folder):
        embedded.prepare(source, tmp_path / "joined.gguf")
        assert (tmp_path / "joined.gguf").read_bytes() == (tmp_path / "expected.gguf").read_bytes()
    assert refused(embedded.prepare, first, third).reason == "OUTPUT_IS_SOURCE"
    assert refused(embedded.convert, second).reason == "PARTIAL_CHECKPOINT"
    third.replace(second)
    assert refused(embedded.convert, first).reason == "SHARDS_MISMATCH"
    second.unlink()
    assert refused(embedded.convert, first).reason == "MISSING_SHARD"
    assert refused(embedded.convert, first.rename(tmp_path / "alone.gguf")).reason == "PARTIAL_CHECKPOINT"


def test_llama_quantize_and_restride_read_each_others_files(embedded, program, tmp_path):
    sizes = {"block_count": 1, "context_length": 8, "embedding_length": 256, "attention.layer_norm_rms_epsilon": 1e-5}
    recipe = {"gguf": {"general.architecture": "llama", "llama": sizes}}
    tensors = {name: RANDOM.standard_normal((8, 256), np.float32) for name in ("output.weight", "blk.0.ffn_up.weight")}
    embedded.prepare(tensors, tmp_path / "plain.gguf", recipe=recipe)
    run(program("llama-quantize"), tmp_path / "plain.gguf", quantized := tmp_path / "k.gguf", "q4_k_s", 1)
    expected = tensors_of(quantized)
    assert [kind for kind, *_ in expected.values()] == ["Q6_K", "Q4_K"]
    assert {name: array.tobytes() for name, array in embedded.convert(quantized).items()} == {
        name: data for name, (*_, data) in expected.items()
    }
    embedded.prepare(quantized, tmp_path / "copy.gguf")
    assert (tmp_path / "copy.gguf").read_bytes() == quantized.read_bytes()


def test_a_vocabulary_alone_is_no_model(embedded, tmp_path):
    assert refused(embedded.convert, write_gguf(tmp_path / "m.gguf", {}, some_keys)).reason == "NOT_A_MODEL"


@pytest.mark.parametrize(("options", "kind"), [({"dequantize": True}, "F32"), ({"quantize": "q4_0"}, "Q4_0")])
def test_the_file_type_follows_a_change_of_blocks(embedded, tmp_path, options, kind):
    blocks = gguf.quantize(MATRIX, TYPES.Q5_1)
    source = write_gguf(
        tmp_path / "m.gguf", {"blk.0.ffn_up.weight": (blocks, TYPES.Q5_1)}, lambda to: to.add_file_type(9)
    )
    embedded.prepare(source, path := tmp_path / "new.gguf", **options)
    expected = gguf.quantize(gguf.dequantize(blocks, TYPES.Q5_1), TYPES[kind])
    assert tensors_of(path) == {"blk.0.ffn_up.weight": (kind, MATRIX.shape, expected.tobytes())}
    assert gguf.LlamaFileType(keys_of(path)["general.file_type"][0]).name.endswith(kind)


def test_a_file_that_is_cut_anywhere_is_refused(embedded, tmp_path):
    whole = write_gguf(tmp_path / "m.gguf", {"w": MATRIX[:1, :8]}, some_keys).read_bytes()
    for length in range(len(whole)):
        (tmp_path / "m.gguf").write_bytes(whole[:length])
        error = refused(embedded.convert, tmp_path / "m.gguf")
        assert error.reason == "TRUNCATED_FILE" and "m.gguf" in error.message


@pytest.mark.parametrize(
    ("after", "skip", "new", "words"),
    [
        (b"GGUF", 0, struct.pack("<I", 1), "version 1"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), "tensors, which a file"),
        (b"GGUF", 12, struct.pack("<Q", 2**60), "keys, which a file"),
        (b"GGUF", 20, struct.pack("<Q", 2**60), "bytes in a name"),
        (b"GGUF", 28, b"\xff", "UTF-8"),
        (b"ggml.tokens", 0, struct.pack("<I", 13), "unknown type"),
        (b"ggml.tokens", 8, struct.pack("<Q", 2**60), "items in an array"),
        (b"ggml.tokens", 16, struct.pack("<Q", 2**64 - 1), "truncated"),
        (b"two", 0, struct.pack("<I", 2**31), "axes"),
        (b"two", 4, struct.pack("<Q", 2**63), "the limit"),
        (b"two", 4, struct.pack("<Q", 640), "two ends at"),
        (b"two", 20, struct.pack("<I", 4), "type 4"),
        (b"two", 20, struct.pack("<I", TYPES.Q4_K), "blocks of 256"),
        (b"two", 24, struct.pack("<Q", 32), "one and two overlap"),
        (b"two", 24, struct.pack("<Q", 1537), "multiple of 32"),
        (b"two", -3, b"one", "named one"),
        (b"ggml.scores", -6, b"tokens", "twice"),
    ],
)
def test_a_damaged_header_is_refused(embedded, tmp_path, after, skip, new, words):
    content = bytearray(write_gguf(tmp_path / "m.gguf", {"one": MATRIX, "two": MATRIX}, some_keys).read_bytes())
    start = content.index(after) + len(after) + skip
    content[start : start + len(new)] = new
    (tmp_path / "m.gguf").write_bytes(content)
    assert words in refused(embedded.convert, tmp_path / "m.gguf").message


def test_a_dry_run_of_pull_finds_the_versions_tokenizer(embedded, tmp_path):
    embedded.prepare({"w": MATRIX}, source := tmp_path / "in", config={"model_type": "mine"})
    trained_tokenizer("gpt-2").save(str(source / "tokenizer.json"))
    recipe = {"gguf": RECIPE["gguf"] | {"tokenizer.ggml.model": "gpt2"}}
    with restride.connect(store=tmp_path / "store") as client:
        client.publish("m", source)
        _, manifest = client.pull("m", tmp_path / "out.gguf", recipe=recipe, dry_run=True)
    assert manifest.file.format == "gguf"


def test_reverse_does_not_give_blocks_the_type_of_the_originals(embedded, mixed, tmp_path):
    like = write_gguf(tmp_path / "like.gguf", {"k": (np.zeros((3, 288), np.uint8), TYPES.Q4_0), "w": MATRIX})
    error = refused(embedded.prepare, mixed, tmp_path / "out.gguf", reverse=True, like=like)
    assert error.reason == "TARGET_MISMATCH"
    assert "k is quantized as q4_k" in error.message


def test_the_integer_codes_of_another_format_are_refused(embedded, tmp_path):
    layer = {"fc.weight": np.ones((6, 64), np.int8), "fc.weight_scale": MATRIX[:, :1]}
    config = {"quantization_config": {"quant_method": "compressed-tensors"}}
    error = refused(embedded.prepare, layer, tmp_path / "out.gguf", recipe=RECIPE, config=config)
    assert error.reason == "INVALID_QUANTIZATION"
    assert "fc.weight holds the codes" in error.message
