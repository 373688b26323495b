"""The fork server, and the workers that it forks. Standard input is the socket on which the server asks for them."""

import asyncio
import gc
import importlib
import mmap
import os
import pickle
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from restride.errors import Error
from restride.pipeline.describe import plan_model
from restride.remote.protocol import operations
from restride.remote.protocol.operations import Operation
from restride.tensors.dtypes import Array
from restride.v1.exchange_pb2 import SharedMemoryOffer
from restride_server.rpc import memory
from restride_server.rpc.host import Cost
from restride_server.rpc.perform import perform
from restride_server.rpc.processes.link import PLAN_FORM, WorkerEnd
from restride_server.rpc.request_size import form_bytes
from restride_server.rpc.settings import Settings
from restride_server.rpc.threads import Result, fill_outputs
from restride_server.service.job import Job

# The handlers import these only when they need them, which every worker would do again.
_SLOW_IMPORTS = ("ml_dtypes", "numpy.random", "restride_server.fillers.plan")
# The server's event loop comes first.
_NICENESS = 5
_BY_NAME = {operation.name: operation for operation in operations.ALL}


class WorkerHost:
    """Asks the server for all that it cannot do itself. If the answer is no, the server kills this process."""

    is_duplex = False

    def __init__(self, link: WorkerEnd, settings: Settings) -> None:
        self.settings = settings
        self._link = link

    def _ask(self, verb: str, argument: object = None) -> tuple[Any, bytes]:
        self._link.send((verb, argument))
        return self._link.receive()

    def admit_plan(self, operation: Operation[Any, Any], request: Any, tensor_count: int) -> None:
        self._ask("plan", operation.name)

    def admit_job(self, cost: Cost) -> None:
        memory.return_freed_buffers()
        self._ask("job", cost)

    def plan_form(self, request: bytes) -> bytes:
        plan = plan_model(*pickle.loads(request))
        inputs, outputs = plan.tensor_map.inputs, plan.tensor_map.outputs
        piece_count = sum(len(part.boxes) for output in outputs for part in output.parts)
        self._ask("form", form_bytes(max(len(inputs), len(outputs)), piece_count, plan.manifest.ByteSize()))
        return pickle.dumps(plan)

    async def plan(self, work: Callable[[], Result], *, inline: bool = False) -> Result:
        return work()

    async def run(self, job: Job[Any], inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        fill_outputs(job, inputs, outputs, None)

    async def read(self) -> bytes | None:
        await asyncio.sleep(0)  # The last chunk is used up before the next one comes.
        is_message, message = self._ask("read")
        return message if is_message else None

    async def write(self, message: bytes) -> None:
        self._link.send(("write", None), [message])

    def offer_shared_memory(self) -> SharedMemoryOffer | None:
        offer = self._ask("offer")[1]
        return SharedMemoryOffer.FromString(offer) if offer else None

    def segment(self, key: bytes) -> Array:
        self._link.send(("segment", key))
        [descriptor] = socket.recv_fds(self._link.connection, 1, 1)[1]
        with open(descriptor, "r+b") as file:
            return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)


def _work(link: WorkerEnd) -> None:
    link.send(os.getpid())
    (settings, name), request = link.receive()
    try:
        host = WorkerHost(link, settings)
        reply = (
            host.plan_form(request) if name == PLAN_FORM else asyncio.run(perform(host, _BY_NAME.get(name), request))
        )
    except (Error, MemoryError) as error:
        link.send(("failed", error if isinstance(error, Error) else MemoryError()))
    except Exception:
        link.send(("failed", RuntimeError(f"in a worker process:\n{traceback.format_exc()}")))
    else:
        link.send(("done", None), [reply or b""])
    # The server may still be measuring this process.
    link.connection.recv(1)


def main() -> None:
    # A supervisor may signal the whole group, but calls must drain. Workers are reaped as they end.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD):
        signal.signal(number, signal.SIG_IGN)
    os.nice(_NICENESS)
    for name in _SLOW_IMPORTS:
        importlib.import_module(name)
    gc.collect()
    gc.freeze()
    memory.return_freed_buffers()
    control = socket.socket(fileno=sys.stdin.fileno())
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    _work(WorkerEnd(connection))
                finally:
                    os._exit(0)
    # The server is gone, so its workers go too. This process leads their group.
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
