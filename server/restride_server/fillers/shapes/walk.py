"""One pass forward through a graph and its subgraphs, which gives each value an AbstractValue."""

from collections import ChainMap
from collections.abc import Mapping, Sequence

from restride import limits
from restride.v1.graph_pb2 import Node, Value
from restride_server.fillers.cancellation import checkpoint
from restride_server.fillers.domain.blocks import Block, GraphNode
from restride_server.fillers.domain.dead_ends import latest
from restride_server.fillers.domain.expressions import UNKNOWN, Dim, Size, Strength, decide
from restride_server.fillers.domain.steps import AbstractValue, Step, is_integer, run_rule
from restride_server.fillers.domain.symbols import Symbols, evaluate, parse_formula
from restride_server.fillers.shapes import arithmetic, caffe2, layers, moves, size_operands

ONNX_RULES = moves.RULES | arithmetic.RULES | layers.RULES
"""Each gives its outputs' shapes, and their elements where they follow from sizes."""
_Scope = ChainMap[str, AbstractValue]
_LINK = Node(op_type="Identity")
# How many of these operators' inputs decide the values of their outputs. The others give a shape or a type.
_VALUE_INPUTS = {
    **dict.fromkeys(("Shape", "Size", "ConstantOfShape", "EyeLike", *caffe2.FILLS.split()), 0),
    **dict.fromkeys(("CastLike", "Reshape", "Expand", "Tile"), 1),
}


