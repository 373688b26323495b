import json
import os
import subprocess
import sys
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np

import restride
from tests.manual import ROOT
from tests.servers import free_ports, start_server


class Routes(BaseHTTPRequestHandler):
    """Stands for a vLLM that refuses version 2. `make check-vllm` runs the example with a real one."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.posts.append(self.path)
        self.send_response(500 if body == {"update_info": {"version": 2}} else 200)
        self.end_headers()


def test_the_example_waits_for_vllm_and_resumes_it_after_a_refusal(tmp_path):
    [port] = free_ports(1)
    with ExitStack() as stack:
        server = stack.enter_context(start_server("--store", tmp_path / "store", "--cache-dir", tmp_path / "cache"))
        client = stack.enter_context(restride.connect(server.address))
        for value in range(3):
            client.publish("policy", {"w": np.full(2, value)})
        client.tag("policy", "prod", 2)
        arguments = "policy", "--tag=prod", f"--server={server.address}", f"--vllm=http://127.0.0.1:{port}"
        command, environment = [sys.executable, ROOT / "examples/vllm_follow.py", *arguments], {"no_proxy": "127.0.0.1"}
        example = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | environment)
        stack.callback(stack.enter_context(example).kill)
        assert example.stdout.readline().startswith("waiting for vLLM")

        vllm = stack.enter_context(HTTPServer(("127.0.0.1", port), Routes))
        vllm.posts = []
        threading.Thread(target=vllm.serve_forever).start()
        stack.callback(vllm.shutdown)
        assert any(line.startswith("version 2 failed") for line in example.stdout)
        client.tag("policy", "prod", 1)
        assert "serving version 1\n" in example.stdout
    update = ["/pause?mode=wait", "/start_weight_update", "/update_weights"]
    assert vllm.posts[-17:] == [*update, "/resume"] * 3 + [*update, "/finish_weight_update", "/resume"]
