"""Copying the next batch to a GPU while it computes on this one."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torchere.data.nesting import children, map_tensors

_STEPS_AHEAD = 2
"""How far the host may run ahead of the GPU. Each step ahead holds one more batch in GPU and pinned memory."""

_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
    torch.jagged: ("offsets", "values"),
}
"""The methods that give the dense tensors of each other layout."""


def pin(batch: Any) -> Any:
    """A copy overlaps computation only from pinned memory."""
    return map_tensors(batch, _pin_tensor)


def _pin_tensor(tensor: Tensor) -> Tensor:
    can_be_pinned = tensor.device.type == "cpu" and tensor.layout is torch.strided and not tensor.is_nested
    if not can_be_pinned or tensor.requires_grad or tensor.is_pinned():
        return tensor
    if type(tensor) is not Tensor:  # A copy would lose its class or its attributes, as torchvision's boxes do.
        return tensor
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)  # pin_memory() refuses expanded tensors.


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)  # One for good: the allocator keeps a pool of memory for each stream.


def copy_ahead(batches: Iterator[Any], move: Callable[[Any], Any], device: torch.device) -> Iterator[Any]:
    """Yield each batch moved, once the move of the next has been started."""
    side = _side_stream(device)
    staged: deque[tuple[Any, Any]] = deque()
    steps: deque[Any] = deque()

    def hand_over() -> Any:
        batch, copied = staged.popleft()
        compute = torch.cuda.current_stream(device)
        compute.wait_event(copied)
        for tensor in _on_gpu(batch, device, set()):
            tensor.record_stream(compute)  # Or the allocator could reuse it for a copy while it is still read.
        steps.append(compute.record_event())
        if len(steps) > _STEPS_AHEAD:
            steps.popleft().synchronize()  # The GPU still has work queued, so it does not go idle.
        return batch

    while True:
        try:
            batch = next(batches)
            # The loader or a hook may use what earlier steps computed. The copy still overlaps the step to come.
            side.wait_stream(torch.cuda.current_stream(device))
            for tensor in _on_gpu(batch, device, set()):
                tensor.record_stream(side)
            with torch.cuda.stream(side):
                staged.append((move(batch), side.record_event()))
        except Exception as error:
            if staged:  # The batch before a failure is as good as in a plain loop.
                yield hand_over()
            if isinstance(error, StopIteration):
                return
            raise
        if len(staged) > 1:
            yield hand_over()


def _on_gpu(value: Any, device: torch.device, seen: set[int]) -> Iterator[Tensor]:
    """The dense tensors on ``device`` in a batch, those inside objects that move themselves included."""
    if isinstance(value, Tensor):
        if value.device == device:
            yield from _dense_parts(value)
    elif id(value) not in seen and not isinstance(value, (str, int, float, type)):
        seen.add(id(value))
        for item in (children(value) or _attributes(value)).values():
            yield from _on_gpu(item, device, seen)


def _attributes(value: Any) -> dict[str, Any]:
    slots = (slot for cls in type(value).__mro__ for slot in getattr(cls, "__slots__", ()))
    return {**getattr(value, "__dict__", {})} | {slot: getattr(value, slot, None) for slot in slots}


def _dense_parts(tensor: Any) -> list[Tensor]:
    return [getattr(tensor, part)() for part in _PARTS[tensor.layout]] if tensor.layout in _PARTS else [tensor]
