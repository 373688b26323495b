"""Real server processes on loopback, for tests and benchmarks."""

import json
import os
import select
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

# The client's tests also run in an environment that has no server.
SERVER_PYTHON = os.environ.get("RESTRIDE_TEST_SERVER_PYTHON", sys.executable)
RESTRIDE = [SERVER_PYTHON, "-c", "from restride.cli import main; main()"]


@dataclass
class Server:
    process: subprocess.Popen
    address: str
    log_path: Path

    def logs(self, event=None):
        """The lines logged so far. They reach the file a moment after they happen."""
        lines = self.log_path.read_text().splitlines(keepends=True)
        entries = [json.loads(line) for line in lines if line.startswith("{") and line.endswith("\n")]
        return [entry for entry in entries if event in (None, entry["event"])]

    def samples(self):
        address = wait_until(lambda: self.logs("serving"))[0]["metrics_address"]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{address}/metrics", timeout=10) as page:
            families = text_string_to_metric_families(page.read().decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels."""
        return sum(s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items())

    def memory_bytes(self, field="VmRSS"):
        """Resident memory, or with "VmHWM" its peak."""
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))

    def mappings(self):
        return Path(f"/proc/{self.process.pid}/maps").read_text()

    @contextmanager
    def restored(self):
        """Checks that after the block, the server soon holds no more memory or descriptors than before it."""
        memory_bytes, descriptors = self.memory_bytes(), self.descriptors()
        yield
        wait_until(lambda: not self.metric("restride_active_calls") + self.metric("restride_memory_in_use_bytes"))
        wait_until(lambda: self.descriptors() <= descriptors)
        wait_until(lambda: self.memory_bytes() <= memory_bytes + (8 << 20))


def run_restride(*arguments, env=None):
    command = [*RESTRIDE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, env={**os.environ, **(env or {})})


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def wait_until(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} seconds"
        time.sleep(0.02)
    return result


@contextmanager
def start_server(*flags, env=None):
    """Runs `restride serve` on a free port, with metrics. `env` adds to the environment, and flags override both."""
    environment = {"RESTRIDE_LISTEN": "127.0.0.1:0", "RESTRIDE_METRICS_LISTEN": "127.0.0.1:0"}
    with tempfile.NamedTemporaryFile(prefix="restride-log-") as log:
        process = subprocess.Popen(
            [*RESTRIDE, "serve", *map(str, flags)],
            stdout=subprocess.PIPE,
            stderr=log,
            env={**os.environ, **environment, **(env or {})},
            text=True,
        )
        with process:
            try:
                line = process.stdout.readline() if select.select([process.stdout], [], [], 60)[0] else ""
                assert line.startswith("listening on "), f"the server did not start: {Path(log.name).read_text()}"
                yield Server(process, line.split()[-1], Path(log.name))
            finally:
                process.kill()
