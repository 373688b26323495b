"""The calls that pack named tensors into aligned buckets, and back."""

import os
from collections.abc import Hashable, Mapping
from typing import Any, cast

import numpy as np

from restride import arguments, limits
from restride.api.pack import Pack
from restride.api.pack_outputs import in_order_of, pack_into, split_into
from restride.arrays import operands
from restride.arrays.modules import describe_layers
from restride.arrays.operands import Wrapping
from restride.errors import InputError, error_context, prefixed, sanitize, warn
from restride.manifest.maps import sources_of
from restride.pipeline.evidence import describe_tensors
from restride.pipeline.options import pack_options
from restride.reasons import Reason
from restride.remote.protocol.operations import PACK, SPLIT
from restride.remote.transport.interface import Session
from restride.tensors.device import Device
from restride.tensors.tensor import has_labels
from restride.v1.device_pb2 import DeviceOption
from restride.v1.pack_pb2 import Manifest, PackRequest, SplitRequest

_CACHE_LINE_BYTES = 64


def pack(
    session: Session,
    named: Mapping[str, Any],
    *,
    alignment: int = 64,
    device: Device | DeviceOption | str | None = None,
    preset: str | None = None,
    recipe: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    max_bucket_size: int | None = None,
    out: Pack | None = None,
    dtype: Any = None,
    overflow: str | None = None,
    module: Any = None,
) -> Pack:
    """Packs tensors into one aligned bucket per dtype, and changes their layouts in the same pass.

    Args:
        named: A mapping, or pairs of a name and a tensor. Tied tensors are stored once.
        alignment: Each tensor starts on a multiple of this many bytes. It must be a power of two.
        device: The device that the pack is meant for. The manifest records it, and nothing is moved.
        preset: The target whose layouts the tensors get, such as "flax".
        recipe: Your own rules, as the path of a TOML file or as a dict.
        max_bucket_size: A new bucket begins before one outgrows this many bytes.
        out: An earlier pack of tensors with the same names, shapes and dtypes, to fill again.
        dtype: The float type that the floats are cast to, such as "bfloat16". Quantized layers stay as they are.
        overflow: What a finite value that `dtype` cannot hold becomes: "refuse" (the default), "saturate" or "ieee".
        module: A `torch.nn.Module` whose layers' classes decide the tensors' roles, ahead of their names.

    Returns:
        `out`, or else a new `Pack`: the buckets, and a manifest of where each tensor lies.

    Raises:
        restride.InputError: A tensor cannot be read, the recipe does not fit the tensors, a role is undecided
            (`ROLE_UNDECIDED`), or `out` does not fit.

    Example:
        >>> import numpy as np, restride
        >>> pack = restride.connect().pack({"a": np.ones(1), "b": np.full(2, 5.0)}, alignment=16)
        >>> pack.buckets
        [array([1., 0., 5., 5.])]
    """
    options = pack_options(
        session,
        alignment=alignment,
        device=device,
        preset=preset,
        recipe=recipe,
        max_bucket_size=max_bucket_size,
        dtype=dtype,
        overflow=overflow,
    )
    pairs = _pairs(named)
    if module is not None:
        describe_layers(module, options)
    stated = options.SerializeToString(deterministic=True)
    request = PackRequest(options=options)
    owners: dict[Hashable, str] = {}
    taken, arrays = [], []
    for name, value in pairs if out is None else in_order_of(out, pairs):
        entry = request.tensors.add(name=arguments.text("a tensor's name", name))
        try:
            operand = operands.as_array(value)
            array = operands.describe(operand, entry.tensor, session.transport)
        except InputError as error:
            raise prefixed(name, error) from None
        owner = owners.setdefault(operands.storage(value, operand), name)
        if owner != name:
            entry.tied_to, entry.tensor.size_bytes, entry.tensor.offset_bytes = owner, 0, 0
            entry.tensor.ClearField("strides_elements")
            array = np.empty(0, np.uint8)
        taken.append(operand)
        arrays.append(array)
    describe_tensors(pairs, request.options)
    if out is not None:
        return pack_into(session, request, arrays, out, stated)
    alignment_bytes = max(options.alignment_bytes, _CACHE_LINE_BYTES)
    response, buffers = session.invoke(PACK, request, arrays, alignment_bytes=alignment_bytes)
    for warning in response.warnings:
        warn(warning)

    manifest = Manifest()
    manifest.CopyFrom(response.manifest)
    forms = [operand.wrapping for operand in taken]
    in_numpy = {bucket for source, bucket in _buckets_of_sources(manifest) if Wrapping.TORCH not in forms[source]}
    buckets = [
        operands.wrap_result(
            operands.typed(buffer, bucket), bucket, Wrapping.NUMPY if index in in_numpy else Wrapping.TORCH
        )
        for index, (buffer, bucket) in enumerate(zip(buffers, response.buckets, strict=True))
    ]
    return Pack(buckets, manifest, forms, stated)


