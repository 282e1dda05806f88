"""Gathering a batch from tensors with one indexing call each, in place of indexing each sample and stacking them.

The result is what ``default_collate`` gives. Nothing is remembered between batches, because a hook may change a dataset
at any step. Whatever is not listed here is loaded the plain way, which also raises the errors for bad indices.
"""

import struct
from collections.abc import Callable, Iterator
from functools import partial
from operator import countOf, itemgetter
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from torchere.data import stock_methods
from torchere.internals.data_loading import stacks_tuples_of_tensors, with_fetch

_DATASETS = (TensorDataset, Subset, Tensor)
_SEQUENCES = (list, tuple, range)
_INDEX_DTYPES = (torch.int64, torch.int32)  # torch takes a bool or a uint8 for a mask.
_NUMPY_INTEGERS = (numpy.int64, numpy.int32)


class _NotGatherable(Exception):
    """The batch must be loaded the plain way."""


def can_gather(loader: DataLoader[Any]) -> bool:
    """Whether the loader makes batches of a dataset that ``gather`` knows, with torch's own code, unpatched."""
    return (
        type(loader.dataset) in _DATASETS
        and loader.batch_sampler is not None
        and loader.collate_fn is default_collate
        and stacks_tuples_of_tensors()
        and stock_methods.are_unpatched()
    )


def iterate(loader: DataLoader[Any]) -> Iterator[Any]:
    """``iter(loader)``, with batches gathered where they can be. Workers load the plain way."""
    batches = iter(loader)
    return with_fetch(batches, partial(_gather_or_load, loader.dataset)) if can_gather(loader) else batches


def _gather_or_load(dataset: Any, load: Callable[[Any], Any], indices: Any) -> Any:
    batch = gather(dataset, indices)
    return load(indices) if batch is None else batch


def gather(dataset: Any, indices: Any) -> Tensor | list[Tensor] | None:
    """The samples of these indices, collated. None if they must be loaded the plain way."""
    try:
        return _gather(dataset, _integers(indices))
    except (_NotGatherable, IndexError, RuntimeError, struct.error):  # As for a negative index or a rare dtype.
        return None


def _gather(dataset: Any, indices: Any) -> Tensor | list[Tensor]:
    kind = type(dataset)
    if kind not in _DATASETS or "__getitems__" in dataset.__dict__:
        raise _NotGatherable
    if kind is Subset:
        return _gather(dataset.dataset, _look_up(dataset.indices, indices))
    index = _index_tensor(indices)
    if kind is Tensor:
        return _rows(dataset, index, indices)
    if type(dataset.tensors) not in _SEQUENCES:
        raise _NotGatherable
    return [_rows(tensor, index, indices) for tensor in dataset.tensors]


def _rows(tensor: Any, index: Tensor, indices: Any) -> Tensor:
    """``index`` and ``indices`` hold the same numbers."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided:
        raise _NotGatherable
    if tensor.requires_grad or tensor.is_nested or tensor.is_quantized or not tensor.numel():
        raise _NotGatherable
    if not (1 <= tensor.ndim <= 4 or _is_row_major(tensor)):  # Else torch.stack may keep a channels-last format.
        raise _NotGatherable
    if tensor.is_cpu:
        return tensor.index_select(0, index)
    if not tensor.is_cuda or min(indices) < 0 or max(indices) >= len(tensor):  # A bad index would end the GPU's work.
        raise _NotGatherable
    return tensor.index_select(0, index.pin_memory().to(tensor.device, non_blocking=True))


def _is_row_major(tensor: Tensor) -> bool:
    """Unlike ``is_contiguous``, this also looks at the dimensions of size 1."""
    return tensor.ndim > 0 and tensor.stride() == torch.empty(tensor.shape, device="meta").stride()


# Indices


def _look_up(table: Any, positions: Any) -> Any:
    """A Subset's indices at these positions."""
    if type(table) in _SEQUENCES:
        return _integers(itemgetter(*positions)(table) if len(positions) > 1 else [table[positions[0]]])
    if not _is_vector_of_integers(table):
        raise _NotGatherable
    index = _index_tensor(positions)
    return (table.index_select(0, index) if type(table) is Tensor else table[index.numpy()]).tolist()


def _index_tensor(indices: Any) -> Tensor:
    """``torch.tensor(indices)``, several times as fast."""
    return torch.frombuffer(bytearray(struct.pack(f"{len(indices)}q", *indices)), dtype=torch.int64)


def _integers(indices: Any) -> Any:
    """The same indices as a sequence of ints, which is not empty."""
    if type(indices) not in _SEQUENCES:
        indices = indices.tolist() if _is_vector_of_integers(indices) else None
    if not indices:
        raise _NotGatherable
    return indices if countOf(map(type, indices), int) == len(indices) else list(map(_integer, indices))


def _integer(index: Any) -> int:
    is_scalar_tensor = type(index) is Tensor and index.ndim == 0 and index.dtype in _INDEX_DTYPES
    if not (is_scalar_tensor or type(index) is int or type(index) in _NUMPY_INTEGERS):
        raise _NotGatherable
    return int(index)


def _is_vector_of_integers(value: Any) -> bool:
    if type(value) is Tensor:
        return value.ndim == 1 and value.dtype in _INDEX_DTYPES and value.is_cpu
    return type(value) is numpy.ndarray and value.ndim == 1 and value.dtype.type in _NUMPY_INTEGERS
