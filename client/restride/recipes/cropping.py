"""Cuts a plan down to the parts of its results that one rank holds."""

from itertools import pairwise

from restride.errors import InputError, error_context
from restride.mapping.crops import Crop, cropped
from restride.reasons import Reason
from restride.recipes.planner import ExplainedMap
from restride.v1 import pack_pb2
from restride.values.table import format_named


def write_crop(crop: Crop, message: pack_pb2.Crop) -> None:
    for size, runs in zip(crop.whole_shape, crop.runs, strict=True):
        message.axes.add(size=size, bounds=[bound for run in runs for bound in (run.start, run.stop)])


def _read_crop(message: pack_pb2.Crop) -> Crop:
    runs = tuple(tuple(map(range, axis.bounds[::2], axis.bounds[1::2])) for axis in message.axes)
    for axis, own in zip(message.axes, runs, strict=True):
        if len(axis.bounds) % 2 or any(a > b for a, b in pairwise([0, *axis.bounds, axis.size])) or not all(own):
            raise InputError(Reason.INVALID_ARGUMENT, "a crop needs ascending runs that lie in their axis.")
    return Crop(tuple(axis.size for axis in message.axes), runs)


def with_crops(explained: ExplainedMap, options: pack_pb2.PackOptions) -> ExplainedMap:
    tensor_map, outputs, explanations = explained.tensor_map, list(explained.tensor_map.outputs), []
    crops = {name: _read_crop(message) for name, message in options.crops.items()}
    keys = list(map(tensor_map.uncast_tie_key, outputs))  # Of tied results, `into` needs only one.
    of_ties = {key: crops[own.name] for key, own in zip(keys, outputs, strict=True) if own.name in crops}
    for index, (output, explanation) in enumerate(zip(tensor_map.outputs, explained.explanations, strict=True)):
        crop = crops.get(output.name, None if output.name in options.dtypes else of_ties.get(keys[index]))
        with error_context(output.name):
            if explanation.quantize and crops.keys() & set(format_named(explanation.quantize).names(output.name)):
                raise InputError(
                    Reason.INVALID_QUANTIZATION,
                    "quantize cannot write into a DTensor that is divided among ranks. Quantize the model first with "
                    "prepare and use that, or use shard with plain tensors as into.",
                )
            if crop and crop.whole_shape == output.spec.shape and not explanation.quantize:
                outputs[index] = cropped(output, crop)
                if (arithmetic := explanation.arithmetic) and arithmetic.magnitudes:
                    magnitudes = dict(zip(output.sources, arithmetic.magnitudes, strict=True))
                    kept = tuple(magnitudes[source] for source in outputs[index].sources)
                    explanation = explanation._replace(arithmetic=arithmetic._replace(magnitudes=kept))
                explanation = explanation._replace(whole_shape=output.spec.shape)
        explanations.append(explanation)
    return ExplainedMap(tensor_map._replace(outputs=outputs), explanations, explained.warnings)
