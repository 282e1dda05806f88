"""How much room a hyperparameter takes in a checkpoint, and a short stand-in for one that takes much."""

import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

LARGE = 2**16
"""The bytes from which a value counts as data rather than as a setting."""

_NUMBER = 9  # What pickle takes for a float.
_PIECE = 2**20


def size_of(plain: Any) -> int:
    """About how many bytes ``torch.save`` writes for a result of ``to_plain``."""
    if isinstance(plain, Tensor):  # Even a small view is saved with all of its storage.
        return sum(part.untyped_storage().nbytes() for part in _dense_parts(plain))
    if isinstance(plain, (str, bytes)):
        return len(plain)
    if isinstance(plain, dict):
        return size_of(list(plain)) + size_of(list(plain.values()))
    return sum(map(size_of, plain)) if isinstance(plain, (list, tuple)) else _NUMBER


def abridged(plain: Any) -> Any:
    """The value itself or, if it is large, a short text that differs for different contents."""
    return plain if size_of(plain) < LARGE else f"<data with checksum {checksum(plain)}>"


def checksum(plain: Any) -> str:
    digest = hashlib.sha256()
    for piece in _contents(plain):
        digest.update(piece)
    return digest.hexdigest()[:16]


def _contents(plain: Any) -> Iterator[bytes]:
    if isinstance(plain, Tensor):
        yield f"{plain.dtype}{list(plain.shape)}".encode()
        for part in _dense_parts(plain):
            for piece in part.reshape(-1).split(_PIECE):
                on_host = torch.empty_like(piece, device="cpu", memory_format=torch.contiguous_format).copy_(piece)
                yield on_host.view(torch.uint8).numpy().tobytes()
    elif isinstance(plain, dict):
        yield from _contents(list(plain.items()))
    elif isinstance(plain, (list, tuple)) and any(isinstance(item, (Tensor, dict, list, tuple)) for item in plain):
        yield f"[{len(plain)}:".encode()
        for item in plain:
            yield from _contents(item)
    else:
        yield f"{plain!r},".encode()


def _dense_parts(tensor: Tensor) -> list[Tensor]:
    tensor = tensor.detach()
    if tensor.is_meta:
        return []
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.layout is not torch.strided:
        sparse = tensor.to_sparse().coalesce()
        return [sparse.indices(), sparse.values()]
    return [tensor.int_repr() if tensor.is_quantized else tensor]
