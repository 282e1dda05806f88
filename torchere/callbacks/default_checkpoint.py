"""The checkpoints of a Trainer that was told nothing about them."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from torchere.callbacks.model_checkpoint import ModelCheckpoint
from torchere.module import Module

if TYPE_CHECKING:
    from torchere.trainer import Trainer


class DefaultCheckpoint(ModelCheckpoint):
    """What a Trainer has if it is given none. Where epochs take milliseconds, it saves once a second, and the last."""

    EPOCHS_ALWAYS_SAVED = 20
    LEAST_SECONDS_BETWEEN = 1.0

    @property
    def state_key(self) -> str:
        return super().state_key.replace(type(self).__qualname__, ModelCheckpoint.__qualname__)

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        if trainer.should_stop:  # As on max_time, which may come between two validation runs.
            self._save(trainer, monitor_is_due=False)
        trainer.run.writer.finish_write()

    def _save_if_epoch_is_due(self, trainer: Trainer) -> None:
        epochs = trainer.current_epoch + 1
        is_last = trainer.should_stop or epochs == trainer.max_epochs or 0 <= trainer.max_steps <= trainer.global_step
        is_late = time.monotonic() - self._saved_at_time >= self.LEAST_SECONDS_BETWEEN
        is_early = epochs <= self.EPOCHS_ALWAYS_SAVED
        if is_early or trainer.strategy.reduce_boolean_decision(is_last or is_late, all=False):
            super()._save_if_epoch_is_due(trainer)