def split(session: Session, pack: Pack, *, out: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Undoes `pack`: copies each tensor out of the buckets, in the layout that it was given in.

    Args:
        pack: What `pack` returned, or a `Pack` of its buckets and its manifest.
        out: Tensors to write into, by name. Of names that are tied in the pack, one is enough.

    Returns:
        `out`, or else new tensors in the order and form that they were given in. Those that share a span come back
        tied.

    Raises:
        restride.InputError: The buckets or `out` do not fit the manifest, or the pack lost something.

    Example:
        >>> import numpy as np, restride
        >>> client, weights = restride.connect(), {"w": np.zeros(2)}
        >>> client.split(client.pack({"w": np.ones(2)}), out=weights)
        {'w': array([1., 1.])}
    """
    if not isinstance(pack, Pack) or not isinstance(pack.manifest, Manifest):
        raise arguments.wrong_type("pack", pack, "a restride.Pack")
    request = SplitRequest(manifest=pack.manifest)
    arrays, bucket_forms = [], []
    for index, bucket in enumerate(arguments.items("buckets", pack.buckets, "a list of tensors")):
        with error_context(f"bucket {index}"):
            operand = operands.as_array(bucket)
        operand = operand._replace(array=np.asarray(operand.array, order="C"))
        arrays.append(operands.describe(operand, request.buckets.add(), session.transport))
        bucket_forms.append(operand.wrapping & Wrapping.TORCH)
    if out is not None:
        split_into(session, request, arrays, out)
        return cast(dict[str, Any], out)
    response, buffers = session.invoke(SPLIT, request, arrays)

    forms = pack._forms
    if len(forms) != len(response.tensors):
        buckets = dict(_buckets_of_sources(pack.manifest))
        forms = [
            bucket_forms[buckets[index]] | (Wrapping.LABELLED if has_labels(named.tensor) else Wrapping.NUMPY)
            for index, named in enumerate(response.tensors)
        ]
    results: dict[str, Any] = {}
    stored: dict[str, tuple[Any, Wrapping]] = {}
    for named, buffer, form in zip(response.tensors, buffers, forms, strict=True):
        is_tied = named.HasField("tied_to")
        array, owner_form = stored[named.tied_to] if is_tied else (operands.typed(buffer, named.tensor), form)
        stored[named.name] = array, form
        is_same = is_tied and form == owner_form == Wrapping.TORCH
        results[named.name] = results[named.tied_to] if is_same else operands.wrap_result(array, named.tensor, form)
    return results


def _buckets_of_sources(manifest: Manifest) -> list[tuple[int, int]]:
    """The index of a given tensor with that of each bucket that it went to."""
    made_of = zip(manifest.tensors, sources_of(manifest), strict=True)
    return [(source, entry.bucket) for entry, sources in made_of for source in sources]


def _pairs(named: Any) -> list[tuple[Any, Any]]:
    expected = "a mapping from names to tensors, such as a module's state_dict()"
    pairs = list(named.items()) if isinstance(named, Mapping) else arguments.items("named", named, expected)
    limits.TENSORS.check(len(pairs))
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise InputError(
            Reason.INVALID_ARGUMENT, f"named is a {sanitize(type(named).__name__)}, but it must be {expected}."
        )
    return pairs
