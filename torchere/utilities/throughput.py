"""Measuring a model's work, and the rate at which it is done."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from torchere.callbacks.peak_flops import get_available_flops
from torchere.callbacks.throughput_window import Throughput

__all__ = ["Throughput", "get_available_flops", "measure_flops"]


def measure_flops(
    model: nn.Module, forward_fn: Callable[[], Any], loss_fn: Callable[[Any], Tensor] | None = None
) -> int:
    """The FLOPs of ``forward_fn()`` and, with a ``loss_fn`` for its output, of the backward pass too.

    A model on the meta device is measured without computing anything. Its gradients stay as they were.
    """
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    model.zero_grad()
    try:
        with FlopCounterMode(display=False) as counter:
            output = forward_fn()
            if loss_fn is not None:
                loss_fn(output).backward()
    finally:
        for parameter, gradient in gradients:
            parameter.grad = gradient
    return int(counter.get_total_flops())
