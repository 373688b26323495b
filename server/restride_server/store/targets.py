"""A version's targets: the recipe that each type of device gets by default."""

from collections.abc import Iterable
from typing import Any

from google.protobuf import json_format

from restride.errors import InputError
from restride.reasons import Reason
from restride.tensors.device import Device, checked, device_of
from restride.v1.model_pb2 import FetchRequest, Target
from restride.v1.pack_pb2 import PackOptions
from restride.v1.recipe_pb2 import Recipe
from restride_server.store.catalog import Version


def type_name(device_type: int) -> str:
    return str(checked(Device(device_type)))  # type: ignore[arg-type]


def to_record(targets: Iterable[Target]) -> dict[str, Any]:
    stored: dict[str, Any] = {}
    for target in targets:
        if (name := type_name(target.device_type)) in stored:
            raise InputError(Reason.INVALID_TARGET, f"two targets are for {name} devices. Give one for each type.")
        stored[name] = json_format.MessageToDict(target.recipe, preserving_proto_field_name=True)
    return stored


def options_for(request: FetchRequest, version: Version) -> PackOptions:
    """The request's options, with the recipe of its device's target if it has none of its own."""
    options, targets = PackOptions(), version.record.targets
    options.CopyFrom(request.options)
    if options.HasField("recipe") or not request.HasField("device_type") or not targets:
        return options
    name = type_name(request.device_type)
    if name not in targets:
        raise InputError(
            Reason.NO_TARGET,
            f"{version} has targets for {', '.join(sorted(targets))}, but none for {name}. Pass a recipe or a preset, "
            "or leave out the device to get the model as it was published.",
        )
    options.recipe.CopyFrom(_recipe(version, name))
    # Publishing checked the rules against this model, and some releases let earlier rules shadow one.
    for rule in options.recipe.rules:
        rule.optional = True
    return options


def from_record(version: Version) -> list[Target]:
    return [
        Target(device_type=device_of(name).type, recipe=_recipe(version, name))  # type: ignore[arg-type]
        for name in version.record.targets
    ]


def _recipe(version: Version, name: str) -> Recipe:
    try:
        return json_format.ParseDict(version.record.targets[name], Recipe())
    except json_format.ParseError:
        message = f"the {name} target of {version} has keys that this Restride does not know. Upgrade it."
        raise InputError(Reason.NEWER_FORMAT, message) from None
