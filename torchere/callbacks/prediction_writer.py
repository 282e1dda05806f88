"""Writing predictions as they are made."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torchere import argument_checks as check
from torchere.argument_checks import checked
from torchere.callbacks.base import Callback
from torchere.errors import ConfigurationError
from torchere.hooks import overrides
from torchere.module import Module

if TYPE_CHECKING:
    from torchere.trainer import Trainer


class BasePredictionWriter(Callback):
    """Each rank writes its own predictions, and is told which samples of the dataset they belong to.

    ``write_interval`` is ``"batch"``, ``"epoch"`` or ``"batch_and_epoch"``. With ``"batch"`` and
    ``predict(return_predictions=False)``, nothing is kept in memory.
    """

    write_interval: str = checked(check.choice, allowed=("batch", "epoch", "batch_and_epoch"))

    def __init__(self, write_interval: str = "batch") -> None:
        self.write_interval = write_interval

    def write_on_batch_end(
        self,
        trainer: Trainer,
        pl_module: Module,
        prediction: Any,
        batch_indices: Sequence[int] | None,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int,
    ) -> None:
        """``batch_indices`` is None if the loader has no sampler."""

    def write_on_epoch_end(
        self, trainer: Trainer, pl_module: Module, predictions: Sequence[Any], batch_indices: Sequence[Any]
    ) -> None:
        """``predictions`` is a list for each loader if there are several; ``batch_indices`` always is."""

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        for moment in self.write_interval.split("_and_"):
            if not overrides(self, f"write_on_{moment}_end", BasePredictionWriter):
                raise ConfigurationError(
                    f"{type(self).__name__} has write_interval={self.write_interval!r}, so it must define "
                    f"write_on_{moment}_end."
                )

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: Module,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if "batch" in self.write_interval:
            indices = trainer.predictions.latest_indices
            self.write_on_batch_end(trainer, pl_module, outputs, indices, batch, batch_idx, dataloader_idx)

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        if "epoch" in self.write_interval:
            outputs = trainer.predictions.outputs
            self.write_on_epoch_end(
                trainer, pl_module, outputs[0] if len(outputs) == 1 else outputs, trainer.predictions.indices
            )
