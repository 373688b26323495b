"""The one gate for tensors in memory: whether a tensor has its data, what it is tied to, and how to reach it.

A torch tensor's shape promises nothing. Its storage may be freed, be on the meta device, or have no address at all,
and a subclass may keep its values in other tensors. Such a tensor can still describe a model, as in `like` or a dry
run, so it is refused only where its values are read or written.
"""

import ctypes
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ParamSpec, TypeVar

import numpy as np

from restride.arrays.distributed import is_dtensor
from restride.arrays.pytorch import StagedTensor, is_torch
from restride.errors import InputError, prefixed, sanitize
from restride.reasons import Reason
from restride.tensors.dtypes import Array
from restride.tensors.tensor import Tensor
from restride.tensors.views import byte_extent

_P = ParamSpec("_P")
_R = TypeVar("_R")
_HEAD_BYTES = object.__basicsize__
_pointer_at = ctypes.c_size_t.from_address


def address(array: Array) -> int:
    """`array.ctypes.data`, six times as fast. NumPy's C ABI puts it right after the object's head."""
    return _pointer_at(id(array) + _HEAD_BYTES).value


def lack_of_data(tensor: Any) -> InputError | None:
    """The refusal for a job that needs this torch tensor's values, if its memory does not hold them."""
    torch, kind = sys.modules["torch"], type(tensor)
    if kind is not torch.Tensor and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        advice = "Expected a plain tensor, with its own data."
        if kind.__module__.startswith("torch.distributed."):
            advice = "Gather it first, as get_model_state_dict does with full_state_dict=True."
        if is_dtensor(tensor):
            advice += " Or save it with torch.distributed.checkpoint, and convert that folder."
        return _unsupported(f"it is a {sanitize(kind.__name__)}, which only stands for other tensors. {advice}")
    if tensor.is_meta:
        return _unsupported("it is a meta tensor, which has a shape but no data. To load into it, call to_empty first.")
    if hasattr(tensor, "ds_shape") and (refusal := partitioned(tensor)):
        return refusal
    if tensor.layout is not torch.strided or tensor.is_nested or not (length := tensor.numel()):
        return None
    try:
        storage = tensor.untyped_storage()
        size_bytes, has_address = storage.nbytes(), storage.data_ptr() != 0
    except RuntimeError:
        size_bytes, has_address = sys.maxsize, False
    if not tensor.is_contiguous():
        _, length = byte_extent(tensor.shape, tensor.stride(), 1)
    if size_bytes < (needed_bytes := (tensor.storage_offset() + length) * tensor.element_size()):
        return _unsupported(
            f"its storage has {size_bytes:,} bytes, but its shape needs {needed_bytes:,}. FSDP frees a parameter's "
            "storage in this way. Use the module's full state_dict(), or make the call inside summon_full_params."
        )
    if not has_address:
        return _unsupported(
            f"it is on {tensor.device}, but has no memory there, as a lazy or a traced tensor has none. Give a plain "
            "copy on the CPU."
        )
    return None


def partitioned(tensor: Any) -> InputError | None:
    """The refusal for a parameter of DeepSpeed ZeRO-3 that is not gathered. Not even its shape is true."""
    whole = getattr(tensor, "ds_shape", None)
    if whole is None or tuple(whole) == tuple(tensor.shape):
        return None
    return InputError(
        Reason.PARTIAL_CHECKPOINT,
        f"it has the shape {tuple(tensor.shape)} in place of {tuple(whole)}, since DeepSpeed ZeRO-3 has divided it "
        "among the ranks. Make the call inside deepspeed.zero.GatheredParameters(model.parameters()).",
    )


def _unsupported(message: str) -> InputError:
    return InputError(Reason.UNSUPPORTED_TENSOR, message)


