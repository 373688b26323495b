"""Shows a function of a session as the method or the plain function that it becomes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, get_args


def present_as_method(method: Any, call: Callable[..., Any], owner: str) -> None:
    """Makes `help()` and editors show the call's docstring, with `self` in place of its session."""
    present_as_function(method, call)
    method.__qualname__ = f"{owner}.{call.__name__}"
    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    method.__signature__ = method.__signature__.replace(parameters=[own, *method.__signature__.parameters.values()])


def present_as_function(function: Any, call: Callable[..., Any]) -> None:
    """As `present_as_method`, with nothing in place of the session. The keywords of `**options` are spelled out."""
    functools.update_wrapper(function, call)
    function.__module__ = "restride.api.client"
    signature = inspect.signature(call)
    session, *parameters = signature.parameters.values()
    if parameters and parameters[-1].kind is inspect.Parameter.VAR_KEYWORD:
        [options] = get_args(parameters.pop().annotation)
        parameters += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint)
            for name, hint in options.__annotations__.items()
        ]
    function.__signature__ = signature.replace(parameters=parameters)
    function.__annotations__ = {name: hint for name, hint in call.__annotations__.items() if name != session.name}
