"""The calls that take or give tensors on a GPU, against torch's own operations. They are skipped without one."""

import numpy as np
import pytest

import restride
from tests.refusals import refused
from tests.servers import start_server

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

TRANSPOSE = {"rule": [{"match": "*.weight", "from": "OI", "to": "IO"}]}


def model_on(device, dtype=torch.bfloat16, seed=0):
    torch.manual_seed(seed)
    layers = {"up_proj": torch.nn.Linear(2048, 4096), "down_proj": torch.nn.Linear(256, 128)}
    return torch.nn.ModuleDict(layers).to(device, dtype)


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(*(own.cpu().contiguous().view(torch.uint8) for own in (found[name], tensor))), name


def test_a_module_is_read_from_the_gpu(client):
    state = (model := model_on("cuda")).state_dict()
    expected = {name: tensor.t().float() for name, tensor in state.items()}
    assert_same(client.convert(model, recipe=TRANSPOSE, dtype="float32"), expected)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "bfloat16", "float64", "int8", "bool", "complex64"])
def test_views_of_any_dtype_are_read_and_written(embedded, dtype):
    whole = (torch.rand(300, 200, device="cuda") * 9).to(getattr(torch, dtype))
    views = {"turned": whole.t(), "inner": whole[5:, 3::2], "spread": whole[0].expand(4, -1)}
    assert_same(embedded.convert(views), views)
    into = {name: torch.empty(view.shape[::-1], dtype=view.dtype, device="cuda").t() for name, view in views.items()}
    assert_same(embedded.convert(views, into=into), views)


def test_a_file_is_cast_into_a_module_on_the_gpu(client, tmp_path):
    source, target = model_on("cpu", torch.float32), model_on("cuda", seed=1)
    client.prepare(source, tmp_path / "model.safetensors")
    client.convert(tmp_path / "model.safetensors", into=target)
    assert_same(target.state_dict(), source.bfloat16().state_dict())


def test_a_tensor_is_transposed_into_itself(embedded):
    model = {"a.weight": torch.randn(3000, 3000, device="cuda")}
    expected = {"a.weight": model["a.weight"].t().clone()}
    assert_same(embedded.convert(model, recipe=TRANSPOSE, into=model), expected)


def test_copies_wait_for_the_work_on_the_callers_stream(embedded):
    source, target = ({"w": torch.zeros(4096, 4096, device="cuda")} for _ in range(2))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1 << 30)
        source["w"].fill_(1)
        target["w"].fill_(7)
        embedded.convert(source, recipe={"rule": [{"match": "w", "shift": 1}]}, into=target)
        assert target["w"].unique().tolist() == [2]


def test_a_captured_graph_sees_the_weights_that_were_written_in_place(embedded):
    layer, inputs = model_on("cuda")["down_proj"], torch.ones(1, 256, device="cuda", dtype=torch.bfloat16)
    with torch.inference_mode():
        layer(inputs)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outputs = layer(inputs)
        newer = model_on("cuda", seed=1)["down_proj"]
        embedded.convert(newer, into=layer)
        graph.replay()
        assert torch.equal(outputs, newer(inputs))


@pytest.mark.parametrize("options", [{}, {"alignment": 256}])
def test_a_prepared_file_loads_onto_the_gpu(embedded, options, tmp_path):
    model = model_on("cuda")
    embedded.prepare(model, tmp_path / "model.safetensors", **options)
    loaded = restride.load(tmp_path / "model.safetensors", framework="torch", device="cuda:0")
    assert all(tensor.is_cuda for tensor in loaded.values())
    assert_same(loaded, model.state_dict())


def test_a_trainer_publishes_from_the_gpu_and_a_worker_fetches_onto_it(tmp_path):
    trainer, worker = model_on("cuda", torch.float32), model_on("cuda", seed=1)
    with restride.connect(store=tmp_path) as client:
        client.publish("policy", trainer, targets={"cuda": {"dtype": "bfloat16"}})
        fetched = client.fetch("policy", device="cuda:0", framework="torch")
        client.fetch("policy", into=worker)
    assert all(tensor.is_cuda for tensor in fetched.values())
    for result in (fetched, worker.state_dict()):
        assert_same(result, trainer.bfloat16().state_dict())


