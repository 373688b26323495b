"""Shows a function of a session as the client's method that it becomes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def present_as_method(method: Any, call: Callable[..., Any], owner: str) -> None:
    """Makes `help()` and editors show the call's docstring, with `self` in place of its session."""
    functools.update_wrapper(method, call)
    method.__module__, method.__qualname__ = "restride.api.client", f"{owner}.{call.__name__}"
    signature = inspect.signature(call)
    session, *parameters = signature.parameters.values()
    method.__signature__ = signature.replace(parameters=[inspect.Parameter("self", session.kind), *parameters])
    method.__annotations__ = {name: hint for name, hint in call.__annotations__.items() if name != session.name}
