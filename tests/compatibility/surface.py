"""The public Python and command-line surface, one fact a line.

A compatible change only adds lines. Run as a module, this prints what surface.txt should hold.
"""

import dataclasses
import enum
import inspect

import typer
from google.protobuf.message import Message

import restride
from restride.cli.app import app

_PROTOCOLS = {"__enter__", "__exit__", "__aenter__", "__aexit__", "__array__", "__iter__", "__len__", "__getitem__"}


def surface():
    facts = [fact for name in restride.__all__ for fact in python_facts(f"restride.{name}", getattr(restride, name))]
    for name, command in typer.main.get_command(app).commands.items():
        facts += command_facts(f"restride {name}", command)
    return sorted(facts)


def python_facts(name, value):
    if not inspect.isclass(value):
        yield from _function_facts(name, value)
    elif issubclass(value, Message):
        yield f"{name}: is the message {value.DESCRIPTOR.full_name}"
    elif issubclass(value, enum.Enum):
        yield from (f"{name}.{member.name}: is {member.value}" for member in value)
    else:
        yield from (f"{name}: is a subclass of {parent.__name__}" for parent in value.__mro__[1:-1])
        # `connect` makes the clients.
        if value not in (restride.Client, restride.AsyncClient):
            yield from _function_facts(name, value)
        yield from _member_facts(name, value)


def _member_facts(name, cls):
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    example = cls("REASON", "message") if issubclass(cls, restride.Error) else cls
    for member in {*dir(example), *(field.name for field in fields)} - set(dir(Exception)):
        if not member.startswith("_") or member in _PROTOCOLS:
            if inspect.isfunction(method := getattr(cls, member, None)):
                yield from _function_facts(f"{name}.{member}", method, bound=True)
            else:
                yield f"{name}.{member}: is an attribute"


def _function_facts(name, function, bound=False):
    parameters = [p for p in inspect.signature(function).parameters.values() if not p.name.startswith("_")][bound:]
    required = [p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    verb = "awaited" if inspect.iscoroutinefunction(function) else "called"
    yield f"{name}: is {verb} with {inspect.Signature([p.replace(annotation=p.empty) for p in required])}"
    for position, parameter in enumerate(parameters):
        if parameter.default is not parameter.empty:
            yield f"{name}: takes {parameter.name}={parameter.default!r}"
            if parameter.kind is not parameter.KEYWORD_ONLY:
                yield f"{name}: takes {parameter.name} at position {position}"


def command_facts(name, command):
    def label(parameter):
        return parameter.opts[0] if parameter.param_type_name == "option" else parameter.name.upper()

    yield f"{name}: is run with ({' '.join(label(parameter) for parameter in command.params if parameter.required)})"
    for parameter in command.params:
        subject = f"{name} {label(parameter)}"
        if parameter.param_type_name == "option":
            kind = "is a flag" if parameter.is_flag else "takes values" if parameter.multiple else "takes a value"
            yield from (f"{name} {spelling}: {kind}" for spelling in parameter.opts + parameter.secondary_opts)
        if not parameter.required:
            default = parameter.default
            yield f"{subject}: defaults to {default.value if isinstance(default, enum.Enum) else default!r}"
        if parameter.envvar:
            yield f"{subject}: reads {parameter.envvar}"


if __name__ == "__main__":
    print(*surface(), sep="\n")
