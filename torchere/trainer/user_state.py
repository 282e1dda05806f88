"""What users' code changes beside the weights: optimizers' settings, frozen layers, attributes, collected outputs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torchere.batches.nesting import map_tensors, move_to_device, tensors_in
from torchere.checkpoint_format import with_plain_keys
from torchere.plain_values import NotPlainError, from_plain, to_plain

if TYPE_CHECKING:
    from torchere.module import Module
    from torchere.trainer.trainer import Trainer

_NOT_THE_USERS = {*vars(nn.Module()), "_toggled_off"}


def schedule_of(trainer: Trainer) -> dict[str, Any]:
    """A copy of the optimizers' settings and the schedulers' states."""
    groups = (group for optimizer in trainer.optimizers for group in optimizer.param_groups)
    schedule = {
        "groups": [{key: value for key, value in group.items() if key != "params"} for group in groups],
        "schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
    }
    copied: dict[str, Any] = map_tensors(schedule, lambda tensor: tensor.detach().to("cpu", copy=True))
    return copied


def set_schedule(trainer: Trainer, schedule: dict[str, Any]) -> None:
    groups = (group for optimizer in trainer.optimizers for group in optimizer.param_groups)
    for group, settings in zip(groups, schedule["groups"], strict=False):
        for key, value in settings.items():
            group[key] = group[key].copy_(value) if isinstance(group.get(key), Tensor) else value
    for config, state in zip(trainer.lr_scheduler_configs, schedule["schedulers"], strict=True):
        config.scheduler.load_state_dict(state)


def attributes_of(module: Module) -> dict[str, Any]:
    """Its plain Python attributes, less torch's and ours."""
    return {name: value for name, value in vars(module).items() if name not in _NOT_THE_USERS}


@contextmanager
def keeping_attributes(module: Module, names: Collection[str]) -> Iterator[None]:
    """These attributes, and the lists and dicts in them, are afterwards as they were."""
    attributes = {name: value for name, value in vars(module).items() if name in names}
    undo = [step for value in attributes.values() for step in _undoing_changes_to(value)]
    yield
    vars(module).update(attributes)
    for step in undo:
        step()


def _undoing_changes_to(value: Any) -> Iterator[Callable[[], Any]]:
    if isinstance(value, list):
        yield partial(value.__setitem__, slice(None), list(value))
    elif isinstance(value, dict):
        yield from (value.clear, partial(value.update, dict(value)))
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _undoing_changes_to(item)


def switches_of(module: Module) -> dict[str, bool]:
    """Which parameters are trainable, and which submodules are in training mode."""
    trainable = {name: parameter.requires_grad for name, parameter in module.named_parameters()}
    return with_plain_keys(trainable | {f"{name}.training": part.training for name, part in module.named_modules()})


def set_switches(module: Module, switches: dict[str, bool]) -> None:
    owners = dict(module.named_parameters()) | {f"{name}.training": part for name, part in module.named_modules()}
    for name, owner in with_plain_keys(owners).items():
        if name in switches:
            setattr(owner, "requires_grad" if isinstance(owner, Tensor) else "training", switches[name])


def list_lengths(module: Module) -> dict[str, int]:
    return {name: len(value) for name, value in attributes_of(module).items() if type(value) is list}


def collected_outputs(module: Module, lengths_at_start: dict[str, int]) -> tuple[dict[str, Any], list[str]]:
    """The module's lists that were empty as the epoch began, and the names of those among them that cannot be saved."""
    collected, unsaved = {}, []
    for name, length in list_lengths(module).items():
        if length and not lengths_at_start.get(name):
            items = getattr(module, name)
            try:
                plain = to_plain(map_tensors(items, lambda tensor: tensor.detach().to("cpu", copy=True)))
            except NotPlainError:
                unsaved.append(f"{type(module).__name__}.{name}")
            else:
                collected[name] = {"items": plain, "on_device": not all(t.is_cpu for t in tensors_in(items))}
    return collected, unsaved


def set_collected_outputs(module: Module, of_ranks: list[dict[str, Any]], device: torch.device) -> None:
    for name in {name for collected in of_ranks for name in collected}:
        saved = [collected[name] for collected in of_ranks if name in collected]
        items = [item for part in saved for item in from_plain(part["items"])]
        setattr(module, name, move_to_device(items, device) if saved[0]["on_device"] else items)
