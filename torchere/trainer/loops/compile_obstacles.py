"""What in a run keeps an update from being one graph. Each is a sentence that gives the cause and the fix."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchere.errors import warn
from torchere.hooks import overrides
from torchere.internals.tensors import any_has_gradient_hooks
from torchere.module import Module
from torchere.optimization.compiled import obstacles
from torchere.trainer.hook_table import Hooks

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer


class Notices:
    """Says each obstacle once."""

    def __init__(self, is_global_zero: bool) -> None:
        self._is_global_zero = is_global_zero
        self.said: set[str] = set()

    def __call__(self, obstacle: str) -> None:
        if obstacle not in self.said and self._is_global_zero:
            self.said.add(obstacle)
            warn(f'compile="update" cannot make the update one graph, and compiles what it can: {obstacle}.')


class Obstacles:
    """Hooks and optimizers are looked at before every batch, because users' code may change them at any time."""

    def __init__(self, trainer: Trainer, hooks: Hooks) -> None:
        self._hooks = hooks
        module = trainer.lightning_module
        self._for_backward = _own_method(module, "backward", "optimizer_step")
        self.in_plugins = obstacles.in_plugins(trainer.accelerator)
        self._for_whole = _own_method(module, "configure_gradient_clipping", "optimizer_zero_grad")
        self.keeps_step_eager = False

    def add(self, found: obstacles.NotOneGraph) -> None:
        """Tracing has found it. It counts for the rest of the run, because each try takes seconds."""
        if isinstance(found, obstacles.StepChangesUpdate):
            self._for_whole = str(found)
        else:
            self._for_backward, self.keeps_step_eager = str(found), isinstance(found, obstacles.KeepsChanging)

    def before_backward(self, parameters: list[Tensor]) -> str | None:
        """What keeps backward out of the step's graph."""
        hooks = self._hooks
        if hook := hooks.before_zero_grad or hooks.before_backward:
            name = "on_before_zero_grad" if hook is hooks.before_zero_grad else "on_before_backward"
            return f"{type(hook[0].owner).__name__}.{name} runs before backward. Use on_train_batch_end instead"
        if any_has_gradient_hooks(parameters):
            return "a parameter has a hook for its gradient. Use on_before_optimizer_step instead"
        if torch.is_anomaly_enabled():
            return "anomalies are being detected. Leave detect_anomaly out"
        return self._for_backward or self.in_plugins

    def after_backward(self, optimizer: Optimizer) -> str | None:
        """What keeps clipping and the optimizer's step out of it."""
        hooks = self._hooks
        if hook := hooks.after_backward or hooks.before_optimizer_step:
            name = "on_after_backward" if hook is hooks.after_backward else "on_before_optimizer_step"
            return (
                f"{type(hook[0].owner).__name__}.{name} runs between backward and the optimizer's step. Use "
                "on_train_batch_end instead, which sees the gradients too"
            )
        return self._for_whole or obstacles.in_optimizer(optimizer)


def _own_method(module: Module, *names: str) -> str | None:
    for name in names:
        if overrides(module, name, Module):
            return f"{type(module).__name__} has its own {name}. Leave that to the Trainer"
    return None
