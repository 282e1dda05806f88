"""The base of callbacks that save checkpoints."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from torchere.callbacks.base import Callback
from torchere.errors import RankError

if TYPE_CHECKING:
    from torchere.trainer import Trainer


class Checkpoint(Callback):
    """A subclass is called after all other callbacks, and takes the place of the Trainer's default checkpoint.

    If it has a ``dirpath``, ``ckpt_path="last"`` looks there. If it has a ``best_model_path``, ``"best"`` means that.
    """

    monitors_metrics = True
    FILE_EXTENSION = ".ckpt"


def save_after_exception(trainer: Trainer, save: Callable[[], None]) -> None:
    """Call ``save`` from ``on_exception``, if there is training to keep. Its failure must not bury the first one."""
    if trainer.state.fn != "fit" or trainer.sanity_checking or trainer.run.why_it_cannot_save():
        return
    try:
        if trainer.weights_are_fit_to_save():
            trainer.run.writer.finish_write_before_last_save()
            save()
    except RankError:  # The other ranks have not failed, and do not join in. The Trainer reports that.
        raise
    except Exception as error:
        trainer.say(f"No checkpoint could be saved after the exception: {error}")
