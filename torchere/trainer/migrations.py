"""Reading the loaders' state in checkpoints of formats 1 and 2, which list it by position and not by path."""

import random
from collections.abc import Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

import numpy
import torch

from torchere.data.distributed_loader import DistributedLoader
from torchere.data.loaders import samplers_of


def generators_by_path(states: list[Any], feeds: Sequence[DistributedLoader]) -> list[dict[str, Any]]:
    """For each feed. The positions are those in which the search of format 2 came upon the generators."""
    shuffling = [(index, generator) for index, feed in enumerate(feeds) for generator in _shuffling(feed.loader)]
    others = [(index, generator) for index, feed in enumerate(feeds) for generator in _others(feed.loader)]
    by_path: list[dict[str, Any]] = [{} for _ in feeds]
    for (index, generator), state in zip(shuffling + others, states, strict=False):
        state = (f"Generator {generator.device}", state) if isinstance(state, torch.Tensor) else state
        by_path[index] |= dict.fromkeys(feeds[index].parts.paths_of(generator), state)
    return by_path


def _shuffling(loader: Any) -> list[torch.Generator]:
    candidates = [getattr(owner, "generator", None) for owner in (loader, *samplers_of(loader))]
    return [generator for generator in candidates if isinstance(generator, torch.Generator)]


def _others(loader: Any) -> list[Any]:
    seen = set(map(id, _shuffling(loader)))
    owners = (getattr(loader, "dataset", loader), *samplers_of(loader))
    return [generator for owner in owners for generator in _search(owner, 6, seen)]


def _search(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    """Its limits, and that it passes over subclasses of the generators, are part of format 2."""
    if id(value) in seen or isinstance(value, (type, ModuleType, FunctionType, torch.nn.Module)):
        return
    seen.add(id(value))
    if type(value) in (torch.Generator, numpy.random.Generator, numpy.random.RandomState, random.Random):
        yield value
    elif depth:
        is_container = type(value) in (list, tuple, dict)
        parts = value if is_container else getattr(value, "__dict__", {})
        if not is_container or len(parts) <= 64:
            for part in list(parts.values()) if hasattr(parts, "values") else parts:
                yield from _search(part, depth - 1, seen)


def samplers_by_path(states: list[tuple[str, dict[str, Any]]], feed: DistributedLoader) -> dict[str, Any]:
    """Format 2 has the class name and the changed attributes of some of the loader's samplers, outermost first."""
    paths = {id(watched.target): path for path, watched in feed.parts.objects.items()}
    samplers, by_path = iter(samplers_of(feed.loader)), {}
    for name, attributes in states:
        sampler = next((sampler for sampler in samplers if type(sampler).__name__ == name), None)
        if id(sampler) in paths:
            by_path[paths[id(sampler)]] = {"class": name, "attributes": attributes}
    return by_path
