"""Prepared files that are built from a tensor map directly."""

import numpy as np

from restride.manifest.maps import to_manifest
from restride.mapping.boxes import Box
from restride.mapping.conversion import Conversion
from restride.mapping.tensor_map import Input, Output, Part, TensorMap
from restride.pipeline.writing import Writer
from restride_server.embedded.transport import EmbeddedTransport
from restride.remote.transport.interface import Session
from restride.tensors import dtypes
from restride.tensors.spec import checked_spec

Q, K = np.arange(12, dtype=np.float32).reshape(4, 3), -np.arange(6, dtype=np.float32).reshape(2, 3)
JOINED = np.concatenate([Q, K]).T


def spec_of(array):
    return checked_spec(dtypes.from_numpy(array.dtype), array.shape)


def joining_map():
    """From `Q` and `K` to `JOINED`, which format version 1 cannot express."""
    parts = Part(0, (Box((3, 4), 0, (1, 3), 0, (6, 1)),)), Part(1, (Box((3, 2), 0, (1, 3), 4, (6, 1)),))
    return TensorMap([Input("q", spec_of(Q)), Input("k", spec_of(K))], [Output("qk", spec_of(JOINED), parts)])


def write_map(path, tensor_map, arrays, format="bundle"):
    manifest = to_manifest(tensor_map)
    manifest.file.format = format
    Writer.converting(Session(EmbeddedTransport()), Conversion(tensor_map, arrays.__getitem__), None).write_prepared(
        path, manifest
    )
    return path
