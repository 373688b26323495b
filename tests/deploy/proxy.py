"""Real Traefik and discovery.py on loopback, with the deployment's own files. Only the addresses differ."""

import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml

from tests.servers import start_server, wait_until

SETTINGS = Path(__file__).parents[2] / "deploy/traefik"
TOKEN = "sesame"


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def start_replica(compose, *flags):
    """A server with the variables that compose.yaml gives it."""
    variables = compose(RESTRIDE_TOKEN=TOKEN)["services"]["restride"]["environment"]
    return start_server(*flags, env=variables | {"RESTRIDE_METRICS_LISTEN": "127.0.0.1:0"})


@contextmanager
def start_proxy(traefik, addresses):
    """Gives Traefik's address, once the health check of compose.yaml passes."""
    with ExitStack() as stack:

        def start(*command, **options):
            process = stack.enter_context(subprocess.Popen(command, env={}, text=True, **options))
            stack.callback(process.kill)
            return process

        script = SETTINGS / "discovery.py"
        discovery = start(sys.executable, script, "--listen", "127.0.0.1:0", *addresses, stdout=subprocess.PIPE)
        settings = yaml.safe_load((SETTINGS / "traefik.yaml").read_text())
        settings["providers"]["http"]["endpoint"] = f"http://{discovery.stdout.readline().split()[-1]}"
        for entry_point in settings["entryPoints"].values():
            entry_point["address"] = free_address()
        file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "traefik.yaml")
        file.write_text(yaml.safe_dump(settings))
        start(traefik, f"--configFile={file}")
        health_check = [traefik, "healthcheck", f"--configFile={file}"]
        wait_until(lambda: subprocess.run(health_check, capture_output=True).returncode == 0, 60)
        yield settings["entryPoints"]["grpc"]["address"]
