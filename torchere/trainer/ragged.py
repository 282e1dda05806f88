"""Bringing ranks that sat out a training round level with those that worked."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from torchere.data.nesting import move_to_device

if TYPE_CHECKING:
    from torchere.trainer.run import Run


def catch_up(run: Run, had_batch: bool) -> None:
    """An idle rank ran neither the step nor the batch hooks, which may set a learning rate or average weights.

    So it takes the weights, buffers, optimizer settings and scheduler states of the first rank that did,
    and joins in any checkpoint that a hook asked for.
    """
    trainer, strategy = run.trainer, run.trainer.strategy
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    source = strategy.gather_objects(had_batch, "the end of a ragged round").index(True)
    mine: Any = None
    if strategy.global_rank == source:
        settings = [{key: value for key, value in group.items() if key != "params"} for group in groups]
        mine = (
            move_to_device(settings, torch.device("cpu")),
            [s.state_dict() for s in schedulers],
            run.deferred_saves,
        )
    settings, states, saves = strategy.broadcast(mine, source)
    strategy.copy_module_state(source)
    if not had_batch:
        for group, setting in zip(groups, settings, strict=True):
            for key, value in setting.items():
                if hasattr(group.get(key), "copy_"):
                    group[key].copy_(value)
                else:
                    group[key] = value
        for scheduler, state in zip(schedulers, states, strict=True):
            scheduler.load_state_dict(state)
    run.deferred_saves = []
    for save in saves:
        trainer.save_checkpoint(*save)
