"""Saving checkpoints as training goes, and keeping the best."""

from __future__ import annotations

import copy
import os
import time
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from torchere import argument_checks as check
from torchere.argument_checks import checked
from torchere.callbacks.checkpoint import save_after_exception
from torchere.callbacks.checkpoint_files import CheckpointFiles
from torchere.callbacks.checkpoint_folders import absolute, default_folder, warn_if_from_another_version
from torchere.callbacks.checkpoint_names import has_fields
from torchere.callbacks.monitor import Monitor
from torchere.callbacks.overrides import ActsAfterRounds
from torchere.errors import ConfigurationError
from torchere.module import Module
from torchere.plugins.io.base import Location
from torchere.plugins.io.torch_io import file_system

if TYPE_CHECKING:
    from torchere.trainer import Trainer

_KEPT = ("current_score", "best_model_path", "best_model_score", "best_k_models", "last_model_path")


def _checked_save_last(owner: object, name: str, value: Any) -> Any:
    return value if value == "link" else check.flag(owner, name, value, optional=True)


def _checked_period(owner: object, name: str, value: Any) -> int:
    return check.whole_number(owner, name, value, optional=True) or 0


def _checked_interval(owner: object, name: str, value: Any) -> Any:
    wanted = "a datetime.timedelta, such as timedelta(minutes=30)"
    if check.instance(owner, name, value, timedelta, wanted, optional=True) and value < timedelta(0):
        check.reject(owner, name, value, "give a time that is not negative.")
    return value


