"""Accumulating another number of batches in each epoch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torchere import argument_checks as check
from torchere.argument_checks import checked
from torchere.callbacks.base import Callback
from torchere.errors import ConfigurationError, warn
from torchere.hooks import overrides
from torchere.module import Module

if TYPE_CHECKING:
    from torchere.trainer import Trainer


class ManualOptimizationError(ConfigurationError, RuntimeError):
    """Programs written for Lightning expect a ``RuntimeError``."""


def _schedule(owner: object, name: str, value: Any) -> dict[int, int]:
    if not isinstance(value, Mapping) or not value:
        check.reject(owner, name, value, "give a dict from epochs to numbers of batches, such as {0: 8, 4: 2}.")
    return {0: 1} | {
        check.whole_number(owner, f"an epoch of {name}", epoch): check.whole_number(owner, f"{name}[{epoch}]", count, 1)
        for epoch, count in value.items()
    }


class GradientAccumulationScheduler(Callback):
    """``{0: 8, 4: 2}`` accumulates 8 batches from epoch 0 and 2 from epoch 4. Before the first entry it is 1."""

    scheduling: dict[int, int] = checked(_schedule)

    def __init__(self, scheduling: dict[int, int]) -> None:
        self.scheduling = scheduling
        self._is_in_charge = False

    @property
    def epochs(self) -> list[int]:
        return sorted(self.scheduling)

    def going_to_accumulate_grad_batches(self) -> bool:
        return max(self.scheduling.values()) > 1

    def get_accumulate_grad_batches(self, epoch: int) -> int:
        return self.scheduling[max((start for start in self.scheduling if start <= epoch), default=0)]

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        name = type(self).__name__
        if not pl_module.automatic_optimization:
            raise ManualOptimizationError(
                f"{name} has no effect with manual optimisation. Drop it, and accumulate in training_step."
            )
        if trainer.accumulate_grad_batches != 1:
            raise ConfigurationError(
                f"{name} would override Trainer(accumulate_grad_batches={trainer.accumulate_grad_batches}). Drop one."
            )
        if self.going_to_accumulate_grad_batches() and trainer.is_global_zero:
            self._warn_of_side_effects(trainer, pl_module)

    def _warn_of_side_effects(self, trainer: Trainer, module: Module) -> None:
        name = type(self).__name__
        if own := [hook for hook in ("optimizer_step", "optimizer_zero_grad") if overrides(module, hook, Module)]:
            warn(f"Under {name}, your {' and '.join(own)} will run once for each update, and not for each batch.")
        by_step = any(config.interval == "step" for config in trainer.lr_scheduler_configs)
        if by_step and trainer.run.has_sized_a_schedule:
            warn(
                f"The Trainer's estimate of the number of updates does not allow for {name}, so a schedule of that "
                "length will not reach its end. Add up each epoch's updates with get_accumulate_grad_batches."
            )

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        trainer.accumulate_grad_batches = self.get_accumulate_grad_batches(trainer.current_epoch)
        self._is_in_charge = True

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        self._hand_back(trainer)

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        self._hand_back(trainer)

    def _hand_back(self, trainer: Trainer) -> None:
        """Or the next ``fit`` would take the last epoch's number for the user's own."""
        if self._is_in_charge:
            trainer.accumulate_grad_batches, self._is_in_charge = 1, False
