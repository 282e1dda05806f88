"""Telling which attributes of a dataset or a loader the program has changed between two moments."""

import ctypes
from collections.abc import Iterable
from types import MethodType
from typing import Any

import numpy
from torch import Tensor

from torchere.data import generators
from torchere.data.change_watch import search_nearby
from torchere.data.reachable import parts_of
from torchere.internals.tensors import change_count

Marks = dict[str, Any]
"""For the path of each attribute, a value that is equal for as long as the attribute has not changed."""

_SCALARS = (type(None), bool, int, float, str, bytes, range)
_SMALL = 256  # Elements.


def mark_of(value: Any) -> Any:
    """It changes if the value is replaced, or if a container changes its size."""
    if type(value) in _SCALARS:
        return value if value == value else "nan"
    if type(value) is MethodType:  # Each look-up makes another.
        return id(value.__func__), id(value.__self__)
    return id(value), len(value) if type(value) in (list, dict, set) else None


def marks_of(roots: dict[str, Any], stop_at: Iterable[Any], with_contents: bool = False) -> Marks:
    """Of the roots and the objects near them. ``with_contents`` takes in writes to tensors, arrays and generators."""
    found = search_nearby(roots, stop_at).found
    values = roots | {path: part for owner in found.items() for path, part in parts_of(*owner)}
    own = {path: value for path, value in values.items() if path.startswith(tuple(roots))}  # No module's variables.
    return {path: (mark_of(value), with_contents and _contents_of(value)) for path, value in own.items()}


def _contents_of(value: Any) -> Any:
    if issubclass(type(value), Tensor):
        return change_count(value)
    if issubclass(type(value), numpy.ndarray):
        return value.tobytes() if value.size <= _SMALL else None
    if generators.is_generator(value):
        return None if generators.is_global(value) else generators.comparable_state_of(value)
    try:
        return bytes(value) if ctypes.sizeof(value) <= _SMALL and not isinstance(value, type) else None
    except TypeError:  # It is no value of ctypes, as the memory of a multiprocessing.Value is.
        return None
