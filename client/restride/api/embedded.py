"""The calls that need no `connect`: each runs on a client of the engine in this process."""

from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from restride.api import comparing
from restride.api import convert as converting
from restride.api import prepare as preparing
from restride.api.client import local_client
from restride.remote.transport.interface import Session
from restride.remote.transport.methods import present_as_function

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _embedded(call: Callable[Concatenate[Session, _P], _R]) -> Callable[_P, _R]:
    def function(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with local_client() as client:
            return call(client._session, *args, **kwargs)

    present_as_function(function, call)
    return function


convert = _embedded(converting.convert)
prepare = _embedded(preparing.prepare)
diff = _embedded(comparing.diff)
draft = _embedded(comparing.draft)
