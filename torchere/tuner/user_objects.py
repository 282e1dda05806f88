"""All that a search may change in the user's objects, as a part of a ``Snapshot``.

A run's own snapshots hold values. A search also runs ``setup`` and first steps, which add layers, optimizer state and
hooks, so this notes which objects were where, and puts the same objects back.
"""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from operator import is_
from types import SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from torchere.data import generators
from torchere.data.loaders import samplers_of
from torchere.data.own_state import is_stateful
from torchere.data.reachable import Search, is_only_data
from torchere.datamodule import DataModule
from torchere.errors import warn
from torchere.internals.tensor_hooks import gradient_hooks
from torchere.loggers import Logger
from torchere.strategies import TrainingTypePlugin
from torchere.trainer import Trainer

Undo = Callable[[], object]

_HOLD_STATE = (nn.Module, Optimizer, LRScheduler, Sampler)
_HOLD_DATA = (DataModule, Dataset, DataLoader, SimpleNamespace)
_LARGE = 1000
"""In an object that holds data, a container or an array with more items is taken for samples, which do not change."""


class UserObjects:
    """The ``owners``, and the modules, optimizers, loaders, generators and stateful objects that they can reach."""

    def __init__(self, owners: Iterable[Any], loaders: Iterable[Any]) -> None:
        self._owners, self._loaders = [owner for owner in owners if owner is not None], list(loaders)

    def state_dict(self) -> list[Undo]:
        search = Search({"owners": self._owners, "loaders": self._loaders}, (), _is_left_out)
        if search.gave_up_at:
            warn("The model and its data hold too many objects to search, so tuning may leave a change in the deepest.")
        found = list(search.found.values())
        samplers = (sampler for each in found if isinstance(each, DataLoader) for sampler in samplers_of(each))
        named, notes = set(map(id, chain(self._owners, samplers))), _Notes()
        for each in found:
            kind = type(each)
            if generators.is_generator(each):
                notes.undos.append(partial(generators.set_raw_state, each, generators.raw_state_of(each)))
            elif issubclass(kind, _HOLD_STATE):
                notes.add_object(each, with_large=True)
            elif id(each) in named or issubclass(kind, _HOLD_DATA) or dataclasses.is_dataclass(kind):
                notes.add_object(each, with_large=False)
            elif is_stateful(kind):
                notes.undos.append(partial(_load_copy, each, copy.deepcopy(each.state_dict())))
        return notes.undos

    def load_state_dict(self, state: list[Undo]) -> None:
        for undo in state:
            undo()


def _is_left_out(value: Any) -> bool:
    return issubclass(type(value), (Trainer, TrainingTypePlugin, Logger)) or is_only_data(value)


def _load_copy(target: Any, state: Any) -> None:
    target.load_state_dict(copy.deepcopy(state))


class _Notes:
    def __init__(self) -> None:
        self.undos: list[Undo] = []
        self._seen: dict[int, Any] = {}

    def add_object(self, target: Any, with_large: bool) -> None:
        self.undos.append(partial(_restore_class, target, type(target)))
        self._add(getattr(target, "__dict__", None), with_large)
        if isinstance(target, nn.Module):  # A scripted one keeps these elsewhere.
            for tensor in chain(target.parameters(recurse=False), target.buffers(recurse=False)):
                self._add(tensor, with_large)

    def _add(self, value: Any, with_large: bool) -> None:
        if id(value) in self._seen or not isinstance(value, (Tensor, numpy.ndarray, dict, list, tuple, set, deque)):
            return
        is_wanted = with_large or _size_of(value) <= _LARGE
        if is_wanted:
            self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self.undos += [_TensorNote(value).restore] if is_wanted else []
        elif isinstance(value, numpy.ndarray):
            self.undos += [partial(numpy.copyto, value, value.copy())] if is_wanted and value.flags.writeable else []
        else:
            items = _items_of(value)
            self.undos.append(partial(_refill, value, items))
            for item in items if is_wanted else ():
                self._add(item, with_large)


def _size_of(value: Any) -> int:
    return (
        value.numel() if isinstance(value, Tensor) else value.size if isinstance(value, numpy.ndarray) else len(value)
    )


def _items_of(container: Any) -> list[Any]:
    """Of a dict, its keys and values in turn."""
    return list(chain.from_iterable(container.items()) if isinstance(container, dict) else container)


def _refill(container: Any, items: list[Any]) -> None:
    present = _items_of(container)
    if isinstance(container, tuple) or (len(present) == len(items) and all(map(is_, present, items))):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _restore_class(target: Any, kind: type) -> None:
    """A lazy layer and its parameters change their class as they are built."""
    if type(target) is not kind:
        target.__class__ = kind


class _TensorNote:
    """A tensor's memory and values, and what autograd keeps on it. The copy of the values is on the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._kind, self._data = tensor, type(tensor), tensor.data
        has_values = not (nn.parameter.is_lazy(tensor) or tensor.is_meta)
        self._values = tensor.detach().to("cpu", copy=True) if has_values else None
        self._requires_grad = tensor.requires_grad
        self._gradient = _TensorNote(tensor.grad) if tensor.is_leaf and tensor.grad is not None else None
        self._hooks = {key for hooks in gradient_hooks(tensor) for key in hooks}

    def restore(self) -> None:
        tensor = self._tensor
        with torch.inference_mode(self._values is not None and self._data.is_inference()):
            self._restore_data()
        if tensor.is_leaf:
            if tensor.requires_grad != self._requires_grad:
                tensor.requires_grad = self._requires_grad
            if self._gradient:
                self._gradient.restore()
            tensor.grad = self._gradient._tensor if self._gradient else None
        for hooks in gradient_hooks(tensor):
            for key in hooks.keys() - self._hooks:
                del hooks[key]
        _restore_class(tensor, self._kind)

    def _restore_data(self) -> None:
        data, values = self._data, self._values
        if values is not None and data.layout is not torch.strided:
            data = values.to(data.device, copy=True)
        elif values is not None:
            # An expanded tensor has one place in memory for many values, and cannot be written as a whole.
            once = tuple(slice(None) if stride else slice(1) for stride in data.stride())
            data[once].copy_(values[once])
        self._tensor.data = data
