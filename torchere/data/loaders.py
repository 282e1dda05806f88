"""Looking into a user's loader, and making the variants of it that a run iterates.

The user's loader is never changed or rebuilt from its arguments: each variant is a shallow copy.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from torchere.data.workers import start_worker, worker_context
from torchere.internals.data_loading import forget_persistent_iterator, persistent_iterator, shut_down_workers


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def is_indexed(loader: Any) -> bool:
    """Whether this is a DataLoader that fetches samples by the indices of a sampler."""
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def samplers_of(loader: Any) -> list[Any]:
    """The loader's samplers, and those that they wrap."""
    found: dict[int, Any] = {}
    for sampler in (getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None)):
        while sampler is not None and id(sampler) not in found:
            found[id(sampler)] = sampler
            found |= {id(inner): inner for part in getattr(sampler, "loaders", ()) for inner in samplers_of(part)}
            sampler = getattr(sampler, "sampler", None)
    return list(found.values())


def has_distributed_sampler(loader: Any) -> bool:
    return any(isinstance(sampler, DistributedSampler) for sampler in samplers_of(loader))


def drops_last(loader: Any) -> bool:
    return any(getattr(owner, "drop_last", False) for owner in (loader, *samplers_of(loader)))


def index_sampler(loader: DataLoader[Any]) -> Any:
    """The sampler that yields one item for each batch. With ``batch_size=None`` that is the plain one."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def with_index_sampler(loader: DataLoader[Any], sampler: Any) -> DataLoader[Any]:
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    return variant_of(loader, in_order=True, **{name: sampler})


def unshuffled(loader: Any) -> Any:
    """The same batches in every epoch, if the loader made its batch sampler itself."""
    if not is_indexed(loader) or not loader.batch_size:
        return loader
    in_order = SequentialSampler(loader.dataset)
    return variant_of(
        loader, sampler=in_order, batch_sampler=BatchSampler(in_order, loader.batch_size, loader.drop_last)
    )


def can_count_samples(loader: Any) -> bool:
    """Whether this is a stock DataLoader that collates the samples of a stream."""
    is_stock = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    return is_stock and not is_indexed(loader) and loader.batch_size is not None


def with_sample_counts(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A loader that yields ``(batch, number of samples)``."""
    return variant_of(loader, collate_fn=partial(_collate_and_count, loader.collate_fn))


def with_worker_settings(loader: DataLoader[Any], rank: int, prefetch_factor: int | None) -> DataLoader[Any]:
    """Its workers surely start, outlast a pre-emption signal and, unless ``rank`` is 0, draw numbers of their own."""
    start = partial(start_worker, rank, loader.worker_init_fn)
    variant = variant_of(loader, worker_init_fn=start, prefetch_factor=prefetch_factor or loader.prefetch_factor)
    variant.multiprocessing_context = worker_context(loader.multiprocessing_context)
    return variant


def stop_workers(owner: Any) -> None:
    """End the workers of a loader's iterator, or the persistent ones of a loader, now."""
    if isinstance(owner, DataLoader):
        shut_down_workers(persistent_iterator(owner))
        forget_persistent_iterator(owner)
    else:
        shut_down_workers(owner)


def _collate_and_count(collate: Callable[[Any], Any], samples: list[Any]) -> tuple[Any, int]:
    return collate(samples), len(samples)


def variant_of(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """A shallow copy with these attributes changed. It does not share the loader's persistent workers."""
    variant = copy.copy(loader)
    vars(variant).update(changes)  # DataLoader.__setattr__ refuses new samplers.
    forget_persistent_iterator(variant)
    return variant
