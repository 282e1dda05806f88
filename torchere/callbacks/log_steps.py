"""Which batches are logged, for callbacks that write to the loggers themselves."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchere.trainer import Trainer


def is_logged(trainer: Trainer, number: int) -> bool:
    """Whether this rank writes for the update or the evaluation batch of this number, counted from 1."""
    every = trainer.log_every_n_steps
    is_due = bool(every) and (number % every == 0 or trainer.should_stop)
    return is_due and trainer.is_global_zero and not trainer.sanity_checking


def update_of_ended_batch(trainer: Trainer) -> int:
    """In ``on_train_batch_end``: the index of the update that the batch belongs to, finished or not."""
    return trainer.progress.updates - (not trainer.updates.pending)
