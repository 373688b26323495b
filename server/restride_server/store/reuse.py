"""Copies the tensors whose sources have not changed from another version's form, in place of converting them again."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from restride.manifest.write import Plan
from restride.mapping.interfaces import Conversion, Reader
from restride.mapping.tensor_map import Input, Output, whole
from restride.v1.pack_pb2 import Manifest
from restride_server.store.bundles import PagedBundle


class Reusable(NamedTuple):
    form: PagedBundle
    """It has the same plan, and its digests have been checked for these outputs."""
    outputs: Sequence[int]

    def applied_to(self, conversion: Conversion) -> Conversion:
        tensor_map, count = conversion.tensor_map, len(conversion.tensor_map.inputs)
        inputs, outputs, encodings = list(tensor_map.inputs), list(tensor_map.outputs), dict(conversion.encodings)
        for index in self.outputs:
            name, spec, _ = outputs[index]
            outputs[index] = Output(name, spec, whole(len(inputs), spec))
            inputs.append(Input(name, spec))
            encodings.pop(index, None)

        def open_input(index: int) -> Reader:
            return conversion.open(index) if index < count else self.form.open_unchecked(self.outputs[index - count])

        return Conversion(tensor_map._replace(inputs=inputs, outputs=outputs), open_input, None, encodings)


def unchanged_outputs(plan: Plan, parts: Mapping[str, Sequence[str]], old: Manifest, new: Manifest) -> list[int]:
    """Those that the plan makes alike of two published versions. `parts` are those of its decoded sources."""
    before = {entry.name: entry.digest for entry in old.tensors}
    same = {entry.name for entry in new.tensors if before.get(entry.name) == entry.digest}
    kept = {at for at, own in enumerate(plan.manifest.sources) if same.issuperset(parts.get(own.name, [own.name]))}
    kept |= {at for at, own in plan.computed.items() if kept.issuperset({own.source, own.magnitudes} - {None})}
    return [
        index
        for index, output in enumerate(plan.tensor_map.outputs)
        if kept.issuperset((plan.encodings[index].weight if index in plan.encodings else output).sources)
    ]
