"""What a sampler of the user's keeps from one epoch to the next: a counter, or indices that it shuffles in place."""

import copy
from collections import defaultdict
from collections.abc import Sized
from typing import Any

import numpy
import torch

from torchere.data.generators import is_generator
from torchere.data.loaders import samplers_of
from torchere.plain_values import NotPlainError, from_plain, to_plain

Attributes = dict[str, Any]


class SamplerMemory:
    """Its state is the attributes that have changed since the loader was opened.

    Half a state is worse than none, so there is none if anything but scalars and indices has changed.
    """

    def __init__(self, loader: Any) -> None:
        self._samplers = [s for s in samplers_of(loader) if not type(s).__module__.startswith("torch")]
        self._dataset = getattr(loader, "dataset", None)
        self._at_first = self.snapshot()

    def snapshot(self) -> list[Attributes]:
        """Quick enough for every epoch."""
        return [
            {name: _copied(v) if v is not self._dataset and _is_kept(v) else _Opaque(v) for name, v in attributes}
            for attributes in (getattr(sampler, "__dict__", {}).items() for sampler in self._samplers)
        ]

    def state(self, snapshot: list[Attributes]) -> list[Any]:
        """The snapshot as a checkpoint holds it."""
        states = []
        for sampler, first, now in zip(self._samplers, self._at_first, snapshot, strict=True):
            changed = {
                name: value for name, value in now.items() if name not in first or not _equal(value, first[name])
            }
            try:
                states.append((type(sampler).__name__, to_plain(_compact(changed))))
            except NotPlainError:
                states.append((type(sampler).__name__, {}))
        return states

    def restore(self, states: list[Any]) -> None:
        for sampler, (kind, state) in zip(self._samplers, states, strict=False):
            for name, value in from_plain(state).items() if kind == type(sampler).__name__ else ():
                vars(sampler)[name] = _refilled(vars(sampler).get(name), value)


class _Opaque:
    """Stands for an attribute that is not kept, to tell whether it has been replaced or resized."""

    def __init__(self, value: Any) -> None:
        size = len(value) if type(value) in (list, dict, set) else None
        self.mark = None if is_generator(value) else (id(value), size)  # A generator is saved by itself.


def _is_kept(value: Any) -> bool:
    return type(value) in (type(None), bool, float, str) or _holds_integers(value)


def _holds_integers(value: Any) -> bool:
    """A container is judged by its ends."""
    if isinstance(value, (numpy.ndarray, numpy.generic)):
        return value.dtype.kind in "iu"
    if type(value) is torch.Tensor:
        return value.is_cpu and value.dtype in (torch.int64, torch.int32)
    if type(value) in (dict, defaultdict):
        return _holds_integers(list(value.values()))
    if type(value) in (list, tuple):
        return all(map(_holds_integers, (*value[:1], *value[-1:])))
    return type(value) is int


def _is_flat(items: Any) -> bool:
    return not items or not isinstance(items[0], Sized)


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        (copied := copy.copy(value)).update({key: _copied(item) for key, item in value.items()})
        return copied
    if type(value) in (list, tuple):
        return type(value)(value if _is_flat(value) else map(_copied, value))
    return value.clone() if isinstance(value, torch.Tensor) else copy.copy(value)


def _equal(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, _Opaque):
        return bool(one.mark == other.mark)
    if isinstance(one, dict):
        return list(one) == list(other) and _equal(list(one.values()), list(other.values()))
    if type(one) in (list, tuple) and not (_is_flat(one) and _is_flat(other)):
        return len(one) == len(other) and all(map(_equal, one, other))
    return bool(numpy.array_equal(one, other) if hasattr(one, "shape") else one == other)


def _compact(value: Any) -> Any:
    """numpy's integers become Python's, each of which would otherwise be stored with its type."""
    if isinstance(value, dict):
        (compact := copy.copy(value)).update({key: _compact(item) for key, item in value.items()})
        return compact
    if type(value) in (list, tuple):
        return type(value)(map(_compact, value))
    return int(value) if isinstance(value, numpy.integer) else value


def _refilled(own: Any, saved: Any) -> Any:
    """``own`` with the saved contents, where it can hold them: other code may share it."""
    if isinstance(own, list) and isinstance(saved, list):
        own[:] = saved
    elif isinstance(own, dict) and isinstance(saved, dict):
        own.clear()
        own.update(saved)
    elif type(own) is type(saved) and isinstance(own, (numpy.ndarray, torch.Tensor)) and own.shape == saved.shape:
        own[...] = saved
    else:
        return saved
    return own
