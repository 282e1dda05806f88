"""torch's private operations on tensors."""

import torch
from torch import Tensor


def multiply_all(tensors: list[Tensor], factor: float) -> None:
    """In place, with one kernel for all."""
    if tensors:
        torch._foreach_mul_(tensors, factor)


def divide_all(tensors: list[Tensor], divisor: float) -> None:
    """In place, with one kernel for all."""
    torch._foreach_div_(tensors, divisor)


def stored_values(tensor: Tensor) -> Tensor:
    """A sparse tensor's values, or else the tensor itself. ``values()`` would need it coalesced, which copies it."""
    return tensor._values() if tensor.is_sparse else tensor


def change_count(tensor: Tensor) -> int | None:
    """A number that grows whenever the tensor is changed in place. Inference tensors have none."""
    return None if tensor.is_inference() else tensor._version
