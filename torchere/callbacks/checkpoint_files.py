"""The files of a ``ModelCheckpoint``: naming, writing and removing them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchere import argument_checks as check
from torchere.argument_checks import checked
from torchere.callbacks.checkpoint import Checkpoint
from torchere.callbacks.checkpoint_folders import absolute
from torchere.callbacks.checkpoint_names import checked_template, fill_in
from torchere.loggers.writing import surviving_failure
from torchere.plugins.io.files import file_system

if TYPE_CHECKING:
    from torchere.trainer import Trainer


def _checked_folder(owner: object, name: str, value: Any) -> str | None:
    return None if check.path(owner, name, value, optional=True) is None else absolute(value)


class CheckpointFiles(Checkpoint):
    """``ModelCheckpoint`` adds when to save, and which files to keep."""

    CHECKPOINT_JOIN_CHAR = "-"
    CHECKPOINT_EQUALS_CHAR = "="
    STARTING_VERSION = 1

    dirpath: str | None = checked(_checked_folder)
    filename: str | None = checked(checked_template)
    verbose: bool = checked(check.flag)
    save_weights_only: bool = checked(check.flag)
    auto_insert_metric_name: bool = checked(check.flag)
    enable_version_counter: bool = checked(check.flag)
    best_k_models: dict[str, Tensor]

    def format_checkpoint_name(
        self, metrics: Mapping[str, Any], filename: str | None = None, ver: int | None = None, prefix: str | None = None
    ) -> str:
        """The path for these values. ``ver`` tells it from a file that has that name already."""
        template, join = filename or self.filename, self.CHECKPOINT_JOIN_CHAR
        equals = self.CHECKPOINT_EQUALS_CHAR if self.auto_insert_metric_name or template is None else None
        name = fill_in(template or f"{{epoch}}{join}{{step}}", metrics, equals)
        parts = (prefix, name, None if ver is None else f"v{ver}")
        return os.path.join(self.dirpath or "", join.join(part for part in parts if part) + self.FILE_EXTENSION)

    def _new_path(
        self, trainer: Trainer, template: str | None, replacing: str, values: dict[str, Tensor] | None = None
    ) -> str:
        """Rank 0's choice: a name that overwrites no file but the one that it replaces."""
        values = values or self._monitor_candidates(trainer)
        name: Callable[..., str] = self.format_checkpoint_name
        name = partial(name, values) if template is None else partial(name, values, template)
        path, version = os.fspath(name()), self.STARTING_VERSION
        while (
            self.enable_version_counter
            and trainer.is_global_zero
            and path != replacing
            and self._is_taken(trainer, path)
        ):
            taken, path, version = path, os.fspath(name(ver=version)), version + 1
            if path == taken:  # An override that ignores the version means to overwrite.
                break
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

    @contextmanager
    def _undone_on_failure(self, trainer: Trainer) -> Iterator[None]:
        """Around recording a file and writing it. If the write fails, now or in the background, the record goes.

        The record has to come first, because the checkpoint holds this callback's state.
        """
        writer = trainer.run.writer
        writer.finish_write()
        undo = partial(self.load_state_dict, self.state_dict())
        try:
            yield
        except Exception:
            undo()
            raise
        writer.undo_if_write_fails(undo)

    def _write(self, trainer: Trainer, path: str, outdated: str) -> None:
        self._save_checkpoint(trainer, path)
        if self.verbose:
            trainer.say(f"Saved {path}")
        if outdated != path:
            self._remove_if_ours(trainer, outdated)

    def _remove_if_ours(self, trainer: Trainer, outdated: str) -> None:
        """Another run's folder is not ours to tidy, and a file that the user named may be wanted again."""
        named = trainer.run.call.ckpt_path
        is_ours = outdated.startswith(os.path.join(self.dirpath or "", ""))
        is_ours = is_ours and not (named and file_system(named)[1] == file_system(outdated)[1])
        if is_ours:
            self._remove_checkpoint(trainer, outdated)

    # Subclasses that were written for Lightning override the next three under these names.

    def _monitor_candidates(self, trainer: Trainer) -> dict[str, Tensor]:
        """The values that a file's name may hold."""
        counters = {"epoch": torch.tensor(trainer.current_epoch), "step": torch.tensor(trainer.global_step)}
        return trainer.callback_metrics | counters

    def _save_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        trainer.save_checkpoint(filepath, self.save_weights_only)
        for logger in trainer.loggers if trainer.is_global_zero else ():
            with surviving_failure(logger, "take note of a checkpoint"):
                logger.after_save_checkpoint(self)

    def _remove_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        trainer.strategy.remove_checkpoint(filepath)
