"""Griffe extensions that show each call as the method or function that users see, with its example as code.

A function of a session is bound as a method with `pack = _blocking(packing.pack)`, and as a plain function with
`convert = _embedded(converting.convert)`. Read statically, each is an attribute with no docstring.
"""

from typing import Any

import griffe


class BoundCalls(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        _bind(pkg["api.client.Client"], griffe.Parameter("self"))
        _bind(pkg["api.embedded"])


def _bind(owner: griffe.Class | griffe.Module, *in_place_of_session: griffe.Parameter) -> None:
    for name, member in owner.attributes.items():
        if not member.is_alias and isinstance(member.value, griffe.ExprCall) and not name.startswith("_"):
            (argument,) = member.value.arguments
            call = owner.module[str(argument)]
            _session, *parameters = call.parameters
            bound = griffe.Function(
                name,
                lineno=member.lineno,
                parameters=griffe.Parameters(*in_place_of_session, *parameters),
                returns=call.returns,
                docstring=call.docstring,
            )
            owner.set_member(name, bound)


class Examples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        # Griffe reads a section as a doctest only if its title is plural. Otherwise, >>> becomes a quotation.
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")
