"""Resuming a run in which a hook has replaced the optimizers or schedulers that ``configure_optimizers`` built.

Their state waits until the hooks that run again have had their turn, since those may put the same ones in place.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from torchere.checkpoint_format import with_plain_keys
from torchere.errors import CheckpointError
from torchere.optimization.optimizers import SchedulerConfig, bind, without_optimizer
from torchere.trainer.checkpointing.parameter_groups import added_groups

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer

Layout = dict[str, list[Any]]


def layout_of(module: nn.Module, optimizers: Sequence[Optimizer], configs: Sequence[SchedulerConfig]) -> Layout:
    """All that must match for a saved state to fit: classes, each group's parameters, and when schedulers step."""
    return {
        "classes": [_name_of(type(optimizer)) for optimizer in optimizers],
        "groups": added_groups(module, optimizers, [0] * len(optimizers)),
        "schedulers": [
            [type(config.scheduler).__qualname__, config.interval, not without_optimizer([config], optimizers)]
            for config in configs
        ],
    }


def _name_of(cls: type) -> str:
    is_torchs = getattr(torch.optim, cls.__name__, None) is cls
    return f"torch.optim.{cls.__name__}" if is_torchs else cls.__qualname__


def put_in_place(trainer: Trainer, saved: Layout) -> None:
    """Make the Trainer's lists fit ``saved``, or raise. torch's own optimizers can be built from their state alone."""
    module, present = trainer.lightning_module, list(trainer.optimizers)
    if not saved["schedulers"]:
        trainer.lr_scheduler_configs = []
    now, parameters = layout_of(module, present, []), with_plain_keys(dict(module.named_parameters()))
    optimizers = []
    for index, (name, groups) in enumerate(zip(saved["classes"], saved["groups"], strict=True)):
        is_there = now["classes"][index : index + 1] == [name]
        if is_there and now["groups"][index] == groups[: len(now["groups"][index])]:  # Further groups are added later.
            optimizers.append(present[index])
        elif name.startswith("torch.optim.") and all(each in parameters for group in groups for each in group):
            cls = getattr(torch.optim, name.removeprefix("torch.optim."))
            optimizers.append(cls([{"params": [parameters[each] for each in group]} for group in groups]))
        else:
            raise _misfit(trainer, f"the optimizer {name}")
    if len(optimizers) == len(present) and all(drives_one for *_, drives_one in saved["schedulers"]):
        bind(trainer.lr_scheduler_configs, present, optimizers)
    trainer.optimizers = optimizers
    if layout_of(module, optimizers, trainer.lr_scheduler_configs)["schedulers"] != saved["schedulers"]:
        raise _misfit(trainer, f"the scheduler {', '.join(name for name, *_ in saved['schedulers'])}")


def _misfit(trainer: Trainer, what: str) -> CheckpointError:
    return CheckpointError(
        f"Before {trainer.ckpt_path} was saved, a hook had put {what} in place, which this run does not have. Make "
        "the same replacement in on_train_start, where current_epoch and global_step are those of the checkpoint."
    )
