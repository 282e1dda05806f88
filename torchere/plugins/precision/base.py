"""What a precision plugin does. The base class itself is plain float32."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchere.registry import Registry


class PrecisionPlugin:
    """Owns the number format: converting model and inputs, the forward context, and loss scaling.

    It knows nothing of ranks or wrappers. Methods stand in the order in which they are called.
    """

    kind: ClassVar[str] = "precision"

    precision: str = "32-true"
    """The format, as ``trainer.precision`` reports it."""
    precision_name: str | None = None
    """The registered name that built this plugin, if one did."""
    remark: str | None = None
    """Shown beside the name when a Trainer is built, as for a format that is only emulated."""
    dtype: torch.dtype = torch.float32
    """What the forward pass computes in. The accelerator refuses a type that its devices lack."""
    scales_loss: bool = False
    """Whether gradients are scaled, and a step is skipped when they overflow."""
    needs_originals: ClassVar[bool] = False
    """Whether it patches module and optimizers, and so needs a training type that ``runs_originals``."""

    @classmethod
    def register_strategies(cls, registry: Registry) -> None:
        registry.register("32-true", cls, "float32 throughout")
        registry.alias("32", "32-true")

    def assign_device(self, device: torch.device) -> None:
        """Learn the device, when the Trainer is built. Raise ``ConfigurationError`` to refuse it."""

    def module_init_context(self) -> AbstractContextManager[Any]:
        """Entered around ``configure_model``, and by ``trainer.init_module``. Weights are converted afterwards."""
        return nullcontext()

    def convert_module(self, module: nn.Module) -> nn.Module | None:
        """Change the module's parameters and buffers in place, before optimizers are built.

        The built-in plugins return the same module. The Trainer does not look at what is returned.
        """
        return module

    def connect(self, module: nn.Module, optimizers: list[Optimizer]) -> list[Optimizer]:
        """Meet the placed module and its optimizers, before they are wrapped. Return the optimizers to use."""
        return optimizers

    def adopt_optimizer(self, optimizer: Optimizer) -> Optimizer:
        """Like ``connect``, for an optimizer that joins during a fit. Who overrides that must define this too."""
        return optimizer

    def track_gradients(self, optimizers: list[Optimizer]) -> None:
        """Meet the optimizers again, as the training type has wrapped them and as all later calls will pass them."""

    def convert_input(self, batch: Any) -> Any:
        return batch

    def forward_context(self) -> AbstractContextManager[Any]:
        """Entered around every step, and again in each thread that runs a replica."""
        return nullcontext()

    def train_step_context(self) -> AbstractContextManager[Any]:
        return self.forward_context()

    def val_step_context(self) -> AbstractContextManager[Any]:
        return self.forward_context()

    def test_step_context(self) -> AbstractContextManager[Any]:
        return self.forward_context()

    def predict_step_context(self) -> AbstractContextManager[Any]:
        return self.forward_context()

    def context_of(self, stage: str) -> Callable[[], AbstractContextManager[Any]]:
        """The method for ``"train"``, ``"val"``, ``"test"`` or ``"predict"``; ``nullcontext`` if it does nothing."""
        names = (f"{stage}_step_context", "forward_context")
        is_idle = all(getattr(getattr(self, n), "__func__", None) is getattr(PrecisionPlugin, n) for n in names)
        return nullcontext if is_idle else getattr(self, names[0])

    def outside_forward(self) -> AbstractContextManager[Any]:
        """Suspends the forward context while a manual ``training_step`` runs a backward pass or a step."""
        return nullcontext()

    def backward(self, loss: Tensor, differentiate: Callable[[Tensor], None]) -> None:
        """Scale the loss, if this format needs it, and pass it to ``differentiate``."""
        differentiate(loss)

    def unscale(self, optimizer: Optimizer) -> None:
        """Leave true gradients on ``main_params(optimizer)``. May be called more than once before a step."""

    def main_params(self, optimizer: Optimizer) -> Iterator[Tensor]:
        """The tensors that the optimizer updates, whose gradients are clipped."""
        for group in optimizer.param_groups:
            yield from group["params"]

    def gradients(self, optimizer: Optimizer) -> list[Tensor]:
        """What has been accumulated for the optimizer so far, scaled or not."""
        return [parameter.grad for parameter in self.main_params(optimizer) if parameter.grad is not None]

    def optimizer_step(self, optimizer: Optimizer, step: Callable[[], Any]) -> bool | Tensor:
        """Call ``step``, or skip it. Return whether it took effect: as a tensor, if only the device knows yet."""
        step()
        return True

    def update_scale(self) -> None:
        """Called once an update's optimizers have all had their turn."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass

    def teardown(self) -> None:
        """Let go of the run's module and optimizers."""


class MixedPrecisionPlugin(PrecisionPlugin):
    """The base of plugins that compute in half precision and keep float32 weights."""

    precision = "16-mixed"
    dtype = torch.float16


@contextmanager
def outside_autocast(device_type: str) -> Iterator[None]:
    with torch.autocast(device_type, enabled=False):
        yield
    torch.clear_autocast_cache()  # Or the next forward pass would use casts of the old weights.
