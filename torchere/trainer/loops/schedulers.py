"""Stepping learning-rate schedulers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim import Optimizer

from torchere.errors import ConfigurationError, warn
from torchere.hooks import overrides
from torchere.module import Module
from torchere.optimization.optimizers import SchedulerConfig, without_optimizer

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer


class Schedulers:
    """With manual optimisation the module steps its schedulers itself, and this is given none."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._is_custom = overrides(self._module, "lr_scheduler_step", Module)
        self._latest_watched: dict[int, object] = {}
        self._may_warn_of_old_value = self._may_warn_of_no_value = trainer.is_global_zero

    def use(self, configs: Sequence[SchedulerConfig], optimizers: Sequence[Optimizer]) -> None:
        for scheduler in (config.scheduler for config in configs if not self._is_custom):
            if not hasattr(scheduler, "step"):
                raise ConfigurationError(
                    f"The scheduler {type(scheduler).__name__} has no step method. Override lr_scheduler_step on the "
                    "module, to say how it is stepped."
                )
        self.configs = configs
        self._left_behind = without_optimizer(configs, optimizers) if self._trainer.is_global_zero else []

    def step(self, interval: str, count: int, plateau: bool | None = None) -> None:
        """``count`` intervals are over. ``plateau`` selects only those that watch a value, or only the others."""
        if self._left_behind:
            self._warn_of_left_behind()
        for config in self.configs:
            if config.interval != interval or count % config.frequency or plateau == (not config.reduce_on_plateau):
                continue
            value = None
            if config.reduce_on_plateau and (value := self._watched_value(config)) is None:
                continue
            if self._is_custom or value is not None:
                self._module.lr_scheduler_step(config.scheduler, value)
            else:
                config.scheduler.step()

    def _watched_value(self, config: SchedulerConfig) -> float | None:
        name, monitor = type(config.scheduler).__name__, config.monitor or ""
        logged = self._trainer.metrics.for_callbacks.get(monitor)  # Each time that it is logged, it is a new tensor.
        if (
            self._may_warn_of_old_value
            and isinstance(logged, Tensor)
            and logged is self._latest_watched.get(id(config))
        ):
            self._may_warn_of_old_value = False
            warn(
                f"The {name} steps more often than {monitor!r} is logged, and takes each repeat of the old value for "
                'a lack of progress. Set its "interval" and "frequency" to how often that is logged.'
            )
        self._latest_watched[id(config)] = logged
        value = self._trainer.read_metric(monitor, name if config.strict else None)
        if value is None and not config.strict and self._may_warn_of_no_value:
            self._may_warn_of_no_value = False
            warn(f"The {name} does not step while {monitor!r} is not logged. Is that the right name?", RuntimeWarning)
        return value

    def _warn_of_left_behind(self) -> None:
        name, self._left_behind = type(self._left_behind[0].scheduler).__name__, []
        warn(
            f"The {name} drives an optimizer that is no longer in trainer.optimizers, so it has no effect. Assign "
            "trainer.lr_scheduler_configs too: new schedulers, or []."
        )
