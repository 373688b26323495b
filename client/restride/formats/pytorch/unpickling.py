"""Reads a pickle without importing or calling anything that it names.

The standard library's pickle machine decodes numbers, text and containers. The steps that would run code are replaced:
a class or a function becomes an `Opaque` with its name, and a call becomes one that keeps its arguments. An object that
is then given items, as a `defaultdict` is, becomes a plain dict or list.

Time and memory grow only with the pickle's length. For that, no step copies or hashes what an earlier step made: a
tuple that holds another twice, 60 levels deep, takes 200 bytes to write and centuries to hash. The library's faster
machine, in C, lets no step be replaced.
"""

import pickle
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import repeat
from typing import IO, Any

from restride import limits
from restride.errors import InputError, sanitize
from restride.reasons import Reason

_MOST_STEPS, _MOST_ARGUMENTS = 200_000_000, 16
_SHOWN_CHARACTERS, _SHOWN_ITEMS = 200, 6

Makers = Mapping[str, Callable[..., object]]
"""Functions of ours, by the names that they stand for. None may take longer for a larger argument."""


class Opaque:
    """Stands for a class, a function, or an object that was not made."""

    __slots__ = ("arguments", "name", "place", "state")

    def __init__(self, name: str, arguments: Any = (), place: int = 0) -> None:
        self.name, self.arguments = name, arguments
        self.place = place
        """The length of the pickle's memo when it was made."""
        self.state: Any = None

    def __repr__(self) -> str:
        return f"<{self.name}>"


class Key:
    """A dict's key that is no short text. It equals only itself, so that no pickle can choose its hash."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __str__(self) -> str:
        if isinstance(value := self.value, tuple):
            return f"({', '.join(map(_short, value[:_SHOWN_ITEMS]))}{',' if len(value) == 1 else ''})"
        return value if isinstance(value, str) else _short(value)


def unpickle(file: IO[bytes], makers: Makers, persistent: Callable[[Any], object] | None = None) -> Any:
    """The next pickle of a file. `persistent` gives what an id stands for. A damaged one raises anything."""
    return _Machine(file, makers, persistent).load()


def called(makers: Makers, name: str, arguments: Any, place: int = 0) -> object:
    """What stands for the result of a call."""
    if name in makers and len(arguments) <= _MOST_ARGUMENTS:
        return makers[name](*arguments)
    return Opaque(name, arguments, place)


def needs_code(names: Iterable[str]) -> InputError:
    return InputError(
        Reason.PICKLE_NEEDS_CODE,
        f"it cannot be loaded without letting its pickle run code ({sanitize(', '.join(names))}), which Restride "
        "never does. Save the weights alone: torch.save(model.state_dict(), path)",
    )


def _short(value: object) -> str:
    if isinstance(value, str | bytes):
        return repr(value[:_SHOWN_CHARACTERS])
    return repr(value) if value is None or isinstance(value, int | float | Opaque) else "..."


_STANDARD: Any = pickle._Unpickler
_HARMLESS = """
    PROTO POP POP_MARK DUP MARK NONE NEWTRUE NEWFALSE INT BININT BININT1 BININT2 LONG LONG1 FLOAT BINFLOAT STRING
    BINSTRING SHORT_BINSTRING UNICODE BINUNICODE BINUNICODE8 SHORT_BINUNICODE BINBYTES BINBYTES8 SHORT_BINBYTES
    EMPTY_TUPLE TUPLE TUPLE1 TUPLE2 TUPLE3 EMPTY_LIST LIST EMPTY_DICT GET LONG_BINGET GLOBAL BINPERSID
