"""Short texts that tell apart hyperparameters which are no plain data, and that are the same in every process."""

import hashlib
import inspect
import re
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy
from torch import Tensor, nn

from torchere.configs import is_config, without_start_time
from torchere.data.reachable import attributes_of
from torchere.large_values import checksum

BUDGET = 5000
"""Values that are described for one hyperparameter. A list of numbers or strings counts as one."""

_SIMPLE = {type(None), bool, int, float, complex, str, bytes}
_LONG = 80
_LARGEST_ARRAY = 2**20

Part = tuple[str, Any, bool]
"""What leads from an object to a value in it, that value, and whether it is a setting of the object."""


def describe(name: str, value: Any, stop_at: Iterable[Any]) -> dict[str, Any]:
    """A text for each value in the hyperparameter, by the expression that leads to it.

    ``"settings"`` holds what the objects were built with. ``"attributes"`` holds their other public attributes, which
    may be settings too, or may be a counter or a time of creation.
    """
    found: dict[str, Any] = {"settings": {}, "attributes": {}, "is_whole": True}
    seen = {id(other): other for other in stop_at}  # It keeps them alive, so that no id is used again.
    waiting: deque[Part] = deque([(name, value, True)])
    for _ in range(BUDGET):
        if not waiting:
            return found
        path, item, is_setting = waiting.popleft()
        item = without_start_time(item) if is_config(item) else item
        text, parts = _take_apart(item)
        found["is_whole"] &= not _is_lambda(item) or _text_of_lambda(item) is not None
        found["settings" if is_setting else "attributes"][path] = _shortened(text)
        if id(item) not in seen:
            seen[id(item)] = item
            for (step, part, is_own_setting), _ in zip(parts, range(BUDGET), strict=False):
                waiting.append((path + step, part, is_setting and is_own_setting))
    return found | {"is_whole": found["is_whole"] and not waiting}


def _take_apart(value: Any) -> tuple[str, Iterable[Part]]:
    cls = type(value)
    if cls in _SIMPLE:
        return repr(value), ()
    if isinstance(value, Enum):
        return f"{cls.__qualname__}.{value.name}", ()
    if isinstance(value, (Tensor, numpy.ndarray)):
        return _of_array(value), ()
    if isinstance(value, (set, frozenset)):
        return str(sorted(_take_apart(item)[0] for item in value)), ()
    if isinstance(value, (list, tuple)):
        if set(map(type, value)) <= _SIMPLE:
            return repr(list(value)), ()
        return f"{len(value)} items", ((f"[{index}]", item, True) for index, item in enumerate(value))
    if isinstance(value, dict) or (isinstance(value, Mapping) and not attributes_of(value)):
        if set(map(type, value)) <= {str} and len(value) > _LONG and set(map(type, value.values())) <= _SIMPLE:
            return repr(sorted(value.items())), ()  # A vocabulary.
        return "a dict", ((f"[{_take_apart(key)[0]}]", item, True) for key, item in value.items())
    if isinstance(value, partial):
        keywords = [(f".{name}", item, True) for name, item in value.keywords.items()]
        return "partial", [(".func", value.func, True), (".args", value.args, True), *keywords]
    if isinstance(value, MethodType):
        return value.__name__, [(".__self__", value.__self__, True)]
    if isinstance(value, FunctionType):
        return (_is_lambda(value) and _text_of_lambda(value)) or _full_name(value), _parts_of_function(value)
    if isinstance(value, (type, ModuleType)) or inspect.isroutine(value):
        return _full_name(value), ()
    attributes = attributes_of(value)
    if not attributes and any("__repr__" in vars(base) for base in cls.__mro__[:-1]):  # Written in C, as a date is.
        return re.sub(r"0x[0-9a-fA-F]{6,}", "", repr(value)), ()
    return f"a {_full_name(cls)}", _parts_of_object(value, attributes)


def _full_name(named: Any) -> str:
    module = getattr(named, "__module__", None)
    name = getattr(named, "__qualname__", None) or getattr(named, "__name__", type(named).__qualname__)
    return str(name) if module in (None, "__main__", "__mp_main__") else f"{module}.{name}"


def _of_array(array: Any) -> str:
    """A parameter's values are left out, since they begin at random. So are those of a dataset, which take long."""
    if nn.parameter.is_lazy(array):
        return "a lazy tensor"
    text = f"{array.dtype}{list(array.shape)}"
    if isinstance(array, numpy.ndarray):
        return text if array.dtype.hasobject or array.size > _LARGEST_ARRAY else text + _checksum(array.tobytes())
    is_compared = type(array) is Tensor and array.numel() <= _LARGEST_ARRAY
    return f"{text} with checksum {checksum(array)}" if is_compared else text


def _parts_of_function(function: FunctionType) -> Iterator[Part]:
    """The values that it has captured. For a lambda, which is written to hold settings, also the globals it names."""
    yield ".__defaults__", function.__defaults__, True
    yield ".__kwdefaults__", function.__kwdefaults__, True
    with suppress(ValueError):  # A captured variable has no value yet.
        variables = inspect.getclosurevars(function)
        named = {**variables.nonlocals, **(variables.globals if _is_lambda(function) else {})}
        yield from ((f".{name}", value, True) for name, value in named.items())


def _is_lambda(value: Any) -> bool:
    return isinstance(value, FunctionType) and value.__name__ == "<lambda>"


def _text_of_lambda(function: FunctionType) -> str | None:
    """A lambda has no name to tell it from others. None if its source is gone, or it shares its line with another."""
    try:
        source = inspect.getsource(function)
    except OSError:
        return None
    starts = [match.start() for match in re.finditer(r"\blambda\b", source)]
    return " ".join(source[starts[0] :].split()) if len(starts) == 1 else None


def _parts_of_object(value: Any, attributes: dict[str, Any]) -> Iterator[Part]:
    """An attribute is a setting if the class takes an argument of its name."""
    constructors = filter(inspect.isfunction, (vars(cls).get("__init__") for cls in type(value).__mro__))
    arguments = {name for constructor in constructors for name in inspect.signature(constructor).parameters}
    is_module = isinstance(value, nn.Module)
    for name, item in attributes.items():
        is_setting = name.lstrip("_") in arguments or isinstance(value, (SimpleNamespace, Namespace))
        is_state = name.startswith("_") or (is_module and (name == "training" or isinstance(item, Tensor)))
        if is_setting or not is_state:
            yield f".{name}", item, is_setting
    if is_module:
        yield from ((f".{name}", child, True) for name, child in value.named_children())
        buffers = value.named_buffers(recurse=False)  # A loss keeps its class weights there.
        yield from ((f".{name}", buffer, True) for name, buffer in buffers if name in arguments)


def _shortened(text: str) -> str:
    return text if len(text) <= _LONG else text[:_LONG] + "..." + _checksum(text.encode(errors="replace"))


def _checksum(data: bytes) -> str:
    return f" with checksum {hashlib.sha256(data).hexdigest()[:16]}"
