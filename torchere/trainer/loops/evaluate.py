"""Validation and test: passes over data that leave the model as it was."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parameter import is_lazy

from torchere.data.distributed_loader import NO_BATCH, DistributedLoader
from torchere.data.limits import empty_error
from torchere.errors import add_note
from torchere.hooks import overrides
from torchere.module import Module
from torchere.trainer.hook_table import Hooks
from torchere.trainer.loaders import Loaders
from torchere.trainer.logging.metrics import Row
from torchere.trainer.loops.interruption import BeforeValidation, Interrupted
from torchere.trainer.loops.modes import Modes
from torchere.trainer.loops.steps import Steps, check_loader_index
from torchere.trainer.loops.uneven import UnevenGuard, UnevenRound, dummy_step, explaining_idleness
from torchere.trainer.snapshots import Snapshot
from torchere.trainer.snapshots.module_state import MetricObjects
from torchere.trainer.snapshots.random_state import RandomState
from torchere.trainer.state import PREDICT, VALIDATE, Stage

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer

_ROUNDS_BETWEEN_SIGNAL_CHECKS = 8


class EvaluationLoop:
    def __init__(
        self,
        trainer: Trainer,
        hooks: Hooks,
        loaders: Loaders,
        steps: Steps,
        guard: UnevenGuard,
        is_within_other_run: bool,
    ) -> None:
        self.trainer, self.hooks, self.loaders = trainer, hooks, loaders
        self._steps, self._guard, self._is_within_other_run = steps, guard, is_within_other_run
        self._module = steps.module
        self.modes = Modes(steps.module)
        self.idle_for: list[str] = []
        """The names of the loaders that had no batch for this rank in the latest pass."""

    def run(
        self, stage: Stage, is_sanity_check: bool = False, abort_if_signalled: Callable[[], None] | None = None
    ) -> list[dict[str, float]]:
        """Returns each loader's metrics."""
        trainer, metrics, hooks = self.trainer, self.trainer.metrics, self.hooks.of[stage]
        trainer.state.stage = "sanity_check" if is_sanity_check else stage.name
        rows_of_loaders: dict[int, list[Row]] = {}

        def after_round(loader_index: int, index: int) -> None:
            if trainer.loggers:
                rows_of_loaders.setdefault(loader_index, []).append(metrics.row)
                metrics.row = {}
            if abort_if_signalled and (index + 1) % _ROUNDS_BETWEEN_SIGNAL_CHECKS == 0:
                abort_if_signalled()

        with metrics.collecting(training=False, writes=not is_sanity_check):
            with self.evaluating(stage):
                hooks.start()
                hooks.epoch_start()
                self.loaders.refresh(stage)
                self.run_batches(stage, after_round, limit=trainer.num_sanity_val_steps if is_sanity_check else -1)
                hooks.end.schedule()
                metrics.forget_last_steps()
                metrics.reduce_epoch()
                if hooks.epoch_end:
                    with explaining_idleness(trainer.global_rank, self.idle_for):
                        hooks.epoch_end()
                    metrics.reduce_epoch()
                if trainer.loggers and not is_sanity_check:
                    self._write_rows(stage, rows_of_loaders)
                    metrics.write_epoch(max(trainer.progress.updates - (trainer.state.fn == "fit"), 0))
                with torch.inference_mode(False):  # Or their new state could not be updated in a later fit.
                    metrics.reset_metric_objects()
                with explaining_idleness(trainer.global_rank, self.idle_for):
                    hooks.end()
            return metrics.results(len(self.loaders[stage]))

    def _write_rows(self, stage: Stage, rows_of_loaders: dict[int, list[Row]]) -> None:
        """``validate`` counts its steps apart from the validation runs of ``fit``."""
        trainer = self.trainer
        counter = "validate alone" if trainer.state.fn == "validate" else stage.name
        for loader_index, rows in rows_of_loaders.items():
            trainer.metrics.write_rows(rows, trainer.progress.count_logged_rounds(counter, loader_index, len(rows)))

    def sanity_check(self) -> None:
        """A few validation batches before training, to meet a bug now and not after an epoch. It leaves no trace."""
        trainer = self.trainer
        if not trainer.num_sanity_val_steps or not self.loaders[VALIDATE]:
            return
        trainer.state.stage = "sanity_check"
        random_state = RandomState(trainer.accelerator, self.loaders, (VALIDATE,))
        with Snapshot(random_state, trainer.metrics, MetricObjects(self._module)):
            self.hooks.sanity_check_start()
            self.run(VALIDATE, is_sanity_check=True)
            self.hooks.sanity_check_end()

    def before_validation(self) -> BeforeValidation:
        hooks = self.hooks.of[VALIDATE]
        has_start_hooks = bool(hooks.start or hooks.epoch_start)
        return BeforeValidation(self.trainer.accelerator, self._module, self.loaders, has_start_hooks)

    def validate_unless_signalled(self, before: BeforeValidation, is_signalled: Callable[[], bool]) -> bool:
        """Returns False if a signal to end the job has cut it short. All is then as it was ``before``."""

        def abort_if_signalled() -> None:
            if is_signalled():
                if before.weights_are_swapped():
                    self._end_as_sanity_check()
                raise Interrupted

        try:
            self.run(VALIDATE, abort_if_signalled=abort_if_signalled)
        except Interrupted:
            before.restore()
            return False
        return True

    def _end_as_sanity_check(self) -> None:
        """Call the end hooks of an aborted run. They know not to take a sanity check's few batches for a result."""
        metrics, hooks = self.trainer.metrics, self.hooks.of[VALIDATE]
        self.trainer.state.stage = "sanity_check"
        with Snapshot(metrics):
            metrics.reduce_epoch()
            hooks.epoch_end()
            metrics.reduce_epoch()
            hooks.end()

    # Prediction uses these too

    @contextmanager
    def evaluating(self, stage: Stage) -> Iterator[None]:
        """Eval mode without gradients, on rank 0's buffers. Each submodule then gets back the mode that it had."""
        trainer, module = self.trainer, self._module
        trainer.strategy.copy_module_state(parameters=False)
        self.hooks.follow_assigned_methods()
        has_own_restore = overrides(module, restore := f"on_{stage.hook}_model_train", Module)
        try:
            with nullcontext() if has_own_restore else self.modes.kept(), self._without_gradients():
                getattr(module, f"on_{stage.hook}_model_eval")()
                yield
        finally:
            if has_own_restore:
                getattr(module, restore)()

    def _without_gradients(self) -> AbstractContextManager[Any]:
        """What inference mode makes can never join a backward pass: a cached mask, or a lazy layer's new weights."""
        trainer, tensors = self.trainer, chain(self._module.parameters(), self._module.buffers())
        infers = trainer.inference_mode and trainer.strategy.supports_inference_mode
        trains_later = trainer.state.fn == "fit" or self._is_within_other_run or any(map(is_lazy, tensors))
        return _inference_mode() if infers and not trains_later else torch.no_grad()

    def run_batches(
        self,
        stage: Stage,
        after_round: Callable[[int, int], None] | None = None,
        on_output: Callable[[Any, DistributedLoader, int], None] | None = None,
        limit: int = -1,
    ) -> None:
        """Run the stage's step on each loader in turn. Ranks do not wait for each other between rounds."""
        trainer, metrics, hooks, loaders = self.trainer, self.trainer.metrics, self.hooks.of[stage], self.loaders[stage]
        step, arity = self._steps.resolve(stage, len(loaders))
        for hook, name in ((hooks.batch_start, "start"), (hooks.batch_end, "end")):
            for owner, _ in hook:
                check_loader_index(owner, f"on_{stage.hook}_batch_{name}", len(loaders))
        run_step = trainer.profiler.timed(stage.step, trainer.accelerator.run_step)
        all_must_step, after_transfer = trainer.strategy.needs_every_rank_to_step, self.loaders.after_transfer

        def run_batch(loader_index: int, batch: Any, size: int | None, index: int) -> None:
            which = (loader_index,) if len(loaders) > 1 else ()
            if after_transfer:
                batch = after_transfer(batch, loader_index)
            metrics.batch = (batch, size, loader_index if which else None)
            hooks.batch_start(batch, index, *which)
            output = run_step(step, (batch, index, loader_index)[:arity])
            if metrics.from_replicas:
                metrics.join_replicas()
            if on_output:
                on_output(output, loaders[loader_index], loader_index)
            hooks.batch_end(output, batch, index, *which)
            metrics.batch = None

        def run_dummy_batch(loader_index: int, batch: Any, index: int) -> None:
            with dummy_step(trainer, batch):
                batch = after_transfer(batch, loader_index) if after_transfer else batch
                self._guard.call(run_step, step, (batch, index, loader_index)[:arity])

        self.idle_for = []
        for loader_index, loader in enumerate(loaders):
            loader.set_epoch(trainer.current_epoch)
            done, has_had_batch = 0, False
            with closing(loader.rounds(None if limit < 0 else limit)) as rounds:
                for batch, size, is_uneven in rounds:
                    dummy = UnevenRound(trainer, batch).batch if is_uneven and all_must_step else NO_BATCH
                    if not is_uneven:
                        run_batch(loader_index, batch, size, loader.batch_index(done))
                    elif batch is not NO_BATCH:
                        self._guard.call(run_batch, loader_index, batch, size, loader.batch_index(done))
                    elif dummy is not NO_BATCH:
                        run_dummy_batch(loader_index, dummy, loader.batch_index(done))
                    if after_round:
                        after_round(loader_index, done)
                    done, has_had_batch = done + 1, has_had_batch or batch is not NO_BATCH
            if not done:
                raise empty_error(loader.loader, loader.settings.name)
            if not has_had_batch:
                self.idle_for.append(loader.settings.name)
        if metrics.epoch and stage != PREDICT:
            metrics.epoch.is_idle = len(self.idle_for) == len(loaders)


@contextmanager
def _inference_mode() -> Iterator[None]:
    try:
        with torch.inference_mode():
            yield
    except RuntimeError as error:
        if "grad" in str(error) or "inference" in str(error).lower():
            add_note(
                error,
                "This ran in torch's inference mode, which torch.enable_grad() does not leave. If the step needs "
                "gradients, pass Trainer(inference_mode=False).",
            )
        raise