"""


class _Machine(_STANDARD):  # type: ignore[misc]
    stack: list[Any]

    def __init__(self, file: IO[bytes], makers: Makers, persistent: Callable[[Any], object] | None) -> None:
        super().__init__(file, encoding="utf-8", errors="replace")
        self.read, self.readline, self._file, self._makers = file.read, file.readline, file, makers
        self.metastack, self.stack = list[Any](), []
        self.append, self._begin, self._pairs = self.stack.append, file.tell(), 0
        if persistent:
            self.persistent_load = persistent

    def load(self) -> Any:
        read, memo, steps = self.read, self.memo, _TABLE
        for _ in repeat(None, _MOST_STEPS):
            # Half of all steps are one of these two.
            if (code := read(1)) == pickle.MEMOIZE:
                memo[len(memo)] = self.stack[-1]
            elif code == pickle.BINGET:
                self.stack.append(memo[read(1)[0]])
            elif step := steps.get(code):
                step(self)
            elif code == pickle.STOP:
                return self.stack.pop()
            else:
                raise ValueError(f"its pickle has the unknown step {code!r}" if code else "its pickle ends too soon")
        raise InputError(Reason.LIMIT_EXCEEDED, f"its pickle has more steps than the limit of {_MOST_STEPS}.")

    def find_class(self, module: str, name: str) -> Opaque:
        return Opaque(".".join((module[:_SHOWN_CHARACTERS], name[:_SHOWN_CHARACTERS])))  # Only text can be joined.

    def _named(self) -> None:
        self.stack[-2:] = [self.find_class(*self.stack[-2:])]

    def _call(self) -> None:
        stack = self.stack
        arguments, name = stack.pop(), stack[-1].name
        if name == "collections.OrderedDict":
            # Python 2 gave it a list of pairs, which a pickle could give again and again.
            pairs = arguments[0] if arguments else ()
            self._pairs += len(pairs)
            if self._pairs > self._file.tell() - self._begin:
                raise ValueError("its pickle repeats the items of a dict")
            stack[-1] = {}
            self._set([item for key, value in pairs for item in (key, value)])
        else:
            stack[-1] = called(self._makers, name, arguments, len(self.memo))

    def _call_with_keywords(self) -> None:
        self.stack[-3:] = [Opaque(self.stack[-3].name, self.stack[-2:], len(self.memo))]

    def _old_object(self, *, is_named: bool) -> None:
        if is_named:
            self.load_global()
        items = self.pop_mark()
        self.append(Opaque(items.pop(-1 if is_named else 0).name, items, len(self.memo)))

    def _build(self) -> None:
        """The attributes of a dict, such as a state dict's versions, are dropped."""
        state = self.stack.pop()
        if type(made := self.stack[-1]) is Opaque:
            made.state = state

    def _container(self, kind: type) -> Any:
        if type(made := self.stack[-1]) is Opaque:
            self.stack[-1] = kind()
            for place in (made.place, made.place + 1):  # Python 2 counts from 1.
                if self.memo.get(place) is made:
                    self.memo[place] = self.stack[-1]
        elif type(made) is not kind:
            raise ValueError(f"its pickle adds items to a {type(made).__name__}")
        return self.stack[-1]

    def _set(self, items: list[Any]) -> None:
        entries, longest = self._container(dict), limits.NAME_LENGTH.most
        for at in range(0, len(items), 2):
            key, value = items[at], items[at + 1]
            entries[key if (type(key) is str and len(key) <= longest) or type(key) is Opaque else Key(key)] = value

    def _extend(self, items: list[Any]) -> None:
        self._container(list).extend(items)

    def _dict(self) -> None:
        items = self.pop_mark()
        self.append({})
        self._set(items)

    def _add_members(self, *, is_new: bool) -> None:
        items = self.pop_mark()
        if is_new:
            self.append(Opaque("builtins.frozenset", []))
        self.stack[-1].arguments.extend(items)

    def _put(self, place: int) -> None:
        if not 0 <= place <= len(self.memo) + 1:
            raise ValueError("its pickle numbers an object out of turn")
        self.memo[place] = self.stack[-1]

    def _skip_bytes(self, name: str, width_bytes: int) -> None:
        self.read(int.from_bytes(self.read(width_bytes), "little"))
        self.append(Opaque(name))


_TABLE: dict[bytes, Callable[[_Machine], object]] = {
    **{(code := getattr(pickle, name)): _STANDARD.dispatch[code[0]] for name in _HARMLESS.split()},
    pickle.FRAME: lambda machine: machine.read(8),
    pickle.STACK_GLOBAL: _Machine._named,
    pickle.REDUCE: _Machine._call,
    pickle.NEWOBJ: _Machine._call,
    pickle.NEWOBJ_EX: _Machine._call_with_keywords,
    pickle.INST: partial(_Machine._old_object, is_named=True),
    pickle.OBJ: partial(_Machine._old_object, is_named=False),
    pickle.BUILD: _Machine._build,
    pickle.DICT: _Machine._dict,
    pickle.SETITEM: lambda machine: machine._set([machine.stack.pop(-2), machine.stack.pop()]),
    pickle.SETITEMS: lambda machine: machine._set(machine.pop_mark()),
    pickle.APPEND: lambda machine: machine._extend([machine.stack.pop()]),
    pickle.APPENDS: lambda machine: machine._extend(machine.pop_mark()),
    pickle.EMPTY_SET: lambda machine: machine.append(Opaque("builtins.set", [])),
    pickle.ADDITEMS: partial(_Machine._add_members, is_new=False),
    pickle.FROZENSET: partial(_Machine._add_members, is_new=True),
    pickle.PUT: lambda machine: machine._put(int(machine.readline())),
    pickle.BINPUT: lambda machine: machine._put(machine.read(1)[0]),
    pickle.LONG_BINPUT: lambda machine: machine._put(int.from_bytes(machine.read(4), "little")),
    pickle.LONG4: lambda machine: machine._skip_bytes("builtins.int", 4),
    pickle.BYTEARRAY8: lambda machine: machine._skip_bytes("builtins.bytearray", 8),
}
