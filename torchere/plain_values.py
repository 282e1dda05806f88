"""Python values as data that ``torch.load(weights_only=True)`` accepts, and back again with their types."""

import dataclasses
import sys
from argparse import Namespace
from collections.abc import Mapping
from datetime import timedelta
from enum import Enum
from functools import reduce
from pathlib import Path, PurePath
from typing import Any

import numpy
import torch

from torchere.errors import CheckpointError

_TAG = "__torchere_type__"
_PLAIN = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    torch.Size,
    torch.dtype,
    torch.device,
    torch.Tensor,
)


class NotPlainError(TypeError):
    """The value could only be stored by pickling code."""


def to_plain(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if type(value) in (list, tuple):
        return type(value)(map(to_plain, value))
    if isinstance(value, dict) and all(type(key) in _PLAIN for key in value):
        return {key: to_plain(item) for key, item in value.items()}
    tag, contents = _take_apart(value)
    return {_TAG: tag, "value": to_plain(contents)}


def _take_apart(value: Any) -> tuple[str, Any]:
    cls = type(value)
    if isinstance(value, (set, frozenset)):
        return cls.__name__, sorted(value, key=repr)
    if isinstance(value, PurePath):
        return "path", str(value)
    if isinstance(value, Namespace):
        return "namespace", vars(value)
    if isinstance(value, range):
        return "range", (value.start, value.stop, value.step)
    if isinstance(value, timedelta):
        return "timedelta", (value.days, value.seconds, value.microseconds)
    if cls.__module__ == "numpy" and hasattr(value, "tolist") and value.dtype.kind in "biufU":
        return "numpy", (value.tolist(), value.dtype.str)
    if "<locals>" not in cls.__qualname__:
        name = f"{cls.__module__}:{cls.__qualname__}"
        if isinstance(value, Enum):
            return "enum", (name, value.value)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return "namedtuple", (name, list(value))
        if dataclasses.is_dataclass(cls) and not isinstance(value, torch.nn.Module):
            return "dataclass", (name, {f.name: getattr(value, f.name) for f in dataclasses.fields(cls)})
    if isinstance(value, Mapping) and cls.__module__ in ("builtins", "collections"):
        return "dict", list(value.items())
    raise NotPlainError(cls.__name__)


def from_plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(from_plain, value))
    if type(value) is not dict:
        return value
    if _TAG not in value:
        return {key: from_plain(item) for key, item in value.items()}
    return _BUILDERS[value[_TAG]](from_plain(value["value"]))


def _loaded_class(name: str, base: type = object) -> Any:
    """Only classes that the program has imported are used, so that a file cannot make it import anything."""
    module, _, path = name.partition(":")
    scope = sys.modules.get("__main__" if module == "__mp_main__" else module)
    cls = reduce(lambda owner, part: getattr(owner, "__dict__", {}).get(part), path.split("."), scope)
    if not isinstance(cls, type) or not issubclass(cls, base) or (base is object and not dataclasses.is_dataclass(cls)):
        raise CheckpointError(f"The checkpoint holds a {path}, from {module}. Import that module before loading it.")
    return cls


def _dataclass(parts: tuple[str, dict[str, Any]]) -> Any:
    instance = object.__new__(_loaded_class(parts[0]))
    for name, item in parts[1].items():
        object.__setattr__(instance, name, item)
    return instance


_BUILDERS: dict[str, Any] = {
    "set": set,
    "frozenset": frozenset,
    "dict": dict,
    "path": Path,
    "namespace": lambda items: Namespace(**items),
    "range": lambda parts: range(*parts),
    "timedelta": lambda parts: timedelta(*parts),
    "numpy": lambda parts: numpy.array(parts[0], parts[1])[()],
    "enum": lambda parts: _loaded_class(parts[0], Enum)(parts[1]),
    "namedtuple": lambda parts: tuple.__new__(_loaded_class(parts[0], tuple), parts[1]),
    "dataclass": _dataclass,
}
