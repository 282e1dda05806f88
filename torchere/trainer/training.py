"""The training loop: epochs, rounds, validation in between, and when to stop."""

from __future__ import annotations

import time
from collections.abc import Mapping
from contextlib import closing, nullcontext
from typing import TYPE_CHECKING, Any

from torch import Tensor

from torchere.data.distributed_loader import NO_BATCH, DistributedLoader
from torchere.data.limits import empty_error
from torchere.errors import ConfigurationError, warn
from torchere.trainer.automatic import AutomaticUpdates
from torchere.trainer.evaluation import Interrupted, evaluate, sanity_check
from torchere.trainer.interruption import BeforeValidation
from torchere.trainer.manual import ManualUpdates
from torchere.trainer.places import Places, may_stop
from torchere.trainer.ragged import RaggedRound
from torchere.trainer.repeated_hooks import repeating_epoch_start
from torchere.trainer.state import TRAIN, VALIDATE, Phase
from torchere.trainer.updates import Updates
from torchere.trainer.validation_schedule import may_validate, rounds_between_validations, validation_is_due

if TYPE_CHECKING:
    from torchere.trainer.run import Run


class TrainingLoop:
    """Every rank takes the same path through this, because every branch hangs on something that they agreed."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.trainer = run.trainer
        self.progress = run.trainer.progress
        self.metrics = run.trainer.metrics
        self.hooks = run.hooks.of[TRAIN]
        self.updates: Updates = (AutomaticUpdates if run.module.automatic_optimization else ManualUpdates)(run)
        self.places = Places(run, self.updates)
        self._stop = False
        self._began = time.perf_counter()
        self._told_of_waiting = False

    def fit(self) -> None:
        trainer, progress = self.trainer, self.progress
        self.places.open_feeds()
        if not self.run.feeds[TRAIN]:
            return
        rounds_between_validations(self.run)  # To refuse a bad interval before any work.
        if not self.places.is_resuming:
            sanity_check(self.run)
        trainer.state.stage = TRAIN.name
        with self.metrics.collecting(training=True):
            with self.places.repeating_hooks():
                self.hooks.start()
            self._close_metrics()
        if progress.phase == Phase.NEXT_EPOCH:
            progress.start_epoch(progress.epoch + 1)
        self._agree()
        if self._is_done():
            trainer.say(f"Nothing is left to train: {progress.epoch} epochs and {progress.global_step} steps are done.")
        self._began = time.perf_counter()
        while not self._is_done():
            with self.metrics.collecting(training=True):
                self._epoch()
            if not progress.epoch_is_complete:
                break
            progress.start_epoch(progress.epoch + 1)
            self._agree()
        self.places.freeze()
        self._agree()  # A signal that came with the last hooks still ends the job.
        self.hooks.end()
        self._agree()

    def _epoch(self) -> None:
        progress, schedulers = self.progress, self.updates.schedulers
        feed = self.places.begin_epoch()
        if progress.phase <= Phase.VALIDATION:
            progress.phase = max(progress.phase, Phase.BATCHES)
            feed.set_epoch(progress.epoch)
            repeating = repeating_epoch_start(self.trainer) if self.places.is_resuming else nullcontext()
            with repeating, self.places.repeating_hooks():
                self.hooks.epoch_start()
            self.places.note_epoch_start()
        if self.places.is_resuming:
            self.places.return_to_saved(feed, self._validate_if_due)
            if self._is_done():  # The checkpoint is from the last update. Only the hooks that end training are left.
                self.places.stay_at_saved()
                self.places.freeze()
        if progress.phase == Phase.BATCHES and not self.places.frozen and self._rounds(feed):
            if progress.stepped_in_epoch:
                schedulers.step("epoch", progress.epoch + 1, plateau=False)
            self.places.note_switches()
            progress.phase = Phase.VALIDATION
        if progress.phase == Phase.VALIDATION:
            self._validate_if_due()
            progress.phase = Phase.DECISIONS
            self._end_epoch()
        elif progress.phase == Phase.BATCHES:  # Cut short. A checkpoint of it resumes in the middle.
            if self._stop and may_validate(self.run):
                self._validate()
            with self.places.ending_early():
                self._end_epoch()
        if progress.phase == Phase.DECISIONS:
            if progress.stepped_in_epoch:
                schedulers.step("epoch", progress.epoch + 1, plateau=True)
            progress.phase = Phase.NEXT_EPOCH
        self.run.hooks.monitors_epoch_end()
        self._close_metrics()
        self._tell_if_waiting(feed)

    def _end_epoch(self) -> None:
        self.metrics.reduce_epoch()
        if self.hooks.epoch_end:
            self.hooks.epoch_end()
            self.metrics.reduce_epoch()

    def _close_metrics(self) -> None:
        self.metrics.reduce_epoch()
        self.metrics.write_epoch(max(self.progress.updates - 1, 0))
        self.metrics.reset_metric_objects()

    def _rounds(self, feed: DistributedLoader) -> bool:
        """Train until the data ends, which returns True, or until it is time to stop."""
        trainer, progress, updates = self.trainer, self.progress, self.updates
        interval = rounds_between_validations(self.run)
        with closing(feed.rounds()) as rounds:
            for batch, size, is_ragged in rounds:
                is_last = progress.rounds + 1 == feed.length
                if not self._round(batch, size, is_ragged, is_last):
                    break
                del batch
                if is_last:
                    continue
                if interval and validation_is_due(self.run, interval):
                    self._validate()
                if self._stop or (not updates.pending and 0 <= trainer.max_steps <= progress.global_step):
                    self.places.freeze()
                    return False
        if progress.rounds == 0 and feed.length != 0 and not self.hooks.batch_start:
            raise empty_error(feed.loader, feed.settings.name)
        if updates.pending:
            updates.flush()
            self._after_round()
        return True

    def _round(self, batch: Any, size: int | None, is_ragged: bool, is_last: bool) -> bool:
        """Returns False if the module asks to skip the rest of the epoch."""
        run, hooks, progress, index = self.run, self.hooks, self.progress, self.progress.rounds
        self.trainer.is_last_batch = is_last
        if run.after_transfer and batch is not NO_BATCH:
            batch = run.after_transfer(batch, 0)
        self.metrics.batch = (batch, size, None)
        ragged = RaggedRound(run, batch) if is_ragged else None
        shown = ragged.batch if ragged and (hooks.batch_start or hooks.batch_end) else batch
        if hooks.batch_start:
            with ragged.around_hook() if ragged else nullcontext():
                if hooks.batch_start(shown, index) == -1:
                    return self._skip_rest_of_epoch()
        output = self.updates.round(batch, index, size, ragged, is_last)
        progress.rounds += 1
        progress.total_rounds += 1
        if ragged:
            ragged.catch_up()
        if hooks.batch_end:
            output = ragged.lend(self._for_hooks(output)) if ragged else self._for_hooks(output)
            with ragged.around_hook() if ragged else nullcontext():
                hooks.batch_end(output, shown, index)
        self._after_round()
        return True

    def _after_round(self) -> None:
        trainer, metrics, updates = self.trainer, self.metrics, self.updates
        metrics.batch = None
        if not updates.pending:
            done = self.progress.updates
            if trainer.log_every_n_steps and done % trainer.log_every_n_steps == 0:
                if trainer.loggers:
                    metrics.write_rows([metrics.row], done - 1)
                self._tell_if_waiting(self.run.feeds[TRAIN][0])
            metrics.row.clear()
        if self.run.hooks.round_end:
            self.run.hooks.round_end()
        if not updates.pending:
            wishes = updates.wishes if updates.world_size > 1 else self.run.wishes()
            if any(wishes):
                self._grant(wishes)

    def _skip_rest_of_epoch(self) -> bool:
        self.metrics.batch = None
        if self.updates.world_size > 1:
            raise ConfigurationError(
                "on_train_batch_start returned -1, which one rank cannot decide for all. End the epoch in the "
                "loader or with limit_train_batches, or return None from training_step to skip a batch."
            )
        return False

    def _for_hooks(self, output: Any) -> Any:
        if not self.run.module.automatic_optimization:
            return output
        outputs = dict(output) if isinstance(output, Mapping) else {} if output is None else {"loss": output}
        return outputs | ({"loss": outputs["loss"].detach()} if isinstance(outputs.get("loss"), Tensor) else {})

    # Stopping

    def _is_done(self) -> bool:
        trainer, progress = self.trainer, self.progress
        # A resumed epoch whose batches are all done still has its validation and its last hooks to come.
        is_at_epoch_end = progress.epoch_is_complete or progress.rounds == self.run.feeds[TRAIN][0].length != 0
        out_of_steps = 0 <= trainer.max_steps <= progress.global_step and not is_at_epoch_end
        out_of_epochs = trainer.max_epochs is not None and 0 <= trainer.max_epochs <= progress.epoch
        if self.places.awaits_last_hooks and progress.rounds and not 0 <= trainer.max_steps < progress.global_step:
            return out_of_epochs
        return (self._stop and not is_at_epoch_end) or out_of_steps or out_of_epochs

    def _agree(self) -> None:
        self._grant(self.trainer.strategy.agree(self.run.wishes()))

    def _grant(self, wishes: Any) -> None:
        """Act on what any rank wished for. A stop waits for ``min_epochs`` and ``min_steps``."""
        trainer = self.trainer
        stop, *signals = wishes
        if any(signals) and not self.updates.pending:
            self.run.preemption.save_and_exit(*signals)
        if stop:
            trainer.should_stop = True
            self._stop = may_stop(trainer)

    # Validation

    def _validate_if_due(self) -> None:
        if validation_is_due(self.run, rounds_between_validations(self.run)):
            self._validate()

    def _validate(self) -> None:
        before = None if self.updates.pending else BeforeValidation(self.run)
        self.progress.validated_at = self.progress.total_rounds
        self.places.note_switches()
        if before:
            (self.run.hooks.before_validation or self.updates.release_gradients)()
        try:
            evaluate(self.run, VALIDATE, before)
        except Interrupted:
            assert before is not None
            before.go_back()
        self.trainer.state.stage = TRAIN.name
        self._agree()

    def _tell_if_waiting(self, feed: DistributedLoader) -> None:
        waited, elapsed = feed.fetcher.seconds_waited, time.perf_counter() - self._began
        if waited > max(1.0, elapsed / 5) and not self._told_of_waiting and self.trainer.is_global_zero:
            self._told_of_waiting = True
            has_workers = getattr(feed.loader, "num_workers", 0)
            remedy = "Give the DataLoader " + ("more workers" if has_workers else "workers with num_workers")
            remedy += (
                "." if self.trainer.prefetch_batches else ", or load in a thread with Trainer(prefetch_batches=2)."
            )
            warn(f"Training has spent {waited / elapsed:.0%} of its time waiting for data. {remedy}")
