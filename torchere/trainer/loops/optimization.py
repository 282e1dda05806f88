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
from torchere.optimization.closures import check_closure, needs_closure
from torchere.optimization.managed import ManagedOptimizer, unwrapped
from torchere.optimization.optimizers import SchedulerConfig, bind, parse_assigned
from torchere.optimization.update import check_clipping
from torchere.trainer.hook_table import Hooks
from torchere.trainer.loops.schedulers import Schedulers
from torchere.trainer.loops.steps import Steps
from torchere.trainer.loops.stopping import Stopping
from torchere.trainer.loops.uneven import UnevenGuard, UnevenRound
from torchere.trainer.optimizer_lists import OptimizerLists
from torchere.trainer.state import TRAIN

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer


class Optimization(ABC):
    """Runs ``training_step``, and connects the module's hooks and the Trainer's settings to an ``Update``."""

    has_had_a_loss = False
    """Whether any rank has had a loss to differentiate."""
    pending = 0
    """Rounds whose gradients wait for their update."""
    rounds_in_step = 0
    """Those that were pending, from the update's last backward pass until the optimizer has stepped."""
    stop_requests: Sequence[float] = ()
    """With several ranks, the sums of their ``StopRequests`` as of the latest update."""

    def __init__(
        self,
        trainer: Trainer,
        lists: OptimizerLists,
        hooks: Hooks,
        steps: Steps,
        stopping: Stopping,
        guard: UnevenGuard,
    ) -> None:
        self.trainer, self.hooks, self.stopping, self.guard = trainer, hooks, stopping, guard
        self.module = module = steps.module
        self.strategy = strategy = trainer.strategy
        self.precision = trainer.precision_plugin
        self.has_other_ranks = strategy.world_size > 1
        self.is_compiled = steps.compiler is not None
        self.is_automatic = bool(module.automatic_optimization)
        self._steps = steps
        self.resolve_step()
        self.run_step = trainer.profiler.timed(TRAIN.step, trainer.accelerator.run_step)
        self.schedulers = Schedulers(trainer)
        self.differentiate = module.backward if overrides(module, "backward", Module) else Tensor.backward
        update_hooks = UpdateHooks(
            before_backward=hooks.before_backward,
            differentiate=self.differentiate,
            after_backward=hooks.after_backward,
            before_step=hooks.before_optimizer_step,
            timed=trainer.profiler.timed,
        )
        self.update = Update(trainer.accelerator, update_hooks, equal_weights=trainer.loss_weighting == "equal")
        self.lists = lists
        self.use(list(trainer.optimizers), list(trainer.lr_scheduler_configs))

    # Following what users' code changes between steps

    def resolve_step(self) -> None:
        self.step_method = self.module.training_step
        self.step, self.arity = self._steps.resolve(TRAIN)

    def use(self, optimizers: list[Optimizer], configs: list[SchedulerConfig]) -> None:
        self.optimizers, self.configs = optimizers, configs
        services = self.step_optimizer, self.strategy.zero_grad, self.module.toggled_optimizer
        self.managed = [ManagedOptimizer(each, *services) for each in optimizers]
        self.schedulers.use(configs if self.is_automatic else [], optimizers)

    def follow_optimizers(self) -> None:
        """Go over to the optimizers and schedulers that the Trainer's lists hold now."""
        assigned, accelerator = self.lists.holder, self.trainer.accelerator
        if assigned.optimizers == self.optimizers and assigned.lr_scheduler_configs == self.configs:
            return
        given, configs = parse_assigned(assigned.optimizers, assigned.lr_scheduler_configs, self.is_automatic)
        for optimizer in filter(needs_closure, given):
            check_closure(accelerator, optimizer)
        final = given if given == self.optimizers else accelerator.replace_optimizers(given)
        bind(configs, given, final)
        self.use(final, configs)
        assigned.optimizers = _holding(assigned.optimizers, final)
        assigned.lr_scheduler_configs = _holding(assigned.lr_scheduler_configs, configs)

    def follow_loss_weighting(self) -> None:
        if self.pending:
            raise ConfigurationError(
                "trainer.loss_weighting cannot be changed while gradients are accumulating. Change it between epochs."
            )
        self.update.weights.equal = self.trainer.loss_weighting == "equal"

    def follow_module(self) -> None:
        if bool(self.module.automatic_optimization) != self.is_automatic:
            raise ConfigurationError(
                "automatic_optimization was changed during fit. Set it to False in __init__ or in setup, and make "
                "every update in training_step; or change it between two calls of fit."
            )
        if self.module.training_step != self.step_method:
            self.resolve_step()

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

    def rounding_depends_on_earlier_steps(self) -> bool:
        """Whether a resumed run, which has not seen them, may round otherwise."""
        return False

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


def _holding(container: Any, items: list[Any]) -> list[Any]:
    """The user's own list where there is one, because their code may go on changing it."""
    if not isinstance(container, list):
        return list(items)
    container[:] = items
    return container
