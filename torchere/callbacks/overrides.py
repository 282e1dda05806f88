"""Telling the user of overrides that work in Lightning, and would do nothing here."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torchere.callbacks.base import Callback
from torchere.errors import warn
from torchere.hooks import overrides
from torchere.internals.lightning_overrides import UNCALLED_METHODS

if TYPE_CHECKING:
    from torchere.trainer import Trainer


def warn_of_uncalled_methods(instance: object, base: str, ours: type = object) -> None:
    """``base`` is Lightning's name for the class of torchere's that the instance's derives from.

    Pass that class as ``ours`` if it has some of these methods, for users to call.
    """
    names, instead = UNCALLED_METHODS.get(base, ("", ""))
    cls = type(instance)
    if found := [name for name in names.split() if getattr(cls, name, None) is not getattr(ours, name, None)]:
        warn(
            f"{type(instance).__name__} defines {' and '.join(found)}, which Lightning's {base} would call, and "
            f"torchere's does not. {instead}"
        )


class ActsAfterRounds(Callback):
    """A built-in callback that acts in ``on_train_round_end``, where Lightning's acts in ``on_train_batch_end``."""

    _batch_ended_at = -1
    _has_warned_of_batch_end = False

    def _note_batch_end(self, trainer: Trainer) -> None:
        self._batch_ended_at = trainer.progress.total_rounds

    def _warn_if_batch_end_was_held_back(self, trainer: Trainer) -> None:
        """In Lightning, an override that leaves out ``super()`` keeps the callback from acting."""
        if self._has_warned_of_batch_end or not overrides(self, "on_train_batch_end", Callback):
            return
        is_passed_on = self._batch_ended_at == trainer.progress.total_rounds or trainer.run.hooks.is_catching_up
        if not is_passed_on and trainer.is_global_zero:
            self._has_warned_of_batch_end = True
            warn(
                f"{type(self).__name__}.on_train_batch_end did not call super(), but the callback acts all the same, "
                "in on_train_round_end. To hold it back, override that. To silence this, call super()."
            )
