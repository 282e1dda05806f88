"""Putting a batch into pinned memory, the only kind from which a copy to a device does not make the host wait."""

from typing import Any

import torch
from torch import Tensor

from torchere.batches.nesting import map_tensors
from torchere.data.loader_traits import LoaderTraits


def is_ordinary(value: Any) -> bool:
    """Whether this is a dense tensor that a copy can stand for. A subclass's copy could lose its attributes."""
    return type(value) is Tensor and value.layout is torch.strided and not (value.is_nested or value.requires_grad)


def pinned_copy(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)  # pin_memory() refuses expanded tensors.


def pin(batch: Any) -> Any:
    return map_tensors(batch, lambda t: pinned_copy(t) if is_ordinary(t) and t.is_cpu and not t.is_pinned() else t)


def snapshot(batch: Any, traits: LoaderTraits) -> Any:
    """A pinned batch that shares no memory with its loader, which may then fill its buffers again."""

    def copy(tensor: Tensor) -> Tensor:
        if not is_ordinary(tensor):
            return tensor
        if not tensor.is_cpu:
            return tensor.clone()
        if tensor.is_pinned() and not traits.pinned_tensors_are_ready:
            torch.accelerator.current_stream().synchronize()
        return pinned_copy(tensor)

    return pin(batch) if traits.makes_new_tensors else map_tensors(batch, copy)
