"""What a progress bar of the user's own asks about the run."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from torchere.computed import computed

if TYPE_CHECKING:
    from torchere.trainer import Trainer


class BatchCounts:
    """Each count is that of this rank, and is infinite for a loader without a length."""

    trainer: Trainer
    """From ``setup`` on."""
    _loader_index: int | None = None

    @computed
    def total_train_batches(self) -> float:
        """Of this epoch. Where only ``max_steps`` ends training, no more than are left until then."""
        trainer = self.trainer
        if trainer.max_steps < 0 or trainer.max_epochs not in (None, -1):
            return trainer.num_training_batches
        left = (trainer.max_steps - trainer.global_step) * trainer.rounds_per_update
        return min(trainer.num_training_batches, trainer.progress.rounds + left)

    @computed
    def total_val_batches(self) -> float:
        """Of all validation loaders, or 0 in an epoch without validation."""
        every = self.trainer.check_val_every_n_epoch if self.trainer.state.fn == "fit" else None
        return 0 if every and (self.trainer.current_epoch + 1) % every else sum(self.trainer.num_val_batches)

    @computed
    def total_val_batches_current_dataloader(self) -> float:
        trainer = self.trainer
        return self._of_current(trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches)

    @computed
    def total_test_batches_current_dataloader(self) -> float:
        return self._of_current(self.trainer.num_test_batches)

    @computed
    def total_predict_batches_current_dataloader(self) -> float:
        return self._of_current(self.trainer.num_predict_batches)

    def _of_current(self, counts: list[float]) -> float:
        return counts[self._loader_index or 0] if counts else math.inf

    def has_dataloader_changed(self, dataloader_idx: int) -> bool:
        """Call at the start of each batch of evaluation. It makes that loader the current one."""
        before, self._loader_index = self._loader_index, dataloader_idx
        return before != dataloader_idx

    def reset_dataloader_idx_tracker(self) -> None:
        self._loader_index = None
