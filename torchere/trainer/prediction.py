"""Prediction, and putting the ranks' outputs back in the loader's order."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from torchere.batches.nesting import map_tensors, move_to_device
from torchere.callbacks import BasePredictionWriter
from torchere.data.distributed_loader import DistributedLoader
from torchere.trainer.evaluation import evaluating, run_batches
from torchere.trainer.state import PREDICT

if TYPE_CHECKING:
    from torchere.trainer.run import Run


@dataclass
class Predictions:
    """This rank's own, for a prediction writer. The lists hold a list for each loader, with an item for each batch."""

    outputs: list[list[Any]] = field(default_factory=list)
    indices: list[list[Any]] = field(default_factory=list)
    latest_indices: Any = None


def predict(run: Run, returns: bool, gathers: bool) -> list[Any] | None:
    """With ``gathers``, rank 0 returns all batches' outputs and the other ranks their own."""
    trainer, hooks, feeds = run.trainer, run.hooks.of[PREDICT], run.feeds[PREDICT]
    trainer.state.stage = PREDICT.name
    writers = [callback for callback in trainer.callbacks if isinstance(callback, BasePredictionWriter)]
    keeps = returns or any("epoch" in writer.write_interval for writer in writers)
    mine = trainer.predictions = Predictions([[] for _ in feeds], [[] for _ in feeds])

    def keep(output: Any, feed: DistributedLoader, loader_index: int, batch_index: int) -> None:
        mine.latest_indices = feed.indices
        if keeps:
            mine.outputs[loader_index].append(move_to_device(output, torch.device("cpu")))
            mine.indices[loader_index].append(feed.indices)

    with evaluating(run, PREDICT):
        hooks.start()
        hooks.epoch_start()
        run_batches(run, PREDICT, on_output=keep)
        hooks.epoch_end()
        hooks.end()
    trainer.predictions = Predictions()
    if not returns:
        return None
    outputs = [_interleaved(run, own) for own in mine.outputs] if gathers and trainer.world_size > 1 else mine.outputs
    return outputs[0] if len(outputs) == 1 else outputs


def _interleaved(run: Run, own: list[Any]) -> list[Any]:
    """Round by round, and rank by rank within a round, which is the order in which the batches were dealt."""
    # Cloned, because a pickled view brings all of its base along.
    of_ranks = run.trainer.strategy.gather_on_rank_zero(map_tensors(own, torch.Tensor.clone))
    if of_ranks is None:
        return own
    return [outputs[index] for index in range(max(map(len, of_ranks))) for outputs in of_ranks if index < len(outputs)]
