"""Stopping once a logged value no longer improves."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch

from torchere.callbacks.monitor import Monitor
from torchere.module import Module
from torchere.unsupported import refuse

if TYPE_CHECKING:
    from torchere.trainer import Trainer


class EarlyStopping(Monitor):
    """Stops after ``patience`` checks in which ``monitor`` did not improve by more than ``min_delta``.

    It also stops on a non-finite value, on one better than ``stopping_threshold``, and on one worse than
    ``divergence_threshold``. A check follows each validation run, or each epoch if there is no validation.
    """

    def __init__(
        self,
        monitor: str,
        min_delta: float = 0.0,
        patience: int = 3,
        verbose: bool = False,
        mode: str = "min",
        strict: bool = True,
        check_finite: bool = True,
        stopping_threshold: float | None = None,
        divergence_threshold: float | None = None,
        check_on_train_epoch_end: bool | None = None,
        log_rank_zero_only: bool = True,
    ) -> None:
        if not log_rank_zero_only:
            refuse("EarlyStopping(log_rank_zero_only=False)", "Leave it out: all ranks see the same value.")
        super().__init__(monitor, mode)
        self.min_delta = min_delta
        self.patience = patience
        self.verbose = verbose
        self.strict = strict
        self.check_finite = check_finite
        self.stopping_threshold = stopping_threshold
        self.divergence_threshold = divergence_threshold
        self.check_on_train_epoch_end = check_on_train_epoch_end
        self.best_score = torch.tensor(math.inf if mode == "min" else -math.inf)
        self.wait_count = 0
        self.stopped_epoch = 0
        self._score: float | None = None

    @property
    def state_key(self) -> str:
        return f"{type(self).__qualname__}{ {'monitor': self.monitor, 'mode': self.mode} }"

    def state_dict(self) -> dict[str, Any]:
        names = ("wait_count", "stopped_epoch", "best_score", "patience")
        return {name: getattr(self, name) for name in names} | {"score": self._score}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """``patience`` stays this run's, so that a resumed run can be given more."""
        vars(self).update({name: state_dict[name] for name in ("wait_count", "stopped_epoch", "best_score")})
        self._score = state_dict.get("score")

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        """A run that had stopped stays so."""
        if trainer.ckpt_path and self._score is not None and self._stop_if_due(trainer, self._score):
            trainer.say("That is where the saved run stopped. To train on, give EarlyStopping more room, or drop it.")

    def on_validation_end(self, trainer: Trainer, pl_module: Module) -> None:
        in_fit = trainer.state.fn == "fit" and not trainer.sanity_checking and not trainer.epoch_is_cut_short
        if in_fit and not self.acts_at_epoch_end(trainer, self.check_on_train_epoch_end):
            self._check(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        # An epoch that was cut short will be finished, and checked, by the run that resumes it.
        if trainer.progress.epoch_is_complete and self.acts_at_epoch_end(trainer, self.check_on_train_epoch_end):
            self._check(trainer)

    def _check(self, trainer: Trainer) -> None:
        score = None if trainer.fast_dev_run else self.read(trainer, self.strict)
        if score is None:
            return
        self._score = score
        has_improved = self.badness(score) + self.min_delta < self.badness(self.best_score.item())
        if not self._broken_bound(score):
            self.wait_count = 0 if has_improved else self.wait_count + 1
            self.best_score = torch.tensor(score, dtype=torch.float64) if has_improved else self.best_score
        if self._stop_if_due(trainer, score):
            self.stopped_epoch = trainer.current_epoch
        elif self.verbose and has_improved:
            trainer.say(f"{self.monitor} improved to {score:.4g}.")

    def _stop_if_due(self, trainer: Trainer, score: float) -> bool:
        reason = self._broken_bound(score)
        if not reason and self.wait_count >= max(1, self.patience):
            reason = f"after {self.wait_count} checks without improving on {self.best_score:.4g}"
        if reason:
            trainer.should_stop = True
            trainer.say(f"Stopping early: {self.monitor} is {score:.4g}, {reason}.")
        return bool(reason)

    def _broken_bound(self, score: float) -> str | None:
        badness = self.badness(score)
        if self.check_finite and not math.isfinite(score):
            return "which is not finite"
        if self.stopping_threshold is not None and badness < self.badness(self.stopping_threshold):
            return f"better than the stopping threshold {self.stopping_threshold}"
        if self.divergence_threshold is not None and badness > self.badness(self.divergence_threshold):
            return f"worse than the divergence threshold {self.divergence_threshold}"
        return None
