"""Help, hints, Ctrl-C and progress bars: what all commands share."""

import contextlib
import io
import re
import shlex
import subprocess
import sys
import tomllib

import numpy as np
import pytest
import typer

import restride
from restride.cli.app import app, invoke
from tests.fillers.graphs import model

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_80_columns_and_has_examples_that_parse(run_cli, name):
    shown = run_cli(name, "-h")
    assert shown == run_cli(name, "--help") and shown.exit_code == 0
    assert max(map(len, shown.stdout.splitlines())) <= 80
    examples = re.findall(rf"^    restride {name}\b([^>\n]*)", shown.stdout, re.MULTILINE)
    assert examples
    for example in examples:
        COMMANDS[name].make_context(name, shlex.split(example))


def test_every_command_stands_once_in_a_group(run_cli):
    groups = run_cli("-h").stdout.partition("Options:")[2].split("\n\n")[1:]
    assert len(groups) > 1 and "..." not in "".join(groups)
    assert [line.split()[0] for group in groups for line in group.splitlines()[1:]] == list(COMMANDS)


@pytest.mark.parametrize(("tried", "meant"), [("convert", "prepare"), ("fetch", "pull"), ("publish", "push")])
@pytest.mark.parametrize("arguments", [(), ("--help",), ("a", "b", "--dtype", "bf16")])
def test_a_name_from_the_python_api_points_to_its_command(run_cli, tried, meant, arguments):
    outcome = run_cli(tried, *arguments)
    assert outcome.exit_code == 2 and f"Use: restride {meant} " in outcome.stderr


INTERRUPTED_IMPORT = """
import signal, sys

class Interrupting:
    def find_spec(self, name, *rest):
        if name == "{module}":
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise {error}

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupting())
from restride.cli import main
main()
"""


@pytest.mark.parametrize(("module", "error"), [("typer", "KeyboardInterrupt"), ("numpy", "ImportError")])
def test_ctrl_c_during_an_import_prints_no_traceback(module, error):
    program = INTERRUPTED_IMPORT.format(module=module, error=error)
    done = subprocess.run([sys.executable, "-c", program, "inspect", "m.npz"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "")


class Terminal(io.StringIO):
    def isatty(self):
        return True


def on_terminal(*arguments):
    """What stderr shows."""
    with contextlib.redirect_stderr(Terminal()) as stderr, pytest.raises(SystemExit):
        invoke(arguments)
    return stderr.getvalue()


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TERM", "xterm")
    weight = np.random.default_rng(0).normal(size=(16, 16))
    np.save("w.npy", weight)
    restride.prepare({"w": weight}, "m.st")
    restride.prepare({"renamed": weight}, "other.st")
    (tmp_path / "m.onnx").write_bytes(model("(float[2] x) => (y) { y = Relu(x) }"))
    with restride.connect(store="store") as client:
        for name in "m", "a", "b":
            client.publish(name, "m.st")


@pytest.mark.parametrize(
    ("command", "title", "has_amount"),
    [
        ("prepare m.st out.st", "Preparing", True),
        ("restore m.st out.st", "Restoring", True),
        ("verify m.st", "Verifying", True),
        ("diff m.st m.st", "Comparing", True),
        ("diff m.st other.st", "Comparing", True),
        ("draft m.st other.st", "Drafting", True),
        ("push m.st m --store store", "Publishing", True),
        ("pull m out.st --store store", "Fetching", True),
        ("inspect m.st", "Reading", False),
        ("delete {} --all --store store", "Deleting", False),
        ("fill m.onnx out.npz", "Filling", False),
        ("layout w.npy out.npy --from HW --to WH", "Converting", False),
    ],
)
def test_a_long_job_has_a_bar_on_a_terminal_and_none_in_a_pipe(run_cli, files, command, title, has_amount):
    shown = on_terminal(*command.format("a").split())
    assert title in shown and ("2.0 KiB of 2.0 KiB" in shown) == has_amount
    piped = run_cli(*command.format("b").split())
    assert piped.stdout and not piped.stderr and "\x1b" not in piped.stdout


def test_an_error_is_wrapped_on_a_terminal_and_one_line_in_a_log(run_cli):
    shown, logged = on_terminal("recipes", "whisper"), run_cli("recipes", "whisper").stderr
    assert shown.split() == logged.split() and logged.count("\n") == 1
    assert max(map(len, shown.splitlines())) <= 80 < len(logged)


def test_the_rules_in_an_error_can_be_pasted_from_a_terminal(tmp_path):
    name = "a_block_with_a_very_long_name." * 3 + "weight"
    np.savez(path := tmp_path / "m.npz", **{name: np.zeros((8, 8), np.float32)})
    shown = on_terminal("prepare", str(path), "--preset", "flax", "--dry-run")
    prose, heading, rule = shown[shown.index("restride: ROLE_UNDECIDED") :].partition("[[rule]]")
    assert tomllib.loads(heading + rule) == {"rule": [{"match": name, "role": "?"}]}
    assert max(map(len, prose.replace(str(path), "").splitlines())) <= 80
