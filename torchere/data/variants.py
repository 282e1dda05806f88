"""The variants of a user's loader that a run iterates: with another sampler, or with other settings for its workers.

A variant is made only of a loader that ``allows_variants``, and from its present attributes. Any other loader is
iterated itself.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

from torchere.data import loaders
from torchere.data.workers import start_worker, worker_context
from torchere.internals.data_loading import (
    forget_iterator_for_state_dict,
    forget_persistent_iterator,
    iterates_as_a_dataloader,
)

_SETTINGS = (
    *("dataset", "sampler", "batch_sampler", "batch_size", "drop_last", "collate_fn", "generator", "pin_memory"),
    *("num_workers", "persistent_workers", "worker_init_fn", "multiprocessing_context"),
    *("prefetch_factor", "in_order", "timeout"),
)
_END: Any = object()


def settings_of(loader: DataLoader[Any]) -> dict[str, Any]:
    """As torch reads them, so through any property of a subclass."""
    return {name: getattr(loader, name) for name in _SETTINGS}


def variant_of(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """A loader with these attributes changed. It does not share the other's persistent workers."""
    is_torchdatas = loaders.iterates_as_torchdatas(loader)
    # Any other is not of the loader's class, whose properties would hide the changes.
    variant: DataLoader[Any] = object.__new__(type(loader) if is_torchdatas else DataLoader)
    vars(variant).update(vars(loader) | settings_of(loader) | changes)  # DataLoader.__setattr__ refuses new samplers.
    forget_persistent_iterator(variant)
    if is_torchdatas:
        forget_iterator_for_state_dict(variant)
    return variant


def with_index_sampler(loader: DataLoader[Any], sampler: Any) -> DataLoader[Any]:
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    return variant_of(loader, in_order=True, **{name: sampler})


def can_count_samples(loader: Any) -> bool:
    """Whether this is a stock DataLoader that collates the samples of a stream."""
    return iterates_as_a_dataloader(loader) and not loaders.is_indexed(loader) and loader.batch_size is not None


def with_sample_counts(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A loader that yields ``(batch, number of samples)``."""
    return variant_of(loader, collate_fn=partial(_collate_and_count, loader.collate_fn))


def _collate_and_count(collate: Callable[[Any], Any], samples: list[Any]) -> tuple[Any, int]:
    return collate(samples), len(samples)


class Unshuffled(DataLoader[Any]):
    """The batches of ``original``, which made its batch sampler itself, in the dataset's order."""

    def __init__(self, original: DataLoader[Any]) -> None:
        self.original = original
        self.follow()

    def follow(self) -> None:
        """Take over the original's present settings."""
        loader = self.original
        in_order = SequentialSampler(loader.dataset)  # type: ignore[arg-type]
        batches = BatchSampler(in_order, loaders.batch_size_of(loader) or 1, loader.drop_last)
        vars(self).update(vars(variant_of(loader, sampler=in_order, batch_sampler=batches)))


# Workers


def _worker_settings(loader: DataLoader[Any], rank: int, prefetch_factor: int | None) -> dict[str, Any]:
    return {
        "worker_init_fn": partial(start_worker, rank, loader.worker_init_fn),
        "multiprocessing_context": worker_context(loader.multiprocessing_context),
        "prefetch_factor": prefetch_factor_of(loader, prefetch_factor),
    }


def prefetch_factor_of(loader: DataLoader[Any], of_trainer: int | None) -> int:
    """A loader that was built without workers has none, and gets torch's default once it is given workers."""
    return of_trainer or loader.prefetch_factor or 2


def with_worker_settings(loader: DataLoader[Any], rank: int, prefetch_factor: int | None) -> DataLoader[Any]:
    """Its workers surely start, outlast a pre-emption signal and, unless ``rank`` is 0, draw numbers of their own."""
    variant = variant_of(loader)
    for name, value in _worker_settings(loader, rank, prefetch_factor).items():
        setattr(variant, name, value)
    return variant


def iterate_with_worker_settings(loader: DataLoader[Any], rank: int, prefetch_factor: int | None) -> Iterator[Any]:
    """The same for a loader that allows no variant. It has those settings only while its own code runs."""
    settings = {
        name: value
        for name, value in _worker_settings(loader, rank, prefetch_factor).items()
        if getattr(type(loader), name, None) is getattr(DataLoader, name, None)  # Else the subclass decides it.
    }
    with _set_for_now(loader, settings):
        batches = iter(loader)

    def each() -> Iterator[Any]:
        while True:
            with _set_for_now(loader, settings):  # It may start workers at any batch.
                batch = next(batches, _END)
            if batch is _END:
                return
            yield batch
            del batch

    return each()


@contextmanager
def _set_for_now(loader: DataLoader[Any], settings: dict[str, Any]) -> Iterator[None]:
    before = {name: getattr(loader, name) for name in settings} if loader.num_workers else {}
    for name in before:
        setattr(loader, name, settings[name])
    try:
        yield
    finally:
        for name, value in before.items():
            if getattr(loader, name) is settings[name]:
                setattr(loader, name, value)
