"""The two forms in which a run reads a ``CombinedLoader``."""

from collections.abc import Callable, Iterator, Sized
from functools import partial
from itertools import chain, islice, repeat
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset

from torchere.data.combined import CombinedLoader, combined_length, side_by_side
from torchere.data.gathering import can_gather, gather
from torchere.data.loader_collections import flatten, picked_like, unflatten
from torchere.data.loaders import has_distributed_sampler, index_sampler, is_indexed
from torchere.data.variants import Unshuffled
from torchere.errors import ConfigurationError, warn


def combine(combined: CombinedLoader) -> "IndexedCombination | IteratedCombination":
    parts = combined.flattened
    return (IndexedCombination if parts and all(map(_is_plain, parts)) else IteratedCombination)(combined)


class IndexedCombination(DataLoader[Any]):
    """Of plain DataLoaders. Its batches can be sharded and skipped like any other's.

    It has as many workers as they have together.
    """

    def __init__(self, combined: CombinedLoader) -> None:
        parts = combined.flattened
        super().__init__(
            _Datasets(combined.iterables),
            batch_size=None,
            sampler=_Indices(parts, combined.mode),
            collate_fn=_unchanged,
            num_workers=sum(part.num_workers for part in parts),
            pin_memory=any(part.pin_memory for part in parts),
            persistent_workers=any(part.persistent_workers for part in parts),
            worker_init_fn=next((part.worker_init_fn for part in parts if part.worker_init_fn), None),
            generator=torch.Generator().manual_seed(torch.initial_seed()),
        )
        self._combined, self._workers_of_parts = combined, self.num_workers

    def follow(self) -> None:
        """Take over a change in the collection of loaders, or in their numbers of workers."""
        parts = _present_parts(self._combined)
        if not parts or not all(map(_is_plain, parts)):
            raise ConfigurationError(
                "A combination of plain DataLoaders cannot take another kind of loader during the run. Return a new "
                "combination from the hook, with Trainer(reload_dataloaders_every_n_epochs=1)."
            )
        loaders_in(self)[:] = parts
        vars(self.dataset)["_loaders"] = self._combined.iterables
        if (workers := sum(part.num_workers for part in parts)) != self._workers_of_parts:
            self.num_workers = self._workers_of_parts = workers


class IteratedCombination:
    """Of any iterables. Each is iterated itself, so to the run this is a stream."""

    def __init__(self, combined: CombinedLoader) -> None:
        self._combined = combined
        self.sampler = SimpleNamespace(loaders=_present_parts(combined))
        """Through this the run finds the loaders' samplers, as it does in the other form."""

    def follow(self) -> None:
        self.sampler.loaders = _present_parts(self._combined)

    @property
    def num_workers(self) -> int:
        return sum(getattr(part, "num_workers", 0) for part in loaders_in(self))

    @property
    def persistent_workers(self) -> bool:
        return any(getattr(part, "persistent_workers", False) for part in loaders_in(self))

    def __len__(self) -> int:
        return combined_length(loaders_in(self), self._combined.mode)

    def __iter__(self) -> Iterator[Any]:
        return self.iterate(iter)

    def iterate(self, begin: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
        """``begin`` starts a pass over one of the loaders."""
        rows = side_by_side([partial(begin, part) for part in loaders_in(self)], self._combined.mode)
        return map(partial(unflatten, self._combined.iterables), rows)

    def parts_of_batch(self, batch: Any) -> list[Any]:
        """Each loader's share of a combined batch."""
        return picked_like(self._combined.iterables, batch)


COMBINATIONS = (IndexedCombination, IteratedCombination)


def loaders_in(loader: Any) -> list[Any]:
    """The loaders that this one combines, or else just this one."""
    return loader.sampler.loaders if isinstance(loader, COMBINATIONS) else [loader]  # type: ignore[union-attr]


def warn_if_partly_shared_out(loader: Any, name: str) -> None:
    """One DistributedSampler, or one stream, keeps the whole combination from being shared out."""
    parts = loaders_in(loader)
    whole = [index for index, part in enumerate(parts) if is_indexed(part) and not has_distributed_sampler(part)]
    if whole and isinstance(loader, IteratedCombination):
        warn(
            f"The {name} combines more than plain DataLoaders, so none of its loaders is shared out, and every rank "
            f"reads all of loader {whole[0]}. Give each DataLoader over an indexed dataset a DistributedSampler."
        )
    elif whole and len(whole) < len(parts):
        warn(
            f"Some of the loaders in the {name} have a DistributedSampler, so none is shared out, and every rank reads "
            "all of the others. Give one to all of them, or to none."
        )


def _present_parts(combined: CombinedLoader) -> list[Any]:
    combined.follow()
    for part in combined.flattened:
        if isinstance(part, Unshuffled):
            part.follow()
    return combined.flattened


def _is_plain(part: Any) -> bool:
    if not is_indexed(part) or type(part).__iter__ is not DataLoader.__iter__:
        return False
    sampler = index_sampler(part)
    return isinstance(sampler.sampler if type(sampler) is BatchSampler else sampler, Sized)


class _Indices:
    """For each combined batch, the indices of each loader's, or None for a loader that has ended."""

    def __init__(self, loaders: list[DataLoader[Any]], mode: str) -> None:
        self.loaders = loaders
        self._mode = mode

    def __len__(self) -> int:
        return combined_length(self.loaders, self._mode)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        # All at once, so that the order hangs on the random state at the start of the epoch alone.
        passes = [self._endless(loader, _begin(loader)) for loader in self.loaders]
        yield from list(islice(zip(*passes, strict=False), len(self)))

    def _endless(self, loader: DataLoader[Any], indices: Iterator[Any]) -> Iterator[Any]:
        return chain(indices, repeat(None)) if self._mode == "max_size" else _again_and_again(loader, indices)


def _begin(loader: DataLoader[Any]) -> Iterator[Any]:
    """Draws what iterating the loader would, so that it is shuffled as it would be by itself."""
    indices: Iterator[Any] = iter(index_sampler(loader))
    torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
    return indices


def _again_and_again(loader: DataLoader[Any], indices: Iterator[Any]) -> Iterator[Any]:
    while True:
        yield from indices
        indices = _begin(loader)


class _Datasets(Dataset[Any]):
    def __init__(self, loaders: Any) -> None:
        self._loaders = loaders

    def __getitem__(self, indices: tuple[Any, ...]) -> Any:
        pairs = zip(flatten(self._loaders), indices, strict=True)
        return unflatten(self._loaders, [None if own is None else _load(loader, own) for loader, own in pairs])


def _load(loader: Any, indices: Any) -> Any:
    if loader.batch_sampler is None:
        return loader.collate_fn(loader.dataset[indices])
    if can_gather(loader) and (batch := gather(loader.dataset, indices)) is not None:
        return batch
    load_many = getattr(loader.dataset, "__getitems__", None)
    return loader.collate_fn(load_many(indices) if load_many else [loader.dataset[index] for index in indices])


def _unchanged(batch: Any) -> Any:
    return batch
