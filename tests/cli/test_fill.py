import json

import numpy as np
import onnx
import pytest

from tests.fillers.graphs import model
from tests.formats.net_text import op


@pytest.fixture
def lookup(tmp_path):
    path = tmp_path / "model.onnx"
    text = "(int64[batch, 5] ids, float[batch, 5, 4] file) => (y) { e = Gather(table, ids) y = Add(e, file) }"
    path.write_bytes(model(text, table=(100, 4)))
    return path


def test_writes_what_the_sdk_gives_and_prints_the_evidence(run_cli, embedded, lookup, tmp_path):
    result = run_cli("fill", lookup, tmp_path / "out.npz", "--dim", "batch=3", "--seed", 5)
    expected, written = embedded.fill_inputs(lookup, dims={"batch": 3}, seed=5).tensors, np.load(tmp_path / "out.npz")
    assert list(written) == ["ids", "file"] and all(np.array_equal(written[name], expected[name]) for name in written)
    for words in ("(3, 5)", "0 to 99", "100 rows of table", "unproven", "--range file=LOW,HIGH"):
        assert words in " ".join(result.stdout.split())


def test_flags_override_and_json_reports_them(run_cli, lookup, tmp_path):
    flags = "--shape", "ids=2,5", "--range", "file=-3,-2", "--dtype", "file=fp16", "--json"
    ids, file = json.loads(run_cli("fill", lookup, tmp_path / "out.npz", *flags).stdout)["tensors"]
    assert (ids["range"], file["range"], file["proven"]) == ([0, 99], [-3, -2], True)
    values = np.load(tmp_path / "out.npz")["file"]
    assert (values.dtype, values.shape) == (np.float16, (2, 5, 4)) and -3 <= values.min() < values.max() <= -2


def test_a_server_gives_the_same_file(run_cli, server, lookup, tmp_path):
    run_cli("fill", lookup, tmp_path / "here.npz")
    run_cli("fill", lookup, tmp_path / "there.npz", "--server", server.address)
    assert (tmp_path / "here.npz").read_bytes() == (tmp_path / "there.npz").read_bytes()


def test_caffe2s_nets_give_inputs_and_parameters(run_cli, tmp_path):
    (tmp_path / "predict_net.pbtxt").write_text(op("Mul", inputs=["x", "w"]))
    (tmp_path / "init_net.pbtxt").write_text(op("RangeFill", "w", shape=[2]))
    (tmp_path / "data").write_text(op("ConstantFill", "x", ["w"], value=4.0))
    run_cli("fill", tmp_path, tmp_path / "out.npz", "--data-net", tmp_path / "data", "--include-parameters")
    assert {name: each.tolist() for name, each in np.load(tmp_path / "out.npz").items()} == {"x": [4, 4], "w": [0, 1]}


def test_zero_bytes_warns_on_stderr(run_cli, lookup, tmp_path):
    result = run_cli("fill", lookup, tmp_path / "out.npz", "--dim", "batch=0")
    assert result.exit_code == 0 and "zero bytes" in result.stderr


@pytest.mark.parametrize(
    ("flags", "exit_code", "words"),
    [
        (["--shape", "idz=1,5"], 1, "Did you mean ids?"),
        (["--range", "ids=0,100"], 1, "at most 99"),
        (["--range", "ids=7"], 2, "NAME=LOW,HIGH"),
        (["--dim", "batch=1", "--dim", "batch=2"], 2, "twice"),
    ],
)
def test_a_refusal_leaves_the_output_untouched(run_cli, lookup, tmp_path, flags, exit_code, words):
    (tmp_path / "out.npz").write_text("before")
    result = run_cli("fill", lookup, tmp_path / "out.npz", *flags)
    assert result.exit_code == exit_code and words in result.stderr
    assert (tmp_path / "out.npz").read_text() == "before"


def test_the_output_never_replaces_a_file_of_the_model(run_cli, lookup, tmp_path):
    onnx.save(onnx.load(lookup), lookup, save_as_external_data=True, location="weights")
    for file in (lookup, tmp_path / "weights"):
        before = file.read_bytes()
        assert "OUTPUT_IS_SOURCE" in run_cli("fill", tmp_path, file).stderr
        assert file.read_bytes() == before
