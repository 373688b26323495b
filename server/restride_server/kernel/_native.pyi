from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride_server.kernel.plan import CopyPlan

NONTEMPORAL_BYTES: int
"""From this size on, any kind of copy may bypass the cache."""

NOT_FINITE: int

class CancelFlag:
    """Asks the runs that were given it to stop. Any thread may set it."""

    def __init__(self) -> None: ...
    def set(self) -> None: ...
    def is_set(self) -> bool: ...

class CastOverflow(OverflowError):
    """A cast met a finite value that its target cannot hold. `args[0]` is the index of the first such copy."""

class Program:
    """A compiled plan. It is immutable, and many threads may run it at once."""

    def __init__(self, plan: CopyPlan) -> None: ...
    @property
    def plan(self) -> CopyPlan: ...
    @property
    def scratch_bytes(self) -> int:
        """The size of the temporary that each run allocates."""

    def run(self, inputs: Sequence[object], outputs: Sequence[object], cancel: CancelFlag | None = None) -> None:
        """Make every copy, or return early once `cancel` is set.

        A buffer is any object with the buffer protocol, and stands for the memory from its lowest to its highest
        address. If a copy would leave its buffers, this raises ValueError before any byte moves. After a
        CastOverflow, the outputs hold anything.
        """

class CallCache:
    """The programs of one function's earlier calls, by signature.

    It forgets them all when it reaches 1,024, and a pickled or copied cache is empty.
    """

    def __init__(self) -> None: ...
    def __len__(self) -> int: ...
    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs the remembered program from `args[0]` into `kwargs["out"]` or a new array, and returns that array.

        If that cannot be done, it returns `function(signature, *args, **kwargs)`. The signature is bytes, or None for
        a call that can never be remembered.
        """

    def remember(
        self, signature: bytes, program: Program, result: NDArray[Any], reserved_bytes: int, alignment_bytes: int, /
    ) -> None:
        """A repeat without `out` gets the dtype and shape of `result`, aligned inside a block of `reserved_bytes`."""

    def close(self) -> None:
        """Forgets every call, and remembers none from now on."""

def encode(calls: Sequence[tuple[Any, ...]], cancel: CancelFlag | None = None) -> list[int]:
    """Runs calls of (encoder, columns of a block, dtype, values, results), or returns early once `cancel` is set.

    If a call does not fit its arrays, this raises ValueError before any byte moves. It returns each call's faults: 0,
    or bits of which one is `NOT_FINITE` and any other is an overflow. After a fault, the results hold anything.
    """

def decode(calls: Sequence[tuple[Any, ...]], cancel: CancelFlag | None = None) -> list[int]:
    """As `encode`, for the fields of `DecodeCall` after its name, with names for its dtypes."""

def kernel_path() -> str:
    """The instruction set in use: `avx512`, `avx2` or `portable`. `RESTRIDE_KERNEL` forces one."""

def thread_count() -> int:
    """The most threads that work on one run, the caller's included. `RESTRIDE_THREADS` sets it."""

def cgroup_cpus(membership: str, root: str, /) -> int:
    """The CPUs that a cgroup's quotas allow, or 0. The paths are like `/proc/self/cgroup` and `/sys/fs/cgroup`."""

def bytes_to_boundary(buffer: object, alignment_bytes: int, /) -> int:
    """The distance from the buffer's lowest address to the next multiple of `alignment_bytes`."""

def blank_bytes(size_bytes: int) -> tuple[bytes, NDArray[np.uint8]]:
    """New, uninitialised bytes, and an array through which to fill them before anything else sees them."""
