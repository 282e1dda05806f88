"""One call of ``fit``, ``validate``, ``test`` or ``predict`` on one rank, from set-up to teardown."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.optim import Optimizer

from torchere.data.distributed_loader import DistributedLoader, distribute
from torchere.datamodule import DataModule
from torchere.distributed import metric_sync
from torchere.errors import ConfigurationError, Preempted, RankError
from torchere.metric_objects import drop_graphs
from torchere.module import Module
from torchere.plugins.io import mapped
from torchere.plugins.io.base import Location
from torchere.strategies import Step
from torchere.trainer import arguments, checkpoints, optimizers
from torchere.trainer.compiling import Compiler, compiled
from torchere.trainer.evaluation import evaluate
from torchere.trainer.finding import find_checkpoint, identity
from torchere.trainer.finite_weights import non_finite_weights
from torchere.trainer.hook_table import Hooks
from torchere.trainer.prediction import predict
from torchere.trainer.preemption import Preemption
from torchere.trainer.preparation import align_random_state, log_hyperparameters, modules_of, prepare
from torchere.trainer.sources import Sources
from torchere.trainer.state import PREDICT, TRAIN, VALIDATE, Stage
from torchere.trainer.training import TrainingLoop
from torchere.unsupported import refuse

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer

T = TypeVar("T")


@dataclass
class Call:
    """The arguments of an entry point. ``stage`` is ``TRAIN`` for ``fit``."""

    stage: Stage
    module: Module
    sources: Sources
    ckpt_path: Location | None
    weights_only: bool | None
    return_predictions: bool = True
    gather_predictions: bool = True
    compiler: Compiler | None = None
    """How the user compiled the module, if they did."""

    @property
    def fn(self) -> str:
        return "fit" if self.stage == TRAIN else self.stage.name


class Run:
    def __init__(self, trainer: Trainer, call: Call) -> None:
        self.trainer = trainer
        self.call = call
        self.module = call.module
        self.datamodule: DataModule | None = call.sources.datamodule
        self.hooks = Hooks(trainer, call.module)
        self.preemption = Preemption(trainer)
        self.feeds: dict[Stage, list[DistributedLoader]] = {}
        self.loop: TrainingLoop | None = None
        self.after_transfer = call.sources.hook("on_after_batch_transfer")
        self.is_alone = False
        """Whether user code is running in a round that other ranks sit out."""
        self.is_amid_evaluation = False
        self.identity: dict[str, Any] = {}
        """The hyperparameters before training could change them."""
        self.restored_attributes: set[str] = set()
        """Those that the module's ``on_load_checkpoint`` set."""
        self.deferred_saves: list[tuple[Any, ...]] = []
        options = trainer.compile_options
        self.compiler = call.compiler or (None if options is None else partial(torch.compile, **options))

    def execute(self) -> Any:
        trainer = self.trainer
        trainer.state.status = "running"
        trainer.metrics.set_latest({table: {} for table in trainer.metrics.latest()})
        with ExitStack() as cleanup:  # Each step of it happens even if an earlier one fails.
            cleanup.callback(self._release)
            cleanup.callback(trainer.profiler.teardown, self.call.fn)
            cleanup.callback(trainer.strategy.checkpoint_io.teardown)
            cleanup.callback(self._close_feeds)
            try:
                result = self._set_up_and_work(cleanup)
                align_random_state(trainer.accelerator)
            except BaseException as error:
                self._on_exception(error)
                raise
        if self.call.stage == TRAIN:
            self.hooks.fit_end()
        if self.datamodule is not None:
            self.datamodule.teardown(self.call.fn)
        self.hooks.teardown(self.call.fn)
        self._finalize_loggers("success")
        trainer.profiler.describe(prints=trainer.speaks)
        trainer.state.status = "finished"
        return result

    def _set_up_and_work(self, cleanup: ExitStack) -> Any:
        trainer, call = self.trainer, self.call
        prepare(self)
        for held in modules_of(trainer.callbacks):
            metric_sync.install(held, trainer.strategy.gather_data_parallel)
            cleanup.callback(metric_sync.remove, held)
        self.identity = identity(self)
        checkpoint = find_checkpoint(self)
        if checkpoint:
            before = dict(vars(self.module))
            mapped.call_hook(self.module.on_load_checkpoint, checkpoint)
            self.restored_attributes = {name for name, v in vars(self.module).items() if v is not before.get(name)}
        if call.stage == TRAIN:
            return self._fit(checkpoint)
        trainer.accelerator.setup(self.module, None)
        if checkpoint:
            checkpoints.restore_weights(self, checkpoint)
        del checkpoint
        log_hyperparameters(self)
        self.open_feeds(call.stage)
        if not self.feeds[call.stage]:
            return []
        if call.stage == PREDICT:
            return predict(self, call.return_predictions, call.gather_predictions)
        return evaluate(self, call.stage)

    def _fit(self, checkpoint: dict[str, Any] | None) -> None:
        trainer = self.trainer
        built: list[Optimizer] = []

        def build_optimizers() -> list[Optimizer]:
            returned = self.module.configure_optimizers()
            built[:], trainer.lr_scheduler_configs = optimizers.parse(returned, self.module.automatic_optimization)
            for optimizer in filter(optimizers.needs_closure, built):
                arguments.check_closure(trainer, optimizer)
            return list(built)

        trainer.optimizers = trainer.accelerator.setup(self.module, build_optimizers)
        optimizers.bind(trainer.lr_scheduler_configs, built, trainer.optimizers)
        self.loop = TrainingLoop(self)
        if checkpoint:
            checkpoints.restore_weights(self, checkpoint)
            checkpoints.restore_training(self, checkpoint, self.loop.places)
            checkpoint.clear()  # It is as large as the model and its optimizers together.
        trainer.infinite_from_the_start = non_finite_weights(self.module)
        with self.loop.places.repeating_hooks():
            self.hooks.fit_start()
        log_hyperparameters(self)
        with (
            self.preemption.listening(),
            torch.enable_grad(),
            torch.autograd.set_detect_anomaly(trainer.detect_anomaly or torch.is_anomaly_enabled()),
        ):
            self.loop.fit()

    def _on_exception(self, error: BaseException) -> None:
        self.trainer.state.status = "interrupted"
        try:
            self.trainer.strategy.on_exception(error)
            if self.datamodule is not None:
                self.datamodule.on_exception(error)
            self.hooks.exception(error)
        except RankError as consequence:  # It must not bury the cause.
            self.trainer.say(None if isinstance(error, RankError) else f"In on_exception: {consequence}")
        finally:
            self._finalize_loggers("interrupted" if isinstance(error, (Preempted, KeyboardInterrupt)) else "failed")

    def _finalize_loggers(self, status: str) -> None:
        for logger in self.trainer.loggers if self.trainer.is_global_zero else ():
            logger.finalize(status)

    def _release(self) -> None:
        trainer = self.trainer
        trainer.state.stage = None
        if self.loop is not None:
            self.loop.updates.release_gradients()
        trainer.metrics.move_to_host()
        drop_graphs(self.module)
        trainer.accelerator.teardown(trainer.optimizers)

    # Data

    def open_feeds(self, stage: Stage) -> None:
        self._close_feeds(stage)
        sources, trainer = self.call.sources, self.trainer
        self.feeds[stage] = [
            distribute(loader, settings, trainer.strategy) for loader, settings in sources.open(stage, trainer)
        ]
        if self.feeds[stage]:
            self.resolve_step(stage)  # A signature that does not fit should fail now, not after an epoch.

    def open_training_feeds(self, random_state: dict[str, Any] | None) -> None:
        """Where loaders are reloaded, a resumed run asks for them in the epoch and random state that last did."""
        trainer = self.trainer
        progress, every, epoch = trainer.progress, trainer.reload_dataloaders_every_n_epochs, trainer.progress.epoch
        with ExitStack() as afterwards:
            afterwards.callback(setattr, progress, "epoch", epoch)
            if every and epoch:
                self.call.sources.forget()
                progress.epoch -= epoch % every
            if every and random_state:
                afterwards.enter_context(trainer.accelerator.isolated_random_state())
                trainer.accelerator.set_random_state(random_state)
            self.open_feeds(TRAIN)
            self.open_feeds(VALIDATE)

    def reload_feeds_if_due(self, epoch: int) -> bool:
        every = self.trainer.reload_dataloaders_every_n_epochs
        if is_due := bool(every and epoch and epoch % every == 0):
            self.call.sources.forget()
            self.open_feeds(TRAIN)
            self.open_feeds(VALIDATE)
        return is_due

    def _close_feeds(self, stage: Stage | None = None) -> None:
        for of_stage, feeds in self.feeds.items():
            for feed in feeds if stage in (None, of_stage) else ():
                feed.close()

    @contextmanager
    def isolated_loaders(self, stage: Stage) -> Iterator[None]:
        """What the loaders draw from their own generators inside leaves no trace."""
        states = [(feed.parts, feed.parts.generator_states()) for feed in self.feeds[stage]]
        yield
        for parts, state in states:
            parts.set_generator_states(state)

    # For the loops

    def resolve_step(self, stage: Stage) -> tuple[Step, int]:
        """The step, and how many of ``(batch, batch_idx, dataloader_idx)`` to pass it."""
        parameters = inspect.signature(getattr(self.module, stage.step)).parameters.values()
        positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        accepts = 3 if any(p.kind is p.VAR_POSITIONAL for p in parameters) else len(positional)
        requires = sum(p.default is p.empty for p in positional)
        several = len(self.feeds.get(stage, ())) > 1
        if not accepts or requires > (2 if stage == TRAIN else 3) or (several and accepts < 3):
            wanted = "batch, batch_idx" + ("" if stage == TRAIN else ", dataloader_idx=0")
            reason = "There are several loaders, so define" if several else "Define"
            raise ConfigurationError(
                f"{stage.step} has the wrong parameters. {reason} it as {stage.step}(self, {wanted})."
            )
        if positional and positional[0].name == "dataloader_iter":
            refuse(f"{stage.step}(dataloader_iter)", "Take a batch. Batches are loaded and copied ahead by themselves.")
        context = self.trainer.precision_plugin.context_of(stage.short)
        method = getattr(self.module, stage.step)
        call = compiled(method, self.module, self.compiler) if self.compiler else method
        step = Step(stage.step, call, context, getattr(self.module, f"{stage.step}_end", None))
        return step, min(accepts, 3 if several or requires == 3 else 2)

    def alone(self, function: Callable[..., T]) -> Callable[..., T]:
        """``function``, for a round that other ranks sit out: a collective in it raises, and does not hang."""
        return partial(self._call_alone, function)

    def _call_alone(self, function: Callable[..., T], *args: Any) -> T:
        self.is_alone = True
        try:
            with self.trainer.strategy.uneven_round():
                return function(*args)
        finally:
            self.is_alone = False

    def wishes(self) -> tuple[bool, bool, bool]:
        """What this rank asks of all: to stop, to save and exit, to save and be requeued."""
        return bool(self.trainer.should_stop), self.preemption.must_exit, self.preemption.must_requeue

    def save_and_exit_if_signalled(self) -> None:
        """All ranks call this together."""
        _, *signals = self.trainer.strategy.agree(self.wishes())
        if any(signals):
            self.preemption.save_and_exit(*signals)

    def count_logged_steps(self, stage: Stage, rounds: int) -> int:
        """Evaluation counts its own steps for the loggers. Returns the first of the next ``rounds``."""
        counts = self.trainer.progress.logged_rounds
        counts[stage.name] = counts.get(stage.name, 0) + rounds
        return counts[stage.name] - rounds
