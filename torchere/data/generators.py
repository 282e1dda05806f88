"""The random generators that a loader, its samplers and its dataset keep for themselves."""

import random
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy
import torch

from torchere.data.loaders import samplers_of
from torchere.plain_values import from_plain, to_plain

_DEPTH = 6  # Enough for a subset of a dataset with a list of transforms.
_WIDTH = 64  # A longer container holds data.


def shuffling_generators(loader: Any) -> list[torch.Generator]:
    """Those that torch's own classes take as ``generator``."""
    candidates = [getattr(owner, "generator", None) for owner in (loader, *samplers_of(loader))]
    return [generator for generator in candidates if isinstance(generator, torch.Generator)]


def is_generator(value: Any) -> bool:
    return type(value) in (torch.Generator, numpy.random.Generator, numpy.random.RandomState, random.Random)


class Drawer:
    """A generator of torch, numpy or ``random``, whose state is data that a checkpoint can hold."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator
        self._kind = f"{type(generator).__name__} {getattr(generator, 'device', '')}"

    def get_state(self) -> tuple[str, Any]:
        generator = self._generator
        if isinstance(generator, numpy.random.Generator):
            return self._kind, to_plain(generator.bit_generator.state)
        if isinstance(generator, numpy.random.RandomState):
            return self._kind, to_plain(generator.get_state(legacy=False))
        return self._kind, generator.getstate() if isinstance(generator, random.Random) else generator.get_state()

    def set_state(self, saved: tuple[str, Any]) -> None:
        generator, (kind, state) = self._generator, saved
        if kind != self._kind:  # The program has changed since.
            return
        if isinstance(generator, numpy.random.Generator):
            generator.bit_generator.state = from_plain(state)
        else:
            (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(from_plain(state))


def drawers_in(*owners: Any, besides: list[torch.Generator]) -> list[Drawer]:
    """The generators among the owners' attributes, and among theirs."""
    seen = set(map(id, besides))
    return [Drawer(generator) for owner in owners for generator in _search(owner, _DEPTH, seen)]


def _search(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    if id(value) in seen or isinstance(value, (type, ModuleType, FunctionType, torch.nn.Module)):
        return
    seen.add(id(value))
    if is_generator(value):
        yield value
    elif depth:
        is_container = type(value) in (list, tuple, dict)
        parts = value if is_container else getattr(value, "__dict__", {})
        if not is_container or len(parts) <= _WIDTH:
            for part in list(parts.values()) if hasattr(parts, "values") else parts:
                yield from _search(part, depth - 1, seen)
