"""Prepared files that are built from a tensor map directly."""

from functools import partial

import numpy as np

from restride.formats.safetensors import format as safetensors
from restride.formats.source import Contents
from restride.manifest.write import to_plan
from restride.mapping.boxes import Box
from restride.mapping.interfaces import Conversion
from restride.mapping.tensor_map import Input, Output, Part, TensorMap
from restride.mapping.windows import ArrayReader
from restride.pipeline.run import Runner
from restride.recipes.arranging import Explanation
from restride.recipes.planner import ExplainedMap
from restride.tensors import dtypes
from restride.tensors.spec import checked_spec
from restride.v1.pack_pb2 import PackOptions
from restride.v1.tensor_pb2 import NamedTensor
from restride_server.embedded.transport import EmbeddedTransport

Q, K = np.arange(12, dtype=np.float32).reshape(4, 3), -np.arange(6, dtype=np.float32).reshape(2, 3)
JOINED = np.concatenate([Q, K]).T


def spec_of(array):
    return checked_spec(dtypes.from_numpy(array.dtype), array.shape)


def joining_map():
    """From `Q` and `K` to `JOINED`."""
    parts = Part(0, (Box((3, 4), 0, (1, 3), 0, (6, 1)),)), Part(1, (Box((3, 2), 0, (1, 3), 4, (6, 1)),))
    return TensorMap([Input("q", spec_of(Q)), Input("k", spec_of(K))], [Output("qk", spec_of(JOINED), parts)])


def manifest_of(tensor_map):
    tensors = [NamedTensor(name=source.name, tensor=source.spec.message()) for source in tensor_map.inputs]
    return to_plan(ExplainedMap(tensor_map, [Explanation()] * len(tensor_map.outputs)), tensors, PackOptions()).manifest


def conversion_of(tensor_map, arrays):
    return Conversion(tensor_map, lambda index: ArrayReader(arrays[index]))


def runner():
    return Runner(EmbeddedTransport().engine(None))


def write_map(path, tensor_map, arrays, format="bundle"):
    manifest = manifest_of(tensor_map)
    manifest.file.format = format
    safetensors.write(path, manifest, partial(runner().fill, conversion_of(tensor_map, arrays)), Contents())
    return path
