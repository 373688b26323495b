import json
import subprocess
import sys


def test_prints_the_spelling_and_keeps_losses_off_stdout(run_cli):
    assert run_cli("device", "gpu1:2", "--from", "megengine") == (0, "cuda:1\n", "torch cannot say: stream 2\n")
    assert run_cli("device", "cuda:1", "--to", "dlpack").stdout == "kDLCUDA 1\n"


def test_json_for_a_result_and_for_a_refusal(run_cli):
    fields = json.loads(run_cli("device", "cuda", "--from", "onnxruntime", "--index", "3", "--json").stdout)
    assert (fields["text"], fields["option_hex"]) == ("cuda:3", "08011003")
    result = run_cli("device", "xpu:0", "--from", "paddle", "--json")
    assert (result.exit_code, json.loads(result.stdout)["error"]["reason"]) == (1, "UNSUPPORTED_DEVICE")


def test_a_refused_text_stays_text_with_no_traceback():
    result = subprocess.run([sys.executable, "-m", "restride", "device", b"\x1b[2J\xff"], capture_output=True)
    assert result.returncode == 1 and result.stderr.count(b"\n") == 1 and b"\x1b" not in result.stderr
