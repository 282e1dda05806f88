"""The training loop: epochs, rounds, validation in between, and when to stop."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing, nullcontext
from typing import TYPE_CHECKING, Any

from torch import Tensor

from torchere.callbacks import reuse
from torchere.data.distributed_loader import NO_BATCH, DistributedLoader
from torchere.data.limits import empty_error
from torchere.errors import ConfigurationError
from torchere.trainer.checkpointing.loop_state import LoopState
from torchere.trainer.loops.data_wait import DataWaitWarning
from torchere.trainer.loops.evaluate import EvaluationLoop
from torchere.trainer.loops.optimization import Optimization
from torchere.trainer.loops.uneven import UnevenRound, explaining_idleness
from torchere.trainer.loops.validation_schedule import ValidationByUpdates, ValidationSchedule
from torchere.trainer.mistakes import Mistakes
from torchere.trainer.state import TRAIN, VALIDATE, Phase

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer


class FitLoop:
    """Starts wherever ``trainer.progress`` stands, and tells ``state`` of the moments that a checkpoint needs.

    Every rank takes the same path through this, because every branch depends on something that all have agreed.
    """

    def __init__(
        self, trainer: Trainer, optimization: Optimization, evaluation: EvaluationLoop, state: LoopState
    ) -> None:
        self.trainer, self.optimization, self.evaluation, self.state = trainer, optimization, evaluation, state
        self.progress, self.metrics = trainer.progress, trainer.metrics
        self.loaders, self.stopping = evaluation.loaders, optimization.stopping
        self.hooks, self.train_hooks = optimization.hooks, optimization.hooks.of[TRAIN]
        schedule = ValidationByUpdates if trainer.batches_per_update else ValidationSchedule
        self.validation = schedule(trainer, self.loaders)
        self._data_wait = DataWaitWarning(is_enabled=False)
        self._mistakes = Mistakes(trainer)
        self._is_first_round = True
        self._idle_rounds = 0
        """Those of this epoch in which this rank had no batch."""

    def run(self) -> None:
        trainer, progress = self.trainer, self.progress
        trainer.state.stage = TRAIN.name
        with self.state.starting_training(), self.metrics.collecting(training=True):
            self.train_hooks.start()
            self._close_metrics()
        self.stopping.agree()
        if self._is_done():
            trainer.say(f"Nothing is left to train: {progress.epoch} epochs and {progress.global_step} steps are done.")
        self._data_wait = DataWaitWarning(trainer.is_global_zero)
        self.validation.restart_clock()
        while not self._is_done():
            with self.metrics.collecting(training=True):
                self._epoch()
            if not progress.epoch_is_complete:
                break
            progress.start_epoch(progress.epoch + 1)
            self.stopping.agree()
        self.state.training_ends()
        self._mistakes.after_training()
        self.stopping.agree()  # A signal that came with the last hooks still ends the job.
        self.train_hooks.end()
        self.stopping.agree()

    def _is_done(self) -> bool:
        trainer, progress = self.trainer, self.progress
        if trainer.max_epochs is not None and 0 <= trainer.max_epochs <= progress.epoch:
            return True
        has_no_batch_left = progress.epoch_is_complete or progress.rounds == self.loaders.train.length != 0
        if has_no_batch_left or (progress.awaits_end_hooks and not 0 <= trainer.max_steps < progress.global_step):
            return False  # The epoch's validation and last hooks are still to come.
        return self.stopping.is_agreed or 0 <= trainer.max_steps <= progress.global_step

    # An epoch

    def _epoch(self) -> None:
        progress = self.progress
        self.hooks.follow_assigned_methods()
        loader, self._is_first_round, self._idle_rounds = self.state.begin_epoch(), True, 0
        if progress.phase == Phase.START:
            progress.phase = Phase.BATCHES
            loader.set_epoch(progress.epoch)
            self.train_hooks.epoch_start()
            self.loaders.refresh(TRAIN)
            self.state.note_epoch_start()
            reuse.check_carried_state(self.trainer)
        if progress.phase == Phase.BATCHES:
            self.hooks.follow_assigned_methods()
            if self._rounds(loader):
                self._step_epoch_schedulers(plateau=False)
                self.state.note_flags()
                progress.phase = Phase.VALIDATION
            else:
                self._end_epoch_early()
        if progress.phase == Phase.VALIDATION:
            self.validation.follow_settings()
            if self.validation.is_due_at_epoch_end():
                self._validate()
            progress.phase = Phase.DECISIONS
            self._call_epoch_end_hooks()
        if progress.phase == Phase.DECISIONS:
            self._step_epoch_schedulers(plateau=True)
            progress.phase = Phase.NEXT_EPOCH
        if progress.phase == Phase.NEXT_EPOCH:
            self.hooks.monitors_epoch_end()
        self._close_metrics()
        self._mistakes.after_epoch(self.optimization.has_had_a_loss)
        self._data_wait.check(loader, bool(self.trainer.prefetch_batches))

    def _end_epoch_early(self) -> None:
        """Training stops within the epoch, which gets its last hooks all the same."""
        if self.stopping.is_agreed and self.validation.is_allowed():
            self._validate()
        with self.state.ending_early():
            self._call_epoch_end_hooks()
            self.hooks.monitors_epoch_end()

    def _step_epoch_schedulers(self, plateau: bool) -> None:
        if self.progress.stepped_in_epoch:
            self.optimization.follow_optimizers()
            self.optimization.schedulers.step("epoch", self.progress.epoch + 1, plateau)

    def _call_epoch_end_hooks(self) -> None:
        self.metrics.reduce_epoch()
        if self.train_hooks.epoch_end:
            assert self.metrics.epoch is not None
            is_idle = self.metrics.epoch.is_idle = self._idle_rounds == self.progress.rounds > 0
            with explaining_idleness(self.trainer.global_rank, [self.loaders.train.settings.name] * is_idle):
                self.train_hooks.epoch_end()
            self.metrics.reduce_epoch()

    def _close_metrics(self) -> None:
        self.metrics.reduce_epoch()
        self.metrics.write_epoch(max(self.progress.updates - 1, 0))
        self.metrics.reset_metric_objects()

    def _validate(self) -> None:
        self.loaders.reload_validation_if_due()
        progress, optimization, validated_before = self.progress, self.optimization, self.progress.validated_at
        # Partway through an update there is no state to save, so a signal waits, and so do the gradients.
        before = None if optimization.pending else self.evaluation.before_validation()
        progress.validated_at = progress.total_rounds
        self.state.note_flags()
        if before is None:
            self.evaluation.run(VALIDATE)
        else:
            (self.hooks.before_validation or optimization.release_gradients)()
            if not self.evaluation.validate_unless_signalled(before, self.stopping.is_signalled):
                progress.validated_at = validated_before
        self.trainer.state.stage = TRAIN.name
        self.validation.restart_clock()
        self.stopping.agree(may_exit=not optimization.pending)

    # An epoch's rounds

    def _rounds(self, loader: DistributedLoader) -> bool:
        """Train until the data ends, which returns True, or until it is time to stop."""
        trainer, progress, interval = self.trainer, self.progress, self.validation.interval()
        with closing(self.state.rounds_of(loader)) as rounds:
            while True:
                if self.validation.is_outdated:
                    self.validation.follow_settings()
                    interval = self.validation.interval()
                if progress.rounds != loader.length:  # After the last round, the epoch's schedulers step first.
                    if interval and self.validation.is_due_within_epoch(interval):
                        self._validate()
                    is_out_of_steps = 0 <= trainer.max_steps <= progress.global_step and not self.optimization.pending
                    if is_out_of_steps or self.stopping.is_agreed:
                        self.state.training_ends()  # While the loader is still open, and knows its position.
                        return False
                current = next(rounds, None)
                if current is None or not self._round(*current, is_last=progress.rounds + 1 == loader.length):
                    break
                del current  # Or two batches would be held while the next is loaded.
        if progress.rounds == 0 and not loader.may_have_nothing_left and not self.train_hooks.batch_start:
            raise empty_error(loader.loader, loader.settings.name)
        if self.optimization.pending:
            self.optimization.flush()
            self._after_round()
        return True

    def _round(self, batch: Any, size: int | None, is_uneven: bool, is_last: bool) -> bool:
        """Returns False if the module asks to skip the rest of the epoch."""
        optimization, hooks, progress, index = self.optimization, self.train_hooks, self.progress, self.progress.rounds
        if self.trainer.is_last_batch != is_last:  # An assignment to the Trainer costs a call.
            self.trainer.is_last_batch = is_last
        if self.loaders.after_transfer and batch is not NO_BATCH:
            batch = self.loaders.after_transfer(batch, 0)
        self.metrics.batch = (batch, size, None)
        uneven = UnevenRound(self.trainer, batch) if is_uneven else None
        if uneven:
            self._idle_rounds += uneven.is_idle
        shown = uneven.batch if uneven and (hooks.batch_start or hooks.batch_end) else batch
        if hooks.batch_start:
            with uneven.around_hook() if uneven else nullcontext():
                if hooks.batch_start(shown, index) == -1:
                    return self._skip_rest_of_epoch()
        module = optimization.module
        if (
            module.training_step != optimization.step_method
            or module.automatic_optimization != optimization.is_automatic
        ):
            optimization.follow_module()
        output = optimization.run_batch(batch, index, size, uneven, is_last)
        if self._is_first_round:
            self._is_first_round = False
            self._mistakes.in_first_round()
        if not optimization.pending:
            optimization.finish_update()
        progress.rounds += 1
        progress.total_rounds += 1
        if uneven or hooks.batch_end:
            self._end_batch(output, shown, index, uneven)
        self._after_round()
        return True

    def _end_batch(self, output: Any, batch: Any, index: int, uneven: UnevenRound | None) -> None:
        batch_end = self.train_hooks.batch_end
        self.hooks.round_end.schedule()
        if uneven:
            uneven.catch_up(self.optimization.guard)
        if batch_end:
            output = _as_outputs(output) if self.optimization.module.automatic_optimization else output
            output = uneven.own_or_copy(output) if uneven else output
            with uneven.around_hook() if uneven else nullcontext():
                batch_end(output, batch, index)

    def _after_round(self) -> None:
        trainer, metrics, optimization, stopping = self.trainer, self.metrics, self.optimization, self.stopping
        metrics.batch = None
        if not optimization.pending:
            done = self.progress.updates
            if trainer.log_every_n_steps and done % trainer.log_every_n_steps == 0:
                if trainer.loggers:
                    metrics.write_rows([metrics.row], done - 1)
                self._data_wait.check(self.loaders.train, bool(trainer.prefetch_batches))
            metrics.row.clear()
        if self.hooks.round_end:
            self.hooks.round_end()
        if optimization.pending:
            return
        preemption = stopping.preemption
        if optimization.has_other_ranks:
            if any(optimization.stop_requests) or stopping.is_deferred:
                stopping.act_on(optimization.stop_requests)
        elif trainer.should_stop or stopping.is_deferred or preemption.must_exit or preemption.must_requeue:
            stopping.agree()

    def _skip_rest_of_epoch(self) -> bool:
        self.metrics.batch = None
        if self.optimization.has_other_ranks:
            raise ConfigurationError(
                "on_train_batch_start returned -1, which one rank cannot decide for all. End the epoch in the "
                "loader or with limit_train_batches, or return None from training_step to skip a batch."
            )
        return False


def _as_outputs(output: Any) -> dict[str, Any]:
    """What ``on_train_batch_end`` gets under automatic optimisation: a dict, with the loss detached."""
    outputs = dict(output) if isinstance(output, Mapping) else {} if output is None else {"loss": output}
    return outputs | ({"loss": outputs["loss"].detach()} if isinstance(outputs.get("loss"), Tensor) else {})
