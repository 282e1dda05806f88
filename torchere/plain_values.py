"""Python values as data that ``torch.load(weights_only=True)`` accepts, and back again with their types."""

import dataclasses
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping
from contextlib import suppress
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
_FACTORIES = {factory.__name__: factory for factory in (list, dict, set, int, float, str)}


class AttributeDict(dict[str, Any]):
    """A dict whose items are attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no hyperparameter {name!r}. There are: {', '.join(self) or 'none'}.")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


class NotPlainError(TypeError):
    """The value could only be stored by pickling code."""


def to_plain(value: Any) -> Any:
    if type(value) is bytes and not value:  # Pickled as a call, which torch refuses.
        return {_TAG: "bytes", "value": []}
    if type(value) in _PLAIN:
        return value
    if type(value) in (list, tuple):
        return type(value)(map(to_plain, value))
    if isinstance(value, dict) and _name_of_dict(value) == "dict" and all(type(key) in _PLAIN for key in value):
        return {key: to_plain(item) for key, item in value.items()}
    tag, contents = _take_apart(value)
    return {_TAG: tag, "value": to_plain(contents)}


def _name_of_dict(value: Mapping[Any, Any]) -> str:
    if type(value) is defaultdict and value.default_factory in _FACTORIES.values():
        return "defaultdict"
    return {OrderedDict: "ordered", Counter: "counter", AttributeDict: "attributes"}.get(type(value), "dict")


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
            fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(cls)}
            return "dataclass", (name, fields | _plain_ones(getattr(value, "__dict__", {})))
    if isinstance(value, Mapping) and (cls.__module__ in ("builtins", "collections") or cls is AttributeDict):
        tag, items, factory = _name_of_dict(value), list(value.items()), getattr(value, "default_factory", None)
        return tag, (factory.__name__, items) if factory and tag == "defaultdict" else items
    raise NotPlainError(cls.__name__)


def _plain_ones(attributes: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    for name, value in attributes.items():
        with suppress(NotPlainError):
            to_plain(value)
            kept[name] = value
    return kept


def with_plain_dicts(plain: Any) -> Any:
    """What ``to_plain`` made, with the kinds of its dicts forgotten."""
    if type(plain) in (list, tuple):
        return type(plain)(map(with_plain_dicts, plain))
    if type(plain) is not dict:
        return plain
    if plain.get(_TAG) in ("ordered", "counter", "attributes", "defaultdict"):
        pairs = plain["value"][1] if plain[_TAG] == "defaultdict" else plain["value"]
        if any(type(key) not in _PLAIN for key, _ in pairs):
            return {_TAG: "dict", "value": with_plain_dicts(pairs)}
        plain = dict(pairs)
    return {key: with_plain_dicts(item) for key, item in plain.items()}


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
    "bytes": bytes,
    "dict": dict,
    "ordered": OrderedDict,
    "counter": lambda items: Counter(dict(items)),
    "attributes": AttributeDict,
    "defaultdict": lambda parts: defaultdict(_FACTORIES[parts[0]], parts[1]),
    "path": Path,
    "namespace": lambda items: Namespace(**items),
    "range": lambda parts: range(*parts),
    "timedelta": lambda parts: timedelta(*parts),
    "numpy": lambda parts: numpy.array(parts[0], parts[1])[()],
    "enum": lambda parts: _loaded_class(parts[0], Enum)(parts[1]),
    "namedtuple": lambda parts: tuple.__new__(_loaded_class(parts[0], tuple), parts[1]),
    "dataclass": _dataclass,
}
