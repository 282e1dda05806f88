"""Saving checkpoints as training goes, and keeping the best."""

from __future__ import annotations

import copy
import os
import time
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchere.callbacks.checkpoint_names import fill_in
from torchere.callbacks.monitor import Monitor
from torchere.errors import ConfigurationError
from torchere.module import Module
from torchere.plugins.io.base import Location
from torchere.plugins.io.torch_io import file_system
from torchere.unsupported import CALLBACKS, refuse

if TYPE_CHECKING:
    from torchere.trainer import Trainer

_KEPT = ("current_score", "best_model_path", "best_model_score", "best_k_models", "last_model_path")


class ModelCheckpoint(Monitor):
    """Keeps the ``save_top_k`` checkpoints with the best ``monitor``; without one, the latest (-1 keeps all).

    It saves every ``every_n_epochs`` epochs (1), or every ``every_n_train_steps`` updates, or after each
    ``train_time_interval``. ``save_last`` also keeps the latest as ``last.ckpt``. An old file is deleted only
    once the new one is safe, and weights that are no longer finite are not saved.
    """

    FILE_EXTENSION = ".ckpt"
    CHECKPOINT_NAME_LAST = "last"

    def __init__(
        self,
        dirpath: Location | None = None,
        filename: str | None = None,
        monitor: str | None = None,
        verbose: bool = False,
        save_last: bool | None = None,
        save_top_k: int = 1,
        save_on_exception: bool = False,
        save_weights_only: bool = False,
        mode: str = "min",
        auto_insert_metric_name: bool = True,
        every_n_train_steps: int | None = None,
        train_time_interval: timedelta | None = None,
        every_n_epochs: int | None = None,
        save_on_train_epoch_end: bool | None = None,
        enable_version_counter: bool = True,
    ) -> None:
        super().__init__(monitor, mode)
        if save_on_exception:
            refuse("ModelCheckpoint(save_on_exception=True)", CALLBACKS["OnExceptionCheckpoint"])
        triggers = (every_n_train_steps, train_time_interval, every_n_epochs)
        if sum(map(bool, triggers)) > 1:
            raise ConfigurationError(
                "ModelCheckpoint takes one of every_n_train_steps, train_time_interval and every_n_epochs. "
                "For more, use one ModelCheckpoint for each."
            )
        if save_top_k < -1 or (save_top_k > 1 and monitor is None):
            raise ConfigurationError(
                f"ModelCheckpoint(save_top_k={save_top_k}): use -1 (all), 0 or 1, or name a monitor to rank by. "
                'For the latest few, pass monitor="step", mode="max".'
            )
        self.given_dirpath = self.dirpath = None if dirpath is None else _absolute(dirpath)
        self.filename = filename
        self.verbose = verbose
        self.save_last = save_last
        self.save_top_k = save_top_k
        self.save_weights_only = save_weights_only
        self.auto_insert_metric_name = auto_insert_metric_name
        self.every_n_train_steps = every_n_train_steps or 0
        self.train_time_interval = train_time_interval
        self.every_n_epochs = 1 if triggers == (None, None, None) else every_n_epochs or 0
        self.save_on_train_epoch_end = save_on_train_epoch_end
        self.enable_version_counter = enable_version_counter

        self.best_k_models: dict[str, Tensor] = {}
        self.best_model_path = ""
        self.best_model_score: Tensor | None = None
        self.current_score: Tensor | None = None
        self.last_model_path = ""
        self._saved_at_step = 0
        self._seen_step: int | None = None
        """``global_step`` at the end of the previous round."""
        self._saved_at_time = 0.0
        self._awaits_validation = False

    @property
    def state_key(self) -> str:
        names = ("monitor", "mode", "every_n_train_steps", "every_n_epochs", "train_time_interval")
        return f"{type(self).__qualname__}{ {name: getattr(self, name) for name in names} }"

    @property
    def kth_best_model_path(self) -> str:
        return max(self.best_k_models, key=self._badness_of, default="")

    @property
    def kth_value(self) -> Tensor | None:
        return self.best_k_models.get(self.kth_best_model_path)

    def _badness_of(self, path: str) -> float:
        return self.badness(self.best_k_models[path].item())

    def state_dict(self) -> dict[str, Any]:
        names = (*_KEPT, "monitor", "dirpath", "kth_best_model_path", "kth_value")
        own = {
            "saved_at_step": self._saved_at_step,
            "seen": {"step": self._seen_step},
            "awaits": self._awaits_validation,
        }
        return {name: copy.copy(getattr(self, name)) for name in names} | own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A resumed run goes on competing with the earlier run's best, unless it is given another ``dirpath``."""
        for name in _KEPT if self.given_dirpath in (None, state_dict["dirpath"]) else ():
            setattr(self, name, copy.copy(state_dict[name]))
        self.dirpath = self.dirpath or state_dict["dirpath"]
        self._saved_at_step = state_dict.get("saved_at_step", self._saved_at_step)
        self._seen_step = state_dict.get("seen", {}).get("step", self._seen_step)
        self._awaits_validation = state_dict.get("awaits", False)

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        self.dirpath = self.dirpath or _absolute(os.path.join(trainer.log_dir, "checkpoints"))
        self._saved_at_step, self._seen_step = trainer.global_step, None

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._saved_at_time = time.monotonic()
        self._seen_step = trainer.global_step if self._seen_step is None else self._seen_step

    def on_train_round_end(self, trainer: Trainer, pl_module: Module) -> None:
        before, step = self._seen_step or 0, trainer.global_step
        self._seen_step = step
        if not self.every_n_train_steps and not self.train_time_interval:
            return
        if self.every_n_train_steps:  # Manual optimisation may take several steps in a round.
            is_due = step // self.every_n_train_steps > before // self.every_n_train_steps
        else:
            elapsed = timedelta(seconds=time.monotonic() - self._saved_at_time)
            is_late = self.train_time_interval is not None and elapsed >= self.train_time_interval
            is_due = step > before and trainer.strategy.reduce_boolean_decision(is_late, all=False)
        self._awaits_validation = is_due and self.monitor is not None and trainer.validation_follows()
        if is_due and not self._awaits_validation:
            self._save(trainer, monitor_is_due=False)

    def on_validation_end(self, trainer: Trainer, pl_module: Module) -> None:
        in_fit = trainer.state.fn == "fit" and not trainer.sanity_checking
        if in_fit and self._awaits_validation:  # Or these weights would be ranked by the previous run's score.
            self._awaits_validation = False
            self._save(trainer, monitor_is_due=False)
        elif in_fit and not self.acts_at_epoch_end(trainer, self.save_on_train_epoch_end):
            self._save_if_epoch_is_due(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        if self.acts_at_epoch_end(trainer, self.save_on_train_epoch_end):
            self._save_if_epoch_is_due(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        if self.save_last and trainer.global_step != self._saved_at_step and trainer.weights_are_fit_to_save():
            self._save_last(trainer)

    def _save_if_epoch_is_due(self, trainer: Trainer) -> None:
        if self.every_n_epochs and (trainer.current_epoch + 1) % self.every_n_epochs == 0:
            self._save(trainer, monitor_is_due=True)

    def _save(self, trainer: Trainer, monitor_is_due: bool) -> None:
        if trainer.fast_dev_run or trainer.global_step == self._saved_at_step:
            return
        self._saved_at_step, self._saved_at_time = trainer.global_step, time.monotonic()
        if not trainer.weights_are_fit_to_save():
            return
        before = self.state_dict()
        try:
            if self.save_top_k and self.monitor is None:
                self._save_latest(trainer)
            elif self.save_top_k and (score := self.read(trainer, monitor_is_due)) is not None:
                self._save_if_among_best(trainer, score)
        except Exception:
            self.load_state_dict(before)
            raise
        if self.save_last:
            self._save_last(trainer)

    def _save_latest(self, trainer: Trainer) -> None:
        outdated = self.best_model_path if self.save_top_k == 1 else ""
        self.best_model_path = self._new_path(trainer, self.filename, replacing=outdated)
        self._write(trainer, self.best_model_path, outdated)

    def _save_if_among_best(self, trainer: Trainer, score: float) -> None:
        is_unvalidated = trainer.epoch_is_cut_short and trainer.progress.validated_at < trainer.progress.total_rounds
        if is_unvalidated and self.current_score == score and self.save_top_k > 0:  # It is an earlier model's.
            return
        self.current_score = torch.tensor(score, dtype=torch.float64)
        outdated = self.kth_best_model_path if len(self.best_k_models) >= self.save_top_k > 0 else ""
        if outdated and self.badness(score) >= self._badness_of(outdated):
            return
        path = self._new_path(trainer, self.filename, replacing=outdated, score=score)
        self.best_k_models.pop(outdated, None)
        self.best_k_models[path] = self.current_score
        self.best_model_path = min(self.best_k_models, key=self._badness_of)
        self.best_model_score = self.best_k_models[self.best_model_path]
        self._write(trainer, path, outdated)

    def _save_last(self, trainer: Trainer) -> None:
        outdated = self.last_model_path
        self.last_model_path = self._new_path(trainer, self.CHECKPOINT_NAME_LAST, replacing=outdated)
        self._write(trainer, self.last_model_path, outdated)

    def _write(self, trainer: Trainer, path: str, outdated: str) -> None:
        trainer.save_checkpoint(path, self.save_weights_only)
        for logger in trainer.loggers if trainer.is_global_zero else ():
            logger.after_save_checkpoint(self)
        if self.verbose:
            trainer.say(f"Saved {path}")
        # Another run's folder is not ours to tidy, and a file that the user named may be wanted again.
        named = trainer.run.call.ckpt_path
        is_ours = outdated.startswith(os.path.join(self.dirpath or "", ""))
        is_ours = is_ours and not (named and file_system(named)[1] == file_system(outdated)[1])
        if is_ours and outdated != path:
            trainer.strategy.remove_checkpoint(outdated)

    def _new_path(self, trainer: Trainer, template: str | None, replacing: str, score: float | None = None) -> str:
        """Rank 0's choice: a name that overwrites no file but the one that it replaces."""
        values = {**trainer.callback_metrics, "epoch": trainer.current_epoch, "step": trainer.global_step}
        if score is not None and self.monitor not in ("epoch", "step"):
            values[str(self.monitor)] = score
        with_names = self.auto_insert_metric_name or template is None
        stem = os.path.join(self.dirpath or "", fill_in(template or "{epoch}-{step}", values, with_names))
        path, version = stem + self.FILE_EXTENSION, 0
        while (
            self.enable_version_counter
            and trainer.is_global_zero
            and path != replacing
            and self._is_taken(trainer, path)
        ):
            version += 1
            path = f"{stem}-v{version}{self.FILE_EXTENSION}"
        return trainer.strategy.broadcast(path)

    def _is_taken(self, trainer: Trainer, path: str) -> bool:
        system, inner = file_system(path)
        if path in self.best_k_models or not system.exists(inner):  # The first may still be on its way.
            return path in self.best_k_models
        if not trainer.run.hooks.is_catching_up or trainer.ckpt_path is None:
            return True
        # The run that is resumed may have got as far as to write this very checkpoint.
        resumed_system, resumed = file_system(trainer.ckpt_path)
        return not resumed_system.exists(resumed) or system.modified(inner) < resumed_system.modified(resumed)


class DefaultCheckpoint(ModelCheckpoint):
    """What a Trainer has if it is given none. Where epochs take milliseconds, it saves once a second, and the last."""

    EPOCHS_ALWAYS_SAVED = 20
    LEAST_SECONDS_BETWEEN = 1.0

    @property
    def state_key(self) -> str:
        return super().state_key.replace(type(self).__qualname__, ModelCheckpoint.__qualname__)

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        if trainer.should_stop:  # As on max_time, which may come between two validation runs.
            self._save(trainer, monitor_is_due=False)

    def _save_if_epoch_is_due(self, trainer: Trainer) -> None:
        epochs = trainer.current_epoch + 1
        is_last = trainer.should_stop or epochs == trainer.max_epochs or 0 <= trainer.max_steps <= trainer.global_step
        is_late = time.monotonic() - self._saved_at_time >= self.LEAST_SECONDS_BETWEEN
        is_early = epochs <= self.EPOCHS_ALWAYS_SAVED
        if is_early or trainer.strategy.reduce_boolean_decision(is_last or is_late, all=False):
            super()._save_if_epoch_is_due(trainer)


def _absolute(path: Location) -> str:
    return os.fspath(path) if "://" in os.fspath(path) else os.path.abspath(os.path.expanduser(path))
