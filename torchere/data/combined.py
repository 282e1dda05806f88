"""Several loaders as one."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, count, islice
from typing import Any

from torch.utils.data import DataLoader

from torchere import argument_checks as check
from torchere.data import gathering
from torchere.data.loader_collections import flatten, unflatten
from torchere.data.loaders import length_of, stop_workers
from torchere.errors import ConfigurationError
from torchere.internals.data_loading import iterates_as_a_dataloader

MODES = ("min_size", "max_size_cycle", "max_size", "sequential")

_END: Any = object()


class CombinedLoader:
    """Yields a batch of each of the ``iterables``, in lists, tuples and dicts like those that hold them.

    ``"min_size"`` ends with the shortest. ``"max_size_cycle"`` and ``"max_size"`` end with the longest: the first
    starts the shorter ones again, and the second gives None for them. ``"sequential"`` yields the plain batches of one
    after another.
    """

    def __init__(self, iterables: Any, mode: str = "min_size") -> None:
        self.mode: str = check.choice(self, "mode", mode, MODES)
        self._iterables = iterables
        self._limits: list[float] | None = None

    @property
    def iterables(self) -> Any:
        """The collection that was given."""
        return self._iterables

    @property
    def flattened(self) -> list[Any]:
        """Its loaders, depth first. Assign a list to replace them."""
        return flatten(self._iterables)

    @flattened.setter
    def flattened(self, flattened: Sequence[Any]) -> None:
        self._check_count("flattened", flattened)
        self._iterables = unflatten(self._iterables, flattened)

    @property
    def sampler(self) -> Any:
        """Each loader's, or None, in a collection like ``iterables``."""
        return unflatten(self._iterables, (getattr(loader, "sampler", None) for loader in self.flattened))

    @property
    def batch_sampler(self) -> Any:
        return unflatten(self._iterables, (getattr(loader, "batch_sampler", None) for loader in self.flattened))

    @property
    def limits(self) -> list[float] | None:
        """How many batches of each loader count, in a loop of your own. Assign a list, or one number for all."""
        return self._limits

    @limits.setter
    def limits(self, limits: float | Sequence[float] | None) -> None:
        if limits is None:
            self._limits = None
            return
        each = list(limits) if isinstance(limits, Iterable) else [limits] * len(self.flattened)
        self._check_count("limits", each)
        self._limits = [limit if limit == math.inf else check.whole_number(self, "limits", limit) for limit in each]

    def _check_count(self, name: str, values: Sequence[Any]) -> None:
        if len(values) != len(self.flattened):
            raise ConfigurationError(
                f"{name} was given {len(values)} items, but this {type(self).__name__} has {len(self.flattened)} "
                "loaders. Give one for each."
            )

    def follow(self) -> None:
        """Check the collection after a change. Each pass reads it anew in any case."""
        for loader in self.flattened:
            if not (hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")):
                raise ConfigurationError(
                    f"One of the loaders to combine is a {type(loader).__name__}. Give DataLoaders, or other "
                    "iterables of batches."
                )

    def reset(self) -> None:
        """End the loaders' persistent workers."""
        for loader in self.flattened:
            if isinstance(loader, DataLoader):
                stop_workers(loader)

    def __len__(self) -> int:
        return combined_length(self.flattened, self.mode, self._limits)

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _, _ in self._numbered())

    def _numbered(self) -> Iterator[tuple[Any, int, int]]:
        """Each batch, with its index and that of its loader."""
        self.follow()
        loaders = self.flattened
        limits = self._limits or [math.inf] * len(loaders)
        begins = [partial(_begin_limited, loader, limit) for loader, limit in zip(loaders, limits, strict=True)]
        if self.mode == "sequential":  # Each loader starts its workers only in its turn.
            passes = chain([begin() for begin in begins[:1]], (begin() for begin in begins[1:]))
            return ((batch, i, which) for which, batches in enumerate(passes) for i, batch in enumerate(batches))
        rows = side_by_side(begins, self.mode)
        return ((unflatten(self._iterables, row), index, 0) for index, row in enumerate(rows))


def combined_length(loaders: Sequence[Any], mode: str, limits: Sequence[float] | None = None) -> int:
    """Raises a TypeError, as ``len`` does, if a loader without a length decides it."""
    lengths: list[float] = [math.inf if (length := length_of(loader)) is None else length for loader in loaders]
    lengths = list(map(min, lengths, limits)) if limits else lengths
    if mode == "sequential" or not lengths:
        total = sum(lengths)
    else:
        ends_with_shortest = mode == "min_size" or (mode == "max_size_cycle" and 0 in lengths)
        total = min(lengths) if ends_with_shortest else max(lengths)
    if total == math.inf:
        raise TypeError("This combination of loaders has no length, because one of them has none.")
    return int(total)


def side_by_side(begins: Sequence[Callable[[], Iterator[Any]]], mode: str) -> Iterator[Sequence[Any]]:
    """A batch of each loader at a time. Each of ``begins`` starts a pass over one, and all are called at once."""
    passes = [begin() for begin in begins]
    return zip(*passes, strict=False) if mode == "min_size" else _until_all_have_ended(passes, begins, mode)


def _until_all_have_ended(
    passes: list[Iterator[Any]], begins: Sequence[Callable[[], Iterator[Any]]], mode: str
) -> Iterator[list[Any]]:
    ended: set[int] = set()
    for index in count():
        row = [next(batches, _END) for batches in passes]
        missing = [which for which, batch in enumerate(row) if batch is _END]
        ended.update(missing)
        if len(ended) == len(passes) or (missing and index == 0 and mode == "max_size_cycle"):
            return
        for which in missing:
            passes[which] = iter(()) if mode == "max_size" else begins[which]()
            row[which] = next(passes[which], None if mode == "max_size" else _END)
            if row[which] is _END:
                raise ConfigurationError(
                    f'Loader {which} of the combination has ended, and "max_size_cycle" cannot start it again. An '
                    'iterator can be read only once: give something that starts anew, or choose mode="min_size".'
                )
        yield row


def _begin_limited(loader: Any, limit: float) -> Iterator[Any]:
    batches = gathering.iterate(loader) if iterates_as_a_dataloader(loader) else iter(loader)
    return batches if limit == math.inf else islice(batches, int(limit))