def test_buckets_on_the_gpu_give_views_and_a_pack_splits_into_it(embedded):
    state = model_on("cpu").state_dict()
    pack = embedded.pack(state)
    assert_same(restride.Pack([bucket.cuda() for bucket in pack.buckets], pack.manifest).views(), state)
    out = model_on("cuda", seed=1).state_dict()
    embedded.split(pack, out=out)
    assert_same(out, state)


def test_a_layout_call_refuses_a_tensor_on_the_gpu(embedded):
    with refused("DEVICE_NOT_CPU"):
        embedded.convert_layout(torch.ones(1, 2, 3, 4, device="cuda"), "NCHW", "NHWC")


@pytest.mark.parametrize("format", ["fp8-block", "fp8-row", "int4", "mxfp4", "mlx4", "mlx8", "q8_0", "q4_0"])
def test_weights_are_encoded_from_the_gpu_and_decoded_onto_it(embedded, format):
    from tests.kernel.codecs import expected_encoding

    expected = embedded.convert(model := model_on("cpu"), quantize=format)
    weight = model["up_proj"].weight.detach().float().numpy().astype("bfloat16")
    for tensor, bits in zip(expected.values(), expected_encoding(format, weight), strict=False):
        assert tensor.view(torch.uint8).numpy().tobytes() == bits.tobytes()
    into = {name: torch.empty_like(tensor, device="cuda") for name, tensor in expected.items()}
    assert_same(embedded.convert(model_on("cuda"), quantize=format, into=into), expected)
    decoded = embedded.convert(into, dequantize=True, dtype="bfloat16", into=model_on("cuda", seed=1))
    assert_same(decoded, embedded.convert(expected, dequantize=True, dtype="bfloat16"))


def test_fp8_rows_are_what_the_tensor_cores_multiply(embedded):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    weight = model_on("cuda")["up_proj"].weight.detach()
    codes, scales = embedded.convert({"up_proj.weight": weight}, quantize="fp8-row").values()
    inputs = torch.randn(16, 2048, device="cuda").to(torch.float8_e4m3fn)
    ones = torch.ones(16, 1, device="cuda")
    found = torch._scaled_mm(inputs, codes.cuda().t(), ones, scales.cuda().float().t(), out_dtype=torch.bfloat16)
    expected = inputs.float() @ weight.float().t()
    assert (found - expected).norm() / expected.norm() < 0.03


def test_jax_arrays_are_read_from_the_gpu(embedded, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    result = embedded.convert({"a.weight": jax.device_put(values)}, recipe=TRANSPOSE, framework="jax")
    np.testing.assert_array_equal(result["a.weight"], values.T)


def test_a_publisher_casts_on_the_gpu_and_a_worker_there_takes_the_changes(tmp_path):
    model, worker, stream = model_on("cuda", torch.float32), model_on("cuda", seed=1), torch.cuda.Stream()
    with (
        start_server("--store", tmp_path) as server,
        restride.connect(server.address, shared_memory=False) as client,
        client.publisher("policy", dtype="bfloat16") as publisher,
        torch.cuda.stream(stream),
    ):
        stream.wait_stream(torch.cuda.default_stream())
        for step in range(1, 4):
            torch.cuda._sleep(200_000_000)
            model["up_proj"].weight.data[step::7, ::9] *= 1.01
            expected = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
            future = publisher.publish(model)
            model["down_proj"].weight.data.add_(1)
            client.fetch("policy", future.result(), into=worker, have=max(step - 1, 1))
            assert_same(worker.state_dict(), expected)


def test_fsdp_over_nccl_publishes_and_is_fetched_into(tmp_path, monkeypatch):
    from torch.distributed.fsdp import fully_shard

    for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
        monkeypatch.setenv(name, "lo")
    torch.distributed.init_process_group(
        "nccl", f"file://{tmp_path}/group", rank=0, world_size=1, device_id=torch.device("cuda:0")
    )
    try:
        trainer, worker = (fully_shard(model_on("cuda", seed=seed)["up_proj"]) for seed in (0, 1))
        client = restride.connect(store=tmp_path / "store", cache_dir=tmp_path / "cache")
        with client.publisher("policy") as publisher:
            for _ in range(2):
                trainer.weight.to_local().data[::5, ::11] += 1
                client.fetch("policy", publisher.publish(trainer).result(), into=worker, have=1)
                assert_same(*({"weight": own.weight.full_tensor()} for own in (worker, trainer)))
    finally:
        torch.distributed.destroy_process_group()
