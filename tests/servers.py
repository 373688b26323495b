"""Real server processes on loopback, for tests and benchmarks."""

import json
import os
import select
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

RESTRIDE = [sys.executable, "-c", "from restride.cli import main; main()"]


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

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels."""
        address = wait_until(lambda: self.logs("serving"))[0]["metrics_address"]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{address}/metrics", timeout=10) as page:
            families = text_string_to_metric_families(page.read().decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    def memory_bytes(self, field="VmRSS"):
        """Resident memory, or with "VmHWM" its peak."""
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))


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
