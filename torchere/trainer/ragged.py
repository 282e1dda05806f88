"""Rounds in which some ranks have no batch: lending them one, and bringing them level afterwards."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from torchere.data.feeds import NO_BATCH
from torchere.data.metric_objects import metric_states, set_metric_states
from torchere.data.nesting import map_tensors, move_to_device

if TYPE_CHECKING:
    from torchere.trainer.run import Run


def lend_batch(run: Run, batch: Any) -> Any:
    """For ranks that must run the step without a batch: a copy of the first batch of the round."""
    strategy = run.trainer.strategy
    source = strategy.gather_objects(batch is not NO_BATCH, "lending a batch").index(True)
    own = (
        map_tensors(move_to_device(batch, torch.device("cpu")), torch.clone) if strategy.global_rank == source else None
    )
    lent = strategy.broadcast(own, source)
    return strategy.batch_to_device(lent) if batch is NO_BATCH else None


@contextmanager
def leaving_no_trace(run: Run, batch: Any) -> Iterator[None]:
    """Around a step on a lent batch. Logs, metrics, buffers, random state and collected outputs stay as they were."""
    module, metrics = run.module, run.trainer.metrics
    states, latest = metric_states(module), metrics.latest()
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    attributes = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    undo = [step for value in attributes.values() for step in _undoing_changes_to(value)]
    with run.trainer.accelerator.isolated_random_state(), metrics.collecting(run.trainer.training, writes=False):
        metrics.batch = (batch, None, None)
        yield
    set_metric_states(module, states)
    metrics.set_latest(latest)
    for buffer, before in buffers:
        buffer.data.copy_(before)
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
