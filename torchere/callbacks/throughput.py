"""Logging how fast batches are worked through."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import torch

from torchere import argument_checks as check
from torchere.argument_checks import checked
from torchere.callbacks.base import Callback
from torchere.callbacks.log_steps import is_logged, update_of_ended_batch
from torchere.callbacks.peak_flops import get_available_flops
from torchere.callbacks.throughput_window import Throughput
from torchere.devices import has_streams
from torchere.errors import warn
from torchere.loggers.writing import write_metrics
from torchere.module import Module

if TYPE_CHECKING:
    from torchere.trainer import Trainer


@dataclass
class _Totals:
    time: float = 0.0
    batches: int = 0
    samples: int = 0
    lengths: int = 0


class ThroughputMonitor(Callback):
    """Logs rank 0's totals and rates for each stage, as ``train/samples`` and ``train/device/samples_per_sec``.

    The two functions give a batch's samples, and its items, such as tokens. The module's ``flops_per_batch`` gives the
    FLOPs. The keywords are ``Throughput``'s ``window_size``, ``separator`` and ``available_flops``. It waits for the
    GPU after every batch.
    """

    batch_size_fn: Callable[[Any], int] = checked(check.function)
    length_fn: Callable[[Any], int] | None = checked(check.function, optional=True)

    def __init__(
        self, batch_size_fn: Callable[[Any], int], length_fn: Callable[[Any], int] | None = None, **kwargs: Any
    ) -> None:
        for name in kwargs.keys() - {"window_size", "separator", "available_flops"}:
            check.reject(self, name, kwargs[name], "the other arguments are window_size, separator, available_flops.")
        self.batch_size_fn, self.length_fn, self.kwargs = batch_size_fn, length_fn, kwargs
        self.available_flops: float | None = Throughput(**kwargs).available_flops
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._totals: dict[str, _Totals] = defaultdict(_Totals)
        self._windows: dict[str, Throughput] = {}
        self._read_at: dict[str, float] = {}
        self._batches_in_pass = 0
        self._has_warned = False

    def state_dict(self) -> dict[str, Any]:
        return {"train": asdict(self._totals["train"])}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._totals["train"] = _Totals(**state_dict["train"])

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        if not trainer.global_step:
            self._totals["train"] = _Totals()
        self._start(trainer, "train")

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._count(trainer, "train", batch)
        if not trainer.updates.pending and is_logged(trainer, (step := update_of_ended_batch(trainer)) + 1):
            self._write(trainer, "train", step, epoch=trainer.current_epoch)

    def on_validation_start(self, trainer: Trainer, pl_module: Module) -> None:
        if trainer.state.fn == "fit":
            self._totals["validate"] = _Totals()
        self._start(trainer, "validate")

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._end_evaluation_batch(trainer, "validate", batch)

    def on_validation_end(self, trainer: Trainer, pl_module: Module) -> None:
        if "validate" in self._read_at and not trainer.sanity_checking:  # Training's clock leaves validation out.
            self._read_at["train"] = self._read_at["validate"]

    def on_test_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._start(trainer, "test")

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._end_evaluation_batch(trainer, "test", batch)

    def on_predict_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._start(trainer, "predict")

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._end_evaluation_batch(trainer, "predict", batch)

    def _start(self, trainer: Trainer, stage: str) -> None:
        if not trainer.is_global_zero or trainer.sanity_checking:
            return
        strategy = trainer.strategy
        given = self.kwargs.get("available_flops")
        self.available_flops = given or get_available_flops(strategy.root_device, strategy.compute_dtype)
        options: dict[str, Any] = self.kwargs | {"available_flops": self.available_flops}
        self._windows[stage] = Throughput(world_size=strategy.data_parallel_size, **options)
        self._read_at[stage], self._batches_in_pass = time.perf_counter(), 0

    def _end_evaluation_batch(self, trainer: Trainer, stage: str, batch: Any) -> None:
        if trainer.sanity_checking:
            return
        self._count(trainer, stage, batch)
        self._batches_in_pass += 1
        if is_logged(trainer, self._batches_in_pass):
            self._write(trainer, stage, self._totals[stage].batches)

    def _count(self, trainer: Trainer, stage: str, batch: Any) -> None:
        if not trainer.is_global_zero or trainer.batch_is_borrowed:
            return
        if stage not in self._windows:  # A hook has added this callback to a running Trainer.
            self._start(trainer, stage)
        if has_streams((device := trainer.strategy.root_device).type):
            torch.accelerator.synchronize(device)
        totals, now = self._totals[stage], time.perf_counter()
        totals.time += now - self._read_at[stage]
        self._read_at[stage] = now
        totals.batches += 1
        totals.samples += int(self.batch_size_fn(batch))
        totals.lengths += int(self.length_fn(batch)) if self.length_fn else 0
        lengths, flops = totals.lengths if self.length_fn else None, self._flops_per_batch(trainer)
        self._windows[stage].update(
            time=totals.time, batches=totals.batches, samples=totals.samples, lengths=lengths, flops=flops
        )

    def _flops_per_batch(self, trainer: Trainer) -> int | None:
        module, name = trainer.lightning_module, type(self).__name__
        if not self._has_warned:
            self._has_warned = True
            if not hasattr(module, "flops_per_batch"):
                warn(f"{name} logs no FLOPs. Set the module's flops_per_batch: to measure_flops(...), or to None.")
            elif not self.available_flops and trainer.strategy.root_device.type != "cpu":
                trainer.say(f"{name} does not know this device's peak, so it logs no mfu. Pass available_flops.")
        return getattr(module, "flops_per_batch", None)

    def _write(self, trainer: Trainer, stage: str, step: int, **more: float) -> None:
        if window := self._windows.get(stage):
            values = {f"{stage}{window.separator}{name}": value for name, value in window.compute().items()}
            trainer.metrics.for_loggers.update(values)
            write_metrics(trainer.loggers, values | more, step)
