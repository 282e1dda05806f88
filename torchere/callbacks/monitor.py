"""What callbacks that act on a logged value have in common."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from torchere.callbacks.base import Callback
from torchere.errors import ConfigurationError

if TYPE_CHECKING:
    from torchere.trainer import Trainer


class Monitor(Callback):
    """Watches the value logged as ``monitor``, where lower (``mode="min"``) or higher is better."""

    monitors_metrics = True

    def __init__(self, monitor: str | None, mode: str) -> None:
        if mode not in ("min", "max"):
            raise ConfigurationError(f'{type(self).__name__}(mode={mode!r}): choose "min" or "max".')
        self.monitor = monitor
        self.mode = mode

    def badness(self, score: float) -> float:
        """Lower is better in either mode, and NaN is worst."""
        score = float(score)
        return math.inf if math.isnan(score) else score if self.mode == "min" else -score

    def read(self, trainer: Trainer, required: bool = True) -> float | None:
        """The value that all ranks agree on. None if validation may yet log it, or if it is not required."""
        assert self.monitor is not None
        return trainer.read_metric(self.monitor, type(self).__name__ if required else None)

    @staticmethod
    def acts_at_epoch_end(trainer: Trainer, choice: bool | None) -> bool:
        """Otherwise it acts after each validation run, which is right unless that is once an epoch, or never."""
        if choice is not None:
            return choice
        once_an_epoch = trainer.check_val_every_n_epoch == 1 and trainer.validates_at_epoch_end
        return once_an_epoch or not trainer.num_val_batches
