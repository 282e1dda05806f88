"""Schedulers that do not step as the user thinks. Each check returns its warning, or None."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from torch.optim import lr_scheduler

from torchere.internals.optimizers import inner_schedulers
from torchere.optimization.optimizers import SchedulerConfig
from torchere.trainer.state import Progress

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer

_LENGTH_ATTRIBUTES = {
    lr_scheduler.OneCycleLR: "total_steps",
    lr_scheduler.CyclicLR: "total_size",
    lr_scheduler.CosineAnnealingLR: "T_max",
    lr_scheduler.CosineAnnealingWarmRestarts: "T_0",
    lr_scheduler.LinearLR: "total_iters",
    lr_scheduler.PolynomialLR: "total_iters",
}


def wrong_interval(config: SchedulerConfig, trainer: Trainer) -> str | None:
    """A schedule as long as the run's updates that steps by epoch, or the other way round."""
    scheduler, name, updates = config.scheduler, type(config.scheduler).__name__, trainer.estimated_stepping_batches
    per_epoch = trainer.num_training_batches / trainer.rounds_per_update
    if updates == math.inf or per_epoch <= 1:
        return None
    epochs, length = max(1, math.ceil(updates / per_epoch)), _length_of(scheduler)
    if config.interval == "step":
        if isinstance(scheduler, lr_scheduler.CosineAnnealingLR) and config.frequency == 1 and length == epochs > 1:
            return (
                f'The {name} is as long as the run\'s {epochs} epochs, but has "interval": "step", so the rate will '
                'swing up and down. Pass "interval": "epoch", or T_max=trainer.estimated_stepping_batches.'
            )
        return None
    if length is None:  # A function does not tell how long its schedule is.
        is_in_updates = isinstance(scheduler, lr_scheduler.LambdaLR) and trainer.run.has_sized_a_schedule
    else:  # One that was worked out by hand may leave out the ranks or the accumulation.
        batches = (updates + epochs) * trainer.rounds_per_update * trainer.world_size
        is_in_updates = epochs + 1 < length and 0.75 * updates <= length <= batches
    if not (is_in_updates and config.has_default_interval):
        return None
    return (
        f"The {name} is sized for about {updates} updates, but steps once an epoch, {epochs} times in all. Return it "
        'as {"scheduler": ..., "interval": "step"}, or say "interval": "epoch" if that is meant.'
    )


def _length_of(scheduler: Any) -> float | None:
    if parts := [length for length in map(_length_of, inner_schedulers(scheduler)) if length is not None]:
        return sum(parts) if isinstance(scheduler, lr_scheduler.SequentialLR) else max(parts)
    return next(
        (getattr(scheduler, name) for cls, name in _LENGTH_ATTRIBUTES.items() if isinstance(scheduler, cls)), None
    )


def never_stepped(config: SchedulerConfig, progress: Progress) -> str | None:
    """For manual optimisation, where an ``"interval"`` shows that the user counts on the Trainer."""
    was_due = (progress.updates if config.interval == "step" else progress.epoch) > config.frequency
    if config.has_default_interval or not was_due or getattr(config.scheduler, "last_epoch", None) != 0:
        return None
    return (
        f'The {type(config.scheduler).__name__} never stepped. With automatic_optimization = False its "interval" '
        "means nothing to the Trainer: call self.lr_schedulers().step() yourself."
    )
