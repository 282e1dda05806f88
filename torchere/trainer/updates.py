"""What automatic and manual optimisation share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from torchere.errors import ConfigurationError
from torchere.hooks import overrides
from torchere.module import Module, never_compiled
from torchere.trainer.arguments import check_clipping
from torchere.trainer.ragged import RaggedRound
from torchere.trainer.schedulers import Schedulers
from torchere.trainer.state import TRAIN

if TYPE_CHECKING:
    from torchere.trainer.run import Run


class ManagedOptimizer:
    """An optimizer as the module sees it: ``step`` goes through precision and strategy, the rest straight through."""

    def __init__(self, optimizer: Optimizer, step: Callable[..., Any]) -> None:
        vars(self).update(optimizer=optimizer, _step=step)

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        return self._step(self.optimizer, closure, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that ``isinstance`` holds, and a scheduler can be built on it."""
        return type(self.optimizer)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("optimizer"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "step":  # A scheduler wraps step() to see that it was called, and would bypass ours.
            setattr(self.optimizer, name, value)


class Updates(ABC):
    """Turns rounds into optimizer steps."""

    pending = 0
    """Rounds whose gradients wait for their update."""
    wishes: Sequence[float] = ()
    """The ranks' ``Run.wishes``, summed, as of the latest update."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.trainer = trainer = run.trainer
        self.module = run.module
        self.hooks = run.hooks
        self.accelerator = trainer.accelerator
        self.strategy = trainer.strategy
        self.precision = trainer.precision_plugin
        self.world_size = trainer.world_size
        self.step, self.arity = run.resolve_step(TRAIN)
        timed = trainer.profiler.timed
        self.run_step = timed(TRAIN.step, self.accelerator.run_step)
        self.backward = timed("backward", self.accelerator.backward)
        self.optimizer_step = timed("optimizer step", self.accelerator.optimizer_step)
        self.schedulers = Schedulers(trainer, run.module)
        self.managed = [ManagedOptimizer(optimizer, self.step_optimizer) for optimizer in trainer.optimizers]
        self.has_own_backward = overrides(run.module, "backward", Module)
        self.differentiate = run.module.backward if self.has_own_backward else torch.Tensor.backward

    @abstractmethod
    def round(self, batch: Any, index: int, size: int | None, ragged: RaggedRound | None, is_last: bool) -> Any:
        """Train on one round's batch, which may be ``NO_BATCH``. Returns the step's output."""

    def flush(self) -> None:
        """Make an update of the pending rounds, when a stream has ended without warning."""

    def loose_gradients(self) -> dict[str, torch.Tensor]:
        """Those that a later round may add to, although the loop knows of no pending round."""
        return {}

    def release_gradients(self) -> None:
        """Drop those that no later round needs. They take memory, which a CUDA graph takes back at its next run."""
        self.module.zero_grad()

    def copy_gradients_out_of_graph(self) -> None:
        """A CUDA graph would overwrite them at its next run."""
        for parameter in self.module.parameters():
            parameter.grad = None if parameter.grad is None else parameter.grad.clone()

    @abstractmethod
    def step_optimizer(self, optimizer: Optimizer, closure: Callable[[], Any] | None, **kwargs: Any) -> Any: ...

    def manual_backward(self, loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        raise ConfigurationError("manual_backward needs self.automatic_optimization = False in __init__.")

    def clip(self, optimizer: Any, limit: float | None, algorithm: str | None) -> None:
        limit = self.trainer.gradient_clip_val if limit is None else limit
        algorithm = algorithm or self.trainer.gradient_clip_algorithm or "norm"
        check_clipping(limit, algorithm)
        if limit:
            plain = optimizer.optimizer if type(optimizer) is ManagedOptimizer else optimizer
            self.accelerator.finish_gradients(plain)
            self.accelerator.clip_gradients(plain, limit, algorithm)
