"""One optimizer's turn with torch's loss scaler: unscaling its gradients, and stepping only if they are finite."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import SGD, Optimizer

from torchere.internals.optimizers import reads_found_inf, set_reads_found_inf
from torchere.internals.tensors import divide_all, stored_values


class ScaledStep:
    """Making one unscales the gradients. The scaler sees it in place of the optimizer, whose step may be a plugin's."""

    found_inf: Tensor
    """The scaler sets it for the length of ``step``, if the optimizer skips by itself."""

    def __init__(self, optimizer: Optimizer, scaler: GradScaler, scale_device: torch.device) -> None:
        self._optimizer, self._scaler = optimizer, scaler
        trained = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        on_device = [parameter for parameter in trained if not parameter.is_cpu]
        if scale_device.type != "cpu" and len(on_device) < len(trained):
            on_host = [parameter for parameter in trained if parameter.is_cpu]
            trained = [*on_device, _unscale_on_host(on_host, scaler, scale_device)]
        self.param_groups = [{"params": trained}]
        self._optimizer_skips = bool(on_device) and scaler.is_enabled() and _skips_by_itself(optimizer)
        set_reads_found_inf(self, self._optimizer_skips)
        scaler.unscale_(self)  # type: ignore[arg-type]

    def step_if_finite(self, step: Callable[[], Any]) -> bool | Tensor:
        """Returns whether it stepped. For a fused optimizer that is a tensor, so the host does not wait."""
        stepped = self._scaler.step(self, step)  # type: ignore[arg-type]
        return stepped if isinstance(stepped, Tensor) else bool(stepped)

    def step(self, step: Callable[[], Any]) -> bool | Tensor:
        """Called by the scaler: only for finite gradients, unless the optimizer skips by itself."""
        if not self._optimizer_skips:
            step()
            return True
        optimizer: Any = self._optimizer
        optimizer.found_inf = self.found_inf
        try:
            step()
        finally:
            del optimizer.found_inf
        return self.found_inf == 0


def _skips_by_itself(optimizer: Optimizer) -> bool:
    """Whether its kernel reads the scaler's ``found_inf``, as those of torch's fused optimizers do."""
    groups = optimizer.param_groups
    if not reads_found_inf(optimizer) or not all(group.get("fused") for group in groups):
        return False
    # If fused SGD skips its first step, it keeps uninitialised memory as its momentum.
    return not isinstance(optimizer, SGD) or all(
        parameter.grad is None or optimizer.state.get(parameter)
        for group in groups
        if group["momentum"]
        for parameter in group["params"]
    )


def _unscale_on_host(parameters: list[Tensor], scaler: GradScaler, device: torch.device) -> Tensor:
    """For gradients that are kept on the host, where a scaler on the device would use its scale too early.

    Returns a stand-in for them on the device, whose gradient is infinite if any of theirs was.
    """
    gradients = [stored_values(p.grad) for p in parameters if p.grad is not None]
    divide_all(gradients, scaler.get_scale())
    stand_in = torch.zeros((), device=device)
    stand_in.grad = torch.full_like(stand_in, 0 if all(grad.isfinite().all() for grad in gradients) else torch.inf)
    return stand_in
