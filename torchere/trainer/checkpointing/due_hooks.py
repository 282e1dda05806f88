"""Calling, after a resume, the listeners whose turn had not come when an earlier one saved the checkpoint."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from torchere.callbacks import Callback
from torchere.callbacks.foreign import has_hook, monitors_metrics
from torchere.module import Module
from torchere.trainer.checkpointing.repeated_hooks import is_users_code
from torchere.trainer.hook_table import Hooks
from torchere.trainer.state import TRAIN, VALIDATE

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer

_NEVER_LATE = ("on_train_batch_end", "on_validation_epoch_end")


def load_due_hooks(hooks: Hooks, saved: dict[str, list[str]]) -> list[str]:
    """Mark the listeners that are still owed a call. Returns the names of the methods that cannot get it."""
    missed = []
    for name, keys in saved.items():
        hook = hooks.in_checkpoints[name]
        owners = {key: listener.owner for key, listener in hook.listeners.items() if key in keys}
        due = [key for key, owner in owners.items() if _can_be_called_late(owner, name)]
        others = (owner for key, owner in owners.items() if key not in due)
        missed += [f"{type(owner).__name__}.{name}" for owner in others if is_users_code(owner, name)]
        if hook and name not in _NEVER_LATE:
            hook.due, hook.is_resumed = due, True
    return missed


def _can_be_called_late(owner: Callback | Module, hook: str) -> bool:
    """No checkpoint holds a batch, or what validation has left in attributes that nobody declared as state."""
    if hook == "on_validation_end":
        return not isinstance(owner, Module) and (monitors_metrics(owner) or has_hook(owner, "state_dict"))
    return hook not in _NEVER_LATE


def call_due_hooks(trainer: Trainer, hooks: Hooks) -> None:
    """Those of the last round and the last validation run. The loop reaches the epoch's end hooks by itself."""
    if hooks.round_end.is_resumed:
        hooks.round_end()
    if hooks.of[VALIDATE].end.is_resumed:
        trainer.state.stage = VALIDATE.name
        with trainer.metrics.collecting(training=False), torch.no_grad():
            hooks.of[VALIDATE].end()
        trainer.state.stage = TRAIN.name
