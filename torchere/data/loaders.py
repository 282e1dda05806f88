"""Looking into a user's loader and its samplers."""

import sys
from typing import Any

import numpy
from torch import Tensor
from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from torchere.batches.nesting import tensors_in
from torchere.internals.data_loading import (
    forget_persistent_iterator,
    iterates_as_a_dataloader,
    persistent_iterator,
    shut_down_workers,
)

STOCK_SAMPLERS = (
    data.BatchSampler,
    data.DistributedSampler,
    data.RandomSampler,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def is_indexed(loader: Any) -> bool:
    """Whether this is a DataLoader that fetches samples by the indices of a sampler."""
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def iterates_as_torchdatas(loader: Any) -> bool:
    package = sys.modules.get("torchdata.stateful_dataloader")  # A loader of its class has imported it.
    return package is not None and iterates_as_a_dataloader(loader, package.StatefulDataLoader)


def allows_variants(loader: Any) -> bool:
    """Whether this loader's batches are known to follow from its attributes alone, so that a copy gives the same."""
    return iterates_as_a_dataloader(loader) or iterates_as_torchdatas(loader)


def samplers_of(loader: Any) -> list[Any]:
    """The loader's samplers, and those that they wrap."""
    found: dict[int, Any] = {}
    for sampler in (getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None)):
        while sampler is not None and id(sampler) not in found:
            found[id(sampler)] = sampler
            found |= {id(inner): inner for part in getattr(sampler, "loaders", ()) for inner in samplers_of(part)}
            sampler = getattr(sampler, "sampler", None)
    return list(found.values())


def has_stock_samplers(loader: Any) -> bool:
    """Whether no user's code chooses the indices. A pass then has the loader's length, and is drawn at once."""
    known: tuple[type, ...] = (*STOCK_SAMPLERS, list, tuple, range, Tensor, numpy.ndarray)
    if package := sys.modules.get("torchdata.stateful_dataloader.sampler"):
        known += (package.BatchSampler, package.RandomSampler, package.StatefulDistributedSampler)
    return all(type(sampler) in known for sampler in samplers_of(loader))


def has_distributed_sampler(loader: Any) -> bool:
    return any(isinstance(sampler, DistributedSampler) for sampler in samplers_of(loader))


def drops_last(loader: Any) -> bool:
    return any(getattr(owner, "drop_last", False) for owner in (loader, *samplers_of(loader)))


def index_sampler(loader: DataLoader[Any]) -> Any:
    """The sampler that yields one item for each batch. With ``batch_size=None`` that is the plain one."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def batch_size_of(loader: DataLoader[Any]) -> int | None:
    """Of a loader that made its batch sampler itself. That sampler's size can be changed, and the loader's cannot."""
    return loader.batch_size and getattr(loader.batch_sampler, "batch_size", loader.batch_size)


def samples_by_position(loader: DataLoader[Any], index: int) -> int | None:
    """The number of samples in an indexed loader's batch of that index, where all but the last are full."""
    if not (full := batch_size_of(loader)):
        return None
    left = (length_of(loader.sampler) or 0) - index * full
    return left if 0 < left < full else full


def samples_by_shape(loader: DataLoader[Any], batch: Any) -> int | None:
    """The number of samples in a batch that torch's own collate function has stacked."""
    if loader.collate_fn is not data.default_collate:
        return None
    lengths = {len(tensor) for tensor in tensors_in(batch) if tensor.ndim}
    return lengths.pop() if len(lengths) == 1 else None


def reads_in_order(loader: DataLoader[Any]) -> bool:
    """Whether it has a batch for each of its sampler's, and that walks the dataset from start to end."""
    kinds = [type(sampler) for sampler in samplers_of(loader)]
    is_sequential = bool(loader.batch_size) and kinds == [data.BatchSampler, data.SequentialSampler]
    return is_sequential and length_of(loader) == length_of(loader.batch_sampler)


def stop_workers(owner: Any) -> None:
    """End the workers of a loader's iterator, or the persistent ones of a loader, now."""
    if isinstance(owner, DataLoader):
        shut_down_workers(persistent_iterator(owner))
        forget_persistent_iterator(owner)
    else:
        shut_down_workers(owner)
