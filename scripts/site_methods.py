"""Griffe extensions that show each call as the method that users see, with its example as code.

client.py binds a function of a session as a method, with `pack = _blocking(packing.pack)`. Read statically, that is an
attribute with no docstring.
"""

from typing import Any

import griffe


class BoundCalls(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        client = pkg["api.client.Client"]
        for name, member in client.attributes.items():
            if isinstance(member.value, griffe.ExprCall) and not name.startswith("_"):
                (argument,) = member.value.arguments
                call = client.module[str(argument)]
                _session, *parameters = call.parameters
                method = griffe.Function(
                    name,
                    lineno=member.lineno,
                    parameters=griffe.Parameters(griffe.Parameter("self"), *parameters),
                    returns=call.returns,
                    docstring=call.docstring,
                )
                client.set_member(name, method)


class Examples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        # Griffe reads a section as a doctest only if its title is plural. Otherwise, >>> becomes a quotation.
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")
