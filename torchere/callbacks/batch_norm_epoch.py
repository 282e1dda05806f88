"""An epoch that trains nothing, and measures batch norm's statistics anew."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

import torch
from torch import nn

from torchere.internals.layers import is_batch_norm


def layers_with_statistics(module: nn.Module) -> list[Any]:
    return [layer for layer in module.modules() if is_batch_norm(layer) and layer.running_mean is not None]


def reset_statistics(module: nn.Module) -> dict[Any, float | None]:
    """From now on each layer keeps a plain mean over its batches. Returns the momenta that they had.

    A frozen layer would never measure its statistics again, so it keeps them.
    """
    layers = [layer for layer in layers_with_statistics(module) if layer.training and layer.track_running_stats]
    momenta = {layer: layer.momentum for layer in layers}
    for layer in layers:
        layer.reset_running_stats()
        layer.momentum = None
    return momenta


def stop_learning(module: Any) -> Callable[[], None]:
    """Make ``training_step`` run without gradients, and give its loss no weight. Returns a function to undo that."""
    step, was_assigned = module.training_step, "training_step" in vars(module)

    @wraps(step)
    def forward_only(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            output = step(*args, **kwargs)
        if output is None:
            return None
        return {**(output if isinstance(output, Mapping) else {"loss": output}), "loss_weight": 0}

    def undo() -> None:
        del module.training_step
        if was_assigned:
            module.training_step = step

    module.training_step = forward_only
    return undo
