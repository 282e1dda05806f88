"""Searching before a run."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torchere import argument_checks as check
from torchere.callbacks import Callback, ModelCheckpoint, ProgressBar
from torchere.datamodule import DataModule
from torchere.errors import ConfigurationError
from torchere.module import Module
from torchere.trainer import Trainer, arguments
from torchere.trainer.call import Call
from torchere.trainer.nesting import inside_other_runs
from torchere.trainer.snapshots import Snapshot
from torchere.trainer.snapshots.random_state import RandomState
from torchere.trainer.sources import Sources
from torchere.trainer.state import PREDICT, TEST, TRAIN, VALIDATE
from torchere.tuner.batch_size_finder import BatchSizeFinder
from torchere.tuner.finder import Finder, free_memory
from torchere.tuner.lr_finder import LearningRateFinder
from torchere.tuner.runs import copy_of, launch_search
from torchere.tuner.sweep import LearningRateSweep
from torchere.tuner.user_objects import UserObjects

T = TypeVar("T")

_STAGES = {"fit": TRAIN, "validate": VALIDATE, "test": TEST, "predict": PREDICT}


class Tuner:
    """Searches with a Trainer's settings and on its devices. Only the attribute that is tuned changes."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Trainer = check.instance(self, "trainer", trainer, Trainer, "a Trainer")

    def lr_find(
        self,
        model: Module,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        dataloaders: Any = None,
        datamodule: DataModule | None = None,
        method: str = "fit",
        min_lr: float = 1e-8,
        max_lr: float = 1,
        num_training: int = 100,
        mode: str = "exponential",
        early_stop_threshold: float | None = 4.0,
        update_attr: bool = True,
        attr_name: str = "",
    ) -> LearningRateSweep | None:
        """Train for ``num_training`` updates at a rising rate, and with ``update_attr`` set the suggested one."""
        check.choice(None, "method", method, ["fit"])
        finder = LearningRateFinder(min_lr, max_lr, num_training, mode, early_stop_threshold, update_attr, attr_name)
        call = self._call(finder, method, model, train_dataloaders, val_dataloaders, dataloaders, datamodule)
        if finder._is_turned_off(self._trainer):
            return None
        attribute = finder._attribute(call.module, call.sources.datamodule)
        sweep = self._run(call, finder._search)
        rate = sweep.suggestion() if attribute else None
        if attribute and rate is not None:
            attribute.set(rate)
        finder._report(self._trainer, sweep, rate)
        return sweep

    def scale_batch_size(
        self,
        model: Module,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        dataloaders: Any = None,
        datamodule: DataModule | None = None,
        method: str = "fit",
        mode: str = "power",
        steps_per_trial: int = 3,
        init_val: int = 2,
        max_trials: int = 25,
        batch_arg_name: str = "batch_size",
        margin: float = 0.05,
        max_val: int = 8192,
    ) -> int | None:
        """Set and return the largest batch size for which ``method`` fits into memory on every rank."""
        finder = BatchSizeFinder(mode, steps_per_trial, init_val, max_trials, batch_arg_name, margin, max_val)
        call = self._call(finder, method, model, train_dataloaders, val_dataloaders, dataloaders, datamodule)
        if finder._is_turned_off(self._trainer):
            return None
        finder._check(self._trainer, call)
        attribute = finder._attribute(call.module, call.sources.datamodule)
        size = self._run(call, partial(_search_and_make_loaders, finder))
        attribute.set(size)
        self._trainer.say(f"The batch size is now {size}.")
        return size

    def _call(
        self, finder: Finder, method: str, model: Module, train: Any, val: Any, other: Any, datamodule: Any
    ) -> Call:
        stage, kind = _STAGES[check.choice(None, "method", method, _STAGES)], type(finder)
        if stage == TRAIN and other is not None:
            raise ConfigurationError('With method="fit", pass train_dataloaders and val_dataloaders, not dataloaders.')
        if stage != TRAIN and (train is not None or val is not None):
            raise ConfigurationError(f"With method={method!r}, pass dataloaders, not those for training or validation.")
        if any(isinstance(callback, kind) for callback in self._trainer.callbacks):
            raise ConfigurationError(
                f"This Trainer has a {kind.__name__}, which would search again. Use either that or the Tuner."
            )
        self._trainer._refuse_call_within_call("The Tuner")
        finder._check_strategy(self._trainer)
        module, _ = arguments.check_module(model)
        sources = Sources(module, datamodule, {TRAIN: train, VALIDATE: val} if stage == TRAIN else {stage: other})
        return Call(stage, module, sources, ckpt_path=None, weights_only=None)

    def _run(self, call: Call, search: Callable[[Trainer], T]) -> T:
        """Callbacks get their ``setup``, in which one may freeze layers, and their ``teardown``. All that is undone."""
        trainer, module, datamodule = self._trainer, call.module, call.sources.datamodule
        own: Any = module.configure_callbacks() or []
        callbacks: list[Callback] = [*trainer.callbacks, *(own if isinstance(own, (list, tuple)) else [own])]
        callbacks = [each for each in callbacks if not isinstance(each, (ModelCheckpoint, ProgressBar, Finder))]
        other = copy_of(trainer, callbacks)
        arguments.check_call(other, call)
        objects = UserObjects([module, datamodule, *callbacks], [call.sources])
        before = Snapshot(objects, RandomState(trainer.accelerator))
        with inside_other_runs(other, call):
            try:
                result = launch_search(other, call, search)
            finally:
                before.restore()
        del other
        free_memory(trainer)
        if trainer.model is None:  # As after any call, the Trainer knows its module, data module and loaders.
            latest_call = trainer.state.fn
            trainer._attach(call)
            trainer.state.fn = latest_call
        return result


def _search_and_make_loaders(finder: BatchSizeFinder, trainer: Trainer) -> int:
    size, sources, stage = finder._search(trainer), trainer.run.call.sources, trainer.run.call.stage
    with Snapshot(attribute := finder._attribute(trainer.lightning_module, trainer.datamodule)):
        attribute.set(size)
        for each in (TRAIN, VALIDATE) if stage == TRAIN else (stage,):
            sources.forget(each)
            sources.listed(each, trainer)
    return size
