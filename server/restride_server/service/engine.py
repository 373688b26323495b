"""The native kernel as the engine of a conversion in this process, and what it needs of the machine."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from restride.cancellation import Cancellation
from restride.errors import InputError, sanitize
from restride.mapping.interfaces import DecodeCall, EncodeCall
from restride.mapping.tensor_map import TensorMap, count_boxes
from restride.reasons import Reason
from restride.tensors.dtypes import Array
from restride.tensors.views import byte_extent
from restride.v1.map_pb2 import ApplyMapResponse
from restride_server.kernel import CancelFlag, Input, Program, View, allocate, thread_count
from restride_server.lowering.relayout import StridedView
from restride_server.service.codecs import run_decodings, run_encodings
from restride_server.service.job import Job, cached_job
from restride_server.service.maps import map_job

# About what each tensor of a batch takes in the key of its cached job.
_KEY_BYTES = 512


@dataclass(frozen=True, slots=True)
class NativeEngine:
    memory_bytes: int
    call_bytes: int
    is_local = True
    # One batch is written while the next are converted.
    concurrency = 2

    def allocate(self, size_bytes: int, alignment_bytes: int = 64) -> Array:
        # Linux may grant more than it has, and then kill the process that touches it.
        if size_bytes > self.memory_bytes:
            raise self.too_large(size_bytes)
        try:
            return allocate(size_bytes, alignment_bytes)
        except MemoryError:
            raise self.too_large(size_bytes) from None

    def apply(
        self, tensor_map: TensorMap, sources: Sequence[Array], buffers: Sequence[Array | None], stop: Cancellation
    ) -> Sequence[Array]:
        def plan() -> Job[ApplyMapResponse]:
            views = [_view(array, Input(index)) for index, array in enumerate(sources)]
            box_count = sum(count_boxes(output.parts) for output in tensor_map.outputs)
            return map_job(ApplyMapResponse(), tensor_map, views, spare_copies=box_count)

        results = [
            self.allocate(output.spec.size_bytes) if buffer is None else buffer
            for output, buffer in zip(tensor_map.outputs, buffers, strict=True)
        ]
        strides = tuple([array.strides for array in sources])
        key = tensor_map.overflow, tuple(tensor_map.inputs), tuple(tensor_map.outputs), strides
        cached_job(key, _KEY_BYTES * (len(sources) + len(results)), plan).run_until(sources, results, stop)
        return results

    def encode(self, calls: Sequence[EncodeCall], stop: Cancellation) -> None:
        flag = CancelFlag()
        with stop.stopping(flag.set):
            run_encodings(calls, flag)

    def decode(self, calls: Sequence[DecodeCall], stop: Cancellation) -> None:
        flag = CancelFlag()
        with stop.stopping(flag.set):
            run_decodings(calls, flag)

    def too_large(self, size_bytes: int) -> InputError:
        return InputError(
            Reason.MEMORY_LIMIT_EXCEEDED,
            f"this call needs {size_bytes:,} bytes of memory, more than it can get of this machine's "
            f"{self.memory_bytes:,}.",
            "RESOURCE_EXHAUSTED",
        )


def _view(array: Array, buffer: Input) -> StridedView:
    # No step is taken along an axis of one element, so NumPy may give it any stride.
    strides_bytes = tuple(stride if size > 1 else 0 for size, stride in zip(array.shape, array.strides, strict=True))
    begin, _ = byte_extent(array.shape, strides_bytes, array.itemsize)
    return StridedView(array.itemsize, array.shape, View(buffer, -begin, strides_bytes))


def check_executor_settings() -> None:
    """Refuses a bad value of one of the executor's environment variables, such as RESTRIDE_KERNEL."""
    try:
        Program(())
        thread_count()
    except ValueError as error:
        raise InputError(Reason.INVALID_ARGUMENT, f"{sanitize(error)}.") from None


def memory_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or that of the tightest cgroup around this process."""
    found = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            folder = Path(group.lstrip("/"))
            files = (root / "sys/fs/cgroup" / controllers / level / name for level in (folder, *folder.parents))
            found += [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]
    return min(found)
