"""The two parts of a run that a search needs apart: setting the model up, and a short loop on it.

Each is made by a copy of the user's Trainer, which hooks see as ``self.trainer``.
"""

import copy
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

from torchere.callbacks import Callback, reuse
from torchere.loggers.dummy import DummyLogger
from torchere.optimization.optimizers import SchedulerConfig
from torchere.running import among_running
from torchere.strategies import TrainingTypePlugin
from torchere.trainer import Trainer, arguments
from torchere.trainer.call import Call
from torchere.trainer.logging.metrics import Metrics
from torchere.trainer.loops.predict import Predictions, predict
from torchere.trainer.optimizer_lists import OptimizerLists
from torchere.trainer.run import Run
from torchere.trainer.state import PREDICT, TRAIN, Progress, Stage, TrainerState

T = TypeVar("T")


def copy_of(trainer: Trainer, callbacks: Sequence[Callback], **settings: Any) -> Trainer:
    """It has the same settings and strategy, and counters, metrics and a loss scale of its own."""
    other = copy.copy(trainer)
    accelerator = copy.copy(trainer.accelerator)
    accelerator.precision_plugin = copy.copy(trainer.precision_plugin)
    vars(other).pop(reuse._WATCHED, None)
    vars(other).update(
        accelerator=accelerator,
        state=TrainerState(),
        progress=Progress(),
        metrics=Metrics(other),
        predictions=Predictions(),
        profiler=arguments.profiler(None),
        compile_options=None,
        should_stop=False,
        **settings,
    )
    other.callbacks = list(callbacks)
    return other


def launch_search(trainer: Trainer, call: Call, search: Callable[[Trainer], T]) -> T:
    """Set the model up on all ranks as the call would, and run ``search`` where ``on_fit_start`` would come."""
    result: T = trainer.strategy.launch(partial(_set_up_and_search, trainer, call, search), _unchanged, _unchanged)
    return result


def _set_up_and_search(trainer: Trainer, call: Call, search: Callable[[Trainer], T]) -> T:
    trainer.accelerator.setup_device(trainer.strategy.root_device)  # Only a started device has a random state.
    with trainer.accelerator.isolated_random_state(), _running(trainer, call, _SetUp) as run, run.held():
        return search(trainer)


def _unchanged(result: Any) -> Any:
    return result


def run_trial(
    trainer: Trainer,
    stage: Stage,
    callbacks: Sequence[Callback] = (),
    strategy: TrainingTypePlugin | None = None,
    **settings: Any,
) -> None:
    """Run a stage on the module and optimizers of a running Trainer, from the start of its epoch. Undo nothing."""
    progress = replace(trainer.progress, logged_rounds={})
    progress.start_epoch(progress.epoch)
    other = copy_of(trainer, callbacks, quiet=True, **settings)
    other.progress, other.accelerator.training_type_plugin = progress, strategy or trainer.strategy
    call = replace(trainer.run.call, stage=stage, sources=trainer.run.call.sources.unasked(), ckpt_path=None)
    with _running(other, replace(call, compiler=None), _Trial) as run:
        other.state.fn = trainer.state.fn
        if stage == TRAIN:
            run.train(trainer.optimizers, trainer.lr_scheduler_configs)
        else:
            run.evaluate()


R = TypeVar("R", bound=Run)


@contextmanager
def _running(trainer: Trainer, call: Call, kind: type[R]) -> Iterator[R]:
    with tempfile.TemporaryDirectory(prefix="torchere-") as folder, among_running(trainer):
        trainer.loggers = [_ScratchLogger(folder)]
        trainer.state.fn, trainer.state.status = call.fn, "running"
        call.module.trainer = trainer
        if call.sources.datamodule is not None:
            call.sources.datamodule.trainer = trainer
        trainer._optimizer_lists = OptimizerLists()
        trainer._run = run = kind(trainer, call, trainer._optimizer_lists)
        trainer._is_called = trainer._is_running = True
        yield run


class _SetUp(Run):
    @contextmanager
    def held(self) -> Iterator[None]:
        """From ``prepare_data`` to the optimizers, and afterwards the ``teardown`` hooks."""
        with ExitStack() as cleanup:
            cleanup.callback(self._release)
            self._prepare(cleanup)
            if self.call.stage == TRAIN:
                self._build_fit_loop(cleanup)
            else:
                self.trainer.accelerator.setup(self.module, None)
            yield
        if self.datamodule is not None:
            self.datamodule.teardown(self.call.fn)
        self.hooks.teardown(self.call.fn)


class _Trial(Run):
    def train(self, optimizers: list[Optimizer], configs: list[SchedulerConfig]) -> None:
        self.trainer.optimizers = list(optimizers)
        automatic = self.module.automatic_optimization  # Else the step calls its schedulers itself.
        self.trainer.lr_scheduler_configs = [_held(config) if automatic else config for config in configs]
        with ExitStack() as cleanup, torch.inference_mode(False), torch.enable_grad():
            cleanup.callback(self.loaders.close)
            loop, self._is_set_up = self._build_fit_loop(cleanup), True
            self.module.zero_grad()
            self.evaluation.modes.call_overrides_of_train()
            self.loaders.open(TRAIN)
            self.loaders.request_validation()
            if self.loaders[TRAIN]:
                loop.run()

    def evaluate(self) -> None:
        stage = self.call.stage
        try:
            self.loaders.open(stage)
            if self.loaders[stage] and stage == PREDICT:
                predict(self.evaluation, returns=False, gathers=False)
            elif self.loaders[stage]:
                self.evaluation.run(stage)
        finally:
            self.loaders.close()

    def _set_up_optimizers(self, checkpoint: dict[str, Any] | None) -> None:
        """The run around this one has."""


class _ScratchLogger(DummyLogger):
    """Hooks may use ``self.logger`` and write to ``trainer.log_dir``, and nothing of it stays."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = folder

    @property
    def log_dir(self) -> str:
        return self._folder


def _held(config: SchedulerConfig) -> SchedulerConfig:
    return SchedulerConfig(_HeldSchedule(config.scheduler), config.name, config.interval)


class _HeldSchedule:
    """Takes the place of a scheduler that must not move the rate, for hooks that ask it what the rate is."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def step(self, *args: Any, **kwargs: Any) -> None:
        pass

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self._scheduler.optimizer.param_groups]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._scheduler, name)
