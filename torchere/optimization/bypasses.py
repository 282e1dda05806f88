"""Noticing a manual step that goes round the plugins, which then cannot scale or average its gradients."""

from collections.abc import Sequence

from torch.optim import Optimizer

from torchere.accelerators import Accelerator
from torchere.errors import ConfigurationError, warn
from torchere.optimization.tensor_watch import TensorWatch


class BypassWatch:
    """It watches an optimizer only until that has stepped through the plugins once."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._strategy, self._precision = accelerator.training_type_plugin, accelerator.precision_plugin
        self._has_had_backward = False
        self._stepped: list[Optimizer] = []
        self._scaled_gradients: list[tuple[Optimizer, TensorWatch]] = []
        self._scaler_state = self._precision.state_dict() if self._precision.scales_loss else {}

    def after_backward(self, optimizers: Sequence[Optimizer]) -> None:
        self._has_had_backward = True
        if self._precision.scales_loss:
            self._scaled_gradients = [(each, TensorWatch(each)) for each in optimizers if each not in self._stepped]

    def after_step(self, optimizer: Optimizer) -> None:
        self._scaled_gradients = []  # Another optimizer may have the same parameters.
        if optimizer in self._stepped:
            return
        self._stepped.append(optimizer)
        needs_plugins = self._precision.scales_loss or self._strategy.data_parallel_size > 1
        has_gradients = any(p.grad is not None for group in optimizer.param_groups for p in group["params"])
        if needs_plugins and has_gradients and not self._has_had_backward and self._strategy.is_global_zero:
            self._has_had_backward = True  # One warning is enough.
            warn(
                f"{type(optimizer).__name__} has stepped with gradients that did not come from self.manual_backward, "
                "so they had neither the loss scale nor the mean over the ranks. Call self.manual_backward(loss) in "
                "place of loss.backward()."
            )

    def check_gradients_are_unused(self) -> None:
        """Raise if something other than ``step`` has changed the weights, and then let their gradients go."""
        for optimizer, watch in self._scaled_gradients:
            is_used = watch.weights_have_changed and watch.gradients_have_changed
            if is_used and self._precision.state_dict() == self._scaler_state:  # Else the user drives the scaler.
                raise ConfigurationError(
                    f"The weights of {type(optimizer).__name__} were updated without the step() of self.optimizers(), "
                    f"so from gradients that still had the loss scale of precision={self._precision.precision!r}. "
                    'Call that step(), or use precision="bf16-mixed", which scales nothing.'
                )
