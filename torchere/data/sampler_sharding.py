"""Sharing out the batches of one sampler among ranks: rank r loads batches r, r+W, ..."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, Protocol

from torchere.data.epoch_order import EpochOrder
from torchere.data.ranks import Ranks, are_alike
from torchere.data.round_layout import RoundLayout

Detour = Callable[[Callable[[], Iterator[Any]]], Iterator[Any]]
"""Given the function that begins a pass over the sampler, it returns the batches to hand out instead."""


class RecordingSampler:
    """Stands in for a loader's sampler, and remembers the indices that it handed out.

    Workers run ahead of training, so ``handed_out`` holds the indices of all batches still on their way.
    """

    def __init__(self, sampler: Iterable[Any]) -> None:
        self.source = sampler
        self.offset = 0
        """How many of the sampler's batches to leave out at its start."""
        self.limit: int | None = None
        """At which of its batches to end. A sampler may go on where the last epoch left it, so no more are drawn."""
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
        return islice(self.source, self.offset, self.limit)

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

    def draw(self, count: int) -> list[Any]: ...

    def compare(self, of_first_rank: list[Any], mine: list[Any], has_ended: bool) -> None: ...

    def sit_out_pass(self) -> None: ...


class ShardedBatchSampler(RecordingSampler):
    """Yields only this rank's batches. Rank 0's sampler decides them, whatever it draws its order from.

    They are found in the cheapest way that is seen to give rank 0's:

    1. With ``draws_at_once``, every rank draws the whole order, and cuts out its own batches.
    2. With a ``mirror``, every rank walks its sampler, and the ranks compare checksums.
    3. Rank 0 walks its sampler, and sends all the batches.

    ``lead`` rounds are drawn at first, and then ``stride`` more every ``stride`` rounds. So an endless sampler works,
    and the ranks meet at fixed rounds and not whenever their workers happen to ask for more. A ``lead`` of 0 is for
    loaders that read nothing ahead. Each round is then drawn when its batch is asked for.
    """

    def __init__(
        self, sampler: Iterable[Any], ranks: Ranks, stride: int = 1, layout: RoundLayout | None = None
    ) -> None:
        super().__init__(sampler)
        self._ranks, self._layout = ranks, layout or RoundLayout(ranks.data_parallel_size)
        self.stride, self.lead = stride, 2 * stride
        self.draws_at_once = False
        self.least_piece = 0
        """Above 0, batches of the last round are cut into pieces of at least this size, so that no rank is idle."""
        self.mirror: Mirror | None = None
        self._order: EpochOrder | None = None
        self._own_batches: deque[Any] = deque()
        self._shared_count = self._shared_rounds = 0
        self._finished = self._ranks_differ = False

    def ranks_served(self, round_index: int) -> int:
        """How many ranks get a batch in this round. Every rank asks once a round, in order."""
        if self.lead and round_index and round_index % self.stride == 0:
            self._share_out(self.stride)
        left = self._shared_count - self._layout.batches_in(round_index)
        return max(0, min(self._layout.width(round_index), left))

    def _draw(self) -> Iterator[Any]:
        if self.mirror:
            self.mirror.before_beginning(super()._draw)
        self._remaining = super()._draw() if self._ranks.data_parallel_rank == 0 else iter(())
        return self._own_share()

    def _own_share(self) -> Iterator[Any]:
        self._own_batches.clear()
        self._shared_count = self._shared_rounds = 0
        self._finished = self._ranks_differ = False
        self._order = None
        if self.draws_at_once:
            self._try_drawing_at_once()
        self._share_out(self.lead or 1)
        while self._own_batches:
            yield self._own_batches.popleft()
            if not self.lead:
                self._share_out(1)

    def _try_drawing_at_once(self) -> None:
        order = EpochOrder(self.source, self.offset, self.limit, self._ranks)  # type: ignore[arg-type]
        if order.draw():
            self._order = order
            if self.mirror:
                self.mirror.sit_out_pass()

    def _share_out(self, rounds: int) -> None:
        if self._finished:
            return
        layout, rank, first_round = self._layout, self._ranks.data_parallel_rank, self._shared_rounds
        count = layout.batches_in(first_round + rounds) - self._shared_count
        batches: Sequence[Any] = self._order.take(count) if self._order else self._walk(count)
        has_ended = len(batches) < count
        if has_ended and self.least_piece and (left := len(batches) % layout.rank_count):
            whole = [batches[index] for index in range(len(batches))]
            batches = whole[:-left] + _cut_up(whole[-left:], layout.rank_count, self.least_piece)
        start = 0
        for width in map(layout.width, range(first_round, first_round + rounds)):
            # A rank that the layout leaves idle loads the round's first batch, and drops it. So a rank's nth batch
            # is always that of round n, which reading ahead and resuming count on.
            if (own := start + (rank if rank < width else 0)) < len(batches):
                self._own_batches.append(batches[own])
            start += width
        self._shared_rounds += rounds
        self._shared_count += len(batches)
        if has_ended:
            self._finished, self._order = True, None

    def _walk(self, count: int) -> list[Any]:
        """The next batches of rank 0's sampler."""
        mirror, ranks = self.mirror, self._ranks
        if mirror:
            mirror.before_drawing()
        # Copied, because a sampler may fill the same list again for each batch.
        mine = [copy.copy(indices) for indices in islice(self._remaining, count)]
        if not mirror:
            return ranks.broadcast(mine)
        mine += mirror.draw(count)
        self._ranks_differ = self._ranks_differ or not are_alike(list(map(_without_tensors, mine)), ranks)
        batches = ranks.broadcast(mine) if self._ranks_differ else mine
        mirror.compare(batches, mine, has_ended=len(batches) < count)
        return batches


def _cut_up(batches: list[list[Any]], count: int, least: int) -> list[list[Any]]:
    """Up to ``count`` pieces, in order. Each is part of one batch, so the collate function can make a batch of it."""
    cuts = [1] * len(batches)
    for _ in range(count - len(batches)):
        place = max(range(len(batches)), key=lambda index: len(batches[index]) / (cuts[index] + 1))
        cuts[place] += len(batches[place]) // (cuts[place] + 1) >= least
    return [
        batch[len(batch) * piece // pieces : len(batch) * (piece + 1) // pieces]
        for batch, pieces in zip(batches, cuts, strict=True)
        for piece in range(pieces)
    ]


def _without_tensors(indices: Any) -> Any:
    """Equal tensors are pickled differently, and a view with all of the tensor that it belongs to."""
    if hasattr(indices, "tolist"):
        return indices.tolist()
    if type(indices) in (list, tuple) and indices and type(indices[0]) is not int:
        return list(map(_without_tensors, indices))
    return indices
