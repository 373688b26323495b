"""A valid request for each operation, and changes that make one nearly valid."""

from collections.abc import Callable, Sequence

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.json_format import ParseDict
from google.protobuf.message import Message

from restride.v1.exchange_pb2 import RequestHeader

Below = Callable[[int], int]
"""The source of every choice: it gives a number from 0 up to its argument, which is excluded."""


def _tensor(*shape: int, **fields: object) -> dict[str, object]:
    size_bytes = 2
    for size in shape:
        size_bytes *= size
    return {"dtype": "DATA_TYPE_INT16", "shape": list(shape), "size_bytes": size_bytes, **fields}


def _floats(*shape: int) -> dict[str, object]:
    return _tensor(*shape, dtype="DATA_TYPE_FLOAT16")


def _value(name: str, dtype: str, *shape: int | str) -> dict[str, object]:
    dimensions = [{"name" if isinstance(size, str) else "size": size} for size in shape]
    return {"name": name, "dtype": f"DATA_TYPE_{dtype}", "shape": {"dimensions": dimensions}}


_DECODING = {
    "element": "uint",
    "bits": 4,
    "codes": _tensor(2, 4, dtype="DATA_TYPE_UINT8", size_bytes=8),
    "result": _floats(2, 8),
    "block_rows": 1,
    "block_columns": 4,
    "scales": _floats(2, 2),
    "zeros": _tensor(2, 2),
    "biases": _floats(2, 2),
    "groups": _tensor(8, dtype="DATA_TYPE_INT32", size_bytes=32),
}
_CHANGE = {"source_layout": "OIHW", "target_layout": "OHWI2i", "sizes": {"O": 2, "I": 3, "H": 2, "W": 2}, "flip": ["H"]}
_ASSUMING = {"require_json": '{"a.b": ["unset", 2]}', "config_json": '{"n": "{c | a.b * 2 | 1e-6}"}'}
_NAMED = [
    {"name": "conv.weight", "tensor": _tensor(2, 3, 2, 2)},
    {"name": "conv.bias", "tensor": _tensor(2)},
    {"name": "head.weight", "tensor": _tensor(2, 3, 2, 2, size_bytes=0), "tied_to": "conv.weight"},
]
_MANIFEST = {
    "format_version": 1,
    "alignment_bytes": 64,
    "buckets": [{"dtype": "DATA_TYPE_INT16", "size_bytes": 68}],
    "tensors": [
        {
            "name": "conv.weight",
            "source": _tensor(2, 3, 2, 2, size_bytes=0),
            "shape": [2, 2, 2, 2, 2],
            "transform": _CHANGE,
            "size_bytes": 64,
        },
        {"name": "conv.bias", "source": _tensor(2, size_bytes=0), "shape": [2], "offset_bytes": 64, "size_bytes": 4},
    ],
}
_ONNX = {
    "format": "GRAPH_FORMAT_ONNX",
    "opset": 17,
    "inputs": [_value("ids", "INT64", "batch", 4)],
    "outputs": [_value("rows", "INT16", "batch", 6)],
    "initializers": [{"name": "table", "tensor": _tensor(2, 3, data="AAAAAAAAAAAAAAAA")}],
    "nodes": [
        {"op_type": "Gather", "inputs": ["table", "ids"], "outputs": ["a"], "attributes": [{"name": "axis", "i": 0}]},
        {
            "op_type": "Transpose",
            "inputs": ["a"],
            "outputs": ["b"],
            "attributes": [{"name": "perm", "ints": [0, 2, 1]}],
        },
        {"op_type": "Flatten", "inputs": ["b"], "outputs": ["rows"]},
    ],
}
_CAFFE2 = {
    "format": "GRAPH_FORMAT_CAFFE2",
    "nodes": [{"op_type": "UniformFill", "outputs": ["x"], "attributes": [{"name": "shape", "ints": [2, 3]}]}],
}
_QUANTIZED = {"quantization": {"scale": [1, 2, 3], "zero_point": [1, 2, 3], "axis": "C"}}
_PARTS = {"offsets_elements": [0, 6, 8, 9], "parts": [{"shape": [2, 3]}, {}]}
# A transposition with a cast, and a row of padding.
_MAP = {
    "sources": [_tensor(2, 3, dtype="DATA_TYPE_FLOAT16")],
    "results": [
        {
            "name": "w",
            "tensor": {"dtype": "DATA_TYPE_FLOAT32", "shape": [4, 2]},
            "parts": [{"source": 0, "region": 0}, {"constant": "AAAAAA==", "region": 1}],
        }
    ],
    "regions": [
        {"boxes": [{"shape": [3, 2], "source_strides": [1, 3], "strides": [2, 1]}]},
        {"boxes": [{"shape": [2], "source_strides": [0], "offset": 6, "strides": [1]}]},
    ],
}

