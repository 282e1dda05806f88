"""When training is interrupted for validation."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from torchere.errors import ConfigurationError
from torchere.trainer.state import TRAIN, VALIDATE

if TYPE_CHECKING:
    from torchere.trainer.run import Run


def rounds_between_validations(run: Run) -> int | None:
    """None means once, at the end of the epoch."""
    interval, rounds = run.trainer.val_check_interval, run.feeds[TRAIN][0].full_length
    if not run.feeds[VALIDATE] or run.trainer.validates_at_epoch_end:
        return None
    if isinstance(interval, float):
        if rounds is None:
            raise ConfigurationError(
                f"val_check_interval={interval} is a fraction of an epoch, but the training loader has no length. "
                "Give it as a number of batches."
            )
        return max(1, int(rounds * interval))
    if run.trainer.check_val_every_n_epoch and interval > (rounds or math.inf):
        raise ConfigurationError(
            f"val_check_interval={interval}, but an epoch has only {rounds} batches on each rank. Lower it, or "
            "pass check_val_every_n_epoch=None to count across epochs."
        )
    return interval


def may_validate(run: Run) -> bool:
    """Whether this is an epoch with validation, and there has been training since the last."""
    every, progress = run.trainer.check_val_every_n_epoch, run.trainer.progress
    is_its_epoch = not every or (progress.epoch + 1) % every == 0
    return bool(run.feeds[VALIDATE]) and is_its_epoch and progress.validated_at < progress.total_rounds


def validation_is_due(run: Run, interval: int | None) -> bool:
    progress = run.trainer.progress
    if interval is None:
        return progress.epoch_is_complete and may_validate(run)
    is_within_epoch = 0 < progress.rounds != run.feeds[TRAIN][0].length  # After the last, schedulers step first.
    return _ends_interval(run, interval) and (is_within_epoch or progress.epoch_is_complete) and may_validate(run)


def validation_follows(run: Run) -> bool:
    interval = rounds_between_validations(run)
    is_last = run.trainer.progress.rounds == run.feeds[TRAIN][0].length
    return may_validate(run) and (is_last if interval is None else _ends_interval(run, interval))


def _ends_interval(run: Run, interval: int) -> bool:
    progress = run.trainer.progress
    return (progress.rounds if run.trainer.check_val_every_n_epoch else progress.total_rounds) % interval == 0
