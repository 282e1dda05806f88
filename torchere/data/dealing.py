"""Sharing out the batches of one sampler among ranks: rank r loads batches r, r+W, ..."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class Ranks(Protocol):
    """What the data path needs from a training type."""

    @property
    def global_rank(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    def agree(self, numbers: Sequence[float]) -> Sequence[float]: ...

    def broadcast(self, obj: T, src: int = 0) -> T: ...

    def gather_objects(self, obj: T, purpose: str = ...) -> list[T]: ...


class Tap:
    """Stands in for a loader's sampler, and remembers the indices that it handed out.

    Workers run ahead of training, so ``handed_out`` holds the indices of all batches still on their way.
    """

    def __init__(self, sampler: Iterable[Any]) -> None:
        self.source = sampler
        self.offset = 0
        """How many of the sampler's batches to leave out at its start."""
        self.handed_out: deque[Any] = deque()

    def __iter__(self) -> Iterator[Any]:
        self.handed_out.clear()
        # Not a generator itself: a sampler that shuffles in __iter__ must do so when the loader asks.
        self._batches = self._draw()
        return self._record()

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


class Dealer(Tap):
    """A tap that yields only this rank's batches.

    Rank 0 alone walks the sampler and tells the others, so they agree whatever it draws its order from.
    It does so ``stride`` rounds at a time and one stride ahead, so an endless sampler works, and so that
    the ranks meet at fixed rounds and not whenever their workers happen to ask for more.
    """

    def __init__(self, sampler: Iterable[Any], ranks: Ranks, stride: int, limit: int | None = None) -> None:
        super().__init__(sampler)
        self._ranks = ranks
        self._stride = stride
        self._limit = limit
        self._hand: deque[Any] = deque()
        self._dealt = 0
        self._finished = False
        self.started = False

    def ranks_served(self, round_index: int) -> int:
        """How many ranks get a batch in this round. Every rank asks once a round, in order."""
        if round_index and round_index % self._stride == 0:
            self._deal(self._stride)
        world_size = self._ranks.world_size
        return max(0, min(world_size, self._dealt - round_index * world_size))

    def _draw(self) -> Iterator[Any]:
        self._deck = islice(self.source if self._ranks.global_rank == 0 else (), self.offset, self._limit)
        return self._play()

    def _play(self) -> Iterator[Any]:
        self._hand.clear()
        self._dealt, self._finished, self.started = 0, False, True
        self._deal(2 * self._stride)
        while self._hand:
            yield self._hand.popleft()

    def _deal(self, rounds: int) -> None:
        if self._finished:
            return
        rank, world_size = self._ranks.global_rank, self._ranks.world_size
        # Copied, because a sampler may fill the same list again for each batch.
        drawn = [copy.copy(indices) for indices in islice(self._deck, rounds * world_size)]
        batches = self._ranks.broadcast(drawn)
        self._hand.extend(batches[rank::world_size])
        self._dealt += len(batches)
        self._finished = len(batches) < rounds * world_size
