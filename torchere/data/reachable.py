"""Finding the objects that a loader can reach, each with the Python expression that leads to it."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy
import torch

from torchere.data.generators import is_generator

BUDGET = 200_000
"""Objects that one search looks into. Numbers, text, tensors and plain containers of those do not count."""

_ATOMS = {type(None), bool, int, float, complex, str, bytes, range, torch.Tensor, torch.nn.Parameter, numpy.ndarray}
_ATOMS |= {*numpy.sctypeDict.values(), type(Path())}
_CONTAINERS = {list, tuple, set, frozenset, dict}


class Search:
    """Breadth first, so that if the budget runs out, it is in a long list of samples and not before a transform.

    ``leaves_out`` says which values are neither listed nor looked into. By default those are plain data.
    """

    def __init__(
        self,
        roots: dict[str, Any],
        stop_at: Iterable[Any],
        leaves_out: Callable[[Any], bool] | None = None,
        budget: int | None = None,
        on_left_out: Callable[[Any], None] = lambda value: None,
    ) -> None:
        leaves_out, budget = leaves_out or is_only_data, budget or BUDGET
        self.found: dict[str, Any] = {}
        self.gave_up_at: str | None = None
        """The first path that was not searched, if the budget ran out."""
        seen = set(map(id, stop_at))
        waiting: deque[Iterable[tuple[str, Any]]] = deque([roots.items()])
        while waiting:
            for path, value in waiting.popleft():
                if id(value) in seen:
                    continue
                if leaves_out(value):
                    on_left_out(value)
                    continue
                if len(self.found) == budget:
                    self.gave_up_at = path
                    return
                seen.add(id(value))
                self.found[path] = value
                waiting.append(parts_of(path, value))


def is_only_data(value: Any) -> bool:
    """A million samples are passed over in a moment, because their types are looked at a level at a time."""
    level = [value]
    for _ in range(6):  # Anything deeper is searched item by item.
        kinds = set(map(type, level)) - _ATOMS
        if not kinds or not kinds <= _CONTAINERS:
            return not kinds
        containers = (item for item in level if type(item) in kinds)
        level = list(chain.from_iterable(item.values() if type(item) is dict else item for item in containers))
    return False


def parts_of(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if is_generator(value) or issubclass(type(value), (ModuleType, torch.Tensor)):
        return
    if issubclass(type(value), type):
        yield from _parts_of_class(value)
        return
    if issubclass(type(value), dict):
        for index, (key, item) in enumerate(list(dict.items(value))):
            yield f"{path}[{key if type(key) in (str, int) else index!r}]", item
    elif issubclass(type(value), (list, tuple, deque)):
        yield from ((f"{path}[{index}]", item) for index, item in enumerate(value))
    elif issubclass(type(value), (partial, MethodType, BuiltinFunctionType, FunctionType)):
        yield from _parts_of_function(path, value)
    yield from ((f"{path}.{name}", item) for name, item in attributes_of(value).items())
    yield f"type({path})", type(value)


def attributes_of(value: Any) -> dict[str, Any]:
    """Those in its ``__dict__`` and its slots, read without running any code of its class."""
    attributes: dict[str, Any] = {}
    for cls in type(value).__mro__:
        names = ("__dict__", *vars(cls)) if "__slots__" in vars(cls) else ("__dict__",)
        for name in names:
            if isinstance(slot := vars(cls).get(name), (MemberDescriptorType, GetSetDescriptorType)):
                try:
                    item = slot.__get__(value)
                except AttributeError:  # A slot that was never set.
                    continue
                attributes |= item if name == "__dict__" else {} if name == "__weakref__" else {name: item}
    return attributes


def _parts_of_function(path: str, function: Any) -> Iterator[tuple[str, Any]]:
    for name in ("func", "args", "keywords", "__self__", "__func__", "__defaults__", "__kwdefaults__"):
        yield f"{path}.{name}", getattr(function, name, None)
    if type(function) is FunctionType:
        for index, cell in enumerate(function.__closure__ or ()):
            try:
                yield f"{path}.__closure__[{index}]", cell.cell_contents
            except ValueError:  # A variable that has no value yet.
                continue
        yield from _generators_among(function.__globals__)


def _parts_of_class(cls: type) -> Iterator[tuple[str, Any]]:
    for base in cls.__mro__:
        yield from ((f"{base.__qualname__}.{name}", item) for name, item in vars(base).items() if is_generator(item))
        yield from _generators_among(getattr(sys.modules.get(base.__module__), "__dict__", {}))


def _generators_among(variables: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """A module's other variables are not followed: through them, the whole program can be reached."""
    module = "__main__" if variables.get("__name__") == "__mp_main__" else variables.get("__name__")  # A spawned rank.
    return ((f"{module}.{name}", value) for name, value in list(variables.items()) if is_generator(value))
