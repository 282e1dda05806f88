"""The three graphs: a whole update, one batch's gradients, and an optimizer's step.

Dynamo traces and guards the user's step. The functions that follow it go into the graph as single calls, which
the compiler then traces by their operations, so that backward and the optimizer's step become part of the same graph.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchere.batches.step_output import training_loss
from torchere.optimization.compiled.obstacles import NOT_PLAIN, NotOneGraph
from torchere.optimization.compiled.optimizer import Group, lacks_state, step_optimizer

Gradients = list[Tensor | None]
"""One for each of the optimizer's parameters, in order. None for one that is frozen or unused."""


def whole_update(
    step: Callable[..., Any],
    args: tuple[Any, ...],
    optimizer: tuple[str, list[Group], Tensor],
    clipping: str | None,
    scale: Tensor | None,
) -> tuple[Any, Tensor | None, Any]:
    """The step's output, its loss and, if that needs a gradient, a result.

    That is the gradients; under a loss scale, whether they are finite; and whether the caller must step eagerly.
    """
    output = step(*args)
    loss = training_loss(output)
    if loss is None or not loss.requires_grad:
        return output, loss, None
    kind, groups, numbers = optimizer
    gradients = differentiate(loss, [parameter for _, parameters, _ in groups for parameter in parameters], scale)
    gradients, is_finite = finish_gradients(gradients, scale, clipping, numbers[0])
    if lacks_state(kind, groups, gradients):
        return *_detached(output, loss), (gradients, is_finite, True)
    allowed = is_finite
    if isinstance(output, Mapping) and (given := output.get("loss_weight")) is not None:
        weight = given.sum() if isinstance(given, Tensor) else numbers.new_zeros(()) + given
        counts = (weight > 0) & weight.isfinite()
        allowed = counts if allowed is None else allowed & counts
    step_optimizer(kind, groups, numbers, gradients, allowed)
    return *_detached(output, loss), (gradients, is_finite, False)


def batch_gradients(
    step: Callable[..., Any], args: tuple[Any, ...], parameters: list[Tensor], scale: Tensor | None
) -> tuple[Any, Tensor | None, Gradients]:
    """The step's output, its loss, and the gradients of ``scale`` times that."""
    output = step(*args)
    loss = training_loss(output)
    if loss is None or not loss.requires_grad:
        return output, loss, []
    return *_detached(output, loss), differentiate(loss, parameters, scale)


def _detached(output: Any, loss: Tensor) -> tuple[Any, Tensor]:
    loss = loss.detach()
    return loss if isinstance(output, Tensor) else {**output, "loss": loss}, loss


def optimizer_step(optimizer: tuple[str, list[Group], Tensor], gradients: Gradients) -> None:
    step_optimizer(*optimizer, gradients, None)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def differentiate(loss: Tensor, parameters: Sequence[Tensor], scale: Tensor | None) -> Gradients:
    trained = list(dict.fromkeys(parameter for parameter in parameters if parameter.requires_grad))
    with torch.autocast(loss.device.type, enabled=False):
        found = torch.autograd.grad(loss if scale is None else loss * scale, trained, allow_unused=True)
    if any(grad is not None and (grad.is_sparse or grad.is_complex()) for grad in found):
        raise NotOneGraph(NOT_PLAIN)
    # As backward leaves them: each in memory of its own, and laid out like its parameter.
    own = {p: torch.empty_like(p).copy_(grad) for p, grad in zip(trained, found, strict=True) if grad is not None}
    return [own.get(parameter) for parameter in parameters]


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def finish_gradients(
    gradients: Gradients, scale: Tensor | None, clipping: str | None, limit: Tensor
) -> tuple[Gradients, Tensor | None]:
    """Unscale and clip them. Also returns whether they were finite, if there is a loss scale."""
    present = [gradient for gradient in dict.fromkeys(gradients) if gradient is not None]
    with torch.autocast(limit.device.type, enabled=False):
        is_finite = None if scale is None else _unscale(present, scale)
        if clipping:
            _clip(present, clipping, limit)
    return gradients, is_finite


def _unscale(gradients: list[Tensor], scale: Tensor) -> Tensor:
    is_finite = torch.stack([gradient.isfinite().all() for gradient in gradients]).all()
    for gradient in gradients:
        gradient.mul_(scale.reciprocal())
    return is_finite


def _clip(gradients: list[Tensor], algorithm: str, limit: Tensor) -> None:
    """torch's functions take the limit as a Python number, so that each new one would need a new graph."""
    if algorithm == "value":
        for gradient in gradients:
            gradient.clamp_(-limit.to(gradient.dtype), limit.to(gradient.dtype))
        return
    norm = torch.nn.utils.get_total_norm(gradients, foreach=False)
    factor = (limit.to(norm.dtype) / (norm + 1e-6)).clamp(max=1.0)
    for gradient in gradients:
        gradient.mul_(factor)
