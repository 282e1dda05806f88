"""What callbacks that act on a logged value have in common."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from torchere import argument_checks as check
from torchere.argument_checks import checked
from torchere.callbacks.base import Callback
from torchere.module import Module

if TYPE_CHECKING:
    from torchere.trainer import Trainer


class Monitor(Callback):
    """Watches the value logged as ``monitor``, where lower (``mode="min"``) or higher is better.

    Setting either to something else forgets the scores so far, which would no longer compare.
    """

    monitors_metrics = True

    def _checked_target(self, name: str, value: Any) -> Any:
        value = check.choice(self, name, value, ("min", "max")) if name == "mode" else self._checked_monitor(value)
        if vars(self).get(name, value) != value:
            vars(self)[name] = value
            self._forget_scores()
        return value

    monitor: str | None = checked(_checked_target)
    mode: str = checked(_checked_target)
    _at_start: dict[str, Any] | None = None
    """The settings in ``state_key`` as training began. The script that resumes will look for the state under those."""
    _KEY_SETTINGS: tuple[str, ...] = ("monitor", "mode")

    def __init__(self, monitor: str | None, mode: str) -> None:
        self.monitor = monitor
        self.mode = mode

    def _checked_monitor(self, value: Any) -> Any:
        return check.text(self, "monitor", value, optional=True)

    def _forget_scores(self) -> None: ...

    def _key_settings(self) -> dict[str, Any]:
        return self._at_start or {name: getattr(self, name) for name in self._KEY_SETTINGS}

    @property
    def state_key(self) -> str:
        return self._generate_state_key(**self._key_settings())

    def state_dict(self) -> dict[str, Any]:
        """If a hook has switched to another value, the saved scores are that one's, and a resume must know."""
        target, at_start = {"monitor": self.monitor, "mode": self.mode}, self._key_settings()
        return {} if target.items() <= at_start.items() else {"switched_to": target}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "switched_to" in state_dict:
            self._at_start = self._key_settings()
            vars(self).update(state_dict["switched_to"])

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        if stage == "fit":
            self._at_start = None

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._at_start = self._key_settings()

    def badness(self, score: float) -> float:
        """Lower is better in either mode, and NaN is worst."""
        score = float(score)
        return math.inf if math.isnan(score) else score if self.mode == "min" else -score

    def read(self, trainer: Trainer, required: bool = True) -> float | None:
        """The value that all ranks agree on. None if validation may yet log it, or if it is not required."""
        assert self.monitor is not None
        return trainer.read_metric(self.monitor, type(self).__name__ if required else None)

    @staticmethod
    def acts_at_epoch_end(trainer: Trainer, choice: bool | None) -> bool:
        """Otherwise it acts after each validation run, which is right unless that is once an epoch, or never."""
        if choice is not None:
            return choice
        once_an_epoch = trainer.check_val_every_n_epoch == 1 and trainer.validates_at_epoch_end
        return once_an_epoch or not trainer.has_validation
