"""One rank's pass over a loader: what each batch holds, and how to come back to the same place."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from torchere.data import loaders
from torchere.data.dealing import Tap
from torchere.seed import host_random_state, set_host_random_state

END: Any = object()


@dataclass
class Rewind:
    """How the next pass returns to a saved place. The caller has restored the random state of the epoch's start."""

    bookmark: dict[str, Any]
    """From ``Reader.bookmark``."""
    rounds: int
    on_round_skipped: Callable[[int], Any]
    on_arrival: Callable[[], None]
    """Restores the random state of the moment of saving."""


class Reader:
    """Iterates a variant of the user's loader, and queues a note on each batch in ``notes``.

    A note is ``(number of samples, dataset indices, the loader's own state after it)``, each None if unknown.
    Batches may be read ahead, so the notes wait until their batches are consumed.
    """

    def __init__(self, loader: Any, tap: Tap | None, rank: int, prefetch_factor: int | None) -> None:
        self.loader = loader
        self.tap = tap
        self.notes: deque[tuple[int | None, Any, Any]] = deque()
        self.limit: int | None = None
        """Batches are never read beyond this many, not even ahead."""
        self.rewind: Rewind | None = None
        self.is_read_ahead = False
        self.is_read_ahead_in_this_thread = False
        self.keeps_own_state = tap is None and hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        self.has_workers = bool(getattr(loader, "num_workers", 0))
        self._random_before_last_read: dict[str, Any] | None = None
        self._counts_samples = tap is None and not self.keeps_own_state and loaders.can_count_samples(loader)
        source = loaders.with_index_sampler(loader, tap) if tap is not None else loader
        if self._counts_samples:
            source = loaders.with_sample_counts(source)
        if isinstance(source, DataLoader) and self.has_workers:
            source = loaders.with_worker_settings(source, rank, prefetch_factor)
        self.source: Any = source

    def __iter__(self) -> Iterator[Any]:
        self.notes.clear()
        rewind, self.rewind = self.rewind, None
        if rewind and rewind.bookmark.get("loader") is not None:
            self.source.load_state_dict(rewind.bookmark["loader"])
        batches = iter(self.source)
        try:
            index = self._catch_up(batches, rewind) if rewind else 0
            random_before = rewind and rewind.bookmark.get("random")
            # Without workers the dataset draws from this process's generators, one batch before its time.
            marks_random = self.is_read_ahead_in_this_thread and not self.has_workers
            tap, can_tell_more = self.tap, isinstance(self.loader, DataLoader) or self.keeps_own_state
            while self.limit is None or index < self.limit:
                if marks_random:
                    self._random_before_last_read = random_before or host_random_state()
                batch = _read_as_before(batches, random_before) if random_before else next(batches, END)
                if batch is END:
                    return
                if tap is not None and tap.handed_out:
                    indices = tap.handed_out.popleft()
                    is_list = self.loader.batch_sampler is not None or isinstance(indices, list)
                    self.notes.append(
                        (len(indices) if is_list and hasattr(indices, "__len__") else None, indices, None)
                    )
                elif can_tell_more:
                    batch = self._note_untapped(batch, index)
                else:
                    self.notes.append((None, None, None))
                index, random_before = index + 1, None
                yield batch
                del batch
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
        state = self.source.state_dict() if self.keeps_own_state and self.is_read_ahead else None
        self.notes.append((size, None, state))
        return batch

    def _catch_up(self, batches: Iterator[Any], rewind: Rewind) -> int:
        if self.tap is not None and not self.has_workers:
            self.tap.settle_order()
        for index in range(rewind.rounds):
            if self.tap is not None and not self.has_workers:
                self.tap.skip()
            elif rewind.bookmark.get("loader") is None:
                next(batches, None)  # Workers' generators, and streams, get there only by doing it all again.
                if self.tap is not None and self.tap.handed_out:
                    self.tap.handed_out.popleft()
            rewind.on_round_skipped(index)
        rewind.on_arrival()
        return rewind.rounds

    def bookmark(self, state_after_last_consumed: Any) -> dict[str, Any]:
        """What this rank needs, beside the number of rounds, to go on from here."""
        mark = {}
        if self.keeps_own_state:
            mark["loader"] = state_after_last_consumed if self.is_read_ahead else self.source.state_dict()
        if self.notes and self._random_before_last_read:
            mark["random"] = self._random_before_last_read
        return mark

    @property
    def workers_are_running(self) -> bool:
        return bool(getattr(self.source, "persistent_workers", False) and getattr(self.source, "_iterator", None))

    def close(self) -> None:
        if self.source is not self.loader:
            loaders.stop_workers(self.source)


def _read_as_before(batches: Iterator[Any], random_state: dict[str, Any]) -> Any:
    """Read the batch that had been read ahead, with the random numbers that it had then."""
    now = host_random_state()
    set_host_random_state(random_state)
    try:
        return next(batches, END)
    finally:
        set_host_random_state(now)
