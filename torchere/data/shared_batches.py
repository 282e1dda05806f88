"""Sharing out the batches of a loader that iterates in a way of its own, so that its sampler says nothing of them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import count, islice
from typing import Any
from weakref import WeakValueDictionary

import torch

from torchere.batches.nesting import map_tensors, move_to_device
from torchere.data.batch_checksum import sampled_checksum
from torchere.data.loader_parts import LoaderParts
from torchere.data.ranks import Ranks, gather_unless_alike
from torchere.data.round_layout import RoundLayout
from torchere.errors import warn

_used: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""The loaders that have been shared out before. One that keeps its place has drawn apart on the ranks since."""


class SharedBatches:
    """Every rank iterates the whole loader, and rank r keeps batches r, r+W, ...

    Rank 0's batches count: a rank whose own comes out differently is sent rank 0's. To make that rare, all ranks begin
    a pass from rank 0's random state. Reading a batch is a collective, so nothing may read ahead.
    """

    def __init__(
        self, loader: Any, parts: LoaderParts, name: str, ranks: Ranks, layout: RoundLayout, compares: bool
    ) -> None:
        self._parts, self._name, self._ranks, self._layout = parts, name, ranks, layout
        self._compares = compares and id(loader) not in _used
        _used[id(loader)] = loader
        self.limit: int | None = None
        self._served = 0

    def ranks_served(self, round_index: int) -> int:
        """How many ranks have a batch in the round that was read last. Every rank asks once a round."""
        served, self._served = self._served, 0
        return served

    def batch_index(self, round_index: int) -> int:
        return self._layout.batches_in(round_index) + self._ranks.data_parallel_rank

    def own_share(self, begin: Callable[[], Iterator[Any]], is_resumed: bool) -> Iterator[Any]:
        self._compares &= not is_resumed
        with self._drawing_as_rank_zero():
            return self._rounds(islice(begin(), self.limit))

    def _drawing_as_rank_zero(self) -> AbstractContextManager[None]:
        random = self._parts.all_states
        states = self._ranks.broadcast(random.now())
        return random.borrowed(states) if self._ranks.data_parallel_rank else nullcontext()

    def _rounds(self, batches: Iterator[Any]) -> Iterator[Any]:
        widths = map(self._layout.width, count())
        with self._drawing_as_rank_zero():
            read = self._read(batches, width := next(widths))
        while True:
            own, served = self._exchange(*read, width)
            self._served = served
            del read
            if own:
                yield own.pop()
            if served < width:
                return
            read = self._read(batches, width := next(widths))

    def _read(self, batches: Iterator[Any], width: int) -> tuple[dict[int, Any], list[int | None]]:
        """The next round: by place, the batches that this rank may need, and the checksums of all."""
        rank, kept, checksums = self._ranks.data_parallel_rank, {}, []
        for place, batch in enumerate(islice(batches, width)):
            checksums.append(sampled_checksum(batch))
            if rank == 0 or place == _place_in(width, rank):
                kept[place] = map_tensors(batch, torch.Tensor.clone)  # The loader may fill the same buffer again.
        return kept, checksums

    def _exchange(self, kept: dict[int, Any], checksums: list[int | None], width: int) -> tuple[list[Any], int]:
        """A list with this rank's batch, if it has one, and how many ranks have one."""
        rank, of_ranks = self._ranks.data_parallel_rank, gather_unless_alike(checksums, self._ranks, "reading a loader")
        first = of_ranks[0]
        if self._compares:
            self._compares = False
            self._warn_if_apart(of_ranks)
        places = [_place_in(width, r) for r in range(len(of_ranks))]
        lacking = {
            place
            for place, own in zip(places[1:], of_ranks[1:], strict=True)
            if place < len(first) and (first[place] is None or own[place : place + 1] != [first[place]])
        }
        if lacking:
            sent = {p: move_to_device(kept[p], torch.device("cpu")) for p in lacking} if rank == 0 else {}
            kept |= self._ranks.broadcast(sent)
        return [kept[places[rank]]] if places[rank] < len(first) else [], len(first)

    def _warn_if_apart(self, of_ranks: list[list[int | None]]) -> None:
        first, *others = map(set, of_ranks)
        if first and all(map(first.isdisjoint, others)) and self._ranks.is_global_zero:
            warn(
                f"The {self._name} gives each rank other batches, even from the same random state. Only rank 0's are "
                "shared out. If each rank has a share of its own, pass Trainer(use_distributed_sampler=False). "
                "If it shuffles when it is built, call seed_everything() before that."
            )


def _place_in(width: int, rank: int) -> int:
    """Which of a round's batches the rank takes. One that the layout leaves idle takes the first, and drops it."""
    return rank if rank < width else 0
