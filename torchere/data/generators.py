"""What a loader's order and noise depend on beside the global generators: its own, and what its samplers keep."""

import io
import pickle
import random
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import numpy
import torch

from torchere.data.loaders import samplers_of
from torchere.plain_values import NotPlainError, from_plain, to_plain

_DEPTH = 6  # Enough for a subset of a dataset with a list of transforms.
_WIDTH = 64  # A longer container holds data.


def shuffling_generators(loader: Any) -> list[torch.Generator]:
    """Those that torch's own classes take as ``generator``."""
    candidates = [getattr(owner, "generator", None) for owner in (loader, *samplers_of(loader))]
    return [generator for generator in candidates if isinstance(generator, torch.Generator)]


class Drawer:
    """A generator of torch, numpy or ``random``, whose state is data that a checkpoint can hold."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator
        self._kind = f"{type(generator).__name__} {getattr(generator, 'device', '')}"

    def get_state(self) -> tuple[str, Any]:
        generator = self._generator
        if isinstance(generator, numpy.random.Generator):
            return self._kind, _with_lists(generator.bit_generator.state)
        if isinstance(generator, numpy.random.RandomState):
            return self._kind, _with_lists(generator.get_state(legacy=False))
        return self._kind, generator.getstate() if isinstance(generator, random.Random) else generator.get_state()

    def set_state(self, saved: tuple[str, Any]) -> None:
        generator, (kind, state) = self._generator, saved
        if kind != self._kind:  # The program has changed since.
            return
        if isinstance(generator, numpy.random.Generator):
            generator.bit_generator.state = state
        else:
            (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


class SamplerMemory:
    """The integers that a sampler of the user's keeps between epochs: a counter, or indices that it shuffles in place.

    Its state is those attributes that have changed since the loader was opened.
    """

    def __init__(self, sampler: Any, dataset: Any) -> None:
        self._sampler = sampler
        self._dataset = dataset
        self._at_first = self._attributes()

    def _attributes(self) -> dict[str, bytes]:
        attributes = getattr(self._sampler, "__dict__", {}).items()
        return {name: _pickled(v) for name, v in attributes if v is not self._dataset and _holds_integers(v)}

    def get_state(self) -> tuple[str, Any]:
        state: dict[str, Any] = {}
        for name, now in self._attributes().items():
            with suppress(NotPlainError):
                state |= {} if now == self._at_first.get(name) else {name: to_plain(pickle.loads(now))}
        return type(self._sampler).__name__, state

    def set_state(self, saved: tuple[str, Any]) -> None:
        kind, state = saved
        if kind == type(self._sampler).__name__:
            now = self._attributes()
            values = {name: pickle.loads(first) for name, first in self._at_first.items() if name in now}
            for name, value in (values | from_plain(state)).items():
                if (pickled := _pickled(value)) != now.get(name):
                    vars(self._sampler)[name] = pickle.loads(pickled)


def _pickled(value: Any) -> bytes:
    """A quick deep copy, and the same bytes for the same numbers."""
    pickler = pickle.Pickler(file := io.BytesIO())
    pickler.dispatch_table = {torch.Tensor: lambda tensor: (torch.from_numpy, (tensor.numpy(),))}
    pickler.dump(value)
    return file.getvalue()


def _holds_integers(value: Any) -> bool:
    """A long container is judged by its ends."""
    if isinstance(value, (numpy.ndarray, numpy.generic)):
        return value.dtype.kind in "iu"
    if type(value) is torch.Tensor:
        return value.is_cpu and value.dtype in (torch.int64, torch.int32)
    if type(value) in (dict, defaultdict):
        return getattr(value, "default_factory", None) in (None, list) and _holds_integers(list(value.values()))
    if type(value) in (list, tuple):
        return all(map(_holds_integers, (*value[:1], *value[-1:])))
    return type(value) is int


def memories_of(loader: Any) -> list[SamplerMemory]:
    users = (sampler for sampler in samplers_of(loader) if not type(sampler).__module__.startswith("torch"))
    return [SamplerMemory(sampler, getattr(loader, "dataset", None)) for sampler in users]


def drawers_in(*owners: Any, besides: list[torch.Generator]) -> list[Drawer]:
    """The generators among the owners' attributes, and among theirs."""
    seen = set(map(id, besides))
    return [Drawer(generator) for owner in owners for generator in _search(owner, _DEPTH, seen)]


def _search(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    if id(value) in seen or isinstance(value, (type, ModuleType, FunctionType, torch.nn.Module)):
        return
    seen.add(id(value))
    if type(value) in (torch.Generator, numpy.random.Generator, numpy.random.RandomState, random.Random):
        yield value
    elif depth:
        is_container = type(value) in (list, tuple, dict)
        parts = value if is_container else getattr(value, "__dict__", {})
        if not is_container or len(parts) <= _WIDTH:
            for part in list(parts.values()) if hasattr(parts, "values") else parts:
                yield from _search(part, depth - 1, seen)


def _with_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_lists(item) for key, item in state.items()}
    return state.tolist() if isinstance(state, numpy.ndarray) else state
