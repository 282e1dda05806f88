"""Stand-ins for tensors that are still in their files, so that a rank can read just its share of each.

A stand-in is a meta tensor that carries its reader. As with a mapped tensor, only code that knows of them may be lent
one: ``mapped.copy_into_memory`` turns it into an ordinary tensor.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Region = tuple[slice, ...]
"""A start and a stop for each dimension."""

_READER = "_stored_in"


class _Reader(NamedTuple):
    read: Callable[[Region], Tensor]
    load: Callable[[Tensor], Tensor] | None


def stand_in(like: Tensor, read: Callable[[Region], Tensor], load: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """``load`` makes the ordinary tensor from the stand-in. By default that is all of it, on the host."""
    tensor = torch.empty_like(like, device="meta")
    vars(tensor)[_READER] = _Reader(read, load)
    return tensor


def is_stored(tensor: Tensor) -> bool:
    return _READER in vars(tensor)


def all_of(tensor: Tensor) -> Region:
    return tuple(slice(0, size) for size in tensor.shape)


def read(tensor: Tensor, region: Region) -> Tensor:
    """That region of a stand-in, or of any other tensor."""
    reader: _Reader | None = vars(tensor).get(_READER)
    return reader.read(region) if reader else tensor[region]


def load(tensor: Tensor) -> None:
    """Turn a stand-in into an ordinary tensor, in place."""
    reader = vars(tensor)[_READER]
    torch.utils.swap_tensors(tensor, reader.load(tensor) if reader.load else reader.read(all_of(tensor)).clone())
