"""Lets a repeated embedded call skip Python. native/call_cache.cpp explains why that is safe."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from restride.arrays.gate import is_copied_by_torch
from restride.arrays.operands import as_array, mark_written
from restride.arrays.pytorch import is_torch, to_torch
from restride.errors import InputError
from restride.remote.protocol.operations import Operation, Request, Response
from restride.remote.transport.interface import Session, Transport
from restride.remote.transport.methods import present_as_method
from restride.tensors import dtypes
from restride.tensors.dtypes import Array
from restride_server.kernel import CallCache, reservation
from restride_server.service.handlers import plan_job

# The cache counts calls, not bytes, so it keeps only small programs.
_MOST_COPIES = 16


class _Invocation(NamedTuple):
    operation: Operation[Any, Any]
    request: Any
    inputs: Sequence[Array]
    outputs: Sequence[Array] | None


@dataclass(frozen=True, slots=True)
class _RecordingSession(Session):
    invocations: list[_Invocation] = field(default_factory=list)

    def invoke(
        self,
        operation: Operation[Request, Response],
        request: Request,
        inputs: Sequence[Array] = (),
        outputs: Sequence[Array] | None = None,
        alignment_bytes: int = 64,
    ) -> tuple[Response, Sequence[Array]]:
        self.invocations.append(_Invocation(operation, request, inputs, outputs))
        return Session.invoke(self, operation, request, inputs, outputs, alignment_bytes)


def with_cache(call: Callable[..., Any], transport: Transport, cache: CallCache) -> MethodType:
    """`call` without its session. It must make one copy, from its first argument to `out` or to a new array."""
    # help() shows a method as a call. The partial adds no frame, and can be given a name and a docstring.
    present_as_method(function := partial(cache.call), call, "Client")
    return MethodType(function, _Fallback(call, transport, cache))


@dataclass(frozen=True, slots=True)
class _Fallback:
    """Makes the calls that the cache cannot, and teaches it those that it can make next time."""

    call: Callable[..., Any]
    transport: Transport
    cache: CallCache

    def __call__(self, signature: bytes | None, /, *args: Any, **kwargs: Any) -> Any:
        if signature is not None:
            return self._remember(signature, args, kwargs)
        out = kwargs.get("out")
        source = _view_of_torch(args[0]) if args else None
        if source is not None and out is None:
            result = self.cache.call(self, source, *args[1:], **kwargs)
            return to_torch(result, dtypes.from_numpy(result.dtype))
        if source is not None and (destination := _view_of_torch(out)) is not None:
            mark_written(out)
            self.cache.call(self, source, *args[1:], **kwargs | {"out": destination})
            return out
        return self.call(Session(self.transport), *args, **kwargs)

    def __getattr__(self, name: str) -> MethodType:
        """pickle and copy remake a method by looking its name up on its object."""
        if name == "call" or name != self.call.__name__:
            raise AttributeError(name)
        return with_cache(self.call, self.transport, self.cache)

    def _remember(self, signature: bytes, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        session = _RecordingSession(self.transport)
        result = self.call(session, *args, **kwargs)
        ((operation, request, inputs, outputs),) = session.invocations
        # The program fits the caller's own arrays only if the call worked on those, and not on copies of them.
        written = outputs[0] if outputs else None
        if type(result) is np.ndarray and inputs[0] is args[0] and written is kwargs.get("out"):
            program = plan_job(operation, request).program
            if program is not None and len(program.plan) <= _MOST_COPIES:
                self.cache.remember(signature, program, result, *reservation(result.nbytes))
        return result


def _view_of_torch(value: Any) -> Array | None:
    """The array that can stand in for a torch tensor, if there is one."""
    if is_torch(value) and not is_copied_by_torch(value):
        try:
            operand = as_array(value)
        except InputError:
            return None
        if operand.dtype.in_numpy:
            return operand.array
    return None
