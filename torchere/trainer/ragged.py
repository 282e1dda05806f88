"""Rounds in which some ranks have no batch: lending them one, and bringing them level afterwards."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from torchere.data.metric_objects import metric_states, set_metric_states
from torchere.data.nesting import map_tensors, move_to_device
from torchere.trainer.user_state import schedule_of, set_schedule

if TYPE_CHECKING:
    from torchere.trainer.run import Run


def lend(run: Run, own: Any, has_batch: bool) -> Any:
    """``own``; on a rank without a batch, a copy of that of the round's first rank."""
    strategy = run.trainer.strategy
    source = strategy.gather_objects(has_batch, "lending a batch").index(True)
    copied = None
    if strategy.global_rank == source:
        copied = move_to_device(map_tensors(own, lambda tensor: tensor.detach().clone()), torch.device("cpu"))
    lent = strategy.broadcast(copied, source)
    return own if has_batch else strategy.batch_to_device(lent)


@contextmanager
def unlogged(run: Run, batch: Any) -> Iterator[None]:
    """Around a hook that is shown a borrowed batch. What it logs, or adds to a metric, counts for nothing."""
    trainer, metrics = run.trainer, run.trainer.metrics
    states, latest = metric_states(run.module), metrics.latest()
    with metrics.collecting(trainer.training, writes=False):
        metrics.batch, trainer.batch_is_borrowed = (batch, None, None), True
        try:
            yield
        finally:
            trainer.batch_is_borrowed = False
    set_metric_states(run.module, states)
    metrics.set_latest(latest)


@contextmanager
def leaving_no_trace(run: Run, batch: Any) -> Iterator[None]:
    """Around a step on a borrowed batch. Buffers, random state and collected outputs also stay as they were."""
    module = run.module
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    attributes = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    undo = [step for value in attributes.values() for step in _undoing_changes_to(value)]
    with run.trainer.accelerator.isolated_random_state(), unlogged(run, batch):
        yield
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
    """An idle rank did not run the step, which may have set a learning rate or changed weights itself.

    So it takes the weights, buffers, optimizer settings and scheduler states of the first rank that did,
    and joins in any checkpoint that the step asked for.
    """
    trainer, strategy = run.trainer, run.trainer.strategy
    source = strategy.gather_objects(had_batch, "the end of a ragged round").index(True)
    schedule, saves = strategy.broadcast((schedule_of(trainer), run.deferred_saves), source)
    strategy.copy_module_state(source)
    if not had_batch:
        set_schedule(trainer, schedule)
    run.deferred_saves = []
    for save in saves:
        trainer.save_checkpoint(*save)