VALID = [
    ParseDict(header, RequestHeader())
    for header in (
        {"device_to_option": {"device": {"type": "DEVICE_TYPE_CUDA", "index": 1}}},
        {"device_to_option": {"text": "cuda:1"}},
        {"option_to_device": {"option": {"device_type": "DEVICE_TYPE_CUDA", "device_id": 1}}},
        {"convert_device": {"text": "gpu:1", "source": "paddle", "target": "torch"}},
        {"convert_layout": {"tensor": _tensor(2, 3, 2, 2, layout="NCHW", **_QUANTIZED), "target_layout": "NCHW2c"}},
        {"convert_layout": {"tensor": _tensor(2, 2, 3, layout="NC3c", sizes={"C": 5}), "target_layout": "CN4c"}},
        {"convert_layout": {"tensor": _tensor(2, 6, layout="O(HW)", sizes={"H": 2, "W": 3}), "target_layout": "(WH)O"}},
        {
            "relayout": {
                "source": _tensor(2, 3, strides_elements=[-1, 2], offset_bytes=2),
                "destination": _tensor(3, 2, strides_elements=[4, 2], size_bytes=22),
            }
        },
        {"plan_offsets": {"parts": _PARTS["parts"], "itemsize_bytes": 2, "alignment_bytes": 16}},
        {"pack_flat": {**_PARTS, "parts": [_tensor(2, 3), _tensor()]}},
        {"split_flat": {**_PARTS, "flat": _tensor(9)}},
        {"plan_pack": {"tensors": _NAMED, "options": {"recipe": {"preset": "channels-last"}, "config_json": "{}"}}},
        {"pack": {"tensors": _NAMED, "options": {"recipe": {"rules": [{"match": "conv.w*", "transform": _CHANGE}]}}}},
        {"plan_pack": {"tensors": _NAMED, "options": {"recipe": _ASSUMING, "config_json": '{"a": {"b": 2}}'}}},
        {"pack": {"tensors": _NAMED[:2], "manifest": _MANIFEST}},
        {"split": {"manifest": _MANIFEST, "buckets": [_tensor(34)]}},
        {"apply_map": _MAP},
        {"encode": {"calls": [{"format": name, "values": _floats(2, 32)} for name in ("fp8-block", "mlx4:32")]}},
        {"decode": {"calls": [_DECODING]}},
        {"fill_inputs": {"model": {"graph": _ONNX}, "options": {"dims": {"batch": 2}}}},
        {"fill_inputs": {"data_net": {"graph": _CAFFE2}}},
        {"fill_parameters": {"model": {"graph": _ONNX}}},
    )
]

_NUMBERS = [
    0,
    1,
    2,
    3,
    4,
    7,
    8,
    28,
    64,
    -1,
    -2,
    1000,
    2**20,
    2**31 - 1,
    -(2**31),
    2**32,
    2**47,
    2**62,
    2**63 - 1,
    -(2**63),
]
_TEXTS = [
    *(
        "",
        "C",
        "H",
        "CH",
        "NC",
        "NCHW",
        "NHWC",
        "NCHW4",
        "OIHW",
        "N(CHW)",
        "NCHW0c",
        "NCHW99999999999c",
        "((",
        "ß",
        "²",
    ),
    *("cuda", "cuda:-2", "gpu0:1", "/device:GPU:0", "jax", "dlpack", "tensorflow", "onednn-8", "flax", "conv", "*"),
    *("conv.weight", "ids", "table", "batch", "int64", "Conv", "Reshape", "\0\n\x1b[2J", "[" * 5000),
]
_FLOATS = [0.0, 1.0, -1.0, 0.5, 1e30, float("inf"), float("-inf"), float("nan")]
_BYTES = [b"", b"\0", b"\x08\x01", b"\xff" * 12, b"op { type: 'A' }"]


def mutated(below: Below) -> RequestHeader:
    """One of the valid requests, with up to four fields changed."""
    header = RequestHeader()
    header.CopyFrom(_pick(VALID, below))
    for _ in range(1 + below(4)):
        message = _pick(_messages_in(getattr(header, header.WhichOneof("request"))), below)
        _change(message, _pick(message.DESCRIPTOR.fields, below), below)
    return header


def _pick(choices: Sequence, below: Below):
    return choices[below(len(choices))]


def _is_map(field: FieldDescriptor) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def _messages_in(message: Message) -> list[Message]:
    found = [message]
    for _, value in message.ListFields():
        values = value.values() if hasattr(value, "values") and not isinstance(value, Message) else value
        for child in values if hasattr(values, "__iter__") and not isinstance(values, str | bytes) else [values]:
            if isinstance(child, Message):
                found += _messages_in(child)
    return found


def _scalar(field: FieldDescriptor, below: Below) -> object:
    choices = {
        field.TYPE_STRING: _TEXTS,
        field.TYPE_BYTES: _BYTES,
        field.TYPE_BOOL: [False, True],
        field.TYPE_FLOAT: _FLOATS,
        field.TYPE_DOUBLE: _FLOATS,
        field.TYPE_INT64: _NUMBERS,
        field.TYPE_UINT32: [number for number in _NUMBERS if 0 <= number < 2**32],
        field.TYPE_UINT64: [number for number in _NUMBERS if number >= 0],
    }
    return _pick(choices.get(field.type) or [number for number in _NUMBERS if -(2**31) <= number < 2**31], below)


def _change(message: Message, field: FieldDescriptor, below: Below) -> None:
    value = getattr(message, field.name)
    if below(6) == 5:
        message.ClearField(field.name)
    elif _is_map(field):
        key, entry = _pick([*sorted(value), *_TEXTS[:4], "ids"], below), field.message_type.fields_by_name["value"]
        if entry.message_type:
            value.get_or_create(key)
        else:
            value[key] = _scalar(entry, below)
    elif isinstance(value, Message):
        value.SetInParent()
    elif not hasattr(value, "append"):
        setattr(message, field.name, _scalar(field, below))
    elif value and below(4) == 3:
        del value[below(len(value))]
    elif field.message_type:
        value.append(_pick([*value, type(value.add())()], below))
    elif value and below(3):
        value[below(len(value))] = _scalar(field, below)
    else:
        value.append(_scalar(field, below))
