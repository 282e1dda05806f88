"""Several loaders as one, whose batches can be sharded and skipped like any other's."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from torchere.batches.nesting import children, rebuild
from torchere.data.gathering import can_gather, gather
from torchere.data.loaders import has_distributed_sampler, index_sampler, is_indexed
from torchere.errors import ConfigurationError, warn


class CombinedLoader(DataLoader[Any]):
    """Yields a batch of each loader, in a list or dict like the one that holds them.

    ``"min_size"`` ends with the shortest, and ``"max_size_cycle"`` starts the shorter ones again until the longest
    ends. It has as many workers as they have together.
    """

    def __init__(self, iterables: Sequence[Any] | Mapping[Any, Any], mode: str = "min_size") -> None:
        parts = _listed(iterables)
        if mode not in ("min_size", "max_size_cycle"):
            raise ConfigurationError(
                f'CombinedLoader(mode={mode!r}): choose "min_size" or "max_size_cycle". To evaluate one loader after '
                "another, pass the list itself."
            )
        _check(parts)
        super().__init__(
            _Datasets(iterables),
            batch_size=None,
            sampler=_Indices(parts, mode),
            collate_fn=_unchanged,
            num_workers=sum(part.num_workers for part in parts),
            pin_memory=any(part.pin_memory for part in parts),
            persistent_workers=any(part.persistent_workers for part in parts),
            worker_init_fn=next((part.worker_init_fn for part in parts if part.worker_init_fn), None),
            generator=torch.Generator().manual_seed(torch.initial_seed()),
        )
        self._workers_of_parts = self.num_workers

    def follow(self) -> None:
        """Take over a change in the list or dict of loaders, or in their numbers of workers."""
        _check(parts := self.dataset.listed())  # type: ignore[attr-defined]
        loaders_in(self)[:] = parts
        if (workers := sum(part.num_workers for part in parts)) != self._workers_of_parts:
            self.num_workers = self._workers_of_parts = workers


def loaders_in(loader: Any) -> list[Any]:
    """The loaders that this one combines, or else just this one."""
    return loader.sampler.loaders if isinstance(loader, CombinedLoader) else [loader]  # type: ignore[attr-defined]


def warn_if_partly_shared_out(loader: Any, name: str) -> None:
    """One DistributedSampler keeps the whole combination from being shared out."""
    if len(set(map(has_distributed_sampler, loaders_in(loader)))) > 1:
        warn(
            f"Some of the loaders in the {name} have a DistributedSampler, so none is shared out, and every rank reads "
            "all of the others. Give one to all of them, or to none."
        )


def _listed(iterables: Any) -> list[Any]:
    return list((children(iterables) or {}).values())


def _check(parts: list[Any]) -> None:
    if not parts or not all(is_indexed(part) and type(part).__iter__ is DataLoader.__iter__ for part in parts):
        raise ConfigurationError(
            "Only plain DataLoaders over datasets with an index can be combined. For others, pass an iterable "
            "of your own that zips them."
        )


class _Indices:
    """For each combined batch, the indices of each loader's."""

    def __init__(self, loaders: list[DataLoader[Any]], mode: str) -> None:
        self.loaders = loaders
        self._choose = min if mode == "min_size" else max

    def __len__(self) -> int:
        lengths = [len(loader) for loader in self.loaders]
        return min(lengths) and self._choose(lengths)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        # All at once, so that the order hangs on the random state at the start of the epoch alone.
        passes = [_again_and_again(loader, _begin(loader)) for loader in self.loaders]
        yield from list(islice(zip(*passes, strict=False), len(self)))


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

    def listed(self) -> list[Any]:
        return _listed(self._loaders)

    def __getitem__(self, indices: tuple[Any, ...]) -> Any:
        pairs = zip((children(self._loaders) or {}).items(), indices, strict=True)
        return rebuild(self._loaders, {key: _load(loader, own) for (key, loader), own in pairs})


def _load(loader: Any, indices: Any) -> Any:
    if loader.batch_sampler is None:
        return loader.collate_fn(loader.dataset[indices])
    if can_gather(loader) and (batch := gather(loader.dataset, indices)) is not None:
        return batch
    load_many = getattr(loader.dataset, "__getitems__", None)
    return loader.collate_fn(load_many(indices) if load_many else [loader.dataset[index] for index in indices])


def _unchanged(batch: Any) -> Any:
    return batch
