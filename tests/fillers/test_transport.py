"""What travels to the engine, and that the way there changes nothing."""

import tracemalloc

import grpc
import numpy as np
import onnx
import pytest

from restride.remote.transport.interface import Session
from restride.v1 import fill_pb2
from restride.v1.service_pb2_grpc import RestrideServiceStub
from tests.fillers.graphs import model

TEXT = "(int64[n] ids, float[n, 64] x, float16[n] h) => (y, z) { e = Gather(table, ids) y = Add(e, x) z = Log(h) }"


@pytest.mark.parametrize("rows", [5, 100_000], ids=["one message", "many"])
def test_the_same_seed_gives_the_same_bytes_embedded_and_remote(client, embedded, rows):
    source, dims = model(TEXT, table=(1000, 64)), {"n": rows}
    expected, found = embedded.fill_inputs(source, dims=dims, seed=7), client.fill_inputs(source, dims=dims, seed=7)
    other = client.fill_inputs(source, dims=dims, seed=8)
    assert found.names == ["ids", "x", "h"] and found.evidence == expected.evidence
    for name, array in expected.tensors.items():
        assert found.tensors[name].tobytes() == array.tobytes() != other.tensors[name].tobytes()


def test_a_large_weight_is_neither_read_nor_sent(client, tmp_path, monkeypatch):
    path, sent_bytes, invoke = tmp_path / "model.onnx", [], Session.invoke
    path.write_bytes(model(TEXT, table=np.zeros((1 << 17, 64), np.float32)))

    def counted(session, operation, request, inputs=(), *rest):
        sent_bytes.append(request.ByteSize() + sum(each.nbytes for each in inputs))
        return invoke(session, operation, request, inputs, *rest)

    client.fill_inputs(path)
    monkeypatch.setattr(Session, "invoke", counted)
    tracemalloc.start()
    filled = client.fill_inputs(path)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert filled.evidence["ids"].range == (0, (1 << 17) - 1)
    assert 0 < sum(sent_bytes) < 1000 and peak_bytes < 1 << 20


def test_inputs_need_no_external_weights_at_all(client, tmp_path):
    whole = onnx.load_from_string(model(TEXT, table=(1000, 64)))
    onnx.save(whole, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    (tmp_path / "weights").unlink()
    assert client.fill_inputs(tmp_path / "model.onnx").evidence["ids"].range == (0, 999)


def test_stored_parameters_come_back_as_they_are_whether_or_not_they_travel(client):
    stored = {"table": np.arange(64_000, dtype=np.float32).reshape(1000, 64), "small": np.arange(3)}
    found = client.fill_parameters(model(TEXT, **stored)).tensors
    assert list(found) == list(stored) and all(np.array_equal(found[name], stored[name]) for name in stored)


def test_a_client_with_no_parser_sends_the_models_bytes(server, embedded):
    source = model(TEXT, table=(1000, 64))
    with grpc.insecure_channel(server.address) as channel:
        response = RestrideServiceStub(channel).FillInputs(fill_pb2.FillInputsRequest(model={"data": source}))
    expected = embedded.fill_inputs(source).tensors
    assert [(each.name, each.tensor.data) for each in response.tensors] == [
        (name, array.tobytes()) for name, array in expected.items()
    ]
