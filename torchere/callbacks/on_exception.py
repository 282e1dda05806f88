"""Saving a checkpoint when training fails, and going on from it."""

from __future__ import annotations

import os
from functools import partial
from typing import TYPE_CHECKING

from torchere import argument_checks as check
from torchere.callbacks.checkpoint import Checkpoint, save_after_exception
from torchere.callbacks.checkpoint_folders import absolute
from torchere.module import Module
from torchere.plugins.io.base import Location
from torchere.plugins.io.torch_io import file_system

if TYPE_CHECKING:
    from torchere.trainer import Trainer


class OnExceptionCheckpoint(Checkpoint):
    """Saves ``dirpath/filename.ckpt`` when ``fit`` raises. On several ranks, all of them must raise.

    While that file exists, a ``fit`` without a ``ckpt_path`` resumes as with ``"last"``. One that succeeds deletes it.
    """

    def __init__(self, dirpath: Location, filename: str = "on_exception") -> None:
        self.dirpath = absolute(check.path(self, "dirpath", dirpath))
        self.filename: str = check.text(self, "filename", filename)
        if not filename:
            check.reject(self, "filename", filename, "give a name, without its extension.")

    @property
    def ckpt_path(self) -> str:
        return os.path.join(self.dirpath, self.filename + self.FILE_EXTENSION)

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        if stage == "fit" and trainer.run.call.ckpt_path is None and self._exists(trainer):
            trainer.run.call.ckpt_path = "last"

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        save_after_exception(trainer, partial(trainer.save_checkpoint, self.ckpt_path))

    def teardown(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        if stage == "fit" and self._exists(trainer):
            trainer.strategy.remove_checkpoint(self.ckpt_path)

    def _exists(self, trainer: Trainer) -> bool:
        system, path = file_system(self.ckpt_path)
        return trainer.strategy.broadcast(trainer.is_global_zero and bool(system.exists(path)))
