"""Stepping learning-rate schedulers."""

from collections.abc import Callable, Sequence

from torchere.hooks import overrides
from torchere.module import Module
from torchere.optimization.optimizers import SchedulerConfig


class Schedulers:
    """With manual optimisation the module steps its schedulers itself, and this is given none."""

    def __init__(
        self, configs: Sequence[SchedulerConfig], module: Module, read_metric: Callable[[str, str | None], float | None]
    ) -> None:
        self._configs = configs
        self._module = module
        self._read_metric = read_metric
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
                if (value := self._read_metric(config.monitor or "", reader)) is None:
                    continue
            if self._is_custom or value is not None:
                self._module.lr_scheduler_step(config.scheduler, value)
            else:
                config.scheduler.step()
