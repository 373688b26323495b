"""Plans a Caffe2 net of fill operators.

Nothing runs: each operator becomes a Blob that can write itself later. Most take only a shape from their inputs, so
intermediate blobs are never made. The few whose values decide a shape or a bound are worked out here, under a limit.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from types import MappingProxyType

from restride import limits
from restride.errors import InputError, error_context, sanitize
from restride.formats.caffe2.graph import COPIES, invalid
from restride.formats.source import StoredTensor
from restride.reasons import Reason
from restride.tensors.dtypes import Array
from restride.v1.graph_pb2 import Graph, Node
from restride_server.fillers.blob import Blob
from restride_server.fillers.caffe2.fill_operators import FILL_OPERATORS, Operator, copying
from restride_server.fillers.cancellation import checkpoint

_EVALUATED_BYTES = limits.Limit("evaluated_bytes", 16 << 20, "bytes in blobs whose values other fill operators need")
# An init net may create these beside its parameters. They hold no tensor.
_HANDLES = frozenset(("CreateMutex", "CreateCounter", "CreateDB", "CreateBlobsQueue", "CreateScope"))


def plan_net(
    net: Graph,
    seed: int,
    *,
    only_fills: bool = True,
    known: Sequence[Blob] = (),
    stored: Mapping[str, StoredTensor] = MappingProxyType({}),
) -> list[Blob]:
    """The blobs that the net leaves, in the order in which it first writes them.

    It may read `known` blobs. `stored` has the values that the graph left out, if they are at hand. Without
    `only_fills`, as for an init net, it may also copy blobs and create handles.
    """
    limits.GRAPH_NODES.check(len(net.nodes))
    readable = {blob.name: blob for blob in known}
    written: dict[str, Blob] = {}
    evaluator = _Evaluator()
    for node in net.nodes:
        checkpoint()
        if not only_fills and node.op_type in _HANDLES:
            continue
        with error_context(f"{node.outputs[0] if node.outputs else node.name} ({node.op_type})"):
            _check_operator(node, only_fills)
            if missing := [name for name in node.inputs if name not in readable]:
                raise invalid(f"it reads {sanitize(missing[0])}, which no earlier operator writes.")
            operator = Operator(node, [readable[name] for name in node.inputs], seed, evaluator.values)
            blob = _copy(operator) if node.op_type in COPIES else FILL_OPERATORS[node.op_type](operator)
        readable[blob.name] = written[blob.name] = blob
    return [_with_stored(blob, stored.get(blob.name)) for blob in written.values()]


def _check_operator(node: Node, only_fills: bool) -> None:
    if node.op_type not in FILL_OPERATORS and (only_fills or node.op_type not in COPIES):
        raise InputError(
            Reason.NOT_A_FILL,
            f"{sanitize(node.op_type)} is not a fill operator that Restride runs. Expected one of "
            f"{', '.join(name for name in FILL_OPERATORS if 'Given' not in name)}, or a GivenTensor fill.",
        )
    if len(node.outputs) != 1:
        raise invalid(f"it has {len(node.outputs)} outputs. Expected one.")
    limits.NAME_LENGTH.check(len(node.outputs[0]))


def _copy(operator: Operator) -> Blob:
    operator.expect_inputs(1)
    return dataclasses.replace(operator.inputs[0], name=operator.node.outputs[0])


def _with_stored(blob: Blob, stored: StoredTensor | None) -> Blob:
    if blob.write is not None or stored is None:
        return blob
    # Read now, since an integer may not fit its type, and writing must not fail.
    return dataclasses.replace(blob, write=copying(stored.read()))


class _Evaluator:
    """Works out the values of blobs. Every use counts against the limit, since each one takes a pass over them."""

    def __init__(self) -> None:
        self._used_bytes = 0

    def values(self, blob: Blob) -> Array:
        self._used_bytes += blob.size_bytes
        _EVALUATED_BYTES.check(self._used_bytes)
        if blob.write is None:
            raise InputError(
                Reason.LIMIT_EXCEEDED,
                f"it needs the values of {sanitize(blob.name)}, which are too many to be in the graph.",
            )
        return blob.values()
