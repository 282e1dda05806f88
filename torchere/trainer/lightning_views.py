"""Views of a Trainer in the shape of the inner parts of Lightning's, as far as programs reach into those.

A view keeps no state. What it lacks raises an AttributeError, and so does an assignment that would have no effect.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torchere.trainer.state import TRAIN, VALIDATE, Phase

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer

_LIMITS = ("max_epochs", "min_epochs", "max_steps", "min_steps")


class View:
    """Many of the attributes are private in Lightning, so each also answers with an underscore before its name."""

    def __init__(self, **attributes: Any) -> None:
        vars(self).update(attributes)

    def __getattr__(self, name: str) -> Any:
        if name.removeprefix("_") in vars(self):
            return vars(self)[name.removeprefix("_")]
        raise AttributeError(f"torchere's Trainer has no inner part {name!r}. trainer.progress has the counters.")

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{name} cannot be assigned in torchere. To go on from elsewhere, pass ckpt_path to fit.")


class _LoopView(View):
    """Reads and assigns the Trainer's limits too."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.trainer, name) if name in _LIMITS else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        return setattr(self.trainer, name, value) if name in _LIMITS else super().__setattr__(name, value)


def fit_loop(trainer: Trainer) -> View:
    progress = trainer.progress
    started = progress.epoch + (progress.phase > Phase.START)
    epochs = View(ready=started, started=started, processed=progress.epoch, completed=progress.epoch)
    return _LoopView(
        trainer=trainer,
        epoch_loop=_epoch_loop(trainer),
        epoch_progress=View(current=epochs, total=epochs),
        batch_idx=_batch_index(trainer),
        total_batch_idx=_total_batch_index(trainer),
        setup_data=lambda: trainer.run.call.sources.get(TRAIN),
        should_accumulate=lambda: _is_accumulating(trainer),
    )


def _epoch_loop(trainer: Trainer) -> View:
    progress, every = trainer.progress, trainer.check_val_every_n_epoch
    validation = View(
        data_source=View(is_defined=lambda: trainer.run.call.sources.has(VALIDATE)),
        has_run=progress.validated_at >= 0,
    )
    batches = View(
        is_last_batch=trainer.is_last_batch,
        current=View(ready=_batch_index(trainer) + 1, processed=progress.rounds),
        total=View(ready=_total_batch_index(trainer) + 1, processed=progress.total_rounds),
    )
    return _LoopView(
        trainer=trainer,
        val_loop=validation,
        batch_progress=batches,
        batch_idx=_batch_index(trainer),
        total_batch_idx=_total_batch_index(trainer),
        global_step=trainer.global_step,
        batches_that_stepped=_logging_step(trainer),
        should_accumulate=lambda: _is_accumulating(trainer),
        should_check_val_epoch=lambda: trainer.enable_validation and (not every or (progress.epoch + 1) % every == 0),
    )


def _is_before_counting(trainer: Trainer) -> bool:
    """Whether a training batch is under way that ``trainer.progress`` does not count yet."""
    loaders = trainer.run.loaders if trainer.training else None
    return bool(loaders and trainer.metrics.batch is not None and loaders.train.consumed > trainer.progress.rounds)


def _batch_index(trainer: Trainer) -> int:
    """Of the training batch under way, or else of the latest."""
    return trainer.progress.rounds - (not _is_before_counting(trainer))


def _total_batch_index(trainer: Trainer) -> int:
    return trainer.progress.total_rounds - (not _is_before_counting(trainer))


def _logging_step(trainer: Trainer) -> int:
    """Lightning counts an update only after the hooks that end its last batch."""
    is_ending_batch = trainer.training and trainer.metrics.batch is not None and not _is_before_counting(trainer)
    return trainer.progress.updates - (is_ending_batch and not trainer.updates.pending)


def _is_accumulating(trainer: Trainer) -> bool:
    """Whether the batch under way, or else the latest, ends no update."""
    if not _is_before_counting(trainer):
        return trainer.training and bool(trainer.updates.pending)
    return not trainer.is_last_batch and (trainer.progress.rounds + 1) % trainer.rounds_per_update != 0


def predict_loop(trainer: Trainer) -> View:
    predictions = trainer.predictions
    return View(epoch_batch_indices=predictions.indices, current_batch_indices=predictions.latest_indices)


def accelerator_connector(trainer: Trainer) -> View:
    return View(is_distributed=trainer.strategy.cluster_environment is not None)


def checkpoint_connector(trainer: Trainer) -> View:
    return View(dump_checkpoint=lambda weights_only=None: trainer.run.writer.collect(bool(weights_only)))


def logger_connector(trainer: Trainer) -> View:
    every = trainer.log_every_n_steps
    return View(should_update_logs=bool(every) and (_logging_step(trainer) + 1) % every == 0)
