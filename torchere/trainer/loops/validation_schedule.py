"""When training is interrupted for validation."""

from __future__ import annotations

import math
import time
from datetime import timedelta
from typing import TYPE_CHECKING

from torchere.errors import ConfigurationError
from torchere.trainer.loaders import Loaders
from torchere.trainer.state import VALIDATE

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer


class ValidationSchedule:
    def __init__(self, trainer: Trainer, loaders: Loaders) -> None:
        self._trainer = trainer
        self._progress = trainer.progress
        self._loaders = loaders
        self.is_outdated = False
        """Whether a setting was changed since ``follow_settings``."""
        self.restart_clock()

    def restart_clock(self) -> None:
        """A time as ``val_check_interval`` counts from the start of training, and from the end of each validation."""
        self._clock_started = time.monotonic()
        self._clock_read_at, self._time_was_up = self._progress.total_rounds, False

    def follow_settings(self) -> None:
        """A new ``limit_val_batches`` may switch validation on or off. All ranks call this together."""
        if self.is_outdated:
            self.is_outdated = False
            self._loaders.refresh(VALIDATE)

    def interval(self) -> int | None:
        """The rounds between two validation runs. None means once, at the end of the epoch."""
        interval, rounds = self._trainer.val_check_interval, self._loaders.train.full_length
        if not self._loaders[VALIDATE] or self._trainer.validates_at_epoch_end:
            return None
        if isinstance(interval, timedelta):
            return 1  # After any round, if the time is up.
        if isinstance(interval, float):
            if rounds is None:
                raise ConfigurationError(
                    f"val_check_interval={interval} is a fraction of an epoch, but the training loader has no length. "
                    "Give it as a number of batches."
                )
            return max(1, int(rounds * interval))
        if self._trainer.check_val_every_n_epoch and interval > (rounds or math.inf):
            raise ConfigurationError(
                f"val_check_interval={interval}, but an epoch has only {rounds} batches on each rank. Lower it, or "
                "pass check_val_every_n_epoch=None to count across epochs."
            )
        return interval

    def is_allowed(self) -> bool:
        """Whether this is an epoch with validation, and there has been training since the last."""
        every, progress = self._trainer.check_val_every_n_epoch, self._progress
        is_its_epoch = not every or (progress.epoch + 1) % every == 0
        return bool(self._loaders[VALIDATE]) and is_its_epoch and progress.validated_at < progress.total_rounds

    def is_due_within_epoch(self, interval: int) -> bool:
        return self._ends(interval) and self._progress.rounds > 0 and self.is_allowed()

    def is_due_at_epoch_end(self) -> bool:
        interval = self.interval()
        return (interval is None or self._ends(interval)) and self.is_allowed()

    def follows_this_round(self) -> bool:
        interval, is_last = self.interval(), self._progress.rounds == self._loaders.train.length
        return self.is_allowed() and (is_last if interval is None else self._ends(interval))

    def _ends(self, interval: int) -> bool:
        progress = self._progress
        if isinstance(period := self._trainer.val_check_interval, timedelta):
            return self._time_is_up(period)
        return (progress.rounds if self._trainer.check_val_every_n_epoch else progress.total_rounds) % interval == 0

    def _time_is_up(self, period: timedelta) -> bool:
        """The ranks' clocks differ, so they decide together, once for each round."""
        if self._clock_read_at != self._progress.total_rounds:
            is_up = time.monotonic() - self._clock_started >= period.total_seconds()
            self._clock_read_at = self._progress.total_rounds
            self._time_was_up = self._trainer.strategy.reduce_boolean_decision(is_up, all=False)
        return self._time_was_up
