"""Validation, test and prediction: passes over data that leave the model as it was."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from torchere.data.distributed_loader import NO_BATCH, DistributedLoader
from torchere.data.limits import empty_error
from torchere.hooks import overrides
from torchere.metric_objects import metric_states, set_metric_states
from torchere.module import Module
from torchere.trainer.interruption import BeforeValidation
from torchere.trainer.metrics import Row
from torchere.trainer.ragged import RaggedRound, leaving_no_trace
from torchere.trainer.state import VALIDATE, Stage

if TYPE_CHECKING:
    from torchere.trainer.run import Run

_ROUNDS_BETWEEN_SIGNAL_CHECKS = 8


class Interrupted(Exception):
    """The job must end, and should not spend its last seconds on validation."""


def evaluate(
    run: Run, stage: Stage, way_back: BeforeValidation | None = None, sanity: bool = False
) -> list[dict[str, float]]:
    """Returns each loader's metrics. With a ``way_back``, a signal to end the job cuts it short."""
    trainer, metrics, hooks = run.trainer, run.trainer.metrics, run.hooks.of[stage]
    trainer.state.stage = "sanity_check" if sanity else stage.name
    rows: list[Row] = []

    def after_round(index: int) -> None:
        if trainer.loggers:
            rows.append(metrics.row)
            metrics.row = {}
        if way_back and (index + 1) % _ROUNDS_BETWEEN_SIGNAL_CHECKS == 0:
            _, *signals = trainer.strategy.agree(run.wishes())
            if any(signals):
                raise Interrupted

    with metrics.collecting(training=False, writes=not sanity):
        with evaluating(run, stage):
            run.is_amid_evaluation = True
            try:
                hooks.start()
                hooks.epoch_start()
                run_batches(run, stage, after_round, limit=trainer.num_sanity_val_steps if sanity else -1)
            except Interrupted:
                assert way_back is not None
                if way_back.weights_are_swapped():
                    _end_as_sanity_check(run)
                raise
            finally:
                run.is_amid_evaluation = False
            metrics.reduce_epoch()
            if hooks.epoch_end:
                hooks.epoch_end()
                metrics.reduce_epoch()
            if trainer.loggers and not sanity:
                metrics.write_rows(rows, run.count_logged_steps(stage, len(rows)))
                metrics.write_epoch(max(trainer.progress.updates - (trainer.state.fn == "fit"), 0))
            with torch.inference_mode(False):  # Or their new state could not be updated in a later fit.
                metrics.reset_metric_objects()
            hooks.end()
        return metrics.results(len(run.feeds[stage]))


def _end_as_sanity_check(run: Run) -> None:
    """Hooks know not to take its few batches for a result."""
    trainer, hooks = run.trainer, run.hooks.of[VALIDATE]
    trainer.state.stage, latest = "sanity_check", trainer.metrics.latest()
    trainer.metrics.reduce_epoch()
    hooks.epoch_end()
    trainer.metrics.reduce_epoch()
    hooks.end()
    trainer.metrics.set_latest(latest)


def sanity_check(run: Run) -> None:
    """A few validation batches before training, to meet a bug now and not after an epoch. It leaves no trace."""
    trainer = run.trainer
    if not trainer.num_sanity_val_steps or not run.feeds[VALIDATE]:
        return
    latest, states = trainer.metrics.latest(), metric_states(run.module)
    trainer.state.stage = "sanity_check"
    with run.isolated_loaders(VALIDATE), trainer.accelerator.isolated_random_state():
        run.hooks.sanity_check_start()
        evaluate(run, VALIDATE, sanity=True)
        run.hooks.sanity_check_end()
    trainer.metrics.set_latest(latest)
    set_metric_states(run.module, states)


@contextmanager
def evaluating(run: Run, stage: Stage) -> Iterator[None]:
    """Eval mode without gradients, on rank 0's buffers. Each submodule then gets back the mode that it had."""
    trainer = run.trainer
    trainer.strategy.copy_module_state(parameters=False)
    modes = [(part, part.training) for part in run.module.modules()]
    # What is cached during validation, such as a mask, may be needed for a backward pass later.
    infers = trainer.inference_mode and trainer.strategy.supports_inference_mode and trainer.state.fn != "fit"
    try:
        with torch.inference_mode() if infers else torch.no_grad():
            getattr(run.module, f"on_{stage.hook}_model_eval")()
            yield
    finally:
        if overrides(run.module, restore := f"on_{stage.hook}_model_train", Module):
            getattr(run.module, restore)()
        else:
            for part, was_training in modes:
                part.training = was_training


def run_batches(
    run: Run,
    stage: Stage,
    after_round: Callable[[int], None] | None = None,
    on_output: Callable[[Any, DistributedLoader, int, int], None] | None = None,
    limit: int = -1,
) -> None:
    """Run the stage's step on each loader in turn. Ranks do not wait for each other between rounds."""
    metrics, hooks, feeds = run.trainer.metrics, run.hooks.of[stage], run.feeds[stage]
    step, arity = run.resolve_step(stage)
    run_step = run.trainer.profiler.timed(stage.step, run.trainer.accelerator.run_step)
    all_must_step = run.trainer.strategy.needs_every_rank_to_step

    def run_batch(feed: DistributedLoader, loader_index: int, batch: Any, size: int | None, index: int) -> None:
        which = (loader_index,) if len(feeds) > 1 else ()
        if run.after_transfer:
            batch = run.after_transfer(batch, loader_index)
        metrics.batch = (batch, size, loader_index if which else None)
        hooks.batch_start(batch, index, *which)
        output = run_step(step, (batch, index, loader_index)[:arity])
        if metrics.from_replicas:
            metrics.join_replicas()
        if on_output:
            on_output(output, feed, loader_index, index)
        hooks.batch_end(output, batch, index, *which)
        metrics.batch = None

    for loader_index, feed in enumerate(feeds):
        feed.set_epoch(run.trainer.current_epoch)
        of_loader = partial(run_batch, feed, loader_index)
        done = 0
        with closing(feed.rounds(None if limit < 0 else limit)) as rounds:
            for batch, size, ragged in rounds:
                lent = RaggedRound(run, batch).batch if ragged and all_must_step else NO_BATCH
                if batch is not NO_BATCH:
                    (run.alone(of_loader) if ragged else of_loader)(batch, size, feed.batch_index(done))
                elif lent is not NO_BATCH:
                    with leaving_no_trace(run, lent):
                        lent = run.after_transfer(lent, loader_index) if run.after_transfer else lent
                        run.alone(run_step)(step, (lent, feed.batch_index(done), loader_index)[:arity])
                if after_round:
                    after_round(done)
                done += 1
        if not done:
            raise empty_error(feed.loader, feed.settings.name)
