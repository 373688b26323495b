"""How each framework spells a device."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from restride import limits
from restride.errors import InputError, sanitize
from restride.reasons import Reason
from restride.tensors.device import (
    TORCH_TYPES,
    ConvertedDevice,
    Device,
    DeviceType,
    checked,
    misspelt,
    parse_index,
    parse_torch,
    to_option,
    without_type,
)

CPU, CUDA, HIP, TPU = DeviceType.CPU, DeviceType.CUDA, DeviceType.HIP, DeviceType.TPU

Extras = Mapping[str, str]
"""What a spelling says besides the device, such as a stream or a job."""
_TENSORFLOW_PLACES = ("job", "replica", "task")
_DLPACK = {
    1: ("kDLCPU", CPU),
    2: ("kDLCUDA", CUDA),
    4: ("kDLOpenCL", DeviceType.OPENCL),
    7: ("kDLVulkan", DeviceType.VULKAN),
    8: ("kDLMetal", DeviceType.METAL),
    10: ("kDLROCM", HIP),
    14: ("kDLOneAPI", DeviceType.XPU),
}


class ParsedDevice(NamedTuple):
    device: Device
    extras: Extras = MappingProxyType({})


@dataclass(frozen=True)
class Spelling:
    text: str
    index: int | None
    kept: tuple[str, ...] = ()
    """The extras that it says."""


class Dialect(NamedTuple):
    types: Mapping[str, DeviceType]
    """The first name of a type is the one that is written."""
    read: Callable[[str], ParsedDevice]
    write: Callable[[str, int | None, Extras], Spelling]
    highest_index: int = (1 << 31) - 1
    """The framework would wrap a higher one."""


def _match(dialect: str, pattern: str, text: str, examples: str) -> re.Match[str]:
    found = re.fullmatch(pattern, text, re.ASCII)
    if not found:
        raise misspelt(dialect, text, examples)
    return found


def _device(dialect: str, name: str, digits: str | None = None) -> Device:
    if name not in DIALECTS[dialect].types:
        raise without_type(dialect, name)
    return Device(DIALECTS[dialect].types[name], parse_index(digits))


def _write_with_colon(name: str, index: int | None, extras: Extras) -> Spelling:
    return Spelling(name if index is None else f"{name}:{index}", index)


def _write_beside(name: str, index: int | None, extras: Extras) -> Spelling:
    return Spelling(name, index)


def _read_torch(text: str) -> ParsedDevice:
    if printed := re.fullmatch(r"device\(type='(\w+)'(?:, index=(\d+))?\)", text, re.ASCII):
        text = ":".join(filter(None, printed.groups()))
    return ParsedDevice(parse_torch(text))


def _write_torch(name: str, index: int | None, extras: Extras) -> Spelling:
    # torch parses `hip`, but a ROCm build can only allocate on `cuda`.
    return _write_with_colon("cuda" if name == "hip" else name, index, extras)


def _read_paddle(text: str) -> ParsedDevice:
    # Paddle prints Place(gpu:1), and its older versions CUDAPlace(1).
    if printed := re.fullmatch(
        r"Place\((.+)\)|(CPU|CUDA|CUDAPinned|XPU|NPU|MLU|IPU)Place(?:\((\d*)\))?", text, re.ASCII
    ):
        text = ":".join(filter(None, printed.groups())).replace("CUDAPinned", "gpu_pinned")
    pattern = r"(?i)(cpu|gpu_pinned)|(gpu|cuda|dcu|xpu|npu|mlu|ipu)(?::(\d+))?"
    found = _match("paddle", pattern, text, "cpu, gpu, gpu:1 or Place(gpu:1)")
    return ParsedDevice(_device("paddle", (found[1] or found[2]).lower(), found[3]))


def _write_paddle(name: str, index: int | None, extras: Extras) -> Spelling:
    return _write_with_colon(name, None if name == "cpu" else index, extras)


def _read_megengine(text: str) -> ParsedDevice:
    if text == "cpu:default":
        return ParsedDevice(Device(CPU), {"dispatch": "default"})
    if re.fullmatch(r"xpu|multithread(\d+|:default):\d+", text, re.ASCII):
        raise without_type("megengine", "xpu" if text == "xpu" else "multithread")
    pattern = r"(cpu|gpu|xpu|rocm|cambricon|atlas)(?=.)(x|\d*)(?::(\d+))?"
    name, number, stream = _match("megengine", pattern, text, "cpu0, gpux, gpu1 or gpu1:2").groups()
    # What follows a colon is always the stream, so `gpu:1` is device 0.
    device = _device("megengine", name, None if number == "x" else number or "0")
    return ParsedDevice(device, {"stream": str(int(stream))} if stream and int(stream) else {})


def _write_megengine(name: str, index: int | None, extras: Extras) -> Spelling:
    if "dispatch" in extras and index is None:
        return Spelling("cpu:default", None, ("dispatch",))
    stream = f":{extras['stream']}" if "stream" in extras else ""
    return Spelling(f"{name}{'x' if index is None else index}{stream}", index, ("stream",))


def _read_tensorflow(text: str) -> ParsedDevice:
    examples = "/gpu:1, /device:GPU:1 or /job:worker/task:0/device:CPU:0"
    if printed := re.fullmatch(r"(?:Physical|Logical)Device\(name='([^']+)', device_type='\w+'\)", text):
        text = printed[1]
    pattern = (
        r"(job):([\w.-]+)|(replica|task):(\d+)|(?:(?:physical_)?device:(\w+)|((?i:cpu|gpu|tpu)))(?::(?:(\d+)|\*))?"
    )
    parts = [_match("tensorflow", pattern, part, examples) for part in text.split("/") if part]
    extras = {part[1] or part[3]: part[2] or part[4] for part in parts if part[1] or part[3]}
    devices = [part for part in parts if part[5] or part[6]]
    if len(devices) != 1 or len(extras) != len(parts) - 1:
        raise misspelt("tensorflow", text, examples)
    [part] = devices
    return ParsedDevice(_device("tensorflow", (part[5] or part[6]).upper(), part[7]), extras)


def _write_tensorflow(name: str, index: int | None, extras: Extras) -> Spelling:
    places = "".join(f"/{key}:{extras[key]}" for key in _TENSORFLOW_PLACES if key in extras)
    return Spelling(f"{places}/device:{name}:{'*' if index is None else index}", index, _TENSORFLOW_PLACES)


def _read_jax(text: str) -> ParsedDevice:
    pattern = (
        r"(?P<a>[A-Za-z]+?)(?:Device)?\(id=(\d+)(?:,[^\n]*)?\)"
        r"|(?:TFRT_)?(?P<b>[A-Z]+)_(\d+)(?:\([^\n]*\))?"
        r"|(?P<c>[A-Za-z]+)(?::(\d+))?"
    )
    found = _match("jax", pattern, text, "cuda:0, CudaDevice(id=0) or TFRT_CPU_0")
    name = (found["a"] or found["b"] or found["c"]).lower()
    process = re.search(r"process(?:_index)?=([1-9][0-9]*)", text)
    return ParsedDevice(
        _device("jax", name, found[2] or found[4] or found[6]), {"process": process[1]} if process else {}
    )


def _read_dlpack(text: str) -> ParsedDevice:
    code = _match("dlpack", r"kDL\w+|(\d+)", text, "kDLCUDA or its code, 2, with the index beside it")[1]
    return ParsedDevice(_device("dlpack", _DLPACK[int(code)][0] if code and int(code) in _DLPACK else text))


def _read_onnxruntime(text: str) -> ParsedDevice:
    return ParsedDevice(
        _device("onnxruntime", _match("onnxruntime", "[a-z]+", text, "cuda, with the index beside it")[0])
    )


DIALECTS = {
    "torch": Dialect(TORCH_TYPES, _read_torch, _write_torch, highest_index=127),
    "paddle": Dialect({"cpu": CPU, "gpu": CUDA, "cuda": CUDA, "dcu": CUDA}, _read_paddle, _write_paddle),
    "megengine": Dialect({"cpu": CPU, "gpu": CUDA, "rocm": HIP}, _read_megengine, _write_megengine),
    "tensorflow": Dialect({"CPU": CPU, "GPU": CUDA, "TPU": TPU}, _read_tensorflow, _write_tensorflow),
    "jax": Dialect(
        {"cpu": CPU, "cuda": CUDA, "gpu": CUDA, "rocm": HIP, "tpu": TPU, "metal": DeviceType.METAL},
        _read_jax,
        _write_with_colon,
    ),
    "dlpack": Dialect(dict(_DLPACK.values()), _read_dlpack, _write_beside),
    "onnxruntime": Dialect({"cpu": CPU, "cuda": CUDA, "gpu": CUDA}, _read_onnxruntime, _write_beside, 32767),
}


def respell(text: str, index: int | None, source: str, target: str) -> ConvertedDevice:
    limits.DEVICE_LENGTH.check(len(text))
    reader, writer = _dialect(source), _dialect(target)
    device, extras = reader.read(text)
    if index is not None:
        if device.index not in (None, index):
            raise InputError(
                Reason.INVALID_DEVICE_INDEX, f"{sanitize(text)} has index {device.index}, but index is {index}."
            )
        device = checked(Device(device.type, index))
    name = next((name for name, kind in writer.types.items() if kind == device.type), None)
    if name is None:
        raise InputError(Reason.UNSUPPORTED_DEVICE, f"{target} has no name for a device of type {device.type.name}.")
    if (device.index or 0) > writer.highest_index:
        raise InputError(
            Reason.INVALID_DEVICE_INDEX,
            f"{target} would wrap index {device.index} to another device. Its highest is {writer.highest_index}.",
        )
    spelling = writer.write(name, device.index, extras)
    lost = [f"index {device.index}"] if spelling.index != device.index else []
    lost += [f"{key} {value}" for key, value in extras.items() if key not in spelling.kept]
    return ConvertedDevice(spelling.text, spelling.index, device, to_option(device), lost)


def _dialect(name: str) -> Dialect:
    if name not in DIALECTS:
        raise InputError(Reason.UNKNOWN_DIALECT, f"dialect {sanitize(name)} is not one of {', '.join(DIALECTS)}.")
    return DIALECTS[name]
