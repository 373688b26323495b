"""Makes the store's plans as other calls make theirs: within the call's lease, and in a worker if they may be large."""

import asyncio
import pickle
from collections.abc import Coroutine
from concurrent.futures import CancelledError
from typing import Any

from restride.cancellation import Cancellation
from restride.manifest.write import Plan
from restride.pipeline.describe import Description, plan_model
from restride.v1.pack_pb2 import PackOptions
from restride.v1.recipe_pb2 import Recipe
from restride_server.rpc.admission import NoRoomError, check_fits
from restride_server.rpc.call import ServerCall
from restride_server.rpc.processes import relay
from restride_server.rpc.request_size import MOST_DESCRIPTION_BYTES, MOST_TENSORS, form_bytes, plan_bytes
from restride_server.rpc.threads import Result
from restride_server.store.planner import Planner

# A window has room for a plan of this size.
_SMALL_PLAN_BYTES = 16 << 20
_SMALL_PLAN_MATCHES = 32_768


def _is_small(recipe: Recipe, tensor_count: int) -> bool:
    """Whether the plan is sure to be small and quick. A worker would add a tenth of a second."""
    most_results = 1
    for rule in recipe.rules:
        has_blocks = any(map(str.isdigit, rule.transform.source_layout + rule.transform.target_layout))
        # Each of these can make any number of tensors or pieces of one tensor.
        if rule.keep or rule.unstack or rule.order or rule.resize or has_blocks:
            return False
        most_results = max(most_results, len(rule.renames), len(rule.parts))
    matches = tensor_count * sum(len(rule.matches) or 1 for rule in recipe.rules)
    return tensor_count * most_results <= MOST_TENSORS and matches <= _SMALL_PLAN_MATCHES


class CallPlanner(Planner):
    """Serves one attempt at a call. It is made on the event loop, and the store calls it from a thread."""

    def __init__(self, call: ServerCall, window_bytes: int) -> None:
        self._call, self._window_bytes = call, window_bytes
        self._loop = asyncio.get_running_loop()
        self._ended = Cancellation()

    def end(self) -> None:
        """Kills the worker, and starts no other."""
        self._ended.cancel()

    def reserve(self, description_bytes: int) -> None:
        self._wait_for(self._grow(form_bytes(0, 0, description_bytes)))

    def plan(self, model: Description, options: PackOptions) -> Plan:
        messages = (*model.tensors, model.file, model.evidence, options)
        description_bytes = sum(message.ByteSize() for message in messages if message is not None)
        count = len(model.tensors)
        self._wait_for(self._grow(form_bytes(count, 0, description_bytes)))
        is_strided = any(len(axis.bounds) > 2 for crop in options.crops.values() for axis in crop.axes)
        if _is_small(options.recipe, count) and not is_strided and description_bytes <= MOST_DESCRIPTION_BYTES:
            return plan_model(model, options)
        plan: Plan = pickle.loads(self._wait_for(self._in_worker(pickle.dumps((model, options)), plan_bytes(0, count))))
        return plan

    def _wait_for(self, work: Coroutine[Any, Any, Result]) -> Result:
        try:
            return asyncio.run_coroutine_threadsafe(work, self._loop).result()
        except CancelledError:
            self._ended.check()
            raise

    async def _in_worker(self, request: bytes, held_bytes: int) -> bytes:
        task = asyncio.current_task()
        assert task
        with self._ended.stopping(task.cancel):
            return await relay.plan_form(self._call, request, held_bytes, self._grow)

    async def _grow(self, size_bytes: int) -> None:
        """Makes room for a plan in this process, beside the window."""
        limit_bytes, extra_bytes = self._call.resources.settings.memory_limit_bytes, size_bytes - _SMALL_PLAN_BYTES
        check_fits(extra_bytes, limit_bytes, "the plan of these tensors needs at least")
        need_bytes = min(max(self._window_bytes + extra_bytes, size_bytes), limit_bytes)
        if need_bytes > self._call.lease.size_bytes and not self._call.resize(need_bytes):
            raise NoRoomError(need_bytes)
