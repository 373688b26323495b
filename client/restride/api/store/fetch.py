"""Fetches one form of a version into memory."""

from typing import Any, Unpack

from restride import arguments
from restride.api.load import bundle_tensors
from restride.api.store.form import Form, fetch_request, open_form
from restride.api.store.weights import Weights, register_with_jax
from restride.arrays.frameworks import check_framework
from restride.formats.source import within_memory
from restride.pipeline.evidence import remember
from restride.pipeline.options import Options, checked_options
from restride.pipeline.run import Runner
from restride.pipeline.sinks import Into
from restride.remote.transport.interface import Session


def fetch(
    session: Session,
    name: str,
    version: int | None = None,
    device: Any = None,
    *,
    into: Any = None,
    framework: str | None = None,
    **options: Unpack[Options],
) -> Weights:
    """Gives what `convert` would make of a published model. The store converts it once, for all who ask alike.

    Args:
        name: The model.
        version: The default is the newest.
        device: With no `recipe` or `preset`, picks the version's target for its type. Torch tensors also move to it.
        into: Existing tensors on any device, or a module, to write into. Floats are cast to their dtypes.
        framework: "numpy" (the default), "torch", "jax" or "mlx".
        **options: `preset`, `recipe`, `dtype`, `overflow`, `shard` and `like`. See `Options`.

    Returns:
        A dict of tensors with `.version` and `.manifest`. They are those of `into`, if it is given. Otherwise they
        are new, and writing to one changes no other reader's.

    Raises:
        restride.Error: The store lacks the version (`MODEL_NOT_FOUND`) or a target for the device (`NO_TARGET`), the
            recipe does not fit the model, or the result does not fit `like` or `into`. If `into` has been partly
            written, the message says so.

    Example:
        >>> import numpy as np, restride
        >>> client = restride.connect(store="models")
        >>> _ = client.publish("policy", {"fc.weight": np.ones((4, 3), np.float32), "fc.bias": np.ones(4, np.float32)})
        >>> weights = client.fetch("policy", preset="flax", dtype="float16")
        >>> weights.version, weights["fc.weight"].shape
        (1, (3, 4))
    """
    checked = checked_options(options)
    destinations = None if into is None else Into(into)
    if destinations:
        if framework is not None:
            raise arguments.wrong_type("framework", framework, "left out with into, whose own tensors are the result")
        destinations.describe(checked.message)
    request = fetch_request(name, version, device, checked)
    framework = "numpy" if framework is None else framework
    check_framework(framework, device := device if framework == "torch" else None)
    runner = Runner(None, session.cancellation)
    with within_memory(name), open_form(session, request, checked.like) as form:
        if destinations:
            tensors = _write(runner, form, destinations)
        else:
            tensors = bundle_tensors(form.manifest, form.buckets(runner), framework, device)
    if framework == "jax":
        register_with_jax()
    return Weights(tensors, form.header.version, form.manifest)


def _write(runner: Runner, form: Form, into: Into) -> dict[str, Any]:
    conversion, entries = form.conversion(), form.manifest.tensors
    into.check_fits(form.manifest, form.title)
    for first, second in into.rivals(conversion.tensor_map):
        if entries[first].digest != entries[second].digest:
            raise into.differ(entries[first].name, entries[second].name)
    into.write(runner, conversion, form.order)
    remember({entry.name: into.tensors[entry.name] for entry in entries}, form.manifest)
    return into.tensors
