"""A bounded atheris run over the request validators, the frames, and the parsers of layouts, devices and files.

Anything but a result or a `restride.Error` is a crash. Arguments go to libFuzzer, as in `-max_total_time=600`.
"""

import gc
import sys
from contextlib import suppress
from pathlib import Path
from types import FunctionType

import atheris
import numpy as np

from fuzz.checkpoints import read_changed_checkpoint, search_pickle
from fuzz.differences import apply_changed
from fuzz.gguf_files import describe_changed_model, parse_changed_file
from fuzz.manifests import read_changed_header, read_changed_manifest
from fuzz.quantized import decode_changed
from fuzz.requests import VALID, mutated
from fuzz.store import publish_changed_items, use_changed_store
from restride import Error
from restride.manifest.write import plan_tensors
from restride.mapping.validate import validate
from restride.remote.protocol import frames
from restride.tensors import layout
from restride.v1.device_pb2 import ConvertDeviceRequest
from restride.v1.exchange_pb2 import ExchangeRequest, RequestHeader
from restride.v1.pack_pb2 import PackOptions
from restride.v1.tensor_pb2 import NamedTensor
from restride.values import lora
from restride_server.rpc import planning
from restride_server.service import fill  # noqa: F401 (instrumented only if it is imported here)
from restride_server.service.stages import cut_into_stages

_DIALECTS = ["torch", "paddle", "megengine", "tensorflow", "jax", "dlpack", "onnxruntime"]
_RUNS_BELOW_BYTES = 1 << 18


def _serve(header: RequestHeader) -> None:
    job, input_sizes_bytes = planning.plan(*planning.request_in(header))
    job.response.SerializeToString()
    if sum(input_sizes_bytes) + sum(job.output_sizes_bytes) + job.scratch_bytes < _RUNS_BELOW_BYTES:
        inputs = [np.zeros(size_bytes, np.uint8) for size_bytes in input_sizes_bytes]
        job.run(inputs, planning.allocate_outputs(job.output_sizes_bytes), None)
        if job.plan:
            cut_into_stages(job.plan, input_sizes_bytes, job.output_sizes_bytes, 1 + sum(job.output_sizes_bytes) // 4)


def _changed_fields(data: atheris.FuzzedDataProvider) -> None:
    _serve(mutated(lambda count: data.ConsumeIntInRange(0, count - 1)))


def _changed_bytes(data: atheris.FuzzedDataProvider) -> None:
    serialized = bytearray(data.PickValueInList(VALID).SerializeToString())
    for _ in range(data.ConsumeIntInRange(1, 4)):
        serialized[data.ConsumeIntInRange(0, len(serialized) - 1)] = data.ConsumeIntInRange(0, 255)
    _serve(frames.parse(RequestHeader, bytes(serialized)))


def _layouts(data: atheris.FuzzedDataProvider) -> None:
    source, _, target = data.ConsumeBytes(64).decode(errors="replace").partition(">")
    layout.parse(source)
    for rank in range(6):
        header = RequestHeader()
        header.convert_layout.target_layout = target
        tensor = header.convert_layout.tensor
        tensor.MergeFrom(type(tensor)(dtype="DATA_TYPE_UINT8", shape=[2] * rank, layout=source, size_bytes=2**rank))
        with suppress(Error):
            _serve(header)


def _devices(data: atheris.FuzzedDataProvider) -> None:
    source, target = data.PickValueInList(_DIALECTS), data.PickValueInList(_DIALECTS)
    index = data.ConsumeInt(4) if data.ConsumeBool() else None
    text = data.ConsumeBytes(64).decode(errors="replace")
    _serve(RequestHeader(convert_device=ConvertDeviceRequest(text=text, source=source, target=target, index=index)))


def _chunks(data: atheris.FuzzedDataProvider) -> None:
    frame = data.ConsumeBytes(64)
    if peeked := frames.peek_chunk(frame):
        chunk = frames.parse(ExchangeRequest, frame).chunk
        assert peeked == (chunk.buffer, chunk.offset_bytes, chunk.data), "the shortcut disagrees with protobuf"


def _quantized(data: atheris.FuzzedDataProvider) -> None:
    decode_changed(lambda count: data.ConsumeIntInRange(0, count - 1))


def _adapters(data: atheris.FuzzedDataProvider) -> None:
    pattern, _, key = data.ConsumeBytes(96).decode(errors="replace").partition(">")
    module, parameter, _ = lora.parse_key(f"model.{key}.lora_A.weight")
    lora.LoraConfig({"peft_type": "LORA", "rank_pattern": {pattern: 2}}).rank_and_scale(module)
    lora.base_names([f"{module}.{parameter}"], {pattern, f"{key}.weight"})


def _crops(data: atheris.FuzzedDataProvider) -> None:
    tensor = NamedTensor(name="w", tensor={"dtype": "DATA_TYPE_FLOAT32", "shape": [6, 5]})
    options = PackOptions()
    for size in (6, 5, 1)[: data.ConsumeIntInRange(0, 3)]:
        options.crops["w"].axes.add(size=size, bounds=data.ConsumeIntListInRange(data.ConsumeIntInRange(0, 4), -1, 7))
    validate(plan_tensors([tensor], options).tensor_map)


def _gguf(data: atheris.FuzzedDataProvider) -> None:
    data.PickValueInList([parse_changed_file, describe_changed_model])(
        lambda count: data.ConsumeIntInRange(0, count - 1)
    )


def _pickles(data: atheris.FuzzedDataProvider) -> None:
    search_pickle(data.ConsumeBytes(128))


def _checkpoints(data: atheris.FuzzedDataProvider) -> None:
    read_changed_checkpoint(lambda count: data.ConsumeIntInRange(0, count - 1))


def _differences(data: atheris.FuzzedDataProvider) -> None:
    apply_changed(lambda count: data.ConsumeIntInRange(0, count - 1))


def _manifests(data: atheris.FuzzedDataProvider) -> None:
    data.PickValueInList([read_changed_header, read_changed_manifest])(
        lambda count: data.ConsumeIntInRange(0, count - 1)
    )


def _stores(data: atheris.FuzzedDataProvider) -> None:
    use_changed_store(lambda count: data.ConsumeIntInRange(0, count - 1))


def _items(data: atheris.FuzzedDataProvider) -> None:
    publish_changed_items(lambda count: data.ConsumeIntInRange(0, count - 1))


_TARGETS = [
    _changed_fields,
    _changed_fields,
    _changed_bytes,
    _layouts,
    _devices,
    _chunks,
    _crops,
    _gguf,
    _adapters,
    _quantized,
    _pickles,
    _checkpoints,
    _differences,
    _stores,
    _items,
    _manifests,
]


def try_input(given: bytes) -> None:
    if given:
        with suppress(Error):
            _TARGETS[given[0] % len(_TARGETS)](atheris.FuzzedDataProvider(given[1:]))


if __name__ == "__main__":
    # instrument_imports silently does nothing under the loader of an editable install.
    for each in gc.get_objects():
        if type(each) is FunctionType and str(each.__module__).startswith("restride"):
            atheris.instrument_func(each)
    findings = Path("build/fuzz")
    findings.mkdir(parents=True, exist_ok=True)
    bounds = ["-seed=1", "-max_total_time=60", "-timeout=20", "-max_len=128", "-len_control=0", "-rss_limit_mb=2048"]
    atheris.Setup([sys.argv[0], *bounds, f"-artifact_prefix={findings}/", *sys.argv[1:]], try_input)
    atheris.Fuzz()
