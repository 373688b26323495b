"""Runs the examples on a page of the manual as a reader does.

The `python` blocks of a page are one script. Apart from them, in another empty folder, a block with a title is added to
the file of that name, and the commands of a `console` block are typed in a terminal of 80 columns. There, a line that
ends in a backslash goes on in the next, and in the output `...` stands for any text.

A `python` or `console` block under a comment `<!-- not run: why -->` is left out.
"""

import doctest
import itertools
import multiprocessing
import os
import re
import runpy
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.servers import free_ports, wait_until

ROOT = Path(__file__).parents[1]
PYTHON = re.compile(r"^(<!-- not run: .+ -->\n)?```python\n((?s:.*?))^```", re.MULTILINE)
BLOCK = re.compile(r'^(<!-- not run: .+ -->\n)?```(?:console|\w+ title="(.+)")\n((?s:.*?))^```', re.MULTILINE)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
FAILURE = re.compile(r"^restride: [A-Z_]+: |The models differ", re.MULTILINE)
MODEL = re.compile(r"""(?:hf:(?://)?|from_pretrained\(["'])([\w.-]+/[\w.-]+)""")


def script_of(text):
    return "\n".join(code for excuse, code in PYTHON.findall(text) if not excuse)


class Save(NamedTuple):
    name: str
    typed: str


class Command(NamedTuple):
    typed: str
    shown: str


def steps_of(text):
    """The files that a reader of the page saves and the commands that they type, in order."""
    steps = []
    for excuse, title, body in BLOCK.findall(text):
        if not excuse:
            steps += [Save(title, body)] if title else [Command(*found) for found in COMMAND.findall(body)]
    return steps


def offline(steps):
    """The steps before the first that names a model to download."""
    return list(itertools.takewhile(lambda step: not MODEL.search(step.typed), steps))


def typed_in(text):
    """The files and the commands of a page, without its prose and the commands' output."""
    return "\n".join(step.typed for step in steps_of(text))


def case(name, code):
    """A page as a test's parameter. It counts as a test on a real model if its code downloads one."""
    return pytest.param(name, marks=[pytest.mark.real_model] if MODEL.search(code) else [])


def run_script(script, folder):
    """Runs it in a process of its own. Importing torch takes seconds, so its users are forks of one that has it."""
    path, log = folder / "examples_of_the_page.py", folder / "examples_of_the_page.log"
    path.write_text(script)
    if "torch" in script:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "pytest"])
        process = context.Process(target=_run_in_fork, args=(path, log), daemon=True)
        process.start()
        process.join()
        assert process.exitcode == 0, log.read_text()
    else:
        result = subprocess.run([sys.executable, path], cwd=folder, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr


def _run_in_fork(path, log):
    os.chdir(path.parent)
    sys.stdout = sys.stderr = log.open("w", buffering=1)
    runpy.run_path(str(path), run_name="__main__")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def follow(text, folder, hub=None, is_compared=lambda command: True):
    """Saves each file, types each command, and checks its status and, if it `is_compared`, its output.

    Without `hub`, it stops at the first file or command that names a model to download.
    A command that ends in `&` must start a server on 127.0.0.1:50051, which stands for a free port.
    """
    [port] = free_ports(1)
    steps = steps_of(text.replace("127.0.0.1:50051", f"127.0.0.1:{port}"))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RESTRIDE_")} | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "COLUMNS": "80",
        "RESTRIDE_CACHE_DIR": str(folder / "cache"),
        "HF_HUB_VERBOSITY": "error",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    shell = {"shell": True, "cwd": folder, "env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    if hub:
        for model in set(MODEL.findall(typed_in(text))):
            hub(model, "model.safetensors")
    else:
        steps = offline(steps)
    assert any(isinstance(step, Command) for step in steps)
    addresses = {address for step in steps for address in re.findall(r"--server[ =](\S+)", step.typed)}
    assert addresses <= {f"127.0.0.1:{port}"}, "a page may call only the server that it starts"
    with ExitStack() as servers:
        for step in steps:
            if isinstance(step, Save):
                with (folder / step.name).open("a") as file:
                    file.write(step.typed)
            elif step.typed.endswith("&"):
                servers.callback(servers.enter_context(subprocess.Popen(f"exec {step.typed[:-1]}", **shell)).terminate)
                wait_until(lambda: is_listening(port), 60)
            else:
                result = subprocess.run(step.typed, text=True, **shell)
                report = f"$ {step.typed}\n{result.stdout}\nThe page shows:\n{step.shown}"
                if is_compared(step.typed):
                    assert doctest.OutputChecker().check_output(step.shown, result.stdout, doctest.ELLIPSIS), report
                assert result.returncode == bool(FAILURE.search(step.shown)), report
