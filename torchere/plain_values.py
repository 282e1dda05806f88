"""Python values as data that ``torch.load(weights_only=True)`` accepts, and back again with their types."""

import dataclasses
import sys
from argparse import Namespace
from collections import ChainMap, Counter, OrderedDict, UserDict, defaultdict
from datetime import timedelta
from enum import Enum
from functools import reduce
from pathlib import Path, PurePath
from types import MappingProxyType
from typing import Any

import numpy
import torch

from torchere import configs
from torchere.errors import CheckpointError

_TAG = "__torchere_type__"
_DERIVED = "__torchere_derived__"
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


class AttributeDict(dict[str, Any]):
    """A dict whose items are attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no hyperparameter {name!r}. There are: {', '.join(self) or 'none'}.")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


_DICTS: dict[str, Any] = {cls.__name__: cls for cls in (OrderedDict, Counter, AttributeDict, list, set, int, float)}
"""Kinds of dict, and the factories of a defaultdict."""


class NotPlainError(TypeError):
    """The value could only be stored by pickling code."""


def to_plain(value: Any) -> Any:
    if type(value) is bytes and not value:  # Pickled as a call, which torch refuses.
        return {_TAG: "bytes", "value": []}
    if type(value) in _PLAIN:
        return value
    if type(value) in (list, tuple):
        return type(value)(map(to_plain, value))
    if isinstance(value, dict) and all(type(key) in _PLAIN for key in value):
        return _plain_dict(value)
    if configs.is_config(value):
        return _plain_config(value)
    tag, contents = _take_apart(value)
    plain = {_TAG: tag, "value": to_plain(contents)}
    if tag == "dataclass" and (derived := _derived_attributes(value)):
        plain[_DERIVED] = to_plain(derived)
    return plain


def _plain_dict(value: dict[Any, Any]) -> dict[Any, Any]:
    """It stays a dict for those who read the file themselves. torch loads an OrderedDict with its attributes."""
    items = {key: to_plain(item) for key, item in value.items()}
    factory = value.default_factory if type(value) is defaultdict else None
    kind = next((name for name, of in _DICTS.items() if of is type(value) or of is factory), None)
    if kind is None:
        return items
    vars(ordered := OrderedDict(items))[_TAG] = kind
    return ordered


def _plain_config(config: Any) -> Any:
    """A ``DictConfig`` stays a dict too."""
    plain = to_plain(configs.to_source(config))
    if type(plain) is list or _TAG in plain:
        return {_TAG: "config", "value": plain}
    vars(ordered := OrderedDict(plain))[_TAG] = "config"
    return ordered


def _derived_attributes(instance: Any) -> dict[str, Any]:
    """The simple values that ``__post_init__`` has set."""

    def is_simple(value: Any) -> bool:
        is_sequence = type(value) in (list, tuple)
        return all(map(is_simple, value)) if is_sequence else type(value) in _PLAIN or isinstance(value, PurePath)

    fields = {field.name for field in dataclasses.fields(instance)}
    return {n: v for n, v in getattr(instance, "__dict__", {}).items() if n not in fields and is_simple(v)}


def is_same(first: Any, second: Any) -> bool:
    """Whether two results of ``to_plain`` stand for equal values. What a dataclass derives does not count."""
    if isinstance(first, torch.Tensor) or isinstance(second, torch.Tensor):
        return first is second or is_same(*(v.tolist() if isinstance(v, torch.Tensor) else v for v in (first, second)))
    if isinstance(first, dict) and isinstance(second, dict):
        keys = first.keys() - {_DERIVED}
        return keys == second.keys() - {_DERIVED} and all(is_same(first[key], second[key]) for key in keys)
    if isinstance(first, (list, tuple)) and isinstance(second, (list, tuple)):
        return len(first) == len(second) and all(map(is_same, first, second))
    return bool(first == second or (first != first and second != second))  # NaN differs from itself.


def is_mapping(plain: Any) -> bool:
    """Whether a result of ``to_plain`` stands for a dict, and has that dict's keys."""
    return isinstance(plain, dict) and _TAG not in plain


def size_of(plain: Any) -> int:
    """About how many bytes it takes in a checkpoint."""
    if isinstance(plain, torch.Tensor):
        return plain.numel() * plain.element_size()
    if isinstance(plain, (dict, list, tuple)):
        return sum(map(size_of, plain.values() if isinstance(plain, dict) else plain))
    return len(plain) if isinstance(plain, (str, bytes)) else 8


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
    if (cls is numpy.ndarray or isinstance(value, numpy.generic)) and value.dtype.kind in "biufU":
        is_long = value.dtype.kind == "i" and value.size > 1000  # A sampler's indices. A list would be slow.
        return "numpy", (torch.from_numpy(value.astype("int64")) if is_long else value.tolist(), value.dtype.str)
    if "<locals>" not in cls.__qualname__:
        name = f"{cls.__module__}:{cls.__qualname__}"
        if isinstance(value, Enum):
            return "enum", (name, value.value)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return "namedtuple", (name, list(value))
        if dataclasses.is_dataclass(cls) and not isinstance(value, torch.nn.Module):
            return "dataclass", (name, {f.name: getattr(value, f.name) for f in dataclasses.fields(cls)})
    if cls in (dict, OrderedDict, defaultdict, Counter, ChainMap, UserDict, MappingProxyType):
        return "dict", list(value.items())
    raise NotPlainError(cls.__name__)


def from_plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(from_plain, value))
    if type(value) not in (dict, OrderedDict) or (type(value) is OrderedDict and _TAG not in vars(value)):
        return value
    if _TAG in value:
        built = _BUILDERS[value[_TAG]](from_plain(value["value"]))
        for name, item in from_plain(value.get(_DERIVED, {})).items():
            object.__setattr__(built, name, item)
        return built
    items = {key: from_plain(item) for key, item in value.items()}
    if type(value) is dict:
        return items
    if vars(value)[_TAG] == "config":
        return _BUILDERS["config"](items)
    kind = _DICTS[vars(value)[_TAG]]
    return kind(items) if kind in (OrderedDict, Counter, AttributeDict) else defaultdict(kind, items)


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
    "bytes": bytes,
    "dict": dict,
    "config": lambda source: configs.from_source(source, AttributeDict),
    "path": Path,
    "namespace": lambda items: Namespace(**items),
    "range": lambda parts: range(*parts),
    "timedelta": lambda parts: timedelta(*parts),
    "numpy": lambda parts: numpy.asarray(parts[0], parts[1])[()],
    "enum": lambda parts: _loaded_class(parts[0], Enum)(parts[1]),
    "namedtuple": lambda parts: tuple.__new__(_loaded_class(parts[0], tuple), parts[1]),
    "dataclass": _dataclass,
}
