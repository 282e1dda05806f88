"""Logging the device's load and memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from torchere import argument_checks as check
from torchere.accelerators import CPUAccelerator
from torchere.argument_checks import checked
from torchere.callbacks.base import Callback
from torchere.callbacks.log_steps import is_logged, update_of_ended_batch
from torchere.errors import ConfigurationError
from torchere.loggers.writing import write_metrics
from torchere.module import Module

if TYPE_CHECKING:
    from torchere.trainer import Trainer


class DeviceStatsMonitor(Callback):
    """Logs rank 0's ``accelerator.get_device_stats`` before and after each logged batch.

    The CPU's numbers need psutil. They are logged if ``cpu_stats`` is True, or if it is None and the run is on the CPU.
    """

    cpu_stats: bool | None = checked(check.flag, optional=True)

    def __init__(self, cpu_stats: bool | None = None) -> None:
        self.cpu_stats = cpu_stats
        self._evaluated = 0
        """Batches begun in this pass, over all loaders."""

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        if stage == "fit" and not trainer.loggers and not trainer.fast_dev_run:
            raise ConfigurationError(f"{type(self).__name__} has no logger to write to. Drop it, or drop logger=False.")

    def on_train_batch_start(self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int) -> None:
        step = trainer.progress.updates
        self._log(trainer, "on_train_batch_start", step + 1, step)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        step = update_of_ended_batch(trainer)
        self._log(trainer, "on_train_batch_end", step + 1, step)

    def on_validation_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._evaluated = 0

    def on_validation_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._evaluated += 1
        self._log_evaluation(trainer, "on_validation_batch_start")

    def on_validation_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._log_evaluation(trainer, "on_validation_batch_end")

    def on_test_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._evaluated = 0

    def on_test_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._evaluated += 1
        self._log_evaluation(trainer, "on_test_batch_start")

    def on_test_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._log_evaluation(trainer, "on_test_batch_end")

    def _log_evaluation(self, trainer: Trainer, hook: str) -> None:
        step = max(trainer.progress.updates - (trainer.state.fn == "fit"), 0)  # That of the pass's own metrics.
        self._log(trainer, hook, self._evaluated, step)

    def _log(self, trainer: Trainer, hook: str, number: int, step: int) -> None:
        if trainer.loggers and is_logged(trainer, number) and (stats := self._read(trainer)):
            for logger in trainer.loggers:
                prefix = f"{type(self).__qualname__}.{hook}{logger.group_separator}"
                write_metrics([logger], {prefix + name: value for name, value in stats.items()}, step)

    def _read(self, trainer: Trainer) -> dict[str, Any]:
        device = trainer.strategy.root_device
        if device.type == "cpu":
            return {} if self.cpu_stats is False else trainer.accelerator.get_device_stats(device)
        of_host = CPUAccelerator().get_device_stats(torch.device("cpu")) if self.cpu_stats else {}
        return trainer.accelerator.get_device_stats(device) | of_host