class Walker:
    """Walks one graph, as often as it is asked to."""

    def __init__(self, block: Block, *, is_caffe2: bool, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """`shapes` are those that the caller gave for values which operators produce."""
        self._block, self.is_caffe2, self._shapes = block, is_caffe2, shapes
        self.rules = caffe2.RULES if is_caffe2 else ONNX_RULES
        # Nothing changes the AbstractValue of a stored value, so every walk shares it.
        self._stored: dict[Block, dict[str, AbstractValue]] = {}
        self._constants: dict[GraphNode, AbstractValue] = {}
        self._declared: dict[Block, dict[str, Value]] = {}
        self._steps: list[Step] = []
        self._symbols = Symbols({}, {}, None)

    def walk(self, abstract_values: Mapping[str, AbstractValue], symbols: Symbols) -> list[Step]:
        """The steps that read a tensor to be filled, or anything made from one, in the order in which they run."""
        self._steps, self._symbols = [], symbols
        self._run(self._block, ChainMap(), abstract_values, Strength.CERTAIN)
        symbols.dead_ends.avoid(symbols.expressions)
        return self._steps

    def _run(
        self, block: Block, outer: _Scope, inputs: Mapping[str, AbstractValue], strength: Strength
    ) -> list[AbstractValue]:
        if block not in self._stored:
            self._stored[block] = {named.name: AbstractValue(named.name) for named in block.graph.initializers}
            for named in block.graph.initializers:
                arithmetic.learn_stored(self._stored[block][named.name], named.tensor)
            self._declared[block] = {value.name: value for value in (*block.graph.outputs, *block.graph.values)}
        # In Caffe2, a subnet shares the blobs of its net.
        own = outer.maps[0] if self.is_caffe2 else {}
        own.update(self._stored[block])
        own.update(inputs)
        scope = outer if self.is_caffe2 else outer.new_child(own)
        for node in block.nodes:
            checkpoint()
            if node in self._constants:
                own[node.outputs[0]] = self._constants[node]
                continue
            step = self._step(node, [own.get(name) or _find(scope, name) for name in node.inputs], strength)
            if node.blocks:
                self._control(step, node.blocks, scope)
            elif not ((rule := self.rules.get(step.operator)) and run_rule(rule, step)):
                step.checked = False
            size_operands.check(step)
            for output in step.outputs:
                if output.sized_by:
                    _aim(step, output, self._declared[block].get(output.name))
                self._complete(output, self._declared[block])
                if output.name:
                    own[output.name] = output
            if node.op_type == "Constant" and len(step.outputs) == 1 and not self.is_caffe2:
                self._constants[node] = step.out
        return [_find(scope, value.name) for value in block.graph.outputs]

    def _step(self, node: GraphNode, inputs: list[AbstractValue], strength: Strength) -> Step:
        integer = bool(inputs) and inputs[0].integer
        choices = latest(*(operand.choices for operand in inputs)) if any(operand.choices for operand in inputs) else ()
        outputs = [AbstractValue(name, integer=integer, choices=choices) for name in node.outputs]
        step = Step(node.message, inputs, outputs, self._symbols, strength)
        size_operands.inherit(step)
        if any(operand.fed for operand in inputs):
            self._steps.append(step)
            for output in outputs:
                output.maker = step
                _descend(output, inputs[: _VALUE_INPUTS.get(node.op_type)])
        return step

    def _complete(self, abstract: AbstractValue, declared: Mapping[str, Value]) -> None:
        """Where the rules could not tell a size, takes the word of the file or of the caller."""
        if abstract.shape is not None and len(abstract.shape) > limits.RANK.most:
            abstract.shape = abstract.data = None
        if abstract.shape is not None and UNKNOWN not in abstract.shape:
            return
        said: Sequence[Dim] | None = self._shapes.get(abstract.name)
        if (value := declared.get(abstract.name)) is not None:
            abstract.integer = is_integer(value.dtype) if value.dtype else abstract.integer
            if said is None and value.HasField("shape") and len(value.shape.dimensions) <= limits.RANK.most:
                said = [dim.size if dim.size > 0 else self._named(dim.name) for dim in value.shape.dimensions]
        abstract.declared = said is not None and any(dim is not UNKNOWN for dim in said)
        if said is not None and abstract.shape is None:
            abstract.shape = tuple(said)
        elif said is not None and len(said) == len(abstract.dims):
            abstract.shape = tuple(
                other if dim is UNKNOWN else dim for dim, other in zip(abstract.dims, said, strict=True)
            )

    def _named(self, name: str) -> Dim:
        if symbol := self._symbols.by_name.get(name):
            return symbol.size
        formula = parse_formula(name)
        return UNKNOWN if formula is None else evaluate(formula, self._symbols)

    def _control(self, step: Step, blocks: Mapping[str, Block], scope: _Scope) -> None:
        if step.node.op_type == "If" and blocks.keys() == {"then_branch", "else_branch"}:
            self._branch(step, blocks, scope)
        elif step.node.op_type in ("Loop", "Scan") and "body" in blocks:
            self._repeat(step, blocks["body"], scope)
        else:
            for block in blocks.values():
                self._run(block, scope, {} if self.is_caffe2 else _unknown_inputs(block), Strength.PREFERRED)

    def _branch(self, step: Step, blocks: Mapping[str, Block], scope: _Scope) -> None:
        data = step[0].data
        condition = data.item() if data is not None and data.size == 1 else UNKNOWN
        if condition is not UNKNOWN:
            results = self._run(blocks["then_branch" if decide(condition) else "else_branch"], scope, {}, step.strength)
            choice = self._symbols.dead_ends.choose(step.out.name, condition)
            for output, result in zip(step.outputs, results, strict=False):
                self._link([result], output, step.strength)
                output.choices = latest(output.choices, choice)
                output.take_elements(result)
                output.shape, output.data = result.shape, result.data
            return
        both = [self._run(block, scope, {}, Strength.PREFERRED) for block in blocks.values()]
        for output, a, b in zip(step.outputs, *both, strict=False):
            self._link([a, b], output, Strength.PREFERRED)
            output.shape = _common(a, b)

    def _repeat(self, step: Step, body: Block, scope: _Scope) -> None:
        """Walks the first turn of a Loop or a Scan, knowing none of the values that change from turn to turn."""
        inputs = _unknown_inputs(body)
        abstract_values, is_loop = list(inputs.values()), step.node.op_type == "Loop"
        first = 2 if is_loop else 0
        carried = len(step.inputs) - (first if is_loop else step.integer("num_scan_inputs"))
        turns: Dim = UNKNOWN
        if is_loop and abstract_values:
            abstract_values[0].shape, abstract_values[0].integer = (), True
            abstract_values[0].sized_by = step.out.sized_by
            if step[0].data is not None and step[0].data.size == 1:
                turns = step[0].data.item()
        for slot, abstract in enumerate(abstract_values[first:], first):
            self._link([step[slot]], abstract, step.strength)
            shape = step[slot].shape
            if slot < first + carried:
                abstract.shape = shape
            elif shape and not step.attribute("scan_input_axes").ints:
                turns, abstract.shape = shape[0], shape[1:]
        # A Loop's first result is its condition.
        results = self._run(body, scope, inputs, step.strength)[1 if is_loop else 0 :]
        for index, (output, result) in enumerate(zip(step.outputs, results, strict=False)):
            self._link([result], output, step.strength)
            if index < carried:
                output.shape = _common(step[first + index], result)
            elif result.shape is not None and not step.attribute("scan_output_axes").ints:
                output.shape = (turns, *result.shape)

    def _link(self, inputs: Sequence[AbstractValue], output: AbstractValue, strength: Strength) -> None:
        """Says that `output` is one of `inputs`, across the border of a subgraph."""
        output.integer, output.fed, output.origin = inputs[0].integer, False, None
        output.choices = latest(output.choices, *(operand.choices for operand in inputs))
        output.sized_by = output.sized_by.union(*(operand.sized_by for operand in inputs))
        _descend(output, inputs)
        self._steps += [Step(_LINK, [operand], [output], self._symbols, strength) for operand in inputs if operand.fed]


def _aim(step: Step, output: AbstractValue, declared: Value | None) -> None:
    """Steers the size operands of a value toward the shape that the file declares for it."""
    if declared is None or output.shape is None or len(output.shape) != len(declared.shape.dimensions):
        return
    for dim, said in zip(output.shape, declared.shape.dimensions, strict=True):
        if step.counted and isinstance(dim, Size) and said.HasField("size") and said.size >= 0:
            step.symbols.suggest_value(dim, said.size)
            step.match(dim, said.size, "elements on an axis of its output", Strength.PREFERRED)


def _find(scope: _Scope, name: str) -> AbstractValue:
    return scope.get(name) or AbstractValue(name)


def _unknown_inputs(block: Block) -> dict[str, AbstractValue]:
    return {value.name: AbstractValue(value.name) for value in block.graph.inputs}


def _descend(abstract: AbstractValue, parents: Sequence[AbstractValue]) -> None:
    if fed := [parent for parent in parents if parent.fed]:
        abstract.fed, abstract.depth = True, 1 + max(parent.depth for parent in fed)
        abstract.origin = fed[0].origin if all(parent.origin is fed[0].origin for parent in fed) else None


def _common(a: AbstractValue, b: AbstractValue) -> tuple[Dim, ...] | None:
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return None
    return tuple(x if x == y else UNKNOWN for x, y in zip(a.shape, b.shape, strict=True))
