"""Keeping time, and stopping when it is up."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from torchere import argument_checks as check
from torchere.argument_checks import checked
from torchere.callbacks.overrides import ActsAfterRounds
from torchere.module import Module

if TYPE_CHECKING:
    from torchere.trainer import Trainer

Duration = str | timedelta | Mapping[str, float]
"""``"DD:HH:MM:SS"``, a timedelta, or the keywords of one."""


def checked_duration(owner: object, name: str, value: Any) -> timedelta | None:
    duration = None if value is None else _parse(value)
    if value is not None and duration is None:
        check.reject(owner, name, value, 'give "DD:HH:MM:SS", a timedelta, or its keywords, such as {"hours": 2}.')
    if duration is not None and duration < timedelta(0):
        check.reject(owner, name, value, "give a time that is not negative.")
    return duration


class Timer(ActsAfterRounds):
    """Times ``"train"``, ``"validate"`` and ``"test"``, and stops training after ``duration``, resumed runs included.

    It looks at the clock after each ``"step"`` or each ``"epoch"``.
    """

    duration: timedelta | None = checked(checked_duration)
    interval: str = checked(check.choice, allowed=("step", "epoch"))
    verbose: bool = checked(check.flag)

    def __init__(self, duration: Duration | None = None, interval: str = "step", verbose: bool = True) -> None:
        self.duration = duration  # type: ignore[assignment]
        self.interval = interval
        self.verbose = verbose
        self._start_afresh()

    def _start_afresh(self) -> None:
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
        self._ended.pop(_stage_of(trainer), None)
        self._started[_stage_of(trainer)] = time.monotonic()
        if trainer.training:
            self._check(trainer)

    def _end(self, trainer: Trainer, pl_module: Module) -> None:
        self._ended[_stage_of(trainer)] = time.monotonic()

    on_train_start = on_validation_start = on_test_start = _start
    on_train_end = on_validation_end = on_test_end = _end

    def on_train_round_end(self, trainer: Trainer, pl_module: Module) -> None:
        if self.interval == "step" and self._check(trainer):
            self._warn_if_batch_end_was_held_back(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        self._check(trainer)

    def _check(self, trainer: Trainer) -> bool:
        """Returns whether it has asked to stop."""
        if "train" not in self._started:  # A hook has added this callback to a running Trainer.
            self._started["train"] = time.monotonic()
        if (remaining := self.time_remaining()) is None or remaining > 0 or trainer.should_stop:
            return False
        trainer.should_stop = True  # On this rank's clock. The others hear of it with the next update.
        trainer.say(f"Stopping: the time limit of {self.duration} is reached." if self.verbose else None)
        return True


def _stage_of(trainer: Trainer) -> str:
    return "validate" if trainer.sanity_checking else str(trainer.state.stage)


def _parse(duration: Any) -> timedelta | None:
    """None if it is no duration."""
    if isinstance(duration, timedelta):
        return duration
    if isinstance(duration, Mapping):
        try:
            return timedelta(**duration)
        except (TypeError, ValueError, OverflowError):
            return None
    if not (match := re.fullmatch(r"(\d+):(\d+):(\d+):(\d+)", str(duration).strip())):
        return None
    days, hours, minutes, seconds = map(int, match.groups())
    return timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
