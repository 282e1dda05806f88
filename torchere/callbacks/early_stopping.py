"""Stopping once a logged value no longer improves."""

from __future__ import annotations

import math
from enum import Enum
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchere import argument_checks as check
from torchere.argument_checks import checked
from torchere.callbacks.monitor import Monitor
from torchere.errors import warn
from torchere.module import Module

if TYPE_CHECKING:
    from torchere.trainer import Trainer


class EarlyStoppingReason(Enum):
    """Checkpoints hold these numbers."""

    NOT_STOPPED = 0
    STOPPING_THRESHOLD = 1
    DIVERGENCE_THRESHOLD = 2
    PATIENCE_EXHAUSTED = 3
    NON_FINITE_METRIC = 4


class EarlyStopping(Monitor):
    """Stops after ``patience`` checks in which ``monitor`` did not improve by more than ``min_delta``.

    It also stops on a non-finite value, on one better than ``stopping_threshold``, and on one worse than
    ``divergence_threshold``. A check follows each validation run, or each epoch if there is no validation.
    A stop that has to wait for ``min_epochs`` or ``min_steps`` is called off if the value recovers meanwhile.
    """

    min_delta: float = checked(check.real_number)
    patience: float = checked(check.real_number, least=0)
    verbose: bool = checked(check.flag)
    strict: bool = checked(check.flag)
    check_finite: bool = checked(check.flag)
    stopping_threshold: float | None = checked(check.real_number, optional=True)
    divergence_threshold: float | None = checked(check.real_number, optional=True)
    check_on_train_epoch_end: bool | None = checked(check.flag, optional=True)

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
        super().__init__(monitor, mode)
        self.log_rank_zero_only: bool = check.flag(self, "log_rank_zero_only", log_rank_zero_only)
        """It changes nothing: all ranks see the same value, so rank 0 speaks for them."""
        self.min_delta = min_delta
        self.patience = patience
        self.verbose = verbose
        self.strict = strict
        self.check_finite = check_finite
        self.stopping_threshold = stopping_threshold
        self.divergence_threshold = divergence_threshold
        self.check_on_train_epoch_end = check_on_train_epoch_end
        self._forget_scores()
        self._check_thresholds()
        if self.min_delta < 0:
            warn(
                f"{type(self).__name__}(min_delta={min_delta!r}) counts a slightly worse value as an improvement. "
                "To ask for a least improvement, give a positive number, in either mode."
            )

    def _checked_monitor(self, value: Any) -> Any:
        return check.instance(self, "monitor", value, str, "the name of a logged value")

    def _check_thresholds(self) -> None:
        goal, limit = self.stopping_threshold, self.divergence_threshold
        if goal is not None and limit is not None and self.badness(goal) > self.badness(limit):
            fix = f"with mode={self.mode!r} and divergence_threshold={limit}, any value would stop training."
            check.reject(self, "stopping_threshold", goal, f"{fix} Swap the two, or change the mode.")

    def _forget_scores(self) -> None:
        self.best_score = torch.tensor(math.inf if self.mode == "min" else -math.inf)
        self.wait_count = 0
        self.stopped_epoch = 0
        self.stopping_reason = EarlyStoppingReason.NOT_STOPPED
        self.stopping_reason_message: str | None = None
        self._score: float | None = None
        self._is_deferred = False
        """Whether the latest check would have stopped training, but for ``min_epochs`` or ``min_steps``."""

    _start_afresh = _forget_scores

    def state_dict(self) -> dict[str, Any]:
        names = ("wait_count", "stopped_epoch", "best_score", "patience", "stopping_reason_message")
        own = {"score": self._score, "stopping_reason": self.stopping_reason.value}
        return {name: getattr(self, name) for name in names} | own | super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """``patience`` stays this run's, so that a resumed run can be given more."""
        super().load_state_dict(state_dict)
        vars(self).update({name: state_dict[name] for name in ("wait_count", "stopped_epoch", "best_score")})
        self._score = state_dict.get("score")
        self.stopping_reason = EarlyStoppingReason(state_dict.get("stopping_reason", 0))
        self.stopping_reason_message = state_dict.get("stopping_reason_message")

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._is_deferred &= stage != "fit"

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        """A run that had stopped stays so."""
        super().on_train_start(trainer, pl_module)
        self._is_deferred = False
        self.stopping_reason, self.stopping_reason_message = EarlyStoppingReason.NOT_STOPPED, None
        if not trainer.ckpt_path or not (reason := self._reason_to_stop()):
            return
        self._stop(trainer, reason)
        if not self._is_deferred:
            trainer.say("That is where the saved run stopped. To train on, give EarlyStopping more room, or drop it.")

    def on_validation_end(self, trainer: Trainer, pl_module: Module) -> None:
        in_fit = trainer.state.fn == "fit" and not trainer.sanity_checking and not trainer.epoch_is_cut_short
        if in_fit and not self.acts_at_epoch_end(trainer, self.check_on_train_epoch_end):
            self._run_early_stopping_check(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        # An epoch that was cut short will be finished, and checked, by the run that resumes it.
        if trainer.progress.epoch_is_complete and self.acts_at_epoch_end(trainer, self.check_on_train_epoch_end):
            self._run_early_stopping_check(trainer)

    # Subclasses that were written for Lightning call and override the next two under these names.

    def _run_early_stopping_check(self, trainer: Trainer) -> None:
        score = None if trainer.fast_dev_run else self.read(trainer, self.strict)
        if score is None:
            return
        self._check_thresholds()
        should_stop, reason = self._evaluate_stopping_criteria(torch.tensor(score, dtype=torch.float64))
        if should_stop:
            self.stopped_epoch = trainer.current_epoch
            self._stop(trainer, reason)
        elif self._is_deferred:
            self._is_deferred, self.stopped_epoch = False, 0
            trainer.say(f"{self.monitor} has recovered to {score:.4g}, so training will not stop early.")
        elif self.verbose:
            trainer.say(reason)

    def _evaluate_stopping_criteria(self, current: Tensor) -> tuple[bool, str | None]:
        """Count this score. Returns whether to stop, and what to tell the user."""
        score = self._score = float(current)
        has_improved = self.badness(score) + self.min_delta < self.badness(float(self.best_score))
        if not self._broken_bound(score):
            self.wait_count = 0 if has_improved else self.wait_count + 1
            self.best_score = torch.tensor(score, dtype=torch.float64) if has_improved else self.best_score
        if reason := self._reason_to_stop():
            return True, reason
        return False, f"{self.monitor} improved to {score:.4g}." if has_improved else None

    def _stop(self, trainer: Trainer, reason: str | None) -> None:
        """A deferred stop stays out of ``trainer.should_stop``, so that calling it off cancels nobody else's."""
        was_deferred = self._is_deferred
        self._is_deferred = not trainer.progress.has_reached(trainer.min_epochs, trainer.min_steps)
        if not self._is_deferred:
            trainer.should_stop = True
            self.stopping_reason, self.stopping_reason_message = self._kind_of_stop(), reason
            trainer.say(f"Stopping early: {reason}")
        elif not was_deferred:
            trainer.say(f"Stopping early once min_epochs and min_steps allow, unless the value recovers: {reason}")

    def _reason_to_stop(self) -> str | None:
        if (kind := self._kind_of_stop()) is EarlyStoppingReason.NOT_STOPPED:
            return None
        why = {
            kind.NON_FINITE_METRIC: "which is not finite",
            kind.STOPPING_THRESHOLD: f"better than the stopping threshold {self.stopping_threshold}",
            kind.DIVERGENCE_THRESHOLD: f"worse than the divergence threshold {self.divergence_threshold}",
            kind.PATIENCE_EXHAUSTED: f"after {self.wait_count} checks that did not improve on {self.best_score:.4g}",
        }
        return f"{self.monitor} is {self._score:.4g}, {why[kind]}."

    def _kind_of_stop(self) -> EarlyStoppingReason:
        if self._score is None:
            return EarlyStoppingReason.NOT_STOPPED
        is_out_of_patience = self.wait_count >= max(1, self.patience)
        otherwise = EarlyStoppingReason.PATIENCE_EXHAUSTED if is_out_of_patience else EarlyStoppingReason.NOT_STOPPED
        return self._broken_bound(self._score) or otherwise

    def _broken_bound(self, score: float) -> EarlyStoppingReason | None:
        badness = self.badness(score)
        if self.check_finite and not math.isfinite(score):
            return EarlyStoppingReason.NON_FINITE_METRIC
        if self.stopping_threshold is not None and badness < self.badness(self.stopping_threshold):
            return EarlyStoppingReason.STOPPING_THRESHOLD
        if self.divergence_threshold is not None and badness > self.badness(self.divergence_threshold):
            return EarlyStoppingReason.DIVERGENCE_THRESHOLD
        return None
