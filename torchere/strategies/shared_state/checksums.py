"""Finding the tensors whose values differ between ranks, without sending them.

Only the values can tell: a change through ``.data``, as in a moving average of weights, leaves no other trace.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchere.distributed.reductions import Ranks

_ROW_BYTES = 4096
_CHUNK_BYTES_ON_CPU, _CHUNK_BYTES_ON_DEVICE = 2**19, 2**24  # Twice as much is needed beside the tensor.
_SPARE_BITS = 12  # Of 64, so that the rest is exact in float64.


def differing(ranks: Ranks, tensors: Sequence[Tensor], purpose: str) -> list[Tensor]:
    """Those that are not the same on all ranks, or of a kind that cannot be compared. All ranks call this."""
    if not tensors or ranks.world_size == 1:
        return []
    known = _checksums({index: tensor.detach() for index, tensor in enumerate(tensors) if _is_plain(tensor.detach())})
    mine = [sign * known[i] if i in known else math.inf for i in range(len(tensors)) for sign in (1, -1)]
    extremes = ranks.reduce_numbers(mine, "max", purpose)
    return [tensor for index, tensor in enumerate(tensors) if extremes[2 * index] != -extremes[2 * index + 1]]


def _is_plain(tensor: Tensor) -> bool:
    is_special = tensor.is_quantized or tensor.is_nested or tensor.is_meta or tensor.is_conj() or tensor.is_neg()
    return type(tensor) is Tensor and tensor.layout is torch.strided and not is_special


def _checksums(tensors: dict[int, Tensor]) -> dict[int, int]:
    """Each is computed where its tensor is, and the host waits once for each device."""
    generator = torch.Generator().manual_seed(0)
    keys = torch.randint(-(2**63), 2**63 - 1, (_ROW_BYTES // 4,), generator=generator, device="cpu")
    found: dict[int, int] = {}
    for device in {tensor.device for tensor in tensors.values()}:
        own, keys = {i: tensor for i, tensor in tensors.items() if tensor.device == device}, keys.to(device)
        sums = torch.cat([_checksum(tensor, keys) for tensor in own.values()]).tolist()
        found |= {index: total >> _SPARE_BITS for index, total in zip(own, sums, strict=True)}
    return found


def _checksum(tensor: Tensor, keys: Tensor) -> Tensor:
    """Hash each row of the tensor's bytes, then the rows of those hashes, until one number is left."""
    if not tensor.numel():
        return keys.new_zeros(1)
    data = tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    chunks = data.split(_CHUNK_BYTES_ON_CPU if data.is_cpu else _CHUNK_BYTES_ON_DEVICE)
    hashes = torch.cat([_hash_rows(chunk, keys) for chunk in chunks])
    return hashes if len(hashes) == 1 else _checksum(hashes, keys)


def _hash_rows(data: Tensor, keys: Tensor) -> Tensor:
    """A row's 32-bit words times random 64-bit keys, summed. That misses a change about once in 2**32 times."""
    if len(data) % _ROW_BYTES or data.storage_offset() % 4:
        data = torch.cat([data, data.new_zeros(-len(data) % _ROW_BYTES)])
    return (data.view(torch.int32).view(-1, len(keys)) * keys).sum(1)
