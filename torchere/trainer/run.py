"""One call of ``fit``, ``validate``, ``test`` or ``predict`` on one rank: it builds the loop, and cleans up after."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from torchere import frozen_weights
from torchere.callbacks import Callback
from torchere.distributed import metric_sync
from torchere.errors import Preempted, RankError, add_note
from torchere.loggers.writing import finalize_all, save_if_users, surviving_failure
from torchere.meta_device import pending
from torchere.metric_objects import drop_graphs
from torchere.optimization import optimizers
from torchere.optimization.closures import check_closure, needs_closure
from torchere.plugins.io import mapped
from torchere.trainer import arguments
from torchere.trainer.call import Call
from torchere.trainer.checkpointing import restoring
from torchere.trainer.checkpointing.finite_weights import non_finite_weights
from torchere.trainer.checkpointing.identity import compare_optimizers, identity
from torchere.trainer.checkpointing.loop_state import LoopState
from torchere.trainer.checkpointing.paths import find_checkpoint
from torchere.trainer.checkpointing.preemption import Preemption
from torchere.trainer.checkpointing.resume import ResumedLoopState
from torchere.trainer.checkpointing.saving import CheckpointWriter, excludes_frozen_weights
from torchere.trainer.hook_table import Hooks
from torchere.trainer.loaders import Loaders
from torchere.trainer.logging import hyperparameters
from torchere.trainer.loops.automatic import AutomaticOptimization
from torchere.trainer.loops.compiling import is_for_update
from torchere.trainer.loops.evaluate import EvaluationLoop
from torchere.trainer.loops.fit import FitLoop
from torchere.trainer.loops.manual import ManualOptimization
from torchere.trainer.loops.optimization import Optimization
from torchere.trainer.loops.predict import predict
from torchere.trainer.loops.steps import Steps
from torchere.trainer.loops.stopping import Stopping
from torchere.trainer.loops.uneven import UnevenGuard
from torchere.trainer.optimizer_lists import OptimizerLists
from torchere.trainer.preparation import align_random_state, modules_of, prepare
from torchere.trainer.state import PREDICT, TRAIN, VALIDATE
from torchere.unsupported import refuse_hooks

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer


class Run:
    def __init__(self, trainer: Trainer, call: Call, optimizer_lists: OptimizerLists) -> None:
        self.trainer, self.call, self._optimizer_lists = trainer, call, optimizer_lists
        self.module, self.datamodule = call.module, call.sources.datamodule
        options = None if is_for_update(trainer.compile_options) else trainer.compile_options
        compiler = call.compiler or (None if options is None else partial(torch.compile, **options))
        self.steps = Steps(call.module, trainer.precision_plugin, compiler)
        self.hooks = Hooks(trainer, call.module)
        self.loaders = Loaders(trainer, call.sources)
        self.guard = UnevenGuard(trainer.strategy)
        self.preemption = Preemption(trainer)
        self.writer = CheckpointWriter(trainer, self.hooks.save_checkpoint)
        self.evaluation = EvaluationLoop(trainer, self.hooks, self.loaders, self.steps, self.guard, call.borrows_layers)
        self.loop: FitLoop | None = None
        self._is_set_up = self.is_configuring_optimizers = False
        self.has_sized_a_schedule = False
        """Whether ``configure_optimizers`` has asked for ``estimated_stepping_batches``."""
        self._set_up_callbacks: list[Callback] | None = None
        """Those that have had their ``setup``, from the moment that all of the first ones have."""

    @contextmanager
    def running(self) -> Iterator[Callable[[], Any]]:
        """Set everything up, yield the loop for the caller to run, and tear everything down."""
        trainer = self.trainer
        trainer.state.status = "running"
        trainer.metrics.clear()
        with ExitStack() as cleanup:  # Each step of it happens even if an earlier one fails.
            cleanup.callback(self._release)
            cleanup.callback(trainer.profiler.teardown, self.call.fn)
            cleanup.callback(trainer.strategy.checkpoint_io.teardown)
            cleanup.callback(self.loaders.close)
            try:
                self._prepare(cleanup)
                with self._fitting(cleanup) if self.call.stage == TRAIN else self._evaluating() as loop:
                    yield loop
                align_random_state(trainer.accelerator)
            except BaseException as error:
                self._on_exception(error)
                raise
        try:
            if self.call.stage == TRAIN:
                self.hooks.fit_end()
            if self.datamodule is not None:
                self.datamodule.teardown(self.call.fn)
            self.hooks.teardown(self.call.fn)
        except BaseException as error:
            self._on_exception(error)
            raise
        self._finalize_loggers("success")
        trainer.profiler.describe(prints=trainer.speaks)
        trainer.state.status = "finished"

    def why_it_cannot_save(self) -> str | None:
        if self.writer.is_collecting:
            return "from within save_checkpoint, which would never end. Add to the checkpoint that the hook is given."
        if self.trainer.state.status in ("running", "interrupted") and not self._is_set_up:
            return "before the model was set up and restored. Call it in on_fit_start or a later hook."
        return None

    # Setting up

    def _prepare(self, cleanup: ExitStack) -> None:
        prepare(self.trainer, self.call.fn, self._call_setup_hooks)
        for held in modules_of(self.trainer.callbacks):
            metric_sync.install(held, self.trainer.strategy.gather_data_parallel)
            cleanup.callback(metric_sync.remove, held)
        self.writer.identity = identity(self.module, self.datamodule)

    def _call_setup_hooks(self, fn: str) -> None:
        self.hooks.setup(fn)
        self._set_up_callbacks = list(self.trainer.callbacks)

    def follow_callbacks(self) -> None:
        """``trainer.callbacks`` has changed. A newcomer gets its ``setup`` at once, and all hooks from now on."""
        callbacks, known = self.trainer.callbacks, self._set_up_callbacks
        for callback in arguments.in_order(callbacks):
            refuse_hooks(callback)
        self.hooks.refresh()
        for callback in list(callbacks):
            if known is not None and not any(callback is other for other in known):
                known.append(callback)
                callback.setup(self.trainer, self.module, self.call.fn)

    @contextmanager
    def _evaluating(self) -> Iterator[Callable[[], Any]]:
        trainer, call = self.trainer, self.call
        if checkpoint := find_checkpoint(trainer, call.ckpt_path, call.weights_only):
            restoring.call_load_hook(self.module, checkpoint)
        self._set_up_module(checkpoint, None)
        if checkpoint:
            restoring.restore_weights(trainer, checkpoint)
        del checkpoint
        self._is_set_up = True
        self._log_hyperparameters()
        self.loaders.open(call.stage)
        if not self.loaders[call.stage]:
            yield list  # No loaders, so no results.
        elif call.stage == PREDICT:
            yield partial(predict, self.evaluation, call.return_predictions, call.gather_predictions)
        else:
            yield partial(self.evaluation.run, call.stage)

    @contextmanager
    def _fitting(self, cleanup: ExitStack) -> Iterator[Callable[[], None]]:
        trainer, loop = self.trainer, self._build_fit_loop(cleanup)
        self._is_set_up = True
        trainer.infinite_from_the_start = non_finite_weights(self.module)
        self.evaluation.modes.call_overrides_of_train()
        with loop.state.starting_fit():
            self.hooks.fit_start()
        self._log_hyperparameters()
        with (
            self.preemption.listening(),
            # A hook of another Trainer's test may be the caller.
            torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext(),
            torch.enable_grad(),
            torch.autograd.set_detect_anomaly(trainer.detect_anomaly or torch.is_anomaly_enabled()),
        ):
            loop.state.open_loaders()
            if self.loaders[VALIDATE]:  # A signature that does not fit should fail now, not after an epoch.
                self.steps.arity(VALIDATE, len(self.loaders[VALIDATE]))
            if self.loaders[TRAIN]:
                loop.validation.interval()  # So should a bad interval.
                arguments.check_with_strategy(trainer, getattr(self.loaders.train.loader, "batch_size", None))
                if not isinstance(loop.state, ResumedLoopState):
                    self.evaluation.sanity_check()
            yield loop.run if self.loaders[TRAIN] else lambda: None

    def _build_fit_loop(self, cleanup: ExitStack) -> FitLoop:
        trainer, hooks = self.trainer, self.hooks
        checkpoint = find_checkpoint(trainer, self.call.ckpt_path, self.call.weights_only)
        restored_attributes = restoring.call_load_hook(self.module, checkpoint) if checkpoint else set()
        self._set_up_optimizers(checkpoint)
        compare_optimizers(trainer, self.writer.identity, checkpoint)
        cleanup.enter_context(self._optimizer_lists.held_by(trainer.strategy))
        stopping = Stopping(trainer, self.preemption)
        kind, steps = self._choose_optimization(cleanup)
        optimization = kind(trainer, self._optimizer_lists, hooks, steps, stopping, self.guard)
        self.loop = FitLoop(
            trainer, optimization, self.evaluation, LoopState(trainer, hooks, self.loaders, optimization)
        )
        if checkpoint:  # Its hooks may ask for the optimizers, so the loop comes first.
            state = ResumedLoopState(trainer, hooks, self.loaders, optimization)
            restoring.restore_weights(trainer, checkpoint)
            state.load_state_dict(restoring.restore_training(trainer, hooks, checkpoint), stopping, restored_attributes)
            self.loop.state = state
            checkpoint.clear()  # It is as large as the model and its optimizers together.
        return self.loop

    def _choose_optimization(self, cleanup: ExitStack) -> tuple[Callable[..., Optimization], Steps]:
        if is_for_update(self.trainer.compile_options):
            from torchere.trainer.loops import compiled_update  # It imports the compiler, which takes seconds.

            return compiled_update.choose(self.trainer, self.steps, cleanup)
        return AutomaticOptimization if self.module.automatic_optimization else ManualOptimization, self.steps

    def _set_up_module(
        self, checkpoint: dict[str, Any] | None, build_optimizers: Callable[[], list[Optimizer]] | None
    ) -> list[Optimizer]:
        trainer, module = self.trainer, self.module
        if checkpoint:
            pending.expect_checkpoint(module, mapped.borrow(checkpoint, "state_dict"))
        trainer.say(pending.what_is_initialised(module))
        final = trainer.accelerator.setup(module, build_optimizers)
        if excludes_frozen_weights(trainer):
            frozen_weights.note_first_values(module)
        return final

    def _set_up_optimizers(self, checkpoint: dict[str, Any] | None) -> None:
        trainer = self.trainer
        built: list[Optimizer] = []

        def build() -> list[Optimizer]:
            self.is_configuring_optimizers = True
            returned = self.module.configure_optimizers()
            self.is_configuring_optimizers = False
            built[:], trainer.lr_scheduler_configs = optimizers.parse(returned, self.module.automatic_optimization)
            for optimizer in filter(needs_closure, built):
                check_closure(trainer.accelerator, optimizer)
            return list(built)

        trainer.optimizers = self._set_up_module(checkpoint, build)
        optimizers.bind(trainer.lr_scheduler_configs, built, trainer.optimizers)

    def _log_hyperparameters(self) -> None:
        trainer = self.trainer
        if not trainer.is_global_zero:
            return
        owners = [owner for owner in (self.datamodule, self.module) if owner is not None and owner.hparams]
        if trainer.enable_autolog_hparams:
            hyperparameters.log_hyperparameters(owners, trainer.loggers)
        for logger in trainer.loggers:
            with surviving_failure(logger, "log the graph"):
                logger.log_graph(self.module)
            save_if_users(logger)
        if self.call.stage == TRAIN:
            hyperparameters.warn_of_left_out(owners)
            hyperparameters.warn_of_large(owners)

    # Tearing down

    def _on_exception(self, error: BaseException) -> None:
        self.trainer.state.status = "interrupted"
        if self.call.stage == TRAIN and isinstance(error, RuntimeError) and "inference tensor" in str(error).lower():
            add_note(error, "If an earlier validate, test or predict made it, pass Trainer(inference_mode=False).")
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
        if self.trainer.is_global_zero:
            finalize_all(self.trainer.loggers, status)

    def _release(self) -> None:
        trainer = self.trainer
        trainer.state.stage = None
        if self.loop is not None:
            self.loop.optimization.release_gradients()
        trainer.metrics.move_to_host()
        drop_graphs(self.module)
        trainer.strategy.module_is_borrowed = self.call.borrows_layers
        trainer.accelerator.teardown(self.loop.optimization.optimizers if self.loop else trainer.optimizers)
