"""Between a whole tensor, as checkpoints hold it, and the share that one rank keeps of it."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchere.batches.nesting import is_partitioned, is_sharded, local_part
from torchere.plugins.io import mapped, stored
from torchere.plugins.io.stored import Region


def copy_share(target: Tensor, saved: Any) -> None:
    """Fill what this rank holds of ``target``, and read no more of ``saved`` than that takes.

    ``target`` may be whole, sharded or partitioned. ``saved`` may be in memory, mapped, stored or sharded.
    """
    local = local_part(target)
    if is_sharded(saved):
        is_alike = is_sharded(target) and _layout(saved) == _layout(target)
        return _copy(local, local_part(saved)) if is_alike else copy_share(target, gathered(saved))
    if is_partitioned(target):
        start, length = partition_range(target)
        _copy(local[:length], read_flat(saved, start, length))
    elif not is_sharded(target):
        _copy(local, stored.read(saved, stored.all_of(saved)))
    elif (region := _region_of(target)) is not None:
        _copy(local, stored.read(saved, region))
    else:
        from torch.distributed.tensor import distribute_tensor

        whole = stored.read(saved, stored.all_of(saved))
        _copy(local, distribute_tensor(whole, *_layout(target), src_data_rank=None).to_local())
    return mapped.release_pages(saved)


def share_like(like: Tensor, saved: Tensor) -> Tensor:
    """A new tensor with the values of ``saved``, which is sharded as ``like`` is."""
    share = torch.empty_like(like.detach(), dtype=saved.dtype)
    copy_share(share, saved)
    return share


def read_flat(saved: Tensor, start: int, length: int) -> Tensor:
    """So many elements of the flattened tensor. Only the rows that hold them are read."""
    if not saved.ndim or not length:
        return stored.read(saved, tuple(slice(0, 0) for _ in saved.shape)).reshape(-1)[:length]
    row = math.prod(saved.shape[1:])
    first, stop = start // row, -(-(start + length) // row)
    rows = stored.read(saved, (slice(first, stop), *stored.all_of(saved)[1:]))
    return rows.reshape(-1)[start - first * row :][:length]


def partition_range(parameter: Any) -> tuple[int, int]:
    """Where this rank's partition starts in the flattened parameter, and its length without padding."""
    size = len(parameter.ds_tensor)
    start = min(size * dist.get_rank(), parameter.ds_numel)
    return start, min(size, parameter.ds_numel - start)


def gathered(tensor: Any, local: Tensor | None = None) -> Tensor:
    """The whole tensor. If it is shared out, all ranks call this, and ``local`` may take the place of their shares."""
    if is_partitioned(tensor):
        start, length = partition_range(tensor)
        share = local_part(tensor) if local is None else local
        return joined(share[:length], start, tensor.ds_shape, tensor.device)
    if not is_sharded(tensor):
        return tensor.detach() if local is None else local
    on_device = tensor.detach().to(tensor.device_mesh.device_type, copy=local is not None)
    if local is not None:
        local_part(on_device).copy_(local)
    whole: Tensor = on_device.full_tensor()
    return whole


def joined(piece: Tensor, start: int, shape: torch.Size, device: torch.device) -> Tensor:
    """A tensor of which each rank has another piece of the flattened elements, or none. All ranks call this."""
    whole = torch.zeros(shape, dtype=piece.dtype, device=device)
    whole.view(-1)[start : start + len(piece)] = piece
    dist.all_reduce(whole)
    return whole


def copies_of(tensor: Any) -> int:
    """How many ranks hold the same share of the tensor as this one."""
    if is_partitioned(tensor) or not dist.is_initialized():
        return 1
    if not is_sharded(tensor):
        return dist.get_world_size()
    mesh, placements = _layout(tensor)
    shares = math.prod(mesh.size(axis) for axis, placement in enumerate(placements) if not placement.is_replicate())
    return int(dist.get_world_size() // shares)


def _copy(target: Tensor, values: Tensor) -> None:
    if target.numel():
        with torch.no_grad():
            target.copy_(values)


def _layout(sharded: Any) -> tuple[Any, Any]:
    return sharded.device_mesh, sharded.placements


def _region_of(sharded: Any) -> Region | None:
    """None if this rank's share is not one block, as where it holds a part of each of two packed matrices."""
    from torch.distributed.tensor import Replicate, Shard

    placements = sharded.placements
    # Within tensor parallelism, FSDP's placement is of another class, but splits one block further.
    if any(type(each) not in (Shard, Replicate) and Shard(each.dim) not in placements[1:] for each in placements):
        return None
    (chunk,) = sharded.__create_chunk_list__()  # The protocol of torch.distributed.checkpoint.
    return tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))
