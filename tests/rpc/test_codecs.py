"""Encode and Decode, through the remote engine and as raw requests."""

from contextlib import closing

import numpy as np
import pytest

from restride.cancellation import Cancellation
from restride.errors import InputError
from restride.remote.protocol import memfd
from restride.remote.protocol.operations import DECODE, ENCODE
from restride.remote.transport.remote import RemoteTransport
from restride.v1.codec_pb2 import DecodeRequest, EncodeRequest
from tests.kernel import codecs
from tests.rpc.invoking import invoke


@pytest.fixture(params=["tcp", "shm"])
def engine(request, small_server):
    """It notes the bytes of each request's buffers in `sent`."""
    if request.param == "shm" and not memfd.SUPPORTED:
        pytest.skip("this system has no memfd")
    with closing(RemoteTransport(small_server.address, timeout=120, shared_memory=request.param == "shm")) as transport:
        engine, send = transport.engine(None), transport.invoke
        engine.sent = []

        def noting(operation, request, inputs, outputs, *others):
            engine.sent.append(sum(array.nbytes for array in (*inputs, *outputs)))
            return send(operation, request, inputs, outputs, *others)

        transport.invoke = noting
        yield engine


def check_encodings(engine, cases):
    engine.encode([call for call, _ in cases], Cancellation())
    for call, expected in cases:
        assert all(map(np.array_equal, call.results, expected)), call


def check_decodings(engine, calls):
    engine.decode(calls, Cancellation())
    for call in calls:
        assert np.array_equal(codecs.as_bytes(call.result), codecs.as_bytes(codecs.expected_decoding(call))), call


def test_many_calls_share_a_request_and_equal_numpy(engine):
    rng = np.random.default_rng(0)
    formats = zip(codecs.FORMATS, codecs.DTYPES * 4, strict=False)
    check_encodings(engine, [case for format in formats for case in codecs.encode_cases(rng, *format)[:3]])
    check_decodings(engine, [call for kind in codecs.ELEMENTS for call in codecs.decode_cases(rng, *kind, "bfloat16")])
    assert len(engine.sent) == 2


def test_a_large_call_is_cut_into_bands_within_call_bytes(engine):
    rng, engine.call_bytes = np.random.default_rng(1), 120_000
    weights = {name: codecs.hard_weights(rng, name, "bfloat16", (300, 256)) for name in ("fp8-block", "mlx4", "q4_0")}
    check_encodings(engine, [(codecs.encode_call(*pair), codecs.expected_encoding(*pair)) for pair in weights.items()])
    extras = ("zeros", "biases", "groups")
    calls = [
        codecs.decode_call(rng, "uint", 3, "float32", (300, 250), (rows, 32), extras=extras)
        for rows in (1, 7, 128, 300)
    ]
    check_decodings(engine, [*calls, codecs.decode_call(rng, "q8_0", 8, "float16", (300, 256))])
    assert len(engine.sent) > 16
    assert max(engine.sent) <= engine.call_bytes


def test_a_matrix_larger_than_the_servers_memory_is_encoded_and_decoded(engine):
    rng = np.random.default_rng(2)
    row = codecs.hard_weights(rng, "q8_0", "float32", (1, 4096))
    [codes] = codecs.encoded("q8_0", np.broadcast_to(row, (4200, 4096)), engine)
    assert (codes.reshape(4200, -1) == codecs.expected_encoding("q8_0", row)[0]).all()
    one = codecs.decode_call(rng, "q8_0", 8, "float32", row.shape)
    whole = one._replace(codes=one.codes.repeat(4200, 0), result=np.empty((4200, 4096), np.float32))
    engine.decode([whole], Cancellation())
    assert (whole.result == codecs.expected_decoding(one)).all()


def test_the_servers_refusals_name_the_tensor(engine):
    with pytest.raises(InputError, match=r"^w holds NaN") as refusal:
        codecs.encoded("int4", np.full((2, 128), np.nan, np.float32), engine)
    assert refusal.value.reason == "NOT_FINITE"
    call = codecs.decode_call(np.random.default_rng(3), "int8", 8, "float16", (2, 64))
    with pytest.raises(InputError, match=r"^w decodes to a value too large for float16") as refusal:
        engine.decode([call._replace(scales=np.full((2, 2), 1e4, np.float32))], Cancellation())
    assert refusal.value.reason == "CAST_OVERFLOW"


