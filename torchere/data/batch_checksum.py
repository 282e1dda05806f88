"""A checksum of a batch that is cheap enough to take of every one, because it reads only a sample of a large batch."""

import zlib
from collections import deque
from collections.abc import Sequence
from enum import Enum
from numbers import Number
from pathlib import PurePath
from typing import Any

import numpy
import torch
from torch import Tensor

from torchere.batches.nesting import children
from torchere.data.cross_checks import checksum_of
from torchere.data.reachable import attributes_of

_ELEMENTS = 4096  # Of each tensor, array or text.
_ITEMS = 32  # Of each list.
_VALUES = 512  # In all.
_PRINTABLE = (type(None), Number, numpy.generic, range, slice, Enum, PurePath, type, torch.dtype, torch.device)


def sampled_checksum(batch: Any) -> int | None:
    """It is the same in every process. None if the batch holds an object whose contents cannot be read."""
    checksum, waiting = 0, deque([batch])
    for _ in range(_VALUES):
        if not waiting:
            break
        value = waiting.popleft()
        if (contents := _contents_of(value)) is not None:
            checksum = zlib.crc32(contents, checksum)
        elif (parts := _parts_of(value)) is not None:
            waiting += parts
        else:
            return None
    return checksum


def _contents_of(value: Any) -> bytes | None:
    """None for anything but a tensor, an array of numbers, text or a single value."""
    if isinstance(value, Tensor):
        try:
            value = value.numpy()
        except (TypeError, RuntimeError):  # Such as a sparse tensor, or one of a dtype that numpy lacks.
            is_dense = type(value) is Tensor and value.layout is torch.strided and not value.is_nested
            return str(checksum_of(_sample(value.reshape(-1), _ELEMENTS) if is_dense else value)).encode()
    if isinstance(value, numpy.ndarray):
        return None if value.dtype.hasobject else bytes(_sample(value.reshape(-1), _ELEMENTS).tobytes())
    if isinstance(value, (str, bytes)):
        return ascii(_sample(value, _ELEMENTS)).encode()
    return ascii(value).encode() if isinstance(value, _PRINTABLE) else None


def _parts_of(value: Any) -> Sequence[Any] | None:
    if isinstance(value, (list, tuple, numpy.ndarray)):
        return list(_sample(value.reshape(-1) if isinstance(value, numpy.ndarray) else value, _ITEMS))
    items = children(value)
    if items is None and not (items := attributes_of(value)):
        return None
    return list(items.values())


def _sample(values: Any, about: int) -> Any:
    """The step is odd, so that it does not stay in one column of a tensor whose rows have a round length."""
    return values[:: len(values) // about | 1]
