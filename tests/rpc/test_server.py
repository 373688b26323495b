import json

import numpy as np
import pytest
import typer

import restride
from restride.cli import serve
from restride.v1.service_pb2 import GetServerInfoRequest
from restride_server.rpc.memory import default_budget_bytes
from tests.rpc.invoking import pack_on
from tests.rpc.wire import MIB, failure_of, noise, stub_of, to_channels_last
from tests.servers import run_restride, start_server, wait_until


def test_every_flag_has_a_variable():
    app = typer.Typer(add_completion=False)
    app.command()(serve.command)
    flags = {option.opts[0]: option.envvar for option in typer.main.get_command(app).params}
    assert "--memory-limit" in flags
    assert flags == {flag: "RESTRIDE_" + flag[2:].upper().replace("-", "_") for flag in flags}


def test_settings_come_from_variables_and_a_token_from_a_file(tmp_path):
    (tmp_path / "token").write_text("\ufeffsesame\r\n")
    env = {"RESTRIDE_MEMORY_LIMIT": "96MiB", "RESTRIDE_TOKEN_FILE": str(tmp_path / "token"), "RESTRIDE_QUEUE_LIMIT": ""}
    with start_server("--listen", "0.0.0.0:0", env=env) as server:
        server.address = server.address.replace("0.0.0.0", "127.0.0.1")
        with stub_of(server) as stub:
            info = stub.GetServerInfo(GetServerInfoRequest(), metadata=[("authorization", "Bearer sesame")])
        assert info.memory_limit_bytes == 96 * MIB
        wait_until(lambda: server.logs("serving"))
        assert [line for line in server.logs() if line["level"] == "warning"] == []


def test_listening_beyond_loopback_unguarded_gives_a_warning():
    with start_server("--listen", "0.0.0.0:0") as server:
        [warning] = wait_until(lambda: [line for line in server.logs() if line["level"] == "warning"])
    assert "RESTRIDE_TOKEN" in warning["message"]


def test_a_port_in_use_is_refused(server):
    result = run_restride("serve", "--listen", server.address, "--json")
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "CANNOT_LISTEN" in result.stdout + result.stderr


@pytest.mark.parametrize(("flag", "value", "status"), [("--listen", "50051", 1), ("--memory-limit", "512", 2)])
def test_a_bad_setting_is_named(flag, value, status):
    result = run_restride("serve", flag, value, env={"RESTRIDE_LISTEN": "127.0.0.1:0", "TERM": "dumb"})
    assert (result.returncode, flag in result.stderr) == (status, True)


def test_health_looks_where_serve_listens(server):
    result = run_restride("health", "--json", env={"RESTRIDE_LISTEN": server.address.replace("127.0.0.1", "0.0.0.0")})
    assert (result.returncode, json.loads(result.stdout)["status"]) == (0, "SERVING")


def test_a_call_is_logged_under_its_request_id(server, stub):
    request = to_channels_last((1, 2, 1, 2), b"abcd")
    request.target_layout = "N\n\x1b[2J"
    failure_of(lambda: stub.ConvertLayout(request, metadata=[("x-request-id", "order-66")]))
    [line] = wait_until(lambda: [line for line in server.logs("call") if line["request_id"] == "order-66"])
    assert (line["operation"], line["code"], line["reason"]) == ("ConvertLayout", "INVALID_ARGUMENT", "INVALID_LAYOUT")
    assert line["message"].isprintable()


@pytest.mark.parametrize("states_its_size", [False, True])
def test_a_request_over_the_message_limit_is_logged_as_too_large(small_server, states_its_size):
    request, name = to_channels_last((1, 9, 1024, 1024), bytes(9 * MIB)), f"oversized-{states_its_size}"
    metadata = [("x-request-id", name), *[("restride-request-bytes", str(request.ByteSize()))] * states_its_size]
    with stub_of(small_server) as stub:
        assert failure_of(lambda: stub.ConvertLayout(request, metadata=metadata))[0] == "RESOURCE_EXHAUSTED"
    [line] = wait_until(lambda: [line for line in small_server.logs("call") if line["request_id"] == name])
    assert (line["code"], line["reason"]) == ("RESOURCE_EXHAUSTED", "REQUEST_TOO_LARGE")


def test_every_series_that_has_counted_a_call_had_its_internal_failures_at_zero_from_the_start():
    def series(server, code):
        samples = (each for each in server.samples() if each.name == "restride_calls_total")
        return {(s.labels["operation"], s.labels["transport"]): s.value for s in samples if s.labels["code"] == code}

    with start_server() as server:
        at_start = series(server, "INTERNAL")
        for shared_memory, rows in [(None, 1), (False, 1000), (True, 1000)]:
            named = {"conv.weight": noise(rows, 10, 10, 10)}
            pack_on(server.address, named, shared_memory=shared_memory)
            with restride.connect(server.address, shared_memory=shared_memory) as client:
                client.pack(named, preset="channels-last")
        # Pack and ApplyMap in three ways each, and GetServerInfo.
        wait_until(lambda: len(series(server, "OK")) >= 7)
        assert series(server, "OK").keys() <= at_start.keys()
    assert set(at_start.values()) == {0}


@pytest.mark.parametrize(
    ("shape", "shared_memory", "transport"),
    [((1, 2, 3, 4), None, "unary"), ((2, 4, 512, 512), False, "stream"), ((2, 4, 512, 512), None, "shared_memory")],
)
def test_metrics_count_calls_and_bytes(server, shape, shared_memory, transport):
    def readings():
        return np.array(
            [
                server.metric("restride_calls_total", operation="ConvertLayout", transport=transport, code="OK"),
                server.metric("restride_call_duration_seconds_count", operation="ConvertLayout"),
                server.metric("restride_tensor_bytes_total", direction="received", transport=transport),
                server.metric("restride_tensor_bytes_total", direction="sent", transport=transport),
            ]
        )

    array, before = noise(*shape), readings()
    with restride.connect(server.address, shared_memory=shared_memory) as client:
        client.convert_layout(array, "NCHW", "NHWC")
    wait_until(lambda: (readings() > before).all())  # A call is counted just after its answer has left.
    assert (readings() - before).tolist() == [1, 1, array.size, array.size]


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/box",
            "sys/fs/cgroup/pod/memory.max": "209715200\n",
            "sys/fs/cgroup/pod/box/memory.max": "max\n",
        },
        {
            "proc/self/cgroup": "5:cpu:/a\n4:memory:/docker/abc",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "209715200",
        },
    ],
    ids=["v2", "v1"],
)
def test_the_default_budget_is_half_of_the_tightest_cgroup(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert default_budget_bytes(tmp_path) == 100 * MIB
