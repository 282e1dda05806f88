"""Keeping time, and stopping when it is up."""

from __future__ import annotations

import re
import time
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from torchere.callbacks.base import Callback
from torchere.errors import ConfigurationError
from torchere.module import Module

if TYPE_CHECKING:
    from torchere.trainer import Trainer

Duration = str | timedelta | dict[str, float]
"""``"DD:HH:MM:SS"``, a timedelta, or the keywords of one."""


class Timer(Callback):
    """Times ``"train"``, ``"validate"`` and ``"test"``, and stops training after ``duration``, resumed runs included.

    It looks at the clock after each ``"step"`` or each ``"epoch"``.
    """

    def __init__(self, duration: Duration | None = None, interval: str = "step", verbose: bool = True) -> None:
        if interval not in ("step", "epoch"):
            raise ConfigurationError(f'Timer(interval={interval!r}): choose "step" or "epoch".')
        self.duration = None if duration is None else _parse(duration)
        self.interval = interval
        self.verbose = verbose
        self._started: dict[str, float] = {}
        self._ended: dict[str, float] = {}
        self._trained_before = 0.0

    def start_time(self, stage: str = "train") -> float | None:
        return self._started.get(stage)

    def end_time(self, stage: str = "train") -> float | None:
        return self._ended.get(stage)

    def time_elapsed(self, stage: str = "train") -> float:
        end = self._ended.get(stage) or time.monotonic()
        return end - self._started.get(stage, end) + self._trained_before * (stage == "train")

    def time_remaining(self, stage: str = "train") -> float | None:
        return None if self.duration is None else self.duration.total_seconds() - self.time_elapsed(stage)

    def state_dict(self) -> dict[str, Any]:
        return {"time_elapsed": {stage: self.time_elapsed(stage) for stage in ("train", "validate", "test")}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._trained_before = state_dict["time_elapsed"]["train"]
        self._started.pop("train", None)

    def _start(self, trainer: Trainer, pl_module: Module) -> None:
        self._ended.pop(str(trainer.state.stage), None)
        self._started[str(trainer.state.stage)] = time.monotonic()
        if trainer.training:
            self._check(trainer)

    def _end(self, trainer: Trainer, pl_module: Module) -> None:
        self._ended[str(trainer.state.stage)] = time.monotonic()

    on_train_start = on_validation_start = on_test_start = _start
    on_train_end = on_validation_end = on_test_end = _end

    def on_train_round_end(self, trainer: Trainer, pl_module: Module) -> None:
        if self.interval == "step":
            self._check(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        self._check(trainer)

    def _check(self, trainer: Trainer) -> None:
        if (remaining := self.time_remaining()) is not None and remaining <= 0 and not trainer.should_stop:
            trainer.should_stop = True  # On this rank's clock. The others hear of it with the next update.
            trainer.say(f"Stopping: the time limit of {self.duration} is reached." if self.verbose else None)


def _parse(duration: Duration) -> timedelta:
    if isinstance(duration, (timedelta, dict)):
        return timedelta(**duration) if isinstance(duration, dict) else duration
    if not (match := re.fullmatch(r"(\d+):(\d+):(\d+):(\d+)", str(duration).strip())):
        raise ConfigurationError(f'The time limit {duration!r} is neither "DD:HH:MM:SS" nor a timedelta.')
    days, hours, minutes, seconds = map(int, match.groups())
    return timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
