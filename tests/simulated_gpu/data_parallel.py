"""The copies between devices that ``nn.DataParallel`` is built on, which the CPU build leaves out."""

from collections.abc import Sequence

import torch
from torch import Tensor


def install() -> None:
    torch._C._broadcast = _broadcast
    torch._C._broadcast_coalesced = _broadcast_coalesced
    torch._C._scatter = _scatter
    torch._C._gather = _gather


def _device(index: int) -> torch.device:
    return torch.device("cpu") if index == -1 else torch.device("cuda", index)


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    return [tensor.to(_device(index)) for index in devices]


def _broadcast_coalesced(tensors: Sequence[Tensor], devices: Sequence[int], buffer_size: int) -> list[list[Tensor]]:
    if any(tensor.get_device() != devices[0] for tensor in tensors):
        raise RuntimeError(f"All tensors must be on devices[0]: {devices[0]}")
    replicas = [[tensor.detach().to(_device(index), copy=True) for tensor in tensors] for index in devices[1:]]
    return [list(tensors), *replicas]


def _scatter(
    tensor: Tensor,
    devices: Sequence[int],
    sizes: Sequence[int] | None,
    dim: int,
    streams: Sequence[torch.Stream | None] | None,
) -> list[Tensor]:
    chunks = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(devices), dim)
    moved = []
    for position, chunk in enumerate(chunks):  # A small batch gives fewer chunks than there are devices.
        with torch.cuda.stream(streams[position] if streams else None):
            moved.append(chunk.to(_device(devices[position]), non_blocking=True))
    return moved


def _gather(tensors: Sequence[Tensor], dim: int, destination: int) -> Tensor:
    return torch.cat([tensor.to(_device(destination)) for tensor in tensors], dim)
