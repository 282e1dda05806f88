"""Stopping when the loss jumps."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import fsspec
from torch import Tensor

from torchere import argument_checks as check
from torchere.argument_checks import checked
from torchere.batches.step_output import loss_weight
from torchere.callbacks.base import Callback
from torchere.errors import warn
from torchere.module import Module
from torchere.plugins.io.base import Location

if TYPE_CHECKING:
    from torchere.trainer import Trainer


class TrainingSpikeException(RuntimeError):
    """The loss of the batch ``batch_idx`` was far worse than those before it, or was not finite."""

    def __init__(self, batch_idx: int, *args: Any) -> None:
        super().__init__(batch_idx, *args)
        self.batch_idx = batch_idx

    def __str__(self) -> str:
        return " ".join([f"The loss spiked in batch {self.batch_idx}.", *map(str, self.args[1:])])


class SpikeDetection(Callback):
    """Raises ``TrainingSpikeException`` on all ranks when the loss, taken over all ranks' batches, spikes.

    A spike is worse than the loss before it, and at least ``atol`` and ``rtol`` times the mean away from the mean of
    the last ``window`` losses. The first ``warmup`` batches of an epoch are not compared. With ``finite_only``, any NaN
    or infinity is a spike. The indices of the batch and of the one before go to ``exclude_batches_path``, which is a
    JSON file or a folder for ``skip_batches.json``.
    """

    mode: str = checked(check.choice, allowed=("min", "max"))
    window: int = checked(check.whole_number, least=1)
    warmup: int = checked(check.whole_number)
    atol: float | None = checked(check.real_number, optional=True)
    rtol: float | None = checked(check.real_number, optional=True)
    exclude_batches_path: Location | None = checked(check.path, optional=True)
    finite_only: bool = checked(check.flag)

    def __init__(
        self,
        mode: str = "min",
        window: int = 10,
        warmup: int = 1,
        atol: float | None = None,
        rtol: float | None = 2.0,
        exclude_batches_path: Location | None = None,
        finite_only: bool = True,
    ) -> None:
        self.mode, self.window, self.warmup, self.atol, self.rtol = mode, window, warmup, atol, rtol
        self.exclude_batches_path, self.finite_only = exclude_batches_path, finite_only
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.bad_batches: list[int] = []
        self._losses: list[float] = []

    @property
    def last_val(self) -> float:
        """The latest loss that was finite and no spike."""
        return self._losses[-1] if self._losses else 0.0

    def state_dict(self) -> dict[str, Any]:
        return {"losses": list(self._losses), "bad_batches": list(self.bad_batches)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._losses, self.bad_batches = list(state_dict.get("losses", ())), list(state_dict["bad_batches"])

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        loss = _loss_over_ranks(trainer, outputs)
        if loss is None:
            return
        if (self.finite_only and not math.isfinite(loss)) or (batch_idx >= self.warmup and self._is_spike(loss)):
            self._handle_spike(trainer, batch_idx)
        elif math.isfinite(loss):
            self._losses = [*self._losses, loss][-self.window :]

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        if not self._losses and not self.bad_batches and trainer.global_step and trainer.is_global_zero:
            warn(f"{type(self).__name__} has seen no finite loss, so it checked nothing. Return one from the step.")

    def _is_spike(self, loss: float) -> bool:
        if not self._losses or (loss <= self.last_val if self.mode == "min" else loss >= self.last_val):
            return False
        mean = sum(self._losses) / len(self._losses)
        return abs(loss - mean) >= max(abs(self.atol or 0), abs((self.rtol or 0) * mean))

    def _handle_spike(self, trainer: Trainer, batch_idx: int) -> None:
        self.bad_batches += [batch_idx - 1, batch_idx]
        path = os.fspath(self.exclude_batches_path or trainer.default_root_dir)
        path = path if path.endswith(".json") else os.path.join(path, "skip_batches.json")
        if trainer.is_global_zero:
            system, inner = fsspec.core.url_to_fs(path)
            system.makedirs(os.path.dirname(inner), exist_ok=True)
            system.write_text(inner, json.dumps(self.bad_batches))
        trainer.strategy.barrier()  # A rank that raises ends the job, so the file must be written by then.
        raise TrainingSpikeException(batch_idx, f"The batches to skip are listed in {path}.")


def _loss_over_ranks(trainer: Trainer, outputs: Any) -> float | None:
    """What one process would compute for all ranks' batches together. None if no rank has a loss."""
    loss: Any = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    mine = [0.0, 0.0]
    has_loss = isinstance(loss, Tensor) and not trainer.batch_is_borrowed
    if has_loss and (weight := loss_weight(outputs, trainer.metrics.samples_in_batch() or 1)):
        mine = [weight * float(loss.detach()), weight]
    total, weights = trainer.strategy.sum_data_parallel(mine)
    return total / weights if weights else None
