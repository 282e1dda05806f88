"""Saving the config of a run beside its logs."""

import os
import time
from typing import Any

from torchere.callbacks import Callback
from torchere.cli.parser import LightningArgumentParser
from torchere.cli.requirement import Namespace
from torchere.errors import ConfigurationError
from torchere.hooks import overrides
from torchere.module import Module
from torchere.plugins.io.torch_io import file_system
from torchere.trainer import Trainer


class SaveConfigCallback(Callback):
    """Writes the config into ``trainer.log_dir`` as the first run starts. ``--config`` with that file repeats the run.

    ``multifile`` keeps the parts that came from files of their own in such files.
    """

    def __init__(
        self,
        parser: LightningArgumentParser,
        config: Namespace,
        config_filename: str = "config.yaml",
        overwrite: bool = False,
        multifile: bool = False,
        save_to_log_dir: bool = True,
    ) -> None:
        if not save_to_log_dir and not overrides(self, "save_config", SaveConfigCallback):
            raise ConfigurationError(
                "With save_to_log_dir=False the config would be saved nowhere. Override save_config in a subclass, "
                "or pass save_config_callback=None to LightningCLI."
            )
        self.parser, self.config, self.config_filename = parser, config, config_filename
        self.overwrite, self.multifile, self.save_to_log_dir = overwrite, multifile, save_to_log_dir
        self.already_saved = False
        self._made_at = time.time()

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        if self.already_saved:
            return
        if self.save_to_log_dir:
            path = os.path.join(trainer.log_dir, self.config_filename)
            # Rank 0 alone looks, since other nodes may have other disks, and would see the file that it writes.
            if not trainer.strategy.broadcast(trainer.is_global_zero and self._write(path)):
                raise RuntimeError(
                    f"{path} holds the config of an earlier run. Remove it, log to another folder, or give "
                    'LightningCLI save_config_kwargs={"overwrite": True} or save_config_callback=None.'
                )
        if trainer.is_global_zero:
            self.save_config(trainer, pl_module, stage)
        self.already_saved = True

    def save_config(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        """Override it to keep the config elsewhere too. Only rank 0 calls it, so it must start no collective."""

    def _write(self, path: str) -> bool:
        """False if another run's file is in the way."""
        system, inner = file_system(path)
        text = self.parser.dump(self.config, skip_unset=False)
        if system.isfile(inner) and not self.overwrite:
            is_same = self.multifile or system.read_text(inner, encoding="utf-8", errors="replace") == text
            return is_same and self._may_be_own(system, inner)
        system.makedirs(os.path.dirname(inner), exist_ok=True)
        if self.multifile:
            self.parser.save(self.config, path, skip_unset=False, overwrite=self.overwrite, multifile=True)
        else:
            system.write_text(inner, text, encoding="utf-8")
        return True

    def _may_be_own(self, system: Any, path: str) -> bool:
        """The same command may be resuming, or a spawned rank may have saved with its copy of this callback."""
        is_resuming = self.config.get("ckpt_path") == "last" and not self.multifile
        return is_resuming or bool(system.modified(path).timestamp() > self._made_at)
