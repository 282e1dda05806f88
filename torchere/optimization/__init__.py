"""One update of the weights: weigh, accumulate, clip and step. It needs an accelerator, and no Trainer."""

from torchere.optimization.update import Update, UpdateHooks

__all__ = ["Update", "UpdateHooks"]