def tensor(dtype, *shape, **fields):
    size_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return {"dtype": f"DATA_TYPE_{dtype.upper()}", "shape": shape, "size_bytes": size_bytes, **fields}


def send(server, operation, request):
    """Every byte of the data is 1."""
    inputs = [np.ones(tensor.size_bytes, np.uint8) for tensor in operation.inputs(request)]
    return invoke(server.address, operation, request, inputs)


DECODING = {
    "name": "w",
    "element": "uint",
    "bits": 4,
    "codes": tensor("uint8", 2, 4),
    "result": tensor("float32", 2, 8),
}
SCALED = {"block_rows": 1, "block_columns": 4, "scales": tensor("float16", 2, 2)}


def test_absent_scales_and_factor_are_one(small_server):
    response, [result] = send(small_server, DECODE, DecodeRequest(calls=[DECODING | {"zero": 3}]))
    assert response.tensors[0].shape == [2, 8]
    assert result.view(np.float32).tolist() == [-2, -3] * 8


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"format": "q4_k"}, "UNKNOWN_QUANTIZATION"),
        ({"format": "mlx4"}, "INVALID_SHAPE"),
        ({"values": tensor("float64", 2, 32)}, "UNSUPPORTED_DTYPE"),
        ({"values": tensor("float32", 64)}, "INVALID_SHAPE"),
        ({"values": tensor("float32", 2, 0), "format": "fp8-row"}, "INVALID_SHAPE"),
        ({"values": tensor("float32", 2, 32, size_bytes=255)}, "DATA_SIZE_MISMATCH"),
        ({"values": tensor("float32", 2, 32, strides_elements=[1, 2])}, "INVALID_ARGUMENT"),
    ],
)
def test_a_malformed_encoding_is_refused(small_server, fields, reason):
    call = {"name": "w", "format": "q8_0", "values": tensor("float32", 2, 32)} | fields
    with pytest.raises(InputError, match=r"^w: ") as refusal:
        send(small_server, ENCODE, EncodeRequest(calls=[call]))
    assert refusal.value.reason == reason


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"element": "e5m2"}, "INVALID_ARGUMENT"),
        ({"element": "q4_0"}, "INVALID_ARGUMENT"),
        ({"bits": 0}, "INVALID_ARGUMENT"),
        ({"bits": 5}, "INVALID_SHAPE"),
        ({"zero": 1 << 15}, "INVALID_ARGUMENT"),
        ({"factor": float("nan")}, "NOT_FINITE"),
        ({"block_rows": 0}, "INVALID_ARGUMENT"),
        ({"block_columns": 2}, "INVALID_SHAPE"),
        ({"result": tensor("int32", 2, 8)}, "UNSUPPORTED_DTYPE"),
        ({"result": tensor("float32", 3, 8)}, "INVALID_SHAPE"),
        ({"scales": None, "zeros": tensor("int16", 2, 2)}, "INVALID_ARGUMENT"),
        ({"zeros": tensor("int16", 2, 1)}, "INVALID_SHAPE"),
        ({"biases": tensor("float32", 2, 2)}, "UNSUPPORTED_DTYPE"),
        ({"groups": tensor("int32", 7)}, "INVALID_SHAPE"),
        ({"groups": tensor("int32", 8)}, "INVALID_ARGUMENT"),
    ],
)
def test_a_malformed_decoding_is_refused(small_server, fields, reason):
    with pytest.raises(InputError) as refusal:
        send(small_server, DECODE, DecodeRequest(calls=[DECODING | SCALED | fields]))
    assert refusal.value.reason == reason


def test_a_result_beyond_the_budget_is_refused(small_server):
    call = DECODING | {"bits": 1, "codes": tensor("uint8", 1024, 4096), "result": tensor("float32", 1024, 32768)}
    with pytest.raises(InputError) as refusal:
        send(small_server, DECODE, DecodeRequest(calls=[call]))
    assert refusal.value.reason == "MEMORY_LIMIT_EXCEEDED"
