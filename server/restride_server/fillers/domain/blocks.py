"""A Graph in the order in which it runs, with what each part reads from outside."""

from collections import defaultdict
from dataclasses import dataclass
from heapq import heappop, heappush

from restride.errors import InputError, sanitize
from restride.reasons import Reason
from restride.v1.graph_pb2 import Graph, Node
from restride_server.fillers.cancellation import checkpoint

_CAFFE2_CONTROL = ("If", "While")
_NAMED_IN_CYCLE = 6


@dataclass(eq=False, slots=True)
class GraphNode:
    message: Node
    op_type: str
    inputs: list[str]
    outputs: list[str]
    blocks: dict[str, "Block"]
    """Its subgraphs, by the attribute's name."""

    @property
    def reads(self) -> list[str]:
        return [*self.inputs, *(name for block in self.blocks.values() for name in block.reads)]


@dataclass(eq=False, slots=True)
class Block:
    graph: Graph
    nodes: list[GraphNode]
    reads: dict[str, None]
    """The names that it reads before it writes them, in that order."""
    writes: set[str]


def block_of(graph: Graph, *, in_order: bool) -> Block:
    """With `in_order`, as in Caffe2, nodes run as they stand. In ONNX each runs after those that it reads from."""
    nodes = [_graph_node(message, in_order) for message in graph.nodes]
    if not in_order:
        nodes = _sorted(nodes)
    own = set() if in_order else {value.name for value in graph.inputs} | {named.name for named in graph.initializers}
    reads: dict[str, None] = {}
    writes: set[str] = set()
    for node in nodes:
        reads.update((name, None) for name in node.reads if name and name not in writes and name not in own)
        writes.update(node.outputs)
        if in_order:
            writes.update(*(block.writes for block in node.blocks.values()))
    if not in_order:
        reads.update(
            (value.name, None) for value in graph.outputs if value.name not in writes and value.name not in own
        )
    return Block(graph, nodes, reads, writes)


def _graph_node(message: Node, in_order: bool) -> GraphNode:
    checkpoint()
    blocks = {}
    if not in_order or message.op_type in _CAFFE2_CONTROL:
        blocks = {
            attribute.name: block_of(attribute.graphs[0], in_order=in_order)
            for attribute in message.attributes
            if attribute.graphs
        }
    return GraphNode(message, message.op_type, list(message.inputs), list(message.outputs), blocks)


def _sorted(nodes: list[GraphNode]) -> list[GraphNode]:
    makers = {name: index for index, node in enumerate(nodes) for name in node.outputs if name}
    needs = [{makers[name] for name in node.reads if name in makers} for node in nodes]
    users = defaultdict(list)
    for index, needed in enumerate(needs):
        for maker in needed:
            users[maker].append(index)
    ready = [index for index, needed in enumerate(needs) if not needed]
    ordered = []
    while ready:
        checkpoint()
        index = heappop(ready)
        ordered.append(nodes[index])
        for user in users[index]:
            needs[user].remove(index)
            if not needs[user]:
                heappush(ready, user)
    if len(ordered) < len(nodes):
        raise _cyclic(nodes, needs)
    return ordered


def _cyclic(nodes: list[GraphNode], needs: list[set[int]]) -> InputError:
    index = next(index for index, needed in enumerate(needs) if needed)
    path: dict[int, int] = {}
    while index not in path:
        path[index] = len(path)
        index = min(needs[index])
    cycle = [nodes[position] for position in list(path)[path[index] :]]
    names = [sanitize(f"{node.op_type} {node.message.name or node.outputs[0]}") for node in cycle[:_NAMED_IN_CYCLE]]
    more = [f"{len(cycle) - _NAMED_IN_CYCLE} more"] if len(cycle) > _NAMED_IN_CYCLE else []
    return InputError(
        Reason.CYCLIC_GRAPH, f"the graph has a cycle: {', which reads '.join([*names, *more, names[0]])}."
    )
