"""Stepping learning-rate schedulers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torchere.hooks import overrides
from torchere.module import Module

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer


class Schedulers:
    """With manual optimisation the module steps its schedulers itself, and this does nothing."""

    def __init__(self, trainer: Trainer, module: Module) -> None:
        self._trainer = trainer
        self._module = module
        self._configs = trainer.lr_scheduler_configs if module.automatic_optimization else []
        self._is_custom = overrides(module, "lr_scheduler_step", Module)
        self.any_per_step = any(config.interval == "step" for config in self._configs)

    def step(self, interval: str, count: int, plateau: bool | None = None) -> None:
        """``count`` intervals are over. ``plateau`` selects only those that watch a value, or only the others."""
        for config in self._configs:
            if config.interval != interval or count % config.frequency or plateau == (not config.reduce_on_plateau):
                continue
            value = None
            if config.reduce_on_plateau:
                reader = type(config.scheduler).__name__ if config.strict else None
                if (value := self._trainer.read_metric(config.monitor or "", reader)) is None:
                    continue
            if self._is_custom or value is not None:
                self._module.lr_scheduler_step(config.scheduler, value)
            else:
                config.scheduler.step()
