"""Prediction, and putting the ranks' outputs back in the loader's order."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from torchere.batches.nesting import map_tensors, move_to_device
from torchere.callbacks import BasePredictionWriter
from torchere.distributed import mesh
from torchere.strategies import TrainingTypePlugin
from torchere.trainer.state import PREDICT

if TYPE_CHECKING:
    from torchere.data.distributed_loader import DistributedLoader
    from torchere.trainer.loops.evaluate import EvaluationLoop


@dataclass
class Predictions:
    """This rank's own, for a prediction writer. The lists hold a list for each loader, with an item for each batch."""

    outputs: list[list[Any]] = field(default_factory=list)
    indices: list[list[Any]] = field(default_factory=list)
    latest_indices: Any = None


def predict(loop: EvaluationLoop, returns: bool, gathers: bool) -> list[Any] | None:
    """With ``gathers``, rank 0 returns all batches' outputs and the other ranks their own."""
    from torchere.trainer.loops.uneven import explaining_idleness

    trainer, hooks, loaders = loop.trainer, loop.hooks.of[PREDICT], loop.loaders[PREDICT]
    trainer.state.stage = PREDICT.name
    writers = [callback for callback in trainer.callbacks if isinstance(callback, BasePredictionWriter)]
    keeps = returns or any("epoch" in writer.write_interval for writer in writers)
    mine = trainer.predictions = Predictions([[] for _ in loaders], [[] for _ in loaders])

    def keep(output: Any, loader: DistributedLoader, loader_index: int) -> None:
        mine.latest_indices = loader.indices
        if keeps:
            mine.outputs[loader_index].append(move_to_device(output, torch.device("cpu")))
            mine.indices[loader_index].append(loader.indices)

    with loop.evaluating(PREDICT):
        hooks.start()
        hooks.epoch_start()
        loop.run_batches(PREDICT, on_output=keep)
        with explaining_idleness(trainer.global_rank, loop.idle_for):
            hooks.epoch_end()
            hooks.end()
    trainer.predictions = Predictions()
    if not returns:
        return None
    outputs = mine.outputs
    if gathers and trainer.strategy.data_parallel_size > 1:
        outputs = [_interleaved(trainer.strategy, own) for own in outputs]
    return outputs[0] if len(outputs) == 1 else outputs


def _interleaved(strategy: TrainingTypePlugin, own: list[Any]) -> list[Any]:
    """Round by round, and rank by rank within a round, which is the order in which the batches were shared out."""
    # Cloned, because a pickled view brings all of its base along.
    gathered = strategy.gather_on_rank_zero((strategy.data_parallel_rank, map_tensors(own, torch.Tensor.clone)))
    if gathered is None:
        return own
    of_ranks = mesh.one_for_each_batch(gathered)
    return [outputs[index] for index in range(max(map(len, of_ranks))) for outputs in of_ranks if index < len(outputs)]
