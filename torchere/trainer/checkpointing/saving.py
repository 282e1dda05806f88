"""Collecting a checkpoint from the parts of a run, and writing it."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy

from torchere import frozen_weights
from torchere.checkpoint_format import HEADER, with_plain_keys
from torchere.configs import to_builtin
from torchere.errors import CheckpointError, RankError
from torchere.hyperparameters import checkpoint_entries
from torchere.loggers.writing import save_all
from torchere.plugins.io.base import Location
from torchere.plugins.io.torch_io import file_system
from torchere.strategies import TrainingTypePlugin
from torchere.trainer.checkpointing.finite_weights import non_finite_weights
from torchere.trainer.logging import logger_states

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer


class CheckpointWriter:
    """``on_save`` is the ``on_save_checkpoint`` hooks."""

    def __init__(self, trainer: Trainer, on_save: Callable[[dict[str, Any]], Any]) -> None:
        self._trainer, self._on_save = trainer, on_save
        self.identity: dict[str, Any] = {}
        """The hyperparameters before training could change them."""
        self.is_collecting = False
        """Whether the ``on_save_checkpoint`` hooks are under way."""
        self._undo: Callable[[], None] | None = None
        """Takes back a callback's record of the checkpoint that is being written in the background."""
        self._write_has_failed = False

    def collect(self, weights_only: bool) -> dict[str, Any]:
        """All ranks call this together."""
        trainer, module, datamodule = self._trainer, self._trainer.lightning_module, self._trainer.datamodule
        left_out = frozen_weights.unchanged(module) if excludes_frozen_weights(trainer) else {}
        with frozen_weights.state_dict_without(module, left_out.__contains__) if left_out else nullcontext():
            weights = with_plain_keys(trainer.strategy.module_state())
        checkpoint: dict[str, Any] = {
            **HEADER,
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "state_dict": weights,
            **({frozen_weights.KEY: left_out} if left_out else {}),
            "loops": {},
            "model_class": type(module).__qualname__,
            **checkpoint_entries(module),
        }
        if not weights_only and (loops := trainer.training_record()):
            checkpoint |= self._training_state(loops)
        if datamodule is not None:
            checkpoint |= checkpoint_entries(datamodule, "datamodule_")
            if state := datamodule.state_dict():
                checkpoint[type(datamodule).__qualname__] = state
        self.is_collecting = True
        try:
            self._on_save(checkpoint)
        finally:
            self.is_collecting = False
        without_configs: dict[str, Any] = to_builtin(checkpoint)  # They would not load with weights_only.
        return without_configs

    def _training_state(self, loops: dict[str, Any]) -> dict[str, Any]:
        trainer = self._trainer
        states = {
            "callbacks": {c.state_key: state for c in trainer.callbacks if (state := c.state_dict())},
            "optimizer_states": [trainer.strategy.optimizer_state(optimizer) for optimizer in trainer.optimizers],
            "lr_schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
            "loops": loops | ({"identity": self.identity} if any(self.identity.values()) else {}),
        }
        plain: dict[str, Any] = without_numpy(states)
        if trainer.is_global_zero and (of_loggers := logger_states.collect(trainer.loggers)):
            plain["loggers"] = of_loggers
        if precision_state := trainer.precision_plugin.state_dict():
            plain[type(trainer.precision_plugin).__qualname__] = precision_state
        return plain

    def save(self, path: Location, weights_only: bool, storage_options: Any) -> None:
        """Rank 0 writes. The others wait for it, and share its error if it fails."""
        trainer = self._trainer
        self.finish_write()
        checkpoint = self.collect(weights_only)
        with sharing_failure(self._trainer.strategy):
            if trainer.is_global_zero and not trainer.run.preemption.is_saving:  # Then the logs come second.
                save_all(trainer.loggers)  # So that the logs reach as far as the checkpoint does.
            trainer.strategy.save_checkpoint(checkpoint, os.fspath(path), storage_options)

    def undo_if_write_fails(self, undo: Callable[[], None]) -> None:
        """All ranks call this after a save, which may still be under way in the background."""

        def on_failure() -> None:  # On rank 0, whoever has waited for the write. The others learn it in finish_write.
            self._write_has_failed = True
            undo()

        if self._trainer.strategy.checkpoint_io._report_failure_to(on_failure):
            self._undo, self._write_has_failed = undo, False

    def finish_write(self) -> None:
        """Wait for the write of ``undo_if_write_fails``, and raise if it failed. All ranks call this together."""
        strategy, undo, self._undo = self._trainer.strategy, self._undo, None
        if undo is None:
            return
        with sharing_failure(self._trainer.strategy):
            try:
                strategy.checkpoint_io.teardown()
            finally:
                if strategy.broadcast(self._write_has_failed):
                    undo()

    def finish_write_before_last_save(self) -> None:
        """The run is ending, and the failure of an earlier write must not prevent the save that keeps its work."""
        try:
            self.finish_write()
        except RankError:
            raise
        except Exception as error:
            self._trainer.say(f"An earlier checkpoint was not written: {error}")

    def save_alone(self, path: Location, weights_only: bool, storage_options: Any) -> None:
        """For rank 0 after a run, when the other ranks do not join in."""
        strategy = self._trainer.strategy
        system, inner = file_system(path, storage_options)
        if system.exists(inner) and self.spoilt_weights():
            raise CheckpointError(f"The weights are no longer finite, so {path} is kept as it is.")
        strategy.save_checkpoint(self.collect(weights_only), os.fspath(path), storage_options)
        strategy.checkpoint_io.teardown()

    def spoilt_weights(self) -> set[str]:
        """Those of this rank that training has made NaN or infinite."""
        return set(non_finite_weights(self._trainer.lightning_module)) - set(self._trainer.infinite_from_the_start)


@contextmanager
def sharing_failure(strategy: TrainingTypePlugin) -> Iterator[None]:
    """If the block raises on rank 0, all ranks raise."""
    failure = None
    try:
        yield
    except Exception as error:
        failure = str(error)
        raise
    finally:
        failure = strategy.broadcast(failure)
    if failure is not None:
        raise CheckpointError(failure)


def excludes_frozen_weights(trainer: Trainer) -> bool:
    return trainer.lightning_module.exclude_frozen_parameters or trainer.strategy.exclude_frozen_parameters


def without_numpy(value: Any) -> Any:
    """A schedule written with numpy leaves its scalars in the optimizer, and they would not load safely."""
    if isinstance(value, (numpy.generic, numpy.ndarray)) and value.ndim == 0:
        return value.item()
    if type(value) in (dict, Counter):
        return type(value)({without_numpy(key): without_numpy(item) for key, item in value.items()})
    return type(value)(map(without_numpy, value)) if type(value) in (list, tuple) else value
