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

_LOWER_IT = "Lower it, or pass check_val_every_n_epoch=None to count across epochs."


class ValidationSchedule:
    """Counts the training between two validation runs in rounds."""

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
        """The rounds, or updates, between two validation runs. None means once, at the end of the epoch."""
        interval, length = self._trainer.val_check_interval, self._epoch_length()
        if not self._loaders[VALIDATE] or self._trainer.validates_at_epoch_end:
            return None
        if isinstance(interval, timedelta):
            return 1  # After any round, if the time is up.
        if isinstance(interval, float):
            if length is None:
                raise ConfigurationError(
                    f"val_check_interval={interval} is a fraction of an epoch, but the training loader has no length. "
                    "Give it as a number of batches."
                )
            return max(1, int(length * interval))
        return self._from_batches(interval, (self._trainer.check_val_every_n_epoch and length) or math.inf)

    def _epoch_length(self) -> int | None:
        return self._loaders.train.full_length

    def _from_batches(self, batches: int, most: float) -> int:
        if batches > most:
            raise ConfigurationError(
                f"val_check_interval={batches}, but an epoch has only {most} batches on each rank. {_LOWER_IT}"
            )
        return batches

    def is_allowed(self) -> bool:
        """Whether this is an epoch with validation, and there has been training since the last."""
        every, progress = self._trainer.check_val_every_n_epoch, self._progress
        is_its_epoch = not every or (progress.epoch + 1) % every == 0
        return bool(self._loaders[VALIDATE]) and is_its_epoch and progress.validated_at < progress.total_rounds

    def is_due_within_epoch(self, interval: int) -> bool:
        return self._ends(interval) and self._done_in_epoch() > 0 and self.is_allowed()

    def is_due_at_epoch_end(self) -> bool:
        interval = self.interval()
        return (interval is None or self._ends(interval)) and self.is_allowed()

    def follows_this_round(self) -> bool:
        interval, is_last = self.interval(), self._progress.rounds == self._loaders.train.length
        return self.is_allowed() and (is_last if interval is None else self._ends(interval))

    def _ends(self, interval: int) -> bool:
        if isinstance(period := self._trainer.val_check_interval, timedelta):
            return self._time_is_up(period)
        return (self._done_in_epoch() if self._trainer.check_val_every_n_epoch else self._done_in_all()) % interval == 0

    def _done_in_epoch(self) -> int:
        return self._progress.rounds

    def _done_in_all(self) -> int:
        return self._progress.total_rounds

    def _time_is_up(self, period: timedelta) -> bool:
        """The ranks' clocks differ, so they decide together, once for each round."""
        if self._clock_read_at != self._progress.total_rounds:
            is_up = time.monotonic() - self._clock_started >= period.total_seconds()
            self._clock_read_at = self._progress.total_rounds
            self._time_was_up = self._trainer.strategy.reduce_boolean_decision(is_up, all=False)
        return self._time_was_up


class ValidationByUpdates(ValidationSchedule):
    """For ``batches_per_update``. It counts in updates, which unlike rounds are the same on any number of ranks."""

    def _epoch_length(self) -> int | None:
        return self._loaders.train.updates_per_epoch

    def _from_batches(self, batches: int, most: float) -> int:
        size = self._trainer.batches_per_update or 1
        updates, rest = divmod(batches, size)
        if rest:
            raise ConfigurationError(
                f"val_check_interval={batches} would validate partway through an update of batches_per_update={size}. "
                f"It counts the loader's batches: give a multiple of {size}, such as {(updates + 1) * size}."
            )
        if updates > most:
            raise ConfigurationError(
                f"val_check_interval={batches} is {updates} updates of batches_per_update={size}, but an epoch has "
                f"only {most}. {_LOWER_IT}"
            )
        return updates

    def is_due_at_epoch_end(self) -> bool:
        """Without a length, nothing tells a run that has resumed at this point how many updates the epoch had."""
        is_uncounted = self._trainer.check_val_every_n_epoch and self._epoch_length() is None
        return self.is_allowed() if is_uncounted else super().is_due_at_epoch_end()

    def _ends(self, interval: int) -> bool:
        return not self._trainer.updates.pending and super()._ends(interval)

    def _done_in_epoch(self) -> int:
        if self._progress.epoch_is_complete:  # Its rounds may be those of another number of ranks.
            return self._epoch_length() or 0
        return self._loaders.train.updates_after(self._progress.rounds)

    def _done_in_all(self) -> int:
        return self._progress.updates
