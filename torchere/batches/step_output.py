"""Reading the loss and its weight from what a step returns."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torchere.errors import ConfigurationError


def loss_weight(output: Any, default: float) -> float:
    """The ``"loss_weight"`` in a step's output, if it has one. A tensor on a GPU makes the host wait."""
    if not isinstance(output, Mapping) or output.get("loss_weight") is None:
        return default
    given = output["loss_weight"]
    weight = float(given.detach().sum() if isinstance(given, Tensor) else given)
    if not 0 <= weight < math.inf:
        raise ConfigurationError(
            f'A step returned "loss_weight": {weight}. Return a finite number, 0 or more: '
            "how many terms the loss is the mean of."
        )
    return weight


def training_loss(output: Any) -> Tensor | None:
    """The loss to differentiate. None means that the step skips this batch."""
    loss = output if isinstance(output, Tensor) or not isinstance(output, Mapping) else output.get("loss", output)
    if loss is None:
        return None
    if not isinstance(loss, Tensor):
        found = f"a dict with the keys {list(loss)}" if isinstance(loss, Mapping) else f"a {type(loss).__name__}"
        raise ConfigurationError(
            f'training_step returned {found}. Return the loss as a tensor, a dict with a "loss" tensor, '
            "or None to skip the batch."
        )
    if loss.numel() != 1:
        raise ConfigurationError(
            f"The training loss has shape {tuple(loss.shape)}. Reduce it to one number, with .mean() for instance."
        )
    if not loss.requires_grad and loss_weight(output, 1):
        raise ConfigurationError(
            "The training loss does not depend on any trainable parameter. Look for .detach(), .item(), "
            "torch.no_grad() or a frozen model; to skip a batch, return None."
        )
    return loss
