"""Stand-ins for tensors that are still in their files, so that a rank can read just its share of each.

A stand-in is a meta tensor that carries its reader. As with a mapped tensor, only code that knows of them may be lent
one: ``mapped.copy_into_memory`` turns it into an ordinary tensor.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchere.batches.nesting import tensors_in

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


def load_all(value: Any) -> None:
    """Turn each stand-in into an ordinary tensor. Those with a ``load`` are replaced in their dict or list."""
    stand_ins = [tensor for tensor in tensors_in(value) if is_stored(tensor)]
    if stand_ins and isinstance(value, (dict, list)):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if isinstance(item, Tensor) and is_stored(item) and (load := vars(item)[_READER].load):
                value[key] = load(item)
            else:
                load_all(item)
    else:
        for tensor in filter(is_stored, stand_ins):  # One that occurs twice is loaded once.
            torch.utils.swap_tensors(tensor, read(tensor, all_of(tensor)).clone())
