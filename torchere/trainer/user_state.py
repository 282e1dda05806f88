"""What users' code changes beside the weights: the optimizers' settings, and lists of collected outputs."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchere.data.nesting import map_tensors, move_to_device, tensors_in
from torchere.plain_values import NotPlainError, from_plain, to_plain

if TYPE_CHECKING:
    from torchere.module import Module
    from torchere.trainer.trainer import Trainer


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


def list_lengths(module: Module) -> dict[str, int]:
    return {name: len(value) for name, value in vars(module).items() if type(value) is list and name[0] != "_"}


def collected_outputs(module: Module, lengths_at_start: dict[str, int]) -> dict[str, Any]:
    """The module's lists that were empty as the epoch began, which ``on_train_epoch_end`` is likely to read."""
    collected = {}
    for name, length in list_lengths(module).items():
        if length and not lengths_at_start.get(name):
            items = getattr(module, name)
            with suppress(NotPlainError):
                plain = to_plain(map_tensors(items, lambda tensor: tensor.detach().to("cpu", copy=True)))
                collected[name] = {"items": plain, "on_device": not all(t.is_cpu for t in tensors_in(items))}
    return collected


def set_collected_outputs(module: Module, of_ranks: list[dict[str, Any]], device: torch.device) -> None:
    for name in {name for collected in of_ranks for name in collected}:
        saved = [collected[name] for collected in of_ranks if name in collected]
        items = [item for part in saved for item in from_plain(part["items"])]
        setattr(module, name, move_to_device(items, device) if saved[0]["on_device"] else items)
