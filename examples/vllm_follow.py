"""Keeps a running vLLM on the version that a tag names. docs/vllm.md shows how to start vLLM.

    python examples/vllm_follow.py policy --tag prod --server 127.0.0.1:50051 --vllm http://127.0.0.1:8000

Only version numbers pass through this program. vLLM's workers fetch the weights themselves.
"""

import argparse
import json
import time
from contextlib import suppress
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import restride

ATTEMPTS = 3


def post(url: str, **body: Any) -> None:
    urlopen(Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})).close()


def update(vllm: str, version: int) -> None:
    try:
        # Running requests finish on the old version, new ones wait, and the prefix cache is emptied.
        post(f"{vllm}/pause?mode=wait")
        with suppress(HTTPError):  # vLLM refuses this if an interrupted run left an update open, and that one will do.
            post(f"{vllm}/start_weight_update")
        post(f"{vllm}/update_weights", update_info={"version": version})
        post(f"{vllm}/finish_weight_update", weight_version=str(version))
    finally:
        post(f"{vllm}/resume")


def serve(vllm: str, version: int) -> None:
    """Waits for a vLLM that is down, but gives up on a version that it keeps refusing."""
    refusals = 0
    while refusals < ATTEMPTS:
        try:
            update(vllm, version)
        except HTTPError as error:
            refusals += 1
            print(f"version {version} failed: {error.read().decode()}", flush=True)
        except OSError as error:
            print(f"waiting for vLLM: {error}", flush=True)
        else:
            print(f"serving version {version}", flush=True)
            return
        time.sleep(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name")
    parser.add_argument("--tag", help="without one, it follows the newest version")
    parser.add_argument("--server", default="127.0.0.1:50051")
    parser.add_argument("--vllm", default="http://127.0.0.1:8000")
    arguments = parser.parse_args()
    with restride.connect(arguments.server) as client:
        for version in client.watch(arguments.name, tag=arguments.tag):
            serve(arguments.vllm, version)


if __name__ == "__main__":
    main()
