"""Sharing out the batches of one sampler among ranks: rank r loads batches r, r+W, ..."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

Detour = Callable[[Callable[[], Iterator[Any]]], Iterator[Any]]
"""Given the function that begins a pass over the sampler, it returns the batches to hand out instead."""


class Ranks(Protocol):
    """What loaders need from a training type."""

    @property
    def data_parallel_rank(self) -> int: ...

    @property
    def data_parallel_size(self) -> int: ...

    @property
    def is_global_zero(self) -> bool: ...

    def sum_data_parallel(self, numbers: Sequence[float]) -> Sequence[float]: ...

    def gather_data_parallel(self, obj: T, purpose: str = ...) -> list[T]: ...

    def broadcast(self, obj: T, src: int = 0) -> T: ...


class RecordingSampler:
    """Stands in for a loader's sampler, and remembers the indices that it handed out.

    Workers run ahead of training, so ``handed_out`` holds the indices of all batches still on their way.
    """

    def __init__(self, sampler: Iterable[Any]) -> None:
        self.source = sampler
        self.offset = 0
        """How many of the sampler's batches to leave out at its start."""
        self.handed_out: deque[Any] = deque()
        self._through: Detour | None = None

    def __iter__(self) -> Iterator[Any]:
        self.handed_out.clear()
        # Not a generator itself: a sampler that shuffles in __iter__ must do so when the loader asks.
        self._batches = self._through(self._draw) if self._through else self._draw()
        return self._record()

    @contextmanager
    def drawing_through(self, detour: Detour) -> Iterator[None]:
        """A pass that begins within this takes its batches from ``detour``."""
        self._through = detour
        try:
            yield
        finally:
            self._through = None

    def _draw(self) -> Iterator[Any]:
        return islice(self.source, self.offset, None)

    def _record(self) -> Iterator[Any]:
        for indices in self._batches:
            self.handed_out.append(indices)
            yield indices

    def settle_order(self) -> None:
        """Make a sampler that draws its order when first asked do so now, before the loader has asked."""
        self._batches = chain(list(islice(self._batches, 1)), self._batches)

    def skip(self) -> Any:
        """Pass over the next batch before the loader sees it, and return its indices."""
        return next(self._batches, None)

    def __len__(self) -> int:
        return len(self.source)  # type: ignore[arg-type]


class Mirror(Protocol):
    """What ``ShardedBatchSampler`` needs of ``sampler_mirror.py``."""

    def before_beginning(self, begin: Callable[[], Iterator[Any]]) -> None: ...

    def before_drawing(self) -> None: ...

    def follow(self, of_first_rank: list[Any], asked_for: int) -> None: ...


class ShardedBatchSampler(RecordingSampler):
    """Yields only this rank's batches.

    Rank 0 walks the sampler and tells the others, so they agree whatever it draws its order from. It draws ``lead``
    rounds at first, and then ``stride`` more every ``stride`` rounds. So an endless sampler works, and the ranks meet
    at fixed rounds and not whenever their workers happen to ask for more.

    A ``lead`` of 0 is for loaders that read nothing ahead. Each round is then drawn when its batch is asked for.
    """

    def __init__(self, sampler: Iterable[Any], ranks: Ranks, stride: int = 1) -> None:
        super().__init__(sampler)
        self._ranks = ranks
        self.stride, self.lead = stride, 2 * stride
        self.limit: int | None = None
        self.mirror: Mirror | None = None
        self._own_batches: deque[Any] = deque()
        self._shared_count = 0
        self._finished = False

    def ranks_served(self, round_index: int) -> int:
        """How many ranks get a batch in this round. Every rank asks once a round, in order."""
        if self.lead and round_index and round_index % self.stride == 0:
            self._share_out(self.stride)
        rank_count = self._ranks.data_parallel_size
        return max(0, min(rank_count, self._shared_count - round_index * rank_count))

    def _begin(self) -> Iterator[Any]:
        return islice(self.source, self.offset, self.limit)

    def _draw(self) -> Iterator[Any]:
        if self.mirror:
            self.mirror.before_beginning(self._begin)
        self._remaining = self._begin() if self._ranks.data_parallel_rank == 0 else iter(())
        return self._own_share()

    def _own_share(self) -> Iterator[Any]:
        self._own_batches.clear()
        self._shared_count, self._finished = 0, False
        self._share_out(self.lead or 1)
        while self._own_batches:
            yield self._own_batches.popleft()
            if not self.lead:
                self._share_out(1)

    def _share_out(self, rounds: int) -> None:
        if self._finished:
            return
        rank, rank_count = self._ranks.data_parallel_rank, self._ranks.data_parallel_size
        if self.mirror:
            self.mirror.before_drawing()
        # Copied, because a sampler may fill the same list again for each batch.
        drawn = [copy.copy(indices) for indices in islice(self._remaining, rounds * rank_count)]
        batches = self._ranks.broadcast(drawn)
        if self.mirror:
            self.mirror.follow(batches, rounds * rank_count)
        self._own_batches.extend(batches[rank::rank_count])
        self._shared_count += len(batches)
        self._finished = len(batches) < rounds * rank_count
