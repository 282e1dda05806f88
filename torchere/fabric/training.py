"""One module that a Fabric has set up, with its optimizers and a training type of its own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from torchere.accelerators import Accelerator
from torchere.distributed import collective_log
from torchere.distributed.autograd_graph import leaves_of
from torchere.errors import ConfigurationError, warn
from torchere.optimization import Update
from torchere.optimization.closures import check_closure
from torchere.plugins import PrecisionPlugin
from torchere.strategies.base import Backward


class Training:
    def __init__(self, module: nn.Module, accelerator: Accelerator) -> None:
        self.module, self.accelerator = module, accelerator
        self.strategy, self.precision = accelerator.training_type_plugin, accelerator.precision_plugin
        self.strategy.check_module(module)
        self._names_before = {parameter: name for name, parameter in module.named_parameters()}
        accelerator.setup(module, None)
        self.update = Update(accelerator)
        self.optimizers: list[Optimizer] = []
        self.averages = True
        """False within ``no_backward_sync``."""
        self._is_wrapped = self._awaits_averaging = self._has_had_backward = self._is_before_step = False
        self._shapes: ExitStack | None = None

    def show_shapes(self) -> None:
        """Until the module is first used, a program may group its parameters by shape, even if they are empty."""
        self._shapes = ExitStack()
        self._shapes.enter_context(self.strategy.building_optimizers())

    def stop_showing_shapes(self) -> None:
        if self._shapes:
            self._shapes.close()
            self._shapes = None

    @contextmanager
    def loading_weights(self) -> Iterator[None]:
        were_shown = self._shapes is not None
        self.stop_showing_shapes()
        yield
        if were_shown:
            self.show_shapes()

    def forget_unsharded_parameters(self) -> None:
        """Sharding has replaced them, and until now an optimizer could still name them."""
        self._names_before = {}

    def owns(self, optimizer: Optimizer) -> bool:
        own = set(self.module.parameters())
        return any(parameter in own for group in optimizer.param_groups for parameter in group["params"])

    def add_optimizers(self, optimizers: Sequence[Optimizer]) -> list[Optimizer]:
        """Returns those to use in their place."""
        self.stop_showing_shapes()
        present = dict(self.module.named_parameters())
        replacements = {
            old: present[name] for old, name in self._names_before.items() if present.get(name, old) is not old
        }
        for optimizer in optimizers if replacements else ():
            if optimizer.state:
                raise ConfigurationError(
                    f"The {type(optimizer).__name__} has a state already, which does not fit the shards of strategy="
                    f"{self.strategy.strategy_name!r}. Build it after fabric.setup_module, and use fabric.load."
                )
            for group in optimizer.param_groups:
                group["params"] = [replacements.get(parameter, parameter) for parameter in group["params"]]
        if not self._is_wrapped:
            self.optimizers, self._is_wrapped = self.accelerator.setup_optimizers(lambda: list(optimizers)), True
        else:
            self.optimizers = self.accelerator.replace_optimizers([*self.optimizers, *optimizers])
        return self.optimizers[len(self.optimizers) - len(optimizers) :]

    # Gradients

    def backward(self, inner: Backward, loss: Tensor) -> None:
        """Has this module's training type take part in ``inner``."""
        if not self._is_wrapped:
            self.add_optimizers([])
        # The others cannot average twice in one update, so they wait for the step to say which pass was the last.
        is_last = self.averages and self.strategy.supports_manual_optimization
        self._awaits_averaging, self._has_had_backward = not is_last, True
        self._is_before_step = self.averages
        if is_last:
            self.strategy.synchronize(loss, inner, ())
        else:
            self.strategy.accumulate(loss, inner)

    def warn_of_hidden_gradients(self) -> None:
        """For a loop that lists the parameters between ``backward`` and the step, as torch's clipping does."""
        if self._is_before_step and self.strategy.hides_gradients and self.strategy.is_global_zero:
            warn(
                f"Under strategy={self.strategy.strategy_name!r} a parameter's grad is not the gradient of the whole "
                "batch, so torch's functions would clip it wrongly. To clip or measure it, call fabric.clip_gradients."
            )

    def finish_gradients(self) -> None:
        self._is_before_step = False
        if self._awaits_averaging:
            self._awaits_averaging = False
            self.accelerator.backward(None, Tensor.backward, ())
        elif not self._has_had_backward and (self.precision.scales_loss or self.strategy.world_size > 1):
            self._refuse_plain_gradients()

    def _refuse_plain_gradients(self) -> None:
        if not self.strategy.runs_originals or any(p.grad is not None for p in self.module.parameters()):
            raise ConfigurationError(
                "These gradients did not come from fabric.backward, so they have neither the loss scale nor the mean "
                "over the ranks. Call fabric.backward(loss) in place of loss.backward()."
            )

    def zero_grad(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        self._is_before_step = False
        self._awaits_averaging &= len(self.optimizers) > 1
        if args or kwargs:
            self.strategy.zero_grad(optimizer, *args, **kwargs)
        else:
            self.update.zero_grad(optimizer)

    def clip(self, optimizer: Optimizer, limit: float, norm_type: float | None) -> Tensor | None:
        """By value, if there is no ``norm_type``."""
        self.finish_gradients()
        if norm_type in (2, None):
            return self.update.clip(optimizer, limit, "norm" if norm_type else "value")
        if not self.strategy.runs_originals:
            raise ConfigurationError(
                f"strategy={self.strategy.strategy_name!r} clips by value or by the 2-norm, and not by norm_type="
                f'{norm_type}. Use one of those, or strategy="ddp".'
            )
        self.accelerator.finish_gradients(optimizer)
        return nn.utils.clip_grad_norm_(list(self.precision.main_params(optimizer)), limit, norm_type)

    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None, **kwargs: Any) -> None:
        if closure is not None:
            check_closure(self.accelerator, optimizer)
        else:
            self.finish_gradients()
        if not self.precision.scales_loss:
            self.update.step(optimizer, closure, **kwargs)
            return
        self.update.finish_gradients(optimizer)
        has_stepped = self.update.step(optimizer, **kwargs)
        self.update.end()
        if not self.strategy.supports_manual_optimization and not has_stepped:
            self.strategy.zero_grad(optimizer)  # The module's own zero_grad would not reach its shares.


def backward(trainings: list[Training], precision: PrecisionPlugin, loss: Tensor, differentiate: Backward) -> None:
    """One backward pass, in which every module that the loss depends on averages its gradients."""
    run: Backward = partial(precision.backward, differentiate=differentiate)
    if len(trainings) > 1:
        leaves = set(leaves_of(loss))
        reached = [not leaves.isdisjoint(each.strategy.parameters_in_graphs()) for each in trainings]
        collective_log.note(f"a backward pass through the modules {reached}")
        trainings = [each for each, is_reached in zip(trainings, reached, strict=True) if is_reached]
    for training in trainings:
        run = partial(training.backward, run)
    run(loss)
