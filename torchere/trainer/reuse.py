"""One Trainer that fits one model after another, as in cross-validation."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from torchere.errors import warn
from torchere.module import Module
from torchere.trainer.state import Progress

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer


class LatestFit:
    """Which module the Trainer's counters stand for, and the limits that it was trained to."""

    def __init__(self, trainer: Trainer, module: Module) -> None:
        self._module = weakref.ref(module)
        self._limits = trainer.max_epochs, trainer.max_steps

    def hand_over(self, trainer: Trainer, module: Module, may_resume: bool) -> None:
        """Another module starts from 0, unless a limit has been changed, perhaps to train a loaded copy further."""
        if module is self._module() or not trainer.progress.total_rounds:
            return
        if may_resume or (trainer.max_epochs, trainer.max_steps) == self._limits:
            trainer.progress, trainer.final_record = Progress(), None
        elif trainer.is_global_zero:
            warn(
                f"This Trainer has fitted another model, and its limits have changed since. So this "
                f"{type(module).__name__} goes on from epoch {trainer.current_epoch} and step {trainer.global_step}. "
                "Use a new Trainer: alone to start from 0, or with ckpt_path to resume."
            )
