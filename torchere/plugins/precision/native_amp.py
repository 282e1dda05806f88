"""torch's own automatic mixed precision."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from torchere import argument_checks as check
from torchere.errors import ConfigurationError
from torchere.plugins.device_argument import checked_device
from torchere.plugins.precision.base import MixedPrecisionPlugin, outside_autocast
from torchere.plugins.precision.scaled_step import ScaledStep
from torchere.registry import Registry

_DTYPES = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


class NativeMixedPrecisionPlugin(MixedPrecisionPlugin):
    """Autocast to float16, with loss scaling, or to bfloat16, which needs none.

    ``device`` defaults to the accelerator's, and ``scaler`` to a ``torch.amp.GradScaler`` for it.
    """

    def __init__(
        self, precision: str | int = "16-mixed", device: str | None = None, scaler: GradScaler | None = None
    ) -> None:
        self.precision = f"{str(precision).removesuffix('-mixed')}-mixed"
        if self.precision not in _DTYPES:
            raise ConfigurationError(f'Mixed precision is "16-mixed" or "bf16-mixed", not {precision!r}.')
        self.dtype = _DTYPES[self.precision]
        self.scales_loss = self.dtype is torch.float16
        if scaler is not None and not self.scales_loss:
            raise ConfigurationError('"bf16-mixed" has the range of float32 and uses no scaler. Leave it out.')
        if scaler is not None and (isinstance(scaler, type) or not hasattr(scaler, "unscale_")):
            check.reject(self, "scaler", scaler, "give an instance of torch.amp.GradScaler.")
        self.device = self._given_device = None if device is None else checked_device(self, "device", device).type
        self._scaler = scaler
        self._trained_module: int | None = None  # Its id.
        self._scale_at_first: dict[str, Any] = {}
        self._scale_after_run: dict[str, Any] | None = None
        self._scale_device = torch.device("cpu")
        self._optimizers: list[Optimizer] = []
        self._unscaled: dict[Optimizer, ScaledStep] = {}
        self._finished: list[tuple[Optimizer, ScaledStep]] = []  # Kept alive: the scaler knows a step by its id.

    @classmethod
    def register_strategies(cls, registry: Registry) -> None:
        registry.register("16-mixed", cls, "float16 autocast with loss scaling", precision="16-mixed")
        registry.register("bf16-mixed", cls, "bfloat16 autocast", precision="bf16-mixed")
        registry.alias("16", "16-mixed")
        registry.alias("bf16", "bf16-mixed")

    @property
    def scaler(self) -> GradScaler | None:
        # Built late, because a CUDA scaler starts the driver, after which a process cannot fork.
        if self._scaler is None and self.scales_loss:
            self._scaler = GradScaler(self._device_type)
        return self._scaler

    @property
    def _device_type(self) -> str:
        return self.device or "cpu"

    def assign_device(self, device: torch.device) -> None:
        if self._given_device not in (None, device.type):
            raise ConfigurationError(
                f"{type(self).__name__}(device={self._given_device!r}) cannot run on the {device.type} accelerator. "
                "Leave device out, and it follows the accelerator."
            )
        if not torch.amp.autocast_mode.is_autocast_available(device.type):
            raise ConfigurationError(
                f"precision={self.precision!r} needs autocast, which the {device.type} accelerator lacks. "
                'Use precision="32-true" or "bf16-true".'
            )
        self.device = device.type
        self._forget_scale()

    def _forget_scale(self) -> None:
        """For another Trainer or model, which the last run's scale may not suit. One that was loaded since stays."""
        if self._scaler is not None and self._scale_after_run and self._scaler.state_dict() == self._scale_after_run:
            self._scaler.load_state_dict(self._scale_at_first)
        self._trained_module = self._scale_after_run = None

    def __copy__(self) -> "NativeMixedPrecisionPlugin":
        own = object.__new__(type(self))
        vars(own).update(vars(self), _scaler=copy.deepcopy(self._scaler), _unscaled={}, _finished=[])
        return own

    def connect(self, module: nn.Module, optimizers: list[Optimizer]) -> list[Optimizer]:
        for optimizer in optimizers:
            self._check_weights(optimizer)
        if optimizers and (scaler := self.scaler):
            if self._trained_module != id(module):
                self._forget_scale()
                self._trained_module, self._scale_at_first = id(module), scaler.state_dict()
            # The scale goes beside the gradients, which offloading puts on the host. From the device, the scaler would
            # copy it there without waiting, and use it before it has arrived.
            devices = (p.device for optimizer in optimizers for p in self.main_params(optimizer) if not p.is_cpu)
            self._scale_device = next(devices, torch.device("cpu"))
            _drop_tensors(scaler)
            self._scale(scaler)
        return optimizers

    def adopt_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._check_weights(optimizer)
        return optimizer

    def _check_weights(self, optimizer: Optimizer) -> None:
        if self.scales_loss and any(p.requires_grad and p.dtype is torch.float16 for p in self.main_params(optimizer)):
            raise ConfigurationError(
                'precision="16-mixed" trains float32 weights, but this model has float16 ones. '
                'Call model.float() first, or use precision="16-true".'
            )

    def track_gradients(self, optimizers: list[Optimizer]) -> None:
        self._optimizers = optimizers

    def _scale(self, scaler: GradScaler) -> Tensor:
        """A copy of the loss scale. ``get_scale()`` would wait for the device."""
        return scaler.scale(torch.ones((), dtype=torch.float32, device=self._scale_device))

    def forward_context(self) -> AbstractContextManager[Any]:
        return torch.autocast(self._device_type, self.dtype)

    def outside_forward(self) -> AbstractContextManager[Any]:
        return outside_autocast(self._device_type)

    def backward(self, loss: Tensor, differentiate: Callable[[Tensor], None]) -> None:
        scaler = self.scaler
        if scaler:
            loss = scaler.scale(loss.to(self._scale_device) if loss.is_cpu else loss)
        differentiate(loss)

    def unscale(self, optimizer: Optimizer) -> None:
        scaler = self.scaler
        if scaler and optimizer not in self._unscaled and self.gradients(optimizer):
            self._unscaled[optimizer] = ScaledStep(optimizer, scaler, self._scale_device)

    def optimizer_step(self, optimizer: Optimizer, step: Callable[[], Any]) -> bool | Tensor:
        scaler = self.scaler
        if not scaler:
            return super().optimizer_step(optimizer, step)
        self.unscale(optimizer)
        if optimizer not in self._unscaled:  # It has no gradients.
            return False
        guarded = self._unscaled.pop(optimizer)
        self._finished.append((optimizer, guarded))
        return guarded.step_if_finite(step)

    def update_scale(self) -> None:
        scaler = self.scaler
        if not scaler or not (self._finished or self._unscaled):
            return
        done = {optimizer for optimizer, _ in self._finished} | set(self._unscaled)
        # An optimizer that is still accumulating holds gradients at the old scale.
        waiting = [grad for other in self._optimizers if other not in done for grad in self.gradients(other)]
        before = self._scale(scaler) if waiting else None
        scaler.update()
        if before is not None:
            change = self._scale(scaler) / before
            for gradient in waiting:
                gradient.mul_(change.to(gradient.device))
        self._finished.clear()
        self._unscaled.clear()

    def state_dict(self) -> dict[str, Any]:
        return self.scaler.state_dict() if self.scaler else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.scaler and state_dict:
            self.scaler.load_state_dict(state_dict)

    def teardown(self) -> None:
        self.update_scale()  # After an exception, the scaler may be in the middle of an update.
        if self._scaler is not None:
            _drop_tensors(self._scaler)
            if self._optimizers:
                self._scale_after_run = self._scaler.state_dict()
        self._optimizers = []


def _drop_tensors(scaler: GradScaler) -> None:
    """Turn its state back into numbers, as pickling does. It makes tensors anew on the device of its next input."""
    with suppress(AssertionError):  # It refuses if the user's own call of unscale_ was cut short.
        scaler.__setstate__(scaler.__getstate__())
