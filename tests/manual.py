"""Runs the examples on a page of the manual as a reader does.

The `python` blocks of a page are one script, but for those under a comment `<!-- not run: why -->`.
A block with a title is added to the file of that name. In a `console` block, `...` stands for any text.
"""

import doctest
import multiprocessing
import os
import re
import runpy
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.servers import free_ports, wait_until

ROOT = Path(__file__).parents[1]
PYTHON = re.compile(r"^(<!-- not run: .+ -->\n)?```python\n((?s:.*?))^```", re.MULTILINE)
BLOCK = re.compile(r'^```(?:console|\w+ title="(.+)")\n((?s:.*?))^```', re.MULTILINE)
COMMAND = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
MODEL = re.compile(r"""(?:hf:(?://)?|from_pretrained\(["'])([\w.-]+/[\w.-]+)""")


def script_of(text):
    return "\n".join(code for excuse, code in PYTHON.findall(text) if not excuse)


def typed_in(text):
    """The files and the commands of a page, without its prose and the commands' output."""
    parts = (body if title else "\n".join(dict(COMMAND.findall(body))) for title, body in BLOCK.findall(text))
    return "\n".join(parts)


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
    """
    [port] = free_ports(1)
    text = text.replace("127.0.0.1:50051", f"127.0.0.1:{port}")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "RESTRIDE_CACHE_DIR": str(folder / "cache"),
        "HF_HUB_VERBOSITY": "error",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    shell = {"shell": True, "cwd": folder, "env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    assert COMMAND.search(text)
    if hub:
        for model in set(MODEL.findall(typed_in(text))):
            hub(model, "model.safetensors")
    with ExitStack() as servers:
        for title, body in BLOCK.findall(text):
            if title:
                if not hub and MODEL.search(body):
                    return
                with (folder / title).open("a") as file:
                    file.write(body)
                continue
            for command, shown in COMMAND.findall(body):
                if not hub and MODEL.search(command):
                    return
                if command.endswith("&"):
                    servers.callback(servers.enter_context(subprocess.Popen(f"exec {command[:-1]}", **shell)).terminate)
                    wait_until(lambda: is_listening(port), 60)
                    continue
                result = subprocess.run(command, text=True, **shell)
                report = f"$ {command}\n{result.stdout}"
                if is_compared(command):
                    assert doctest.OutputChecker().check_output(shown, result.stdout, doctest.ELLIPSIS), report
                assert result.returncode == (shown.startswith("restride: ") or "The models differ" in shown), report
