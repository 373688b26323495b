import json
import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def compose(program):
    """Gives compose.yaml as docker-compose reads it, with these flags and variables and no others."""

    def read(*flags, **variables):
        command = [program("docker-compose"), "--env-file", os.devnull, *flags, "config", "--format", "json"]
        return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2], env=variables))

    return read
