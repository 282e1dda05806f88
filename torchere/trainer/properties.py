"""What a program can read off the Trainer. No property here starts a collective."""

from __future__ import annotations

import math
from datetime import timedelta
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor
from torch.optim import Optimizer

from torchere.accelerators import Accelerator
from torchere.callbacks import Callback, Checkpoint, EarlyStopping, ModelCheckpoint, ProgressBar
from torchere.callbacks.foreign import of_kind
from torchere.datamodule import DataModule
from torchere.errors import ConfigurationError, NoModel
from torchere.loggers import Logger
from torchere.module import Module
from torchere.optimization.optimizers import SchedulerConfig, as_config
from torchere.plugins import PrecisionPlugin
from torchere.profilers import Profiler
from torchere.strategies import TrainingTypePlugin
from torchere.trainer.logging.metrics import Metrics, as_tensors
from torchere.trainer.optimizer_lists import OptimizerLists
from torchere.trainer.state import PREDICT, TEST, TRAIN, VALIDATE, Phase, Progress, Stage, TrainerState

if TYPE_CHECKING:
    from torchere.trainer.loops.optimization import Optimization
    from torchere.trainer.run import Run
    from torchere.trainer.trainer import Trainer


class TrainerProperties:
    accelerator: Accelerator
    callbacks: list[Callback]
    loggers: list[Logger]
    metrics: Metrics
    progress: Progress
    state: TrainerState
    default_root_dir: str
    max_epochs: int | None
    max_steps: int
    accumulate_grad_batches: int
    num_sanity_val_steps: int
    profiler: Profiler
    quiet: bool
    val_check_interval: float | timedelta
    _run: Run | None
    _optimizer_lists: OptimizerLists

    # Devices and ranks

    @property
    def strategy(self) -> TrainingTypePlugin:
        return self.accelerator.training_type_plugin

    @property
    def precision_plugin(self) -> PrecisionPlugin:
        return self.accelerator.precision_plugin

    @property
    def precision(self) -> str:
        return self.precision_plugin.precision

    @property
    def global_rank(self) -> int:
        return self.strategy.global_rank

    @property
    def local_rank(self) -> int:
        return self.strategy.local_rank

    @property
    def node_rank(self) -> int:
        return self.strategy.node_rank

    @property
    def world_size(self) -> int:
        return self.strategy.world_size

    @property
    def is_global_zero(self) -> bool:
        return self.strategy.is_global_zero

    @property
    def speaks(self) -> bool:
        """Whether bars, tables and notices are shown from here."""
        return self.is_global_zero and not self.quiet

    @property
    def scaler(self) -> Any:
        return getattr(self.precision_plugin, "scaler", None)

    @property
    def num_devices(self) -> int:
        """On this node."""
        return len(self.strategy.devices)

    @property
    def num_nodes(self) -> int:
        environment = self.strategy.cluster_environment
        return (environment.num_nodes() or math.ceil(self.world_size / self.num_devices)) if environment else 1

    @property
    def device_ids(self) -> list[int]:
        return [place if device.index is None else device.index for place, device in enumerate(self.strategy.devices)]

    # What is running

    @property
    def run(self) -> Run:
        if self._run is None:
            raise NoModel("This Trainer has no model yet. Pass one to fit, validate, test or predict first.")
        return self._run

    @property
    def lightning_module(self) -> Module:
        return self.run.module

    @property
    def model(self) -> Module | None:
        """The user's module, never a wrapper. That is ``strategy.model``."""
        return self._run.module if self._run else None

    @property
    def datamodule(self) -> DataModule | None:
        return self._run.datamodule if self._run else None

    @property
    def optimizers(self) -> list[Optimizer]:
        optimizers: list[Optimizer] = self._optimizer_lists.holder.optimizers
        return optimizers

    @optimizers.setter
    def optimizers(self, optimizers: list[Optimizer]) -> None:
        self._optimizer_lists.holder.optimizers = optimizers

    @property
    def lr_scheduler_configs(self) -> list[SchedulerConfig]:
        configs: list[SchedulerConfig] = self._optimizer_lists.holder.lr_scheduler_configs
        if isinstance(configs, list):  # A hook may have put in schedulers or dicts.
            configs[:] = map(as_config, configs)
        return configs

    @lr_scheduler_configs.setter
    def lr_scheduler_configs(self, configs: list[SchedulerConfig]) -> None:
        self._optimizer_lists.holder.lr_scheduler_configs = configs

    @property
    def updates(self) -> Optimization:
        if self.run.loop is None:
            raise ConfigurationError("There are optimizers only during fit, once configure_optimizers has returned.")
        return self.run.loop.optimization

    @property
    def epoch_is_cut_short(self) -> bool:
        """Whether training is stopping in the middle of an epoch, which a resumed run would finish."""
        loop = self._run and self._run.loop
        return bool(loop and loop.state.final and self.progress.phase == Phase.BATCHES)

    @property
    def training(self) -> bool:
        return self.state.stage == TRAIN.name

    @property
    def sanity_checking(self) -> bool:
        return self.state.stage == "sanity_check"

    @property
    def validating(self) -> bool:
        return self.state.stage == VALIDATE.name

    @property
    def testing(self) -> bool:
        return self.state.stage == TEST.name

    @property
    def evaluating(self) -> bool:
        return self.validating or self.testing

    @property
    def predicting(self) -> bool:
        return self.state.stage == PREDICT.name

    @property
    def interrupted(self) -> bool:
        return self.state.status == "interrupted"

    @property
    def current_epoch(self) -> int:
        return self.progress.epoch

    @property
    def global_step(self) -> int:
        return self.progress.global_step

    # Metrics, loggers and callbacks

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        return as_tensors(self.metrics.for_callbacks)

    @property
    def logged_metrics(self) -> dict[str, Tensor]:
        return as_tensors(self.metrics.for_loggers)

    @property
    def progress_bar_metrics(self) -> dict[str, float]:
        return {name: float(value) for name, value in self.metrics.for_bar.items()}

    @property
    def logger(self) -> Logger | None:
        return self.loggers[0] if self.loggers else None

    @logger.setter
    def logger(self, logger: Logger | None) -> None:
        self.loggers = [logger] if logger else []

    @property
    def log_dir(self) -> str:
        return (self.logger and (self.logger.log_dir or self.logger.save_dir)) or self.default_root_dir

    @property
    def checkpoint_callbacks(self) -> list[ModelCheckpoint]:
        """Annotated with the usual class. A user's own kind of ``Checkpoint`` is listed too."""
        return cast(list[ModelCheckpoint], of_kind(self.callbacks, Checkpoint))

    @property
    def checkpoint_callback(self) -> ModelCheckpoint | None:
        return next(iter(self.checkpoint_callbacks), None)

    @property
    def early_stopping_callbacks(self) -> list[EarlyStopping]:
        return of_kind(self.callbacks, EarlyStopping)

    @property
    def early_stopping_callback(self) -> EarlyStopping | None:
        return next(iter(self.early_stopping_callbacks), None)

    @property
    def progress_bar_callback(self) -> ProgressBar | None:
        return next(iter(of_kind(self.callbacks, ProgressBar)), None)

    # Data. Batches are counted in rounds, and are infinite for a loader without a length.

    def _loaders(self, stage: Stage) -> Any:
        return self._run and self._run.call.sources.peek(stage)

    def _rounds(self, stage: Stage) -> list[float]:
        loaders = self._run.loaders[stage] if self._run else ()
        return [math.inf if loader.length is None else loader.length for loader in loaders]

    @property
    def train_dataloader(self) -> Any:
        return self._loaders(TRAIN)

    @property
    def val_dataloaders(self) -> Any:
        return self._loaders(VALIDATE)

    @property
    def test_dataloaders(self) -> Any:
        return self._loaders(TEST)

    @property
    def predict_dataloaders(self) -> Any:
        return self._loaders(PREDICT)

    @property
    def num_training_batches(self: Trainer) -> float:  # type: ignore[misc]
        if rounds := self._rounds(TRAIN):
            return rounds[0]
        may_look = self._run and (self._run.is_configuring_optimizers or self.train_dataloader is not None)
        estimate = self._estimate_rounds() if may_look else None
        return math.inf if estimate is None else estimate

    def _estimate_rounds(self: Trainer) -> float | None:  # type: ignore[misc]
        """Those of a training epoch, before the ranks have opened the loader together."""
        from torchere.data.distributed_loader import estimate_rounds

        self.run.has_sized_a_schedule |= self.run.is_configuring_optimizers
        for loader, settings in self.run.call.sources.open(TRAIN, self):
            return estimate_rounds(loader, settings, self.strategy.data_parallel_size)
        return None

    @property
    def validates_at_epoch_end(self) -> bool:
        """A ``val_check_interval`` of 1.0 is a whole epoch, and one of 1 is a batch."""
        return isinstance(self.val_check_interval, float) and self.val_check_interval == 1

    @property
    def has_validation(self) -> bool:
        """Whether there are validation loaders, or some are still to be asked for."""
        return self._run is not None and bool(self._run.loaders[VALIDATE] or self._run.loaders.awaits_validation)

    @property
    def num_val_batches(self) -> list[float]:
        return self._rounds(VALIDATE)

    @property
    def num_sanity_val_batches(self) -> list[float]:
        limit = math.inf if self.num_sanity_val_steps < 0 else self.num_sanity_val_steps
        return [min(rounds, limit) for rounds in self.num_val_batches]

    @property
    def num_test_batches(self) -> list[float]:
        return self._rounds(TEST)

    @property
    def num_predict_batches(self) -> list[float]:
        return self._rounds(PREDICT)

    @property
    def estimated_stepping_batches(self: Trainer) -> float:  # type: ignore[misc]
        """How many updates ``fit`` will make, for a scheduler that needs to know."""
        rounds = self.run.loaders.train.full_length if self.run.loaders[TRAIN] else self._estimate_rounds()
        by_steps = self.max_steps if self.max_steps >= 0 else math.inf
        if rounds is None or self.max_epochs is None or self.max_epochs < 0:
            return by_steps
        return min(by_steps, math.ceil(rounds / self.accumulate_grad_batches) * self.max_epochs)
