"""Rounds in which some ranks have no batch: giving them a dummy batch, and bringing them level afterwards."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from torchere.batches.nesting import map_movables, move_to_device
from torchere.data.distributed_loader import NO_BATCH
from torchere.errors import RankError, add_note
from torchere.strategies import TrainingTypePlugin
from torchere.trainer.snapshots import Snapshot
from torchere.trainer.snapshots.module_state import Attributes, Buffers, MetricObjects, attributes_of
from torchere.trainer.snapshots.random_state import RandomState
from torchere.trainer.snapshots.training_state import OptimizerSettings

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer

T = TypeVar("T")


class UnevenGuard:
    """Runs users' code that other ranks sit out. A collective in it raises, where it would otherwise hang."""

    def __init__(self, strategy: TrainingTypePlugin) -> None:
        self._strategy = strategy
        self.batches_per_update: int | None = None
        """That of the fit, which changes what avoids uneven rounds."""
        self.is_active = False
        self.deferred_saves: list[tuple[Any, ...]] = []
        """The arguments of the step's calls of ``save_checkpoint``, which all ranks make once the round is over."""

    def call(self, function: Callable[..., T], *args: Any) -> T:
        self.is_active = True
        try:
            with self._strategy.uneven_round():
                return function(*args)
        except RankError as error:
            if self.batches_per_update:
                add_note(
                    error,
                    f"With batches_per_update={self.batches_per_update}, drop_last=True does not even out the ranks. "
                    "The number of ranks must divide it, and each loader's batches, as limit_*_batches can ensure.",
                )
            raise
        finally:
            self.is_active = False


class UnevenBatches:
    """A rank without a batch is idle, and copies from the first that has one. All ranks use this together."""

    def __init__(self, strategy: TrainingTypePlugin, own_batch: Any) -> None:
        self._strategy = strategy
        self._own_batch = own_batch
        self.is_idle = own_batch is NO_BATCH
        # Rank 0 nearly always has a batch, and a sum, unlike a gather, is as small on any number of ranks.
        (first_is_idle,) = strategy.agree([self.is_idle and strategy.global_rank == 0])
        self._source = strategy.gather_objects(self.is_idle, "an uneven round").index(False) if first_is_idle else 0

    @cached_property
    def batch(self) -> Any:
        """This rank's own, or a dummy batch. That is sent when it is first asked for."""
        return self.own_or_copy(self._own_batch)

    def own_or_copy(self, own: Any) -> Any:
        """``own``; on an idle rank, a copy of the source rank's."""
        strategy, copied = self._strategy, None
        if strategy.global_rank == self._source:
            copied = move_to_device(map_movables(own, _independent_copy), torch.device("cpu"))
        copied = strategy.broadcast(copied, self._source)
        return strategy.batch_to_device(copied) if self.is_idle else own


class UnevenRound(UnevenBatches):
    """Adds what an idle rank of a Trainer needs."""

    def __init__(self, trainer: Trainer, own_batch: Any) -> None:
        super().__init__(trainer.strategy, own_batch)
        self._trainer = trainer

    def around_hook(self) -> AbstractContextManager[None]:
        return dummy_hook(self._trainer, self.batch) if self.is_idle else nullcontext()

    def catch_up(self, guard: UnevenGuard) -> None:
        """An idle rank did not run the step, which may have set a learning rate or changed weights itself.

        So it takes the source rank's weights, buffers, optimizer settings and scheduler states, and joins in any
        checkpoint that the step asked for.
        """
        trainer = self._trainer
        settings = OptimizerSettings(trainer.optimizers, trainer.lr_scheduler_configs)
        state, saves = trainer.strategy.broadcast((settings.state_dict(), guard.deferred_saves), self._source)
        trainer.strategy.copy_module_state(self._source)
        if self.is_idle:
            settings.load_state_dict(state)
        guard.deferred_saves = []
        for save in saves:
            trainer.save_checkpoint(*save)


def _independent_copy(movable: Any) -> Any:
    """An object's own ``to`` may move it in place. Unlike ``deepcopy``, pickle takes tensors that have a graph."""
    return movable.detach().clone() if isinstance(movable, torch.Tensor) else pickle.loads(pickle.dumps(movable))


@contextmanager
def explaining_idleness(rank: int, loader_names: Sequence[str]) -> Iterator[None]:
    """Around the hooks that end an epoch, in which those loaders had no batch for this rank."""
    try:
        yield
    except Exception as error:
        if loader_names:
            add_note(
                error,
                f"Rank {rank} was idle: the {loader_names[0]} has fewer batches than there are ranks, so what its "
                "steps collect is empty here. Allow for that in this hook, log in the step, or use smaller batches.",
            )
        raise


@contextmanager
def dummy_hook(trainer: Trainer, batch: Any) -> Iterator[None]:
    """Around a hook that is shown a dummy batch. What it logs, or adds to a metric, counts for nothing."""
    metrics = trainer.metrics
    with Snapshot(MetricObjects(trainer.lightning_module), metrics), metrics.collecting(trainer.training, writes=False):
        metrics.batch, trainer.batch_is_borrowed = (batch, None, None), True
        try:
            yield
        finally:
            trainer.batch_is_borrowed = False


@contextmanager
def dummy_step(trainer: Trainer, batch: Any) -> Iterator[None]:
    """Around a step on a dummy batch. Buffers, random state and collected outputs also stay as they were."""
    module = trainer.lightning_module
    parts = (RandomState(trainer.accelerator), Attributes(module, attributes_of(module)), Buffers(module))
    with Snapshot(*parts), dummy_hook(trainer, batch):
        yield
