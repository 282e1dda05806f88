"""torch's private operations on tensors."""

import weakref
from operator import attrgetter

import torch
from torch import Tensor

LAYOUT_LOADER = ("torch.serialization", "_get_layout")
"""The module and the name of the function that a pickled ``torch.layout`` calls when it is loaded."""

_HOOKS, _HOOKS_AFTER_ACCUMULATING = attrgetter("_backward_hooks"), attrgetter("_post_accumulate_grad_hooks")


def multiply_all(tensors: list[Tensor], factor: float) -> None:
    """In place, with one kernel for all."""
    if tensors:
        torch._foreach_mul_(tensors, factor)


def add_all(tensors: list[Tensor], others: list[Tensor]) -> None:
    """In place, with one kernel for all."""
    if tensors:
        torch._foreach_add_(tensors, others)


def clone_all(tensors: list[Tensor]) -> list[Tensor]:
    """With one kernel for all."""
    copies = [torch.empty_like(tensor) for tensor in tensors]
    if copies:
        torch._foreach_copy_(copies, tensors)
    return copies


def divide_all(tensors: list[Tensor], divisor: float) -> None:
    """In place, with one kernel for all."""
    torch._foreach_div_(tensors, divisor)


def stored_values(tensor: Tensor) -> Tensor:
    """A sparse tensor's values, or else the tensor itself. ``values()`` would need it coalesced, which copies it."""
    return tensor._values() if tensor.is_sparse else tensor


def change_count(tensor: Tensor) -> int | None:
    """A number that grows whenever the tensor is changed in place. Inference tensors have none."""
    return None if tensor.is_inference() else tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def can_be_swapped(tensor: Tensor) -> bool:
    """Whether no graph or weak reference holds the tensor. ``torch.utils.swap_tensors`` tells that only by raising."""
    return not weakref.getweakrefs(tensor) and tensor._use_count() <= 1  # type: ignore[attr-defined]


def any_has_gradient_hooks(tensors: list[Tensor]) -> bool:
    """From ``register_hook`` or ``register_post_accumulate_grad_hook``. torch does not list them."""
    return any(map(_HOOKS, tensors)) or any(map(_HOOKS_AFTER_ACCUMULATING, tensors))
