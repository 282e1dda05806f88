"""Noticing whether loading has changed any object that a dataset or a collate function can reach."""

import io
import mmap
import operator
import sys
import zlib
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy
from torch import Tensor

from torchere.data.generators import is_generator
from torchere.data.reachable import Search, attributes_of
from torchere.internals.tensors import change_count

_NEAR_OBJECTS = 1000
_NEAR_ITEMS = 256
_IMMUTABLE = {type(None), bool, int, float, complex, str, bytes, range, type(Path())}
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_BUFFERS = (numpy.ndarray, bytearray, array)
_SET_BY_PYTHON = ("__warningregistry__", "__slotnames__", "__annotations__")
"""What warning, copying and introspection add to a module or a class."""


class ChangeWatch:
    """Remembers what some objects hold now. Random generators are not watched but listed, for the caller to save."""

    def __init__(self, found: dict[str, Any], others: Iterable[Any] = ()) -> None:
        """``found`` is from a ``Search``. The ``others`` are watched too, and have no path."""
        self.generators = {path: value for path, value in found.items() if is_generator(value)}
        self._views: list[Iterable[Any]] = []
        self._tensors: list[Tensor] = []
        self._buffers: list[Any] = []
        self._has_iterator = False
        for value in chain(found.values(), others):
            self._watch(value)
        self._held, self._contents = list(chain.from_iterable(self._views)), self._summarise_contents()

    def has_changed(self) -> bool:
        """An iterator always counts as changed, because it moves on without a sign."""
        held = list(chain.from_iterable(self._views))
        holds_the_same = len(held) == len(self._held) and all(map(operator.is_, held, self._held))
        return self._has_iterator or not holds_the_same or self._summarise_contents() != self._contents

    def _watch(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, Tensor):
            self._tensors.append(value)
        elif issubclass(kind, _BUFFERS):
            self._buffers += [value] if _is_writable_memory(value) else []
        elif issubclass(kind, dict):
            self._views += [dict.keys(value), dict.values(value)]
        elif container := next((base for base in (list, set, deque) if issubclass(kind, base)), None):
            self._views.append(value if kind is container else _Live(container.__iter__, value))
        elif kind is FunctionType:
            self._views += [_Live(closure_variables, value)] if value.__closure__ else []
        elif kind is _Live:
            self._views.append(value)
            return
        if kind not in _CONTAINERS and not is_generator(value) and not issubclass(kind, (type, ModuleType)):
            self._views += _attribute_views(value)
            self._has_iterator |= hasattr(kind, "__next__") and not issubclass(kind, io.IOBase)

    def _summarise_contents(self) -> list[int | None]:
        return [*map(change_count, self._tensors), *map(_checksum, self._buffers)]


def search_nearby(roots: dict[str, Any], stop_at: Iterable[Any]) -> Search:
    """It leaves out whatever is large, such as the samples, or far away."""
    return Search(roots, stop_at, _is_immutable_or_large, _NEAR_OBJECTS)


def watch_nearby(roots: dict[str, Any], stop_at: Iterable[Any]) -> ChangeWatch:
    """Quick enough to ask after every batch."""
    return ChangeWatch(search_nearby(roots, stop_at).found)


def watch_everything(roots: dict[str, Any], stop_at: Iterable[Any]) -> ChangeWatch | None:
    """It takes in the samples, and the variables of classes and modules. None if there are too many objects."""
    plain_data: list[Any] = []
    search = Search(roots, stop_at, on_left_out=plain_data.append)
    if search.gave_up_at:
        return None
    scopes = {id(owner): scope for value in search.found.values() for owner, scope in _scopes_of(value)}
    variables = [_Live(_variables_in, scope) for scope in scopes.values()]
    containers = [value for value in chain.from_iterable(variables) if type(value) in _CONTAINERS]
    return ChangeWatch(search.found, chain(_with_all_items(plain_data), variables, containers))


class _Live:
    """Calls ``read(target)`` anew whenever it is iterated, as a dict's view shows the dict as it is now."""

    def __init__(self, read: Callable[[Any], Iterable[Any]], target: Any) -> None:
        self._read, self._target = read, target

    def __iter__(self) -> Iterator[Any]:
        return iter(self._read(self._target))


def _attribute_views(value: Any) -> list[Iterable[Any]]:
    if any(vars(cls).get("__slots__") for cls in type(value).__mro__):
        return [_Live(lambda target: attributes_of(target).values(), value)]
    try:
        return [object.__getattribute__(value, "__dict__").values()]
    except AttributeError:
        return []


def closure_variables(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # A variable that has no value yet.
            yield cell.cell_contents


def _scopes_of(value: Any) -> Iterator[tuple[Any, Any]]:
    """The classes and modules whose variables the code of a class or function can set, each with those variables."""
    if type(value) is FunctionType:
        yield value.__globals__, value.__globals__
    for cls in value.__mro__ if issubclass(type(value), type) else ():
        yield cls, vars(cls)
        if (module := sys.modules.get(cls.__module__)) is not None:
            yield vars(module), vars(module)


def _variables_in(scope: dict[str, Any]) -> list[Any]:
    """A module is left out, because importing it on first use changes no result."""
    return [v for name, v in list(scope.items()) if name not in _SET_BY_PYTHON and not issubclass(type(v), ModuleType)]


def _with_all_items(plain_data: list[Any]) -> Iterator[Any]:
    """The mutable values among these, and among all that they contain."""
    while level := [value for value in plain_data if type(value) not in _IMMUTABLE]:
        yield from (value for value in level if type(value) is not tuple)
        containers = (value for value in level if type(value) in _CONTAINERS)
        plain_data = list(chain.from_iterable(c.values() if type(c) is dict else c for c in containers))


def _is_immutable_or_large(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, numpy.ndarray):
        return bool(value.size > _NEAR_ITEMS)
    sized: Any = next((base for base in (*_CONTAINERS, bytearray, array) if issubclass(kind, base)), None)
    return kind in _IMMUTABLE or (sized is not None and sized.__len__(value) > _NEAR_ITEMS)


def _is_writable_memory(buffer: Any) -> bool:
    """A mapped file is not, since it may be far too large to read."""
    owner = buffer
    while isinstance(owner, numpy.ndarray) and owner.flags.writeable:
        owner = owner.base
    return not isinstance(owner, (numpy.ndarray, mmap.mmap))


def _checksum(buffer: Any) -> int:
    if isinstance(buffer, numpy.ndarray) and (buffer.dtype.kind in "OmM" or not buffer.flags.c_contiguous):
        buffer = buffer.tobytes()
    return zlib.crc32(buffer)