class ModelCheckpoint(Monitor, ActsAfterRounds, CheckpointFiles):
    """Keeps the ``save_top_k`` checkpoints with the best ``monitor``; without one, the latest (-1 keeps all).

    It saves every ``every_n_epochs`` epochs (1), or every ``every_n_train_steps`` updates, or after each
    ``train_time_interval``. ``save_last`` also keeps the latest as ``last.ckpt``. An old file is deleted only
    once the new one is safe, and weights that are no longer finite are not saved. ``save_on_exception``
    saves one more file when ``fit`` raises, on all ranks if there are several. That one replaces no other.
    """

    CHECKPOINT_NAME_LAST = "last"
    _folder_is_provisional = False
    """Whether the default folder was chosen before the logger knew which run a resumed fit continues."""
    _has_surplus = False
    """Whether ``save_top_k`` has changed since the latest save, so that there may be too many files."""
    _KEY_SETTINGS = ("monitor", "mode", "every_n_train_steps", "every_n_epochs", "train_time_interval")

    def _checked_top_k(self, name: str, value: Any) -> int:
        count: int = check.whole_number(self, name, value, least=-1)
        self._has_surplus |= vars(self).get(name, count) != count
        return count

    save_last: bool | str | None = checked(_checked_save_last)
    save_top_k: int = checked(_checked_top_k)
    save_on_exception: bool = checked(check.flag)
    every_n_train_steps: int = checked(_checked_period)
    train_time_interval: timedelta | None = checked(_checked_interval)
    every_n_epochs: int = checked(_checked_period)
    save_on_train_epoch_end: bool | None = checked(check.flag, optional=True)

    def __init__(
        self,
        dirpath: Location | None = None,
        filename: str | None = None,
        monitor: str | None = None,
        verbose: bool = False,
        save_last: bool | Literal["link"] | None = None,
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
        self.save_on_exception = save_on_exception
        self.dirpath = dirpath  # type: ignore[assignment]
        self.given_dirpath = self.dirpath
        self.filename = filename
        self.verbose = verbose
        self.save_last = save_last
        self.save_top_k = save_top_k
        self.save_weights_only = save_weights_only
        self.auto_insert_metric_name = auto_insert_metric_name
        has_no_trigger = every_n_train_steps is None and train_time_interval is None and every_n_epochs is None
        self.every_n_train_steps = every_n_train_steps  # type: ignore[assignment]
        self.train_time_interval = train_time_interval
        self.every_n_epochs = 1 if has_no_trigger else every_n_epochs  # type: ignore[assignment]
        self.save_on_train_epoch_end = save_on_train_epoch_end
        self.enable_version_counter = enable_version_counter
        if sum(map(bool, (self.every_n_train_steps, self.train_time_interval, self.every_n_epochs))) > 1:
            raise ConfigurationError(
                "ModelCheckpoint takes one of every_n_train_steps, train_time_interval and every_n_epochs. "
                "For more, use one ModelCheckpoint for each."
            )
        self._check_what_is_kept()
        self._default_dirpath: str | None = None
        """The ``dirpath`` that the user did not choose."""
        self._saved_at_time = 0.0
        self._start_afresh()

    def _check_what_is_kept(self) -> None:
        if self.save_top_k > 1 and self.monitor is None:
            fix = "use -1 (all), 0 or 1, or name a monitor to rank by. For the latest few, pass"
            check.reject(self, "save_top_k", self.save_top_k, f'{fix} monitor="step", mode="max".')
        if self.monitor is None or not self.save_top_k or self.enable_version_counter or has_fields(self.filename):
            return
        if self.save_top_k > 1 or (self.save_last and self.filename == self.CHECKPOINT_NAME_LAST):
            other = f"save_top_k={self.save_top_k}" if self.save_top_k > 1 else "save_last"
            fix = f"with {other} and enable_version_counter=False, a worse checkpoint would overwrite the best."
            check.reject(self, "filename", self.filename, f'{fix} Add a field to the name, such as "{{epoch}}".')

    def _forget_scores(self) -> None:
        """The files stay."""
        self.best_k_models: dict[str, Tensor] = {}
        self.best_model_path = ""
        self.best_model_score: Tensor | None = None
        self.current_score: Tensor | None = None

    def _start_afresh(self) -> None:
        self._forget_scores()
        if self.dirpath == self._default_dirpath:
            self.dirpath = self._default_dirpath = None
        self.last_model_path = ""
        self._saved_at_step = 0
        self._seen_step: int | None = None
        """``global_step`` at the end of the previous round."""
        self._awaits_validation = False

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
            "given_dirpath": self.given_dirpath,
        }
        return {name: copy.copy(getattr(self, name)) for name in names} | own | super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A resumed run goes on competing with the earlier run's best, unless it is given another ``dirpath``."""
        super().load_state_dict(state_dict)
        chosen = None if self.dirpath == self._default_dirpath else self.dirpath
        if self.given_dirpath is None or chosen in (state_dict["dirpath"], state_dict.get("given_dirpath")):
            for name in _KEPT:
                setattr(self, name, copy.copy(state_dict[name]))
        if self.dirpath is None:
            self.dirpath = self._default_dirpath = state_dict["dirpath"]
        self._saved_at_step = state_dict.get("saved_at_step", self._saved_at_step)
        self._seen_step = state_dict.get("seen", {}).get("step", self._seen_step)
        self._awaits_validation = state_dict.get("awaits", False)

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._folder_is_provisional = self.dirpath is None and stage == "fit"
        self._settle_folder(trainer)
        self._saved_at_step, self._seen_step, self._saved_at_time = trainer.global_step, None, time.monotonic()

    def _settle_folder(self, trainer: Trainer) -> None:
        """A rank that has no ``dirpath`` takes rank 0's."""
        folder = trainer.strategy.broadcast(self.dirpath or absolute(default_folder(trainer)))
        if self.dirpath is None:
            self.dirpath = self._default_dirpath = folder

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        super().on_train_start(trainer, pl_module)
        if trainer.run.call.ckpt_path is not None:
            if self._folder_is_provisional and self.dirpath == self._default_dirpath:
                self.dirpath = None
            self._settle_folder(trainer)
        self._saved_at_time = time.monotonic()
        self._has_surplus &= not trainer.ckpt_path
        if not trainer.ckpt_path:  # A subclass's setup may not have called ours.
            self._saved_at_step, self._seen_step = trainer.global_step, None
        elif trainer.run.call.ckpt_path == "last" and trainer.is_global_zero and self.dirpath == self._default_dirpath:
            warn_if_from_another_version(trainer)
        self._seen_step = trainer.global_step if self._seen_step is None else self._seen_step

    def on_train_round_end(self, trainer: Trainer, pl_module: Module) -> None:
        before, step = self._seen_step, trainer.global_step
        self._seen_step = step
        every, interval = self.every_n_train_steps, self.train_time_interval
        if not every and interval is None:
            return
        before = max(step - 1, 0) if before is None else before
        is_due = bool(every) and step // every > before // every  # Manual optimisation may take several steps a round.
        if interval is not None and not is_due and step > before:
            is_late = timedelta(seconds=time.monotonic() - self._saved_at_time) >= interval
            is_due = trainer.strategy.reduce_boolean_decision(is_late, all=False)
        if is_due:
            self._warn_if_batch_end_was_held_back(trainer)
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
        trainer.run.writer.finish_write()

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        if self.save_on_exception and not trainer.fast_dev_run and trainer.global_step != self._saved_at_step:
            save_after_exception(trainer, partial(self._save_unranked, trainer))

    def _save_unranked(self, trainer: Trainer) -> None:
        self._saved_at_step = trainer.global_step
        path = self._new_path(trainer, None, replacing="")
        self._save_checkpoint(trainer, path)
        trainer.say(f"Saved {path} after the exception.")
        if self.save_last:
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
        self._check_what_is_kept()
        if self.dirpath is None:  # A subclass's setup has not called ours.
            self._settle_folder(trainer)
        if self.save_top_k and self.monitor is None:
            self._save_latest(trainer)
        elif self.save_top_k and (score := self.read(trainer, monitor_is_due)) is not None:
            self._save_if_among_best(trainer, score)
        if self.save_last:
            self._save_last(trainer)

    def _save_latest(self, trainer: Trainer) -> None:
        with self._undone_on_failure(trainer):
            outdated = self.best_model_path if self.save_top_k == 1 else ""
            self.best_model_path = self._new_path(trainer, None, replacing=outdated)
            self._write(trainer, self.best_model_path, outdated)

    def _save_if_among_best(self, trainer: Trainer, score: float) -> None:
        is_unvalidated = trainer.epoch_is_cut_short and trainer.progress.validated_at < trainer.progress.total_rounds
        if is_unvalidated and self.current_score == score and self.save_top_k > 0:  # It is an earlier model's.
            return
        self.current_score = torch.tensor(score, dtype=torch.float64)
        self._remove_surplus(trainer)
        if self.check_monitor_top_k(trainer, self.current_score):
            with self._undone_on_failure(trainer):
                self._update_best_and_save(self.current_score, trainer, self._monitor_candidates(trainer))

    def check_monitor_top_k(self, trainer: Trainer, current: Tensor | None = None) -> bool:
        """Whether a checkpoint with this score is to be kept. All ranks must give the same answer."""
        if current is None:
            return False
        has_room = not len(self.best_k_models) >= self.save_top_k > 0
        return has_room or self.badness(float(current)) < self._badness_of(self.kth_best_model_path)

    def _remove_surplus(self, trainer: Trainer) -> None:
        """After ``save_top_k`` was lowered. A run that merely resumes with a lower one leaves the earlier files."""
        while self._has_surplus and len(self.best_k_models) > self.save_top_k > 0:
            worst = max(reversed(self.best_k_models), key=self._badness_of)  # Of equals, the first is the best.
            del self.best_k_models[worst]
            self._remove_if_ours(trainer, worst)
        self._has_surplus = False

    def _save_last(self, trainer: Trainer) -> None:
        with self._undone_on_failure(trainer):
            outdated = self.last_model_path
            self.last_model_path = self._new_path(trainer, self.CHECKPOINT_NAME_LAST, replacing=outdated)
            self._write(trainer, self.last_model_path, outdated)

    def _update_best_and_save(self, current: Tensor, trainer: Trainer, monitor_candidates: dict[str, Tensor]) -> None:
        """``current`` is the score that the ranks have agreed on, and it is among the best.

        Subclasses that were written for Lightning override this under this name.
        """
        outdated = self.kth_best_model_path if len(self.best_k_models) >= self.save_top_k > 0 else ""
        agreed = {} if self.monitor in ("epoch", "step") else {str(self.monitor): current}
        path = self._new_path(trainer, None, replacing=outdated, values=monitor_candidates | agreed)
        self.best_k_models.pop(outdated, None)
        self.best_k_models[path] = current
        self.best_model_path = min(self.best_k_models, key=self._badness_of)
        self.best_model_score = self.best_k_models[self.best_model_path]
        self._write(trainer, path, outdated)

    def to_yaml(self, filepath: Location | None = None) -> None:
        """Write each kept file's path and score, by default to ``best_k_models.yaml`` in ``dirpath``."""
        import yaml

        system, path = file_system(filepath or os.path.join(self.dirpath or "", "best_k_models.yaml"))
        scores = {name: score.item() for name, score in self.best_k_models.items()}
        system.write_text(path, yaml.safe_dump(scores, allow_unicode=True), encoding="utf-8")
