"""Measures what encoding costs a model's weights, on a sample that is small enough to encode twice."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from restride.cancellation import Cancellation
from restride.formats.source import Source, StoredTensor
from restride.io.s3 import reads_s3
from restride.manifest.entries import sources_of
from restride.mapping.boxes import Box, chained
from restride.mapping.interfaces import Conversion, EncodeCall, Encoding, Engine
from restride.mapping.tensor_map import Output, Part
from restride.mapping.windows import ArrayReader
from restride.pipeline.decode import decoded
from restride.pipeline.run import Runner
from restride.pipeline.sinks import new_arrays
from restride.tensors.dtypes import Array
from restride.tensors.spec import TensorSpec
from restride.tensors.views import as_bytes
from restride.v1.pack_pb2 import Manifest, PackOptions
from restride.values.table import QuantizedFormat, format_named

_WEIGHTS, _ROWS, _COLUMNS = 64, 16, 256
_SHARE_OF_SHARD = 1 / 16


def measure_error(manifest: Manifest, conversion: Conversion, engine: Engine, stop: Cancellation | None) -> None:
    """Sets the manifest's `encoding_error`. It spares the tensors that would make a caller's function run twice."""
    encodings = [
        conversion.encodings[stored.tensors[0]]
        for stored in manifest.encodings
        if not any(manifest.sources[index].is_applied for index in sources_of(stored.weight))
    ]
    if not encodings:
        return
    # A fixed step could meet the same weight of every layer.
    chosen = np.random.default_rng(0).choice(len(encodings), min(len(encodings), _WEIGHTS), replace=False)
    if manifest.shard.world and reads_s3():
        # A corner costs its whole rows, which the rank then fetches again.
        costs = np.cumsum([_extent_elements(_corner(encodings[index])) for index in chosen])
        chosen = chosen[costs <= _SHARE_OF_SHARD * sum(encoding.weight.spec.length for encoding in encodings)]
    if not (encodings := [encodings[index] for index in sorted(chosen)]):
        return
    inputs = [source._replace(checks=()) for source in conversion.tensor_map.inputs]
    corners = conversion.tensor_map._replace(inputs=inputs, outputs=list(map(_corner, encodings)))
    samples = new_arrays(Runner(engine, stop), Conversion(corners, conversion.open), range(len(encodings)))
    formats = [format_named(encoding.format) for encoding in encodings]
    results = _round_trip(corners.outputs, formats, list(samples.values()), engine, stop or Cancellation())
    errors = []
    for corner, sample, result in zip(corners.outputs, samples.values(), results, strict=True):
        values = sample.view(corner.spec.dtype.numpy).astype(np.float64)
        errors.append(float(np.sqrt(np.square(result - values).sum() / (np.square(values).sum() or 1))))
    error = manifest.encoding_error
    error.mean, error.worst = round(float(np.mean(errors)), 6), round(max(errors), 6)
    error.worst_name = encodings[int(np.argmax(errors))].weight.name


def _extent_elements(output: Output) -> int:
    return sum(len(box.inverse().extent()) for _, boxes in output.parts for box in boxes)


def _corner(encoding: Encoding) -> Output:
    """A few whole blocks from the middle rows of the weight's first matrix."""
    (name, spec, parts), (block_rows, block_columns) = encoding.weight, format_named(encoding.format).block
    *_, height, width = spec.shape
    first = height // 2 // block_rows * block_rows
    rows = min(height - first, max(block_rows, _ROWS))
    columns = min(width, max(_COLUMNS // block_columns, 1) * block_columns) if block_columns else width
    window = [Box((rows, columns), first * width, (width, 1), 0, (columns, 1))]
    inside = (Part(source, chained(boxes, window)) for source, boxes in parts)
    return Output(name, spec.reshaped((rows, columns)), tuple(part for part in inside if part.boxes))


def _round_trip(
    weights: Sequence[Output],
    formats: Sequence[QuantizedFormat],
    values: Sequence[Array],
    engine: Engine,
    stop: Cancellation,
) -> list[Array]:
    calls, tensors = [], []
    for number, ((name, spec, _), format, own) in enumerate(zip(weights, formats, values, strict=True)):
        arrays = [np.zeros(stored.shape, stored.dtype.carrier) for stored in format.specs(spec)]
        if format.shape_name:
            arrays[-1][:] = spec.shape
        calls.append(EncodeCall(name, format.name, spec.dtype, own, [*map(as_bytes, arrays[: len(format.tensors)])]))
        first, *others = map(_stored, format.names(f"{number}.weight"), format.specs(spec), arrays)
        tensors += [first._replace(format=format.name), *others]
    engine.encode(calls, stop)
    model = decoded(Source(tensors), PackOptions(dequantize=True, dtype="float32"), lambda: engine, stop)
    return [tensor.read() for tensor in model.tensors]


def _stored(name: str, spec: TensorSpec, array: Array) -> StoredTensor:
    return StoredTensor(name, spec.dtype, spec.shape, partial(ArrayReader, array))
