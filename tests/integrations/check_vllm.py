"""The plug-in and its example in a real vLLM on the CPU, which has only the client. `make check-vllm` runs this.

transformers says what each version should compute.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

import restride
from tests.manual import ROOT, is_listening
from tests.ports.llamas import SMOLLM2
from tests.servers import free_ports, start_server, wait_until

pytestmark = pytest.mark.timeout(1800)
TOKENS = {"RESTRIDE_TOKEN": "made-up-for-the-trainer", "RESTRIDE_READ_TOKEN": "made-up-for-the-workers"}
# It is longer than a block of vLLM's prefix cache.
PROMPT = list(range(3, 500, 3))
STREAMED = {"shared_memory": False, "dtype": "bfloat16"}
ENVIRONMENT = {
    "RESTRIDE_READ_TOKEN": TOKENS["RESTRIDE_READ_TOKEN"],
    "VLLM_SERVER_DEV_MODE": "1",
    # These keep vLLM and the example on loopback.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "no_proxy": "127.0.0.1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}


def small_llama():
    """In float32, which the store casts."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        **sizes, num_key_value_heads=2, vocab_size=512, tie_word_embeddings=True, initializer_range=0.05
    )
    return transformers.LlamaForCausalLM(config).eval()


def small_experts():
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.Qwen3MoeConfig(
        **sizes, num_experts=4, num_experts_per_tok=2, vocab_size=512, initializer_range=0.05
    )
    return transformers.Qwen3MoeForCausalLM(config).eval()


def smollm2():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16)


@torch.no_grad()
def step(model):
    """Changes 1.5% of the elements, by enough to tell the versions apart, and returns how many that is."""
    changed = 0
    for tensor in model.parameters():
        chosen = torch.rand(tensor.shape) < 0.015
        tensor[chosen] *= 0.5
        changed += int(chosen.sum())
    return changed


@torch.no_grad()
def expected_of(model):
    """What `Vllm.log_probabilities` should give, computed in float32 from the weights in bfloat16."""
    weights = {name: tensor.bfloat16().float() for name, tensor in model.named_parameters()}
    logits = torch.func.functional_call(model, weights, torch.tensor([PROMPT])).logits[0].log_softmax(-1)
    return logits[range(len(PROMPT) - 1), PROMPT[1:]].numpy(), logits[-1].numpy()


class Vllm:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"

    def call(self, route, **body):
        data = None if route == "weight_info" else json.dumps(body).encode()
        request = Request(f"{self.url}/{route}", data, {"Content-Type": "application/json"})
        with build_opener(ProxyHandler({})).open(request, timeout=300) as reply:
            return json.loads(reply.read() or "null")

    def log_probabilities(self):
        """Of the prompt's tokens, and of the likeliest next ones. Only the second request reads the prefix cache."""
        asked = {"prompt": PROMPT, "max_tokens": 1, "temperature": 0, "return_tokens_as_token_ids": True}
        [going_on] = self.call("v1/completions", **asked, logprobs=20)["choices"]
        [scored] = self.call("v1/completions", **asked, prompt_logprobs=0)["choices"]
        pairs = zip(PROMPT[1:], scored["prompt_logprobs"][1:], strict=True)
        [following] = going_on["logprobs"]["top_logprobs"]
        return (
            [top[str(token)]["logprob"] for token, top in pairs],
            {int(token.removeprefix("token_id:")): value for token, value in following.items()},
        )

    def assert_serves(self, version, expected, tolerance):
        prompt, following = served = self.log_probabilities()
        distances = {
            number: np.array([np.abs(own - prompt).mean(), np.abs(after[[*following]] - [*following.values()]).mean()])
            for number, (own, after) in expected.items()
        }
        own = distances.pop(version)
        print(f"version {version}: mean errors {own}, and from other versions at least {np.min([*distances.values()])}")
        assert (own < tolerance).all()
        assert all((distance > 2 * tolerance).all() for distance in distances.values())
        return served

    def refusal(self, **update_info):
        self.call("pause?mode=wait")
        self.call("start_weight_update")
        with pytest.raises(HTTPError) as refused:
            self.call("update_weights", update_info=update_info)
        self.call("resume")
        return refused.value.read().decode()


@contextmanager
def running(command, log, **environment):
    with log.open("w") as output:
        environment = os.environ | ENVIRONMENT | environment
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)

    def wait_for(text, times=1):
        wait_until(lambda: process.poll() is not None or log.read_text().count(text) >= times, 900)
        assert process.poll() is None, log.read_text()

    try:
        yield wait_for
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def start_vllm(folder, extra_config, *flags):
    [port] = free_ports(1)
    command = [
        *(Path(os.environ["RESTRIDE_TEST_VLLM"], "bin/vllm"), "serve", folder / "config"),
        *("--load-format", "restride", "--weight-transfer-config", '{"backend": "restride"}'),
        *("--model-loader-extra-config", json.dumps(extra_config), "--host=127.0.0.1", f"--port={port}"),
        *("--dtype=bfloat16", "--enforce-eager", "--skip-tokenizer-init", "--max-model-len=256"),
        *(f"--kv-cache-memory-bytes={64 << 20}", "--worker-extension-cls=restride_faults.Faults", *flags),
    ]
    environment = {"VLLM_CACHE_ROOT": str(folder / "vllm-cache"), "PYTHONPATH": str(Path(__file__).parent)}
    with running(command, folder / "vllm.log", **environment) as wait_for:
        wait_for("startup complete")
        wait_until(lambda: is_listening(port))
        yield Vllm(port)


