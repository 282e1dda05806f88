"""Reading checkpoints of formats 1 and 2.

They list the loaders' state by position and not by path, and they do not say which hooks were still due.
"""

import random
from collections.abc import Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

import numpy
import torch

from torchere.callbacks import ModelCheckpoint, WeightAveraging
from torchere.checkpoint_format import loops_in
from torchere.data.distributed_loader import DistributedLoader
from torchere.data.loaders import samplers_of
from torchere.trainer.hook_table import Hooks
from torchere.trainer.loaders import Loaders
from torchere.trainer.state import TRAIN, VALIDATE, Progress


def due_hooks(checkpoint: dict[str, Any], hooks: Hooks) -> dict[str, list[str]]:
    """In these formats ModelCheckpoint and WeightAveraging note in their own state what they last acted on."""
    progress = Progress(**loops_in(checkpoint)["progress"])
    latest = {
        "on_train_round_end": ("step", progress.global_step),
        "on_validation_end": ("validation", progress.validated_at),
    }
    if progress.epoch_is_over:
        latest["monitors"] = ("epoch", progress.epoch)

    def seen_by(owner: Any) -> dict[str, int]:
        if isinstance(owner, WeightAveraging):
            return {"step": checkpoint.get("averaged_at_step", progress.global_step)}
        is_saver = isinstance(owner, ModelCheckpoint)
        seen: dict[str, int] = checkpoint["callbacks"].get(owner.state_key, {}).get("seen", {}) if is_saver else {}
        return seen

    due = {}
    for name, (event, count) in latest.items():
        listeners = hooks.in_checkpoints[name].listeners
        if keys := [key for key, (owner, _) in listeners.items() if seen_by(owner).get(event, count) < count]:
            due[name] = keys
    return due


def with_generators_by_path(random_state: dict[str, Any], loaders: Loaders) -> dict[str, Any]:
    migrated = dict(random_state)
    for stage in (TRAIN, VALIDATE):
        if "generators" in (saved := random_state[stage.name]):
            migrated[stage.name] = saved | {
                "generators_by_path": generators_by_path(saved["generators"], loaders[stage])
            }
    return migrated


def generators_by_path(states: list[Any], loaders: Sequence[DistributedLoader]) -> list[dict[str, Any]]:
    """For each loader. The positions are those in which the search of format 2 came upon the generators."""
    shuffling = [(index, generator) for index, each in enumerate(loaders) for generator in _shuffling(each.loader)]
    others = [(index, generator) for index, each in enumerate(loaders) for generator in _others(each.loader)]
    by_path: list[dict[str, Any]] = [{} for _ in loaders]
    for (index, generator), state in zip(shuffling + others, states, strict=False):
        state = (f"Generator {generator.device}", state) if isinstance(state, torch.Tensor) else state
        by_path[index] |= dict.fromkeys(loaders[index].parts.paths_of(generator), state)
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


def samplers_by_path(states: list[tuple[str, dict[str, Any]]], loader: DistributedLoader) -> dict[str, Any]:
    """Format 2 has the class name and the changed attributes of some of the loader's samplers, outermost first."""
    paths = {id(watched.target): path for path, watched in loader.parts.objects.items()}
    samplers, by_path = iter(samplers_of(loader.loader)), {}
    for name, attributes in states:
        sampler = next((sampler for sampler in samplers if type(sampler).__name__ == name), None)
        if id(sampler) in paths:
            by_path[paths[id(sampler)]] = {"class": name, "attributes": attributes}
    return by_path
