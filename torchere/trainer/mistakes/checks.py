"""When to look for which mistake."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torchere.errors import warn
from torchere.trainer.mistakes import schedules
from torchere.trainer.mistakes.elastic_launch import cannot_take_new_nodes
from torchere.trainer.mistakes.parameters import ReplacedParameters, ranks_differ

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer


class Mistakes:
    """The fit loop calls these methods on all ranks. None runs in an ordinary step."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._replaced = ReplacedParameters(self._module)
        self._has_started = False
        self._said: set[str] = set()

    def in_first_round(self) -> None:
        """Of each epoch, between the step and the update."""
        trainer = self._trainer
        self._warn(self._replaced.check(trainer.optimizers))
        if self._has_started:
            return
        self._has_started = True
        if trainer.batches_per_update:
            trainer.say(cannot_take_new_nodes())
        if not trainer.progress.updates:  # Later, ranks may differ by design, as under local SGD.
            self._warn(ranks_differ(self._module, trainer.strategy))
        for config in trainer.lr_scheduler_configs if self._module.automatic_optimization else ():
            self._warn(schedules.wrong_interval(config, trainer))

    def after_epoch(self, has_had_a_loss: bool) -> None:
        self._warn(self._replaced.check(self._trainer.optimizers))
        has_had_its_chance = self._has_started and self._trainer.progress.epoch_is_complete
        if has_had_its_chance and self._module.automatic_optimization and not has_had_a_loss:
            self._warn(
                "training_step has not returned a loss in a whole epoch, so nothing was trained. Return the loss, or "
                "set self.automatic_optimization = False if the step makes its own updates."
            )

    def after_training(self) -> None:
        trainer = self._trainer
        for config in trainer.lr_scheduler_configs if not self._module.automatic_optimization else ():
            self._warn(schedules.never_stepped(config, trainer.progress))

    def _warn(self, message: str | None) -> None:
        if message and message not in self._said and self._trainer.is_global_zero:
            self._said.add(message)
            warn(message)