def tie_key(value: Any, array: Array | None = None) -> Hashable:
    """Equal for tied tensors, as long as they live. `array` is what `as_array` has made of the value, if it has."""
    while isinstance(value, Tensor):
        value = value.array
    if isinstance(value, np.ndarray):
        array = value
    elif is_torch(value) and (array is None or is_copied_by_torch(value) or _is_carrier(array, value)):
        return _torch_tie_key(value)
    elif array is None:
        # One description of a shape may well serve several tensors.
        return id(value) if hasattr(value, "__array__") or hasattr(value, "__dlpack__") else object()
    # Tensors with no elements often share an address by accident.
    return (address(array), array.dtype, array.shape, array.strides) if array.size else id(value)


def _is_carrier(array: Array, tensor: Any) -> bool:
    """NumPy holds the bits of the dtypes that it lacks as unsigned integers."""
    return array.dtype.kind == "u" and bool(tensor.is_floating_point() or tensor.is_complex())


def _torch_tie_key(tensor: Any) -> Hashable:
    """Only an address that holds data shows a tie, or else a storage of the meta device."""
    try:
        if is_dtensor(tensor):  # A rank whose part is empty must see the same ties as the others.
            view = storage_key(tensor), tensor._local_tensor.storage_offset(), tensor._local_tensor.stride()
            return view, tensor.dtype, tensor.shape, tensor.placements
        if not tensor.numel():
            return id(tensor)
        if lack_of_data(tensor) is None:
            place = tensor.data_ptr()
        elif (storage := tensor.untyped_storage()).device.type == "meta":
            place = storage._cdata, tensor.storage_offset()
        else:
            return id(tensor)
        return tensor.device, place, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    except RuntimeError:  # It has no storage, or no strides.
        return id(tensor)


def storage_key(tensor: Any) -> int:
    """Equal for the views of one storage, which for a DTensor is this rank's."""
    return int((tensor._local_tensor if is_dtensor(tensor) else tensor).untyped_storage()._cdata)


def is_copied_by_torch(value: Any) -> bool:
    """Whether this is a torch tensor whose values are not what its memory holds."""
    return is_torch(value) and bool(value.is_quantized or value.is_conj() or value.is_neg())


class Caller:
    """What torch keeps for each thread: the inference mode, and the current stream of each of these devices.

    A copy on the caller's stream runs after the work that the caller has queued there. On another, it would not wait.
    """

    def __init__(self, devices: Iterable[Any]) -> None:
        torch = sys.modules["torch"]
        self._is_inference = torch.is_inference_mode_enabled()
        self._streams: list[tuple[Any, Any]] = []
        for device in devices:
            backend: Any = getattr(torch, device.type, None)
            if hasattr(backend, "current_stream"):
                self._streams.append((backend, backend.current_stream(device)))

    @contextmanager
    def __call__(self) -> Iterator[None]:
        """Makes any thread act as the one that made this."""
        with ExitStack() as stack:
            if self._is_inference:
                stack.enter_context(sys.modules["torch"].inference_mode())
            for backend, stream in self._streams:
                stack.enter_context(backend.stream(stream))
            yield


def as_caller(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For a whole call that will run in another thread, and whose tensors are not known yet."""
    torch: Any = sys.modules.get("torch")
    if not hasattr(torch, "cuda"):
        return function
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    # Choosing a stream takes memory on its device, and every thread starts on the default streams.
    chosen = [at for at in range(count) if torch.cuda.current_stream(at) != torch.cuda.default_stream(at)]
    return Caller(torch.device("cuda", at) for at in chosen)()(function)


def stager(name: str, tensor: Any) -> Callable[[], StagedTensor]:
    """What opens a torch tensor for windows, in any thread. Call this in the caller's."""
    caller = Caller([] if lack_of_data(tensor) else [tensor.device])

    def open_tensor() -> StagedTensor:
        if refusal := lack_of_data(tensor):
            raise prefixed(name, refusal)
        return StagedTensor(tensor, caller)

    return open_tensor
