"""A checksum of a batch that is cheap enough to take of every one, because it reads only a sample of a large batch."""

import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from enum import Enum
from itertools import islice
from numbers import Number
from pathlib import PurePath
from types import FunctionType
from typing import Any

import numpy
import torch
from torch import Tensor

from torchere.batches.nesting import children
from torchere.data.change_watch import closure_variables
from torchere.data.cross_checks import checksum_of
from torchere.data.reachable import attributes_of

_ELEMENTS = 4096  # Of each tensor, array or text.
_ITEMS = 32  # Of each list.
_VALUES = 512  # In all.
_PRINTABLE = (type(None), Number, numpy.generic, range, slice, Enum, PurePath, type, torch.dtype, torch.device)


def sampled_checksum(batch: Any) -> int | None:
    """It is the same in every process. None if the batch holds an object whose contents cannot be read."""
    return _checksum(batch, _parts_of)[0]


def checksum_of_held_data(dataset: Any) -> int | None:
    """The same of a dataset's attributes, without running its code. None also if there are too many to look at."""
    checksum, is_complete = _checksum(dataset, _held_by)
    return checksum if is_complete else None


def _checksum(root: Any, parts_of: Callable[[Any], Sequence[Any] | None]) -> tuple[int | None, bool]:
    """The checksum, and whether every value that was reached went into it."""
    checksum, waiting = 0, deque([root])
    for _ in range(_VALUES):
        if not waiting:
            break
        value = waiting.popleft()
        if (contents := _contents_of(value)) is not None:
            checksum = zlib.crc32(contents, checksum)
        elif (parts := parts_of(value)) is not None:
            waiting += parts
        else:
            return None, False
    return checksum, not waiting


def _contents_of(value: Any) -> bytes | None:
    """None for anything but a tensor, an array of numbers, text or a single value."""
    if isinstance(value, Tensor):
        try:
            value = value.numpy()
        except (TypeError, RuntimeError):  # Such as a sparse tensor, or one of a dtype that numpy lacks.
            is_dense = type(value) is Tensor and value.layout is torch.strided and not value.is_nested
            return str(checksum_of(_sample(value.reshape(-1), _ELEMENTS) if is_dense else value)).encode()
    if isinstance(value, numpy.ndarray):
        is_read_by_item = value.dtype.hasobject or isinstance(value, numpy.memmap)  # Each item may be a disk's seek.
        return None if is_read_by_item else bytes(_sample(value.flat, _ELEMENTS).tobytes())
    if isinstance(value, (str, bytes)):
        return ascii(_sample(value, _ELEMENTS)).encode()
    return ascii(value).encode() if isinstance(value, _PRINTABLE) else None


def _parts_of(value: Any) -> Sequence[Any] | None:
    if isinstance(value, (list, tuple, numpy.ndarray)):
        return list(_sample(value.flat if isinstance(value, numpy.ndarray) else value, _ITEMS))
    items = children(value)
    if items is None and not (items := attributes_of(value)):
        return None
    return list(items.values())


def _held_by(value: Any) -> Sequence[Any] | None:
    """A mapping that is no plain dict may read a file, so only its attributes are looked at."""
    if type(value) in (list, tuple, numpy.ndarray, numpy.memmap):
        return _parts_of(value)
    if type(value) in (dict, OrderedDict):
        return list(islice(value.items(), _ITEMS))
    if type(value) is FunctionType:
        return [value.__qualname__, value.__defaults__, *closure_variables(value)]
    if isinstance(value, (list, tuple, dict, set)):
        return None if len(value) else []
    return list(attributes_of(value).values()) or None


def _sample(values: Any, about: int) -> Any:
    """The step is odd, so that it does not stay in one column of a tensor whose rows have a round length."""
    return values[:: len(values) // about | 1]
