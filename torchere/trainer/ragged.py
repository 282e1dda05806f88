"""Rounds in which some ranks have no batch: lending them one, and bringing them level afterwards."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from torchere.batches.nesting import map_tensors, move_to_device
from torchere.data.distributed_loader import NO_BATCH
from torchere.metric_objects import metric_states, set_metric_states
from torchere.trainer.user_state import attributes_of, keeping_attributes, schedule_of, set_schedule

if TYPE_CHECKING:
    from torchere.trainer.run import Run


class RaggedRound:
    """The first rank that has a batch lends to those that have none. All ranks make one, and use it, together."""

    def __init__(self, run: Run, own_batch: Any) -> None:
        self._run = run
        self._own_batch = own_batch
        self.is_idle = own_batch is NO_BATCH
        self._lender = run.trainer.strategy.gather_objects(self.is_idle, "a ragged round").index(False)

    @cached_property
    def batch(self) -> Any:
        """This rank's batch, or the lender's. It is sent when first asked for."""
        return self.lend(self._own_batch)

    def lend(self, own: Any) -> Any:
        """``own``; on an idle rank, a copy of the lender's."""
        strategy, copied = self._run.trainer.strategy, None
        if strategy.global_rank == self._lender:
            copied = move_to_device(map_tensors(own, lambda tensor: tensor.detach().clone()), torch.device("cpu"))
        lent = strategy.broadcast(copied, self._lender)
        return strategy.batch_to_device(lent) if self.is_idle else own

    def around_hook(self) -> AbstractContextManager[None]:
        return unlogged(self._run, self.batch) if self.is_idle else nullcontext()

    def catch_up(self) -> None:
        """An idle rank did not run the step, which may have set a learning rate or changed weights itself.

        So it takes the lender's weights, buffers, optimizer settings and scheduler states, and joins in any
        checkpoint that the step asked for.
        """
        run, trainer = self._run, self._run.trainer
        schedule, saves = trainer.strategy.broadcast((schedule_of(trainer), run.deferred_saves), self._lender)
        trainer.strategy.copy_module_state(self._lender)
        if self.is_idle:
            set_schedule(trainer, schedule)
        run.deferred_saves = []
        for save in saves:
            trainer.save_checkpoint(*save)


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
    with (
        keeping_attributes(module, attributes_of(module)),
        run.trainer.accelerator.isolated_random_state(),
        unlogged(run, batch),
    ):
        yield
    for buffer, before in buffers:
        buffer.data.copy_(before)
