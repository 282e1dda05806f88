"""The state of one object in a loader: what its ``state_dict`` says, and the attributes that have changed."""

import copy
from collections import defaultdict, deque
from collections.abc import Sized
from contextlib import suppress
from enum import Enum, auto
from typing import Any

import numpy
import torch

from torchere.batches.nesting import map_tensors
from torchere.data.cross_checks import checksum_of
from torchere.data.reachable import attributes_of
from torchere.internals.tensors import change_count
from torchere.plain_values import NotPlainError, from_plain, to_plain

Attributes = dict[str, Any]

_SCALARS = (type(None), bool, int, float, str)


class Kept(Enum):
    """Which attributes a checkpoint holds unasked. If any other has changed, it holds none, and the resume says so."""

    NOTHING = auto()
    SCALARS = auto()
    """For a stream, which may count its passes."""
    INDICES = auto()
    """Scalars, and containers of integers. For a sampler, which may also shuffle a list in place."""


class ObjectState:
    """Watches ``target`` from now on."""

    def __init__(self, target: Any, kept: Kept, uses_state_dict: bool) -> None:
        self.target, self.kept, self.uses_state_dict = target, kept, uses_state_dict
        self._at_first = self._attributes()

    def snapshot(self) -> tuple[Attributes, Any]:
        return self._attributes(), self._declared()

    def _attributes(self) -> Attributes:
        attributes = attributes_of(self.target).items()
        return {name: _copied(v) if self._keeps(v) else _Opaque(v, self.kept is Kept.INDICES) for name, v in attributes}

    def _keeps(self, value: Any) -> bool:
        return type(value) in _SCALARS or (self.kept is Kept.INDICES and _holds_integers(value))

    def _declared(self) -> Any:
        """A copy of its ``state_dict``. None if it has none, or if that is no plain data."""
        with suppress(NotPlainError):
            if self.uses_state_dict:
                return map_tensors(to_plain(self.target.state_dict()), lambda t: t.detach().to("cpu", copy=True))
        return None

    def _changed(self, attributes: Attributes) -> Attributes:
        first = self._at_first
        return {
            name: value for name, value in attributes.items() if name not in first or not _equal(value, first[name])
        }

    def state(self, snapshot: tuple[Attributes, Any]) -> dict[str, Any]:
        """The snapshot as a checkpoint holds it. It is empty if there is nothing to restore."""
        attributes, declared = snapshot
        changed = self._changed(attributes)
        if declared is not None:
            # load_state_dict may also set where the next pass begins. The scalars put that back as it was.
            scalars = {name: value for name, value in attributes.items() if type(value) in (bool, int)}
            return {"class": type(self.target).__name__, "state_dict": declared, "attributes": scalars}
        try:
            return {"class": type(self.target).__name__, "attributes": to_plain(_compact(changed))} if changed else {}
        except NotPlainError:  # Half a state is worse than none.
            return {}

    def unsaved(self) -> list[str]:
        """The names of the attributes that have changed, if no state holds them."""
        state = {} if self.kept is Kept.NOTHING else self.state(self.snapshot())
        names = [] if state else list(self._changed(self._attributes()))
        if self.kept is not Kept.NOTHING and "state_dict" not in state:  # An iterator moves on without a sign.
            names += [name for name, value in attributes_of(self.target).items() if hasattr(type(value), "__next__")]
        return [f"{type(self.target).__name__}.{name}" for name in names]

    def restore(self, state: dict[str, Any]) -> None:
        if state["class"] != type(self.target).__name__:  # The program has changed since.
            return
        if self.uses_state_dict and "state_dict" in state and not _equal(self._declared(), state["state_dict"]):
            self.target.load_state_dict(from_plain(copy.deepcopy(state["state_dict"])))
        own = attributes_of(self.target)
        for name, value in from_plain(state["attributes"]).items():
            object.__setattr__(self.target, name, _refilled(own.get(name), value))


class _Opaque:
    """Stands for an attribute that is not kept, to tell whether it has been replaced, resized or written to."""

    def __init__(self, value: Any, compares_contents: bool) -> None:
        kind = type(value)
        size = len(value) if issubclass(kind, (list, dict, set, deque)) else None
        is_array = kind is torch.Tensor or (kind is numpy.ndarray and compares_contents)
        contents = None if not is_array else checksum_of(value) if kind is numpy.ndarray else change_count(value)
        self.mark = (id(value), size, contents)


def _holds_integers(value: Any) -> bool:
    """A container is judged by its ends."""
    if issubclass(type(value), (numpy.ndarray, numpy.generic)):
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
