"""A table of the model's parts, printed as training starts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import nn

from torchere.callbacks.base import Callback
from torchere.console import print_table
from torchere.module import Module

if TYPE_CHECKING:
    from torchere.trainer import Trainer


class ModelSummary(Callback):
    """Lists the submodules down to ``max_depth`` (-1 for all, 0 for no table), with their parameters and modes."""

    def __init__(self, max_depth: int = 1) -> None:
        self.max_depth = max_depth

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        if not self.max_depth or not trainer.is_global_zero:
            return
        rows = [
            (name, type(part).__name__, *_counts(part), "train" if part.training else "eval")
            for name, part in pl_module.named_modules()
            if name and (self.max_depth < 0 or name.count(".") < self.max_depth)
        ]
        total = ("total", type(pl_module).__name__, *_counts(pl_module), "")
        print_table(("module", "class", "parameters", "trainable", "mode"), [*rows, total], numeric=(2, 3))


def _counts(module: nn.Module) -> tuple[str, str]:
    parameters = [parameter for parameter in module.parameters() if not nn.parameter.is_lazy(parameter)]
    trainable = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    return f"{sum(parameter.numel() for parameter in parameters):,}", f"{trainable:,}"
