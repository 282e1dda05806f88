"""One rank's pass over a loader: what each batch holds, and how to come back to the same place."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from torchere.data import loaders
from torchere.data.cross_checks import checksum_of
from torchere.data.dealing import Tap
from torchere.data.loader_parts import LoaderParts
from torchere.data.own_state import OwnState, is_stateful
from torchere.seed import host_random_state, set_host_random_state

END: Any = object()

Note = tuple[int | None, Any, Any]
"""A batch's number of samples and its dataset indices, each None if unknown, and what ``bookmark`` needs of it:
the loader's own state after it, or else what a replay can be checked against, its indices or the batch itself."""


@dataclass
class Rewind:
    """How the next pass returns to a saved place. The caller has restored the random state of the epoch's start."""

    bookmark: dict[str, Any]
    """From ``Reader.bookmark``."""
    rounds: int
    on_round_skipped: Callable[[int, bool], Any]
    """Told each round's index, and whether its batch had to be loaded."""
    on_arrival: Callable[[bool], None]
    """Restores the random state of the moment of saving. It is told whether the way there seemed the same."""


class Reader:
    """Iterates a variant of the user's loader, and queues a note on each batch in ``notes``.

    Batches may be read ahead, so the notes wait until their batches are consumed.
    """

    def __init__(
        self, loader: Any, parts: LoaderParts, tap: Tap | None, rank: int, prefetch_factor: int | None
    ) -> None:
        self.loader = loader
        self.parts = parts
        self.tap = tap
        self.notes: deque[Note] = deque()
        self.limit: int | None = None
        """Batches are never read beyond this many, not even ahead."""
        self.rewind: Rewind | None = None
        self.is_read_ahead = False
        self.has_workers = bool(getattr(loader, "num_workers", 0))
        keeps_own_state = tap is None and is_stateful(loader)
        self._counts_samples = tap is None and not keeps_own_state and loaders.can_count_samples(loader)
        source = loaders.with_index_sampler(loader, tap) if tap is not None else loader
        if self._counts_samples:
            source = loaders.with_sample_counts(source)
        if isinstance(source, DataLoader) and self.has_workers:
            source = loaders.with_worker_settings(source, rank, prefetch_factor)
        self.source: Any = source
        self.own_state = OwnState(source) if keeps_own_state else None
        self._may_start_at_its_end = False

    def __iter__(self) -> Iterator[Any]:
        may_start_at_its_end, self._may_start_at_its_end = self._may_start_at_its_end, False
        return self._one_pass_or_the_next() if may_start_at_its_end else self._one_pass()

    def _one_pass_or_the_next(self) -> Iterator[Any]:
        random_state = host_random_state()
        is_empty = yield from self._one_pass()
        if is_empty:
            set_host_random_state(random_state)
            yield from self._one_pass()

    def _one_pass(self) -> Generator[Any, None, bool]:
        self.notes.clear()
        rewind = self.rewind  # It is kept until the place is reached, for a checkpoint on the way.
        bookmark = rewind.bookmark if rewind else {}
        batches = self.own_state.begin(bookmark) if self.own_state else iter(self.source)
        try:
            index = self._catch_up(batches, rewind) if rewind else 0
            tap, can_tell_more = self.tap, isinstance(self.loader, DataLoader) or self.own_state
            while self.limit is None or index < self.limit:
                if (batch := next(batches, END)) is END:
                    break
                if tap is not None and tap.handed_out:
                    indices = tap.handed_out.popleft()
                    is_list = self.loader.batch_sampler is not None or isinstance(indices, (list, range))
                    is_list = is_list or getattr(indices, "ndim", 0) == 1
                    size = len(indices) if is_list and hasattr(indices, "__len__") else None
                    self.notes.append((size, indices, indices))
                elif can_tell_more:
                    batch = self._note_untapped(batch, index)
                else:
                    self.notes.append((None, None, batch))
                index += 1
                yield batch
                del batch
            return index == 0
        finally:
            if not getattr(self.source, "persistent_workers", False):
                loaders.stop_workers(batches)

    def _note_untapped(self, batch: Any, index: int) -> Any:
        size = None
        if self._counts_samples:
            batch, size = batch
        elif loaders.is_indexed(self.loader) and (full := self.loader.batch_size):
            samples = loaders.length_of(self.loader.sampler)
            size = full if samples is None else min(full, samples - index * full)
        if self.own_state:
            batch = self.own_state.unpack(batch)
            self.notes.append((size, None, self.own_state.mark() if self.is_read_ahead else None))
        else:
            self.notes.append((size, None, batch))
        return batch

    def _catch_up(self, batches: Iterator[Any], rewind: Rewind) -> int:
        tap, latest, bookmark = self.tap if self._can_skip(rewind.bookmark) else None, None, rewind.bookmark
        loads_again = tap is None and (not self.own_state or bookmark.get("loader") is None)
        if tap is not None:
            tap.settle_order()
        for index in range(rewind.rounds):
            latest = self._read_again(batches) if loads_again else None if tap is None else tap.skip()
            rewind.on_round_skipped(index, loads_again)
        self.parts.set_generator_states(bookmark.get("generators", {}))
        self.parts.restore(bookmark.get("objects", {}))
        self.rewind = None
        expected = bookmark.get("checksum")
        rewind.on_arrival(expected is None or expected == checksum_of(latest))
        return rewind.rounds

    def _can_skip(self, bookmark: dict[str, Any]) -> bool:
        """Whether the batches that are done can be passed over by their indices alone."""
        if self.has_workers or self.parts.sampler_shares_a_generator:
            return False
        declares_state = any(watched.uses_state_dict for watched in self.parts.objects.values())
        return "generators" in bookmark or not (self.parts.loads_with_generators or declares_state)

    def _read_again(self, batches: Iterator[Any]) -> Any:
        """Streams, and generators in workers, get to their place only by doing it all again."""
        if (batch := next(batches, END)) is END:
            return None
        if self.tap is not None and self.tap.handed_out:
            return self.tap.handed_out.popleft()
        return batch[0] if self._counts_samples else self.own_state.unpack(batch) if self.own_state else batch

    def bookmark(self, of_last_consumed: Any) -> dict[str, Any]:
        """What this rank needs, beside the number of rounds, to go on from here."""
        if self.own_state:
            return self.own_state.bookmark(of_last_consumed or self.own_state.mark())
        mark: dict[str, Any] = {} if of_last_consumed is None else {"checksum": checksum_of(of_last_consumed)}
        if not self.is_read_ahead:  # Else their state is already that of a later batch.
            mark |= {"generators": self.parts.generator_states(only_for_loading=True)}
            mark |= {"objects": self.parts.declared_state()}
        return mark

    def carry_over(self, state: Any) -> None:
        """The state may say no more than that the last epoch was over. Then the pass after it is the epoch."""
        if self.own_state and state is not None:
            self.own_state.carry_over(state)
            self._may_start_at_its_end = True

    @property
    def workers_are_running(self) -> bool:
        return bool(getattr(self.source, "persistent_workers", False) and getattr(self.source, "_iterator", None))

    def close(self) -> None:
        self.notes.clear()
        if self.source is not self.loader:
            loaders.stop_workers(self.source)
