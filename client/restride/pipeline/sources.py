"""The parts of opening a model that need a session."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from restride.errors import error_context
from restride.formats import bundle
from restride.formats.opening import open_model
from restride.formats.source import Source, StoredTensor
from restride.manifest.marks import source_metadata
from restride.manifest.text import graph_of
from restride.mapping.conversion import Conversion
from restride.mapping.invert import invert
from restride.pipeline.run import deliver
from restride.remote.protocol.operations import FILL_PARAMETERS
from restride.remote.transport.interface import Session
from restride.tensors import dtypes
from restride.tensors.dtypes import Array
from restride.v1.fill_pb2 import FillParametersRequest, Net
from restride.v1.graph_pb2 import Graph


def open_source(session: Session, path: Path, key: str | None = None) -> Source:
    """The model at a path that `locate` gave. A prepared file that lost nothing stands for its original."""
    return open_model(path, partial(run_init_net, session), partial(original_of, session), key)


def original_of(session: Session, prepared: bundle.Prepared) -> Source:
    """The tensors as they were before they were prepared. Reading one checks the digests of what it is made of."""
    with error_context(prepared.path):
        undo = Conversion(invert(prepared.tensor_map), prepared.read)
    prepared.check_padding()
    inputs, file = prepared.tensor_map.inputs, prepared.manifest.file
    tensors = [
        StoredTensor(
            name,
            spec.dtype,
            spec.shape,
            made_by(session, undo, index),
            spec.packed_bits,
            labels.quantization if labels and labels.HasField("quantization") else None,
            None if tied_to is None else inputs[tied_to].name,
            labels.layout if labels else "",
            dict(labels.sizes) if labels and labels.layout else {},
        )
        for index, (name, spec, _, tied_to, labels, _) in enumerate(inputs)
    ]
    return Source(
        tensors,
        graph=graph_of(prepared.manifest),
        config_json=file.config_json,
        safetensors_header=file.source_header if file.HasField("source_header") else None,
        metadata=source_metadata(prepared.manifest),
        left_out=list(file.left_out),
        undo=undo,
    )


def made_by(session: Session, conversion: Conversion, index: int) -> Callable[[], Array]:
    """Reads one output on its own, into a new array."""

    def read() -> Array:
        spec = conversion.tensor_map.outputs[index].spec.addressable()
        array = np.empty(spec.shape, spec.dtype.numpy)
        deliver(session, conversion, {index: array})
        return array

    return read


def run_init_net(session: Session, init_net: Graph) -> dict[str, StoredTensor]:
    """The blobs of the operators that compute their values. The large stored ones are not sent, and don't come back."""
    response, buffers = session.invoke(FILL_PARAMETERS, FillParametersRequest(init_net=Net(graph=init_net)))
    blobs = {}
    for named, buffer in zip(response.tensors, buffers, strict=True):
        tensor = named.tensor
        dtype, shape = dtypes.from_code(tensor.dtype), tuple(tensor.shape)
        quantization = tensor.quantization if tensor.HasField("quantization") else None
        read = _holding(buffer.view(dtype.numpy).reshape(shape))
        blobs[named.name] = StoredTensor(named.name, dtype, shape, read, quantization=quantization)
    return blobs


def _holding(array: Array) -> Callable[[], Array]:
    return lambda: array