@pytest.mark.parametrize(
    ("make_model", "extra", "flags", "tolerance"),
    [
        # On any CPU, vLLM repacks weights in float32, and gives a tied head a copy of its own.
        pytest.param(small_llama, STREAMED, ["--dtype=float32"], 1e-4, id="streamed"),
        pytest.param(small_llama, {}, ["--tensor-parallel-size=2"], 0.02, id="mapped-by-two-ranks"),
        pytest.param(small_experts, STREAMED, ["--dtype=float32", "--tensor-parallel-size=2"], 1e-4, id="experts"),
        pytest.param(smollm2, STREAMED, ["--dtype=float32"], 1e-3, id="SmolLM2"),
    ],
)
def test_vllm_follows_a_tag_and_outlives_failed_updates(make_model, extra, flags, tolerance, tmp_path):
    torch.manual_seed(0)
    model = make_model()
    model.save_pretrained(tmp_path / "saved")
    model.config.save_pretrained(tmp_path / "config")
    with ExitStack() as stack:
        places = "--store", tmp_path / "store", "--cache-dir", tmp_path / "cache"
        server = stack.enter_context(start_server(*places, env=TOKENS))
        client = stack.enter_context(restride.connect(server.address, token=TOKENS["RESTRIDE_TOKEN"]))
        # A folder lacks the tied head, which a module lists.
        source = tmp_path / "saved" if model.config.tie_word_embeddings else model
        expected = {client.publish("policy", source): expected_of(model)}
        with client.publisher("policy") as publisher:
            for _ in range(3):
                changed = step(model)
                expected[publisher.publish(model).result()] = expected_of(model)
        client.tag("policy", "prod", 1)

        extra_config = {"server": server.address, "name": "policy", "version": "prod"} | extra
        vllm = stack.enter_context(start_vllm(tmp_path, extra_config, *flags))
        first = vllm.assert_serves(1, expected, tolerance)

        arguments = "policy", "--tag=prod", f"--server={server.address}", f"--vllm={vllm.url}"
        example = [sys.executable, ROOT / "examples/vllm_follow.py", *arguments]
        wait_for = stack.enter_context(running(example, tmp_path / "example.log"))
        wait_for("serving version 1")
        moves = Counter([1])

        def sent_bytes():
            return server.metric("restride_tensor_bytes_total", direction="sent")

        def move_tag(version):
            moves[client.tag("policy", "prod", version)] += 1
            wait_for(f"serving version {version}", moves[version])
            assert vllm.call("weight_info") == {"weight_version": str(version)}

        ranks = 2 if "--tensor-parallel-size=2" in flags else 1
        for version in 2, 3, 4:
            before, start = sent_bytes(), time.monotonic()
            move_tag(version)
            seconds, sent = time.monotonic() - start, sent_bytes() - before
            print(f"version {version}: {seconds:.2f} s, {sent:.0f} bytes for about {changed} changed elements")
            assert (0 < sent < 2 * changed * ranks) if extra == STREAMED else sent == 0
            vllm.assert_serves(version, expected, tolerance)
        move_tag(1)
        assert vllm.log_probabilities() == first

        def assert_fails(cause, **update_info):
            message = vllm.refusal(**update_info)
            assert cause in message and "policy@1 is still being served" in message
            assert vllm.log_probabilities() == first

        assert_fails("99", version=99)
        assert_fails("unknown key 'verison'", verison=2)
        without_norm = {name: tensor for name, tensor in model.state_dict().items() if name != "model.norm.weight"}
        client.tag("policy", "prod", client.publish("policy", without_norm, config={}))
        wait_for("version 5 failed", 3)
        assert vllm.log_probabilities() == first
        assert_fails("model.norm.weight", version="prod")
        # The ninth tensor leaves some layers replaced, and a fused one half filled.
        vllm.call("collective_rpc", method="fail_next_load", args=["9"])
        assert_fails("the device is full", version=2)
        if make_model is not small_experts:  # vLLM's own reload does not repack experts on a CPU, with any loader.
            vllm.call("collective_rpc", method="reload_weights")
            assert vllm.log_probabilities() == first

        vllm.call("start_weight_update")  # As if the example had been interrupted.
        move_tag(3)
        vllm.assert_serves(3, expected, tolerance)
        move_tag(1)
        server.process.kill()
        assert_fails(server.address, version=2)


def test_vllm_does_not_start_with_a_layer_that_the_version_lacks(tmp_path):
    """vLLM unties the head if the folder that it serves has weights with one, as some published models do."""
    model = small_llama()
    model.save_pretrained(tmp_path / "saved")
    model.config.save_pretrained(tmp_path / "config")
    save_file({"lm_head.weight": model.lm_head.weight.data}, tmp_path / "config/model.safetensors")
    with start_server("--store", tmp_path / "store", "--cache-dir", tmp_path / "cache") as server:
        with restride.connect(server.address) as client:
            client.publish("policy", tmp_path / "saved")
        refusal = pytest.raises(AssertionError, match=r"policy does not fill the model .*lm_head\.weight")
        with refusal, start_vllm(tmp_path, {"server": server.address, "name": "policy"}):
            pass
