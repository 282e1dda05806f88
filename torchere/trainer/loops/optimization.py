"""What automatic and manual optimisation share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from torchere.errors import ConfigurationError
from torchere.hooks import overrides
from torchere.module import Module
from torchere.optimization import Update, UpdateHooks
from torchere.optimization.managed import ManagedOptimizer, unwrapped
from torchere.optimization.update import check_clipping
from torchere.trainer.hook_table import Hooks
from torchere.trainer.loops.schedulers import Schedulers
from torchere.trainer.loops.steps import Steps
from torchere.trainer.loops.stopping import Stopping
from torchere.trainer.loops.uneven import UnevenGuard, UnevenRound
from torchere.trainer.state import TRAIN

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer


class Optimization(ABC):
    """Runs ``training_step``, and connects the module's hooks and the Trainer's settings to an ``Update``."""

    pending = 0
    """Rounds whose gradients wait for their update."""
    stop_requests: Sequence[float] = ()
    """With several ranks, the sums of their ``StopRequests`` as of the latest update."""

    def __init__(self, trainer: Trainer, hooks: Hooks, steps: Steps, stopping: Stopping, guard: UnevenGuard) -> None:
        self.trainer, self.hooks, self.stopping, self.guard = trainer, hooks, stopping, guard
        self.module = module = steps.module
        self.strategy = strategy = trainer.strategy
        self.precision = trainer.precision_plugin
        self.has_other_ranks = strategy.world_size > 1
        self.is_compiled = steps.compiler is not None
        self.step, self.arity = steps.resolve(TRAIN)
        self.run_step = trainer.profiler.timed(TRAIN.step, trainer.accelerator.run_step)
        configs = trainer.lr_scheduler_configs if module.automatic_optimization else []
        self.schedulers = Schedulers(configs, module, trainer.read_metric)
        self.managed = [ManagedOptimizer(each, self.step_optimizer, strategy.zero_grad) for each in trainer.optimizers]
        self.differentiate = module.backward if overrides(module, "backward", Module) else Tensor.backward
        update_hooks = UpdateHooks(
            before_backward=hooks.before_backward,
            differentiate=self.differentiate,
            after_backward=hooks.after_backward,
            before_step=hooks.before_optimizer_step,
            timed=trainer.profiler.timed,
        )
        self.update = Update(trainer.accelerator, update_hooks, equal_weights=trainer.loss_weighting == "equal")

    # For the fit loop

    @abstractmethod
    def run_batch(self, batch: Any, index: int, size: int | None, uneven: UnevenRound | None, is_final: bool) -> Any:
        """Forward and backward for one round's batch, which may be ``NO_BATCH``. Returns the step's output.

        ``is_final`` says that no batch follows, as at the end of an epoch, so the update must end with this one.
        """

    @abstractmethod
    def finish_update(self) -> None:
        """Called after ``run_batch``, unless that has left rounds ``pending``."""

    def flush(self) -> None:
        """Make an update of the pending rounds, when a stream has ended without warning."""

    def unapplied_gradients(self) -> dict[str, Tensor]:
        """Copies of those that a later round may add to, although no round is ``pending``."""
        return {}

    def release_gradients(self) -> None:
        """Drop those that no later round needs. They take memory, which a CUDA graph takes back at its next run."""
        self.strategy.release_gradients()

    def copy_gradients_out_of_graph(self) -> None:
        """A CUDA graph would overwrite them at its next run."""
        self.strategy.load_gradients({name: grad.clone() for name, grad in self.strategy.named_gradients().items()})

    # For the module

    @abstractmethod
    def step_optimizer(self, optimizer: Optimizer, closure: Callable[[], Any] | None, **kwargs: Any) -> Any: ...

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        raise ConfigurationError("manual_backward needs self.automatic_optimization = False in __init__.")

    def clip(self, optimizer: Any, limit: float | None, algorithm: str | None) -> None:
        limit = self.trainer.gradient_clip_val if limit is None else limit
        algorithm = algorithm or self.trainer.gradient_clip_algorithm or "norm"
        check_clipping(limit, algorithm)
        if limit:
            self.update.clip(unwrapped(optimizer), limit, algorithm)
