"""One rank's pass over a loader: what each batch holds, and how to return to a saved position."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from torchere.data import gathering, loaders, variants
from torchere.data.combinations import IteratedCombination
from torchere.data.cross_checks import checksum_of
from torchere.data.loader_parts import LoaderParts
from torchere.data.marks import mark_of
from torchere.data.own_state import OwnState, is_stateful
from torchere.data.sampler_sharding import RecordingSampler
from torchere.data.shared_batches import SharedBatches
from torchere.data.worker_resume import WorkerResume, can_report
from torchere.errors import warn
from torchere.internals.data_loading import persistent_iterator
from torchere.seed import host_random_state, set_host_random_state

END: Any = object()

BatchInfo = tuple[int | None, Any, Any]
"""A batch's number of samples and its dataset indices, each None if unknown, and what ``position`` needs of it:
the loader's own state after it, or else what a replay can be checked against, its indices or the batch itself."""


@dataclass
class Seek:
    """How the next pass returns to a saved position. The caller has restored the random state of the epoch's start."""

    position: dict[str, Any]
    """From ``LoaderIterator.position``."""
    rounds: int
    on_indices_drawn: Callable[[int], Any]
    """Told each round's index once, in order. Ranks that share a sampler exchange its next indices in it."""
    on_progress: Callable[[int, bool], Any]
    """Told each round's index, and whether its batch had to be loaded."""
    all_agree: Callable[[bool], bool]
    """Whether something is true on all ranks."""
    on_arrival: Callable[[bool], None]
    """Restores the random state of the moment of saving. Its argument says whether the last batch that was passed
    over is the one that the saved run had trained on last."""


class LoaderIterator:
    """Iterates the user's loader, or a variant of it, and queues what it knows of each batch in ``batch_infos``.

    Batches may be read ahead, so each entry waits there until its batch is consumed.
    """

    def __init__(
        self, loader: Any, parts: LoaderParts, sampler: RecordingSampler | None, rank: int, prefetch_factor: int | None
    ) -> None:
        self.loader = loader
        self.parts = parts
        self.sampler = sampler
        self._rank, self._prefetch_factor = rank, prefetch_factor
        self.batch_infos: deque[BatchInfo] = deque()
        self.limit: int | None = None
        """Batches are never read beyond this many, not even ahead."""
        self.seek: Seek | None = None
        self.shared: SharedBatches | None = None
        self.is_read_ahead = False
        self.wraps_around = False
        """After a sanity check has left it midway, a loader that is its own iterator is begun again when it ends."""
        self._allows_variants = loaders.allows_variants(loader)
        self._keeps_own_state = sampler is None and is_stateful(loader)
        self._counts_samples = sampler is None and not self._keeps_own_state and variants.can_count_samples(loader)
        self._tracked_read_ahead: int | None = None
        self._workers: WorkerResume | None = None
        self._may_start_at_its_end = self._was_left_open = self._has_begun = self._knows_indices = False
        self._make_source()

    @property
    def source(self) -> Any:
        """The user's loader, or the variant of it that is iterated."""
        return self._workers.source if self._workers else self._source

    def _settings(self) -> dict[str, Any]:
        return variants.settings_of(self.loader) if self._allows_variants else {}

    def _make_source(self) -> None:
        source = loader = self.loader
        self._made_from, self.has_workers = self._settings(), bool(getattr(loader, "num_workers", 0))
        if self.sampler is not None:
            source = variants.with_index_sampler(source, self.sampler)
        if self._counts_samples:
            source = variants.with_sample_counts(source)
        if self._allows_variants and self.has_workers:
            source = variants.with_worker_settings(source, self._rank, self._prefetch_factor)
        is_torchdatas = loaders.iterates_as_torchdatas(loader)
        if is_torchdatas and self._has_begun:
            source.next_iter_state = None  # The state that the user had loaded was for the first pass.
        self._source = source
        self.own_state = OwnState(source if is_torchdatas else loader) if self._keeps_own_state else None
        self.track_workers(self._tracked_read_ahead)

    def follow_loader(self) -> None:
        """Between passes, take up what has changed in the user's loader. Persistent workers go on as they started."""
        if self.sampler is not None:
            self.sampler.source = loaders.index_sampler(self.loader)
        if self.workers_are_running:
            return
        self.has_workers = bool(getattr(self.loader, "num_workers", 0))
        if any(mark_of(value) != mark_of(self._made_from[name]) for name, value in self._settings().items()):
            self._make_source()

    def track_workers(self, read_ahead: int | None) -> None:
        """Have workers send their state with each batch, where that lets a resume skip the batches that are done."""
        self._tracked_read_ahead, self._workers = read_ahead, None
        if read_ahead is not None and self.sampler is not None and can_report(self._source):
            self._workers = WorkerResume(self._source, self.sampler, self.parts, read_ahead)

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
        self.batch_infos.clear()
        seek = self.seek  # It is kept until the position is reached, in case a checkpoint is saved before that.
        may_begin_again, self._was_left_open = self._was_left_open, isinstance(self.loader, Iterator)
        batches, catch_up = self._begin(seek)
        try:
            index = self._arrive(seek, catch_up()) if seek else 0
            sampler, can_tell_more = self.sampler, isinstance(self.loader, DataLoader) or self.own_state
            while self.limit is None or index < self.limit:
                if (batch := next(batches, END)) is END:
                    # An iterator that starts anew by itself, as DALI's does, may still have owed its last pass's end.
                    if not (may_begin_again and (index == 0 or self.wraps_around)):
                        self._note_end()
                        break
                    batches, may_begin_again = self._iterate({}), False
                    continue
                if self._workers:
                    batch = self._workers.unpack(batch, index)
                if sampler is not None and sampler.handed_out:
                    indices = sampler.handed_out.popleft()
                    size = len(indices) if type(indices) is list else self._samples_in(indices)
                    self.batch_infos.append((size, indices, indices))
                elif can_tell_more:
                    batch = self._record_without_indices(batch, index)
                else:
                    self.batch_infos.append((None, None, batch))
                index += 1
                yield batch
                del batch
            return index == 0
        finally:
            if self._allows_variants and not self.source.persistent_workers:  # Any other may keep its iterator.
                loaders.stop_workers(batches)

    def _samples_in(self, indices: Any) -> int | None:
        is_list = self.loader.batch_sampler is not None or isinstance(indices, (list, range))
        is_list = is_list or getattr(indices, "ndim", 0) == 1
        return len(indices) if is_list and hasattr(indices, "__len__") else None

    def _note_end(self) -> None:
        self._was_left_open = False
        if self.sampler is not None and self.sampler.handed_out:
            warn(
                f"Loading the samples {str(self.sampler.handed_out[0])[:80]} of {type(self.loader.dataset).__name__} "
                "raised StopIteration, which ends a DataLoader's pass early. Look for a next() on a spent iterator in "
                "the dataset, its transforms or the collate function."
            )

    def _record_without_indices(self, batch: Any, index: int) -> Any:
        size = indices = None
        if self._counts_samples:
            batch, size = batch
        elif loaders.is_indexed(self.loader):
            index = self.shared.batch_index(index) if self.shared else index
            size = expected = loaders.samples_by_position(self.loader, index)
            if not self._allows_variants:
                size = loaders.samples_by_shape(self.loader, batch) or expected
            if self._knows_indices and size and size == expected:
                first = index * (loaders.batch_size_of(self.loader) or 0)
                indices = list(range(first, first + size))
        if self.own_state:
            batch = self.own_state.unpack(batch)
            self.batch_infos.append((size, indices, self.own_state.mark() if self.is_read_ahead else None))
        else:
            self.batch_infos.append((size, indices, batch))
        return batch

    def _begin(self, seek: Seek | None) -> tuple[Iterator[Any], Callable[[], Any]]:
        """The loader's iterator, and a function that takes it past the batches that are done, as ``_catch_up`` does."""
        self._has_begun = True
        self._knows_indices = not self._allows_variants and loaders.is_indexed(self.loader)
        self._knows_indices = self._knows_indices and loaders.reads_in_order(self.loader)
        if self._workers:
            self._workers.begin_pass()
        if seek is None:
            return self._iterate({}), lambda: None
        saved: Any = seek.position.get("worker_states")
        workers = self._workers if self._workers and self._workers.can_skip_to(saved) else None
        # Skipping and replaying call collectives in different orders, so all ranks must do the same.
        all_can_skip = seek.rounds > 0 and seek.all_agree(workers is not None)
        if workers is None or not all_can_skip:
            batches = self._iterate(seek.position)
            return batches, partial(self._catch_up, batches, seek)
        batches, latest, has_skipped = workers.skip(saved, seek.rounds, seek.on_indices_drawn, seek.all_agree)
        if has_skipped:
            return batches, partial(_report_skipped, seek, latest)
        with_indices_at_hand = replace(seek, on_indices_drawn=lambda index: None)
        return batches, partial(self._catch_up, batches, with_indices_at_hand)

    def _iterate(self, position: dict[str, Any]) -> Iterator[Any]:
        if self.own_state:
            self.own_state.begin(position)
        if isinstance(self.loader, IteratedCombination):
            return self.loader.iterate(self._iterate_itself)
        begin = partial(gathering.iterate if self._allows_variants else self._iterate_itself, self.source)
        return self.shared.own_share(begin, is_resumed=bool(position)) if self.shared else begin()

    def _iterate_itself(self, loader: Any) -> Iterator[Any]:
        if isinstance(loader, DataLoader) and loader.num_workers:
            return variants.iterate_with_worker_settings(loader, self._rank, self._prefetch_factor)
        batches: Iterator[Any] = iter(loader)
        return batches

    def _catch_up(self, batches: Iterator[Any], seek: Seek) -> Any:
        """Pass over the batches that are done. Returns what the last can be checked by."""
        sampler, latest = self.sampler if self._can_skip(seek.position) else None, None
        loads_again = sampler is None and (not self.own_state or seek.position.get("loader") is None)
        # With batches left out and none to pass over, nothing else would draw the order before the random state moves.
        if self.sampler is not None and (sampler is not None or not (seek.rounds or self.has_workers)):
            self.sampler.settle_order()
        for index in range(seek.rounds):
            latest = self._read_again(batches, index) if loads_again else None if sampler is None else sampler.skip()
            seek.on_indices_drawn(index)
            seek.on_progress(index, loads_again)
        return latest

    def _arrive(self, seek: Seek, latest: Any) -> int:
        """Take up the state of the moment of saving. Returns the index of the next batch."""
        position = seek.position
        self.parts.set_generator_states(position.get("generators", {}))
        self.parts.restore(position.get("objects", {}))
        self.seek = None
        expected = position.get("checksum")
        seek.on_arrival(expected is None or expected == checksum_of(latest))
        return seek.rounds

    def _can_skip(self, position: dict[str, Any]) -> bool:
        """Whether a loader without workers can pass over the batches that are done by their indices alone."""
        if self.has_workers or self.parts.sampler_shares_a_generator:
            return False
        declares_state = any(watched.uses_state_dict for watched in self.parts.objects.values())
        return "generators" in position or not (self.parts.loads_with_generators or declares_state)

    def _read_again(self, batches: Iterator[Any], index: int) -> Any:
        """Load a batch and drop it. A stream, or a worker with unknown state, cannot be moved on otherwise."""
        if (batch := next(batches, END)) is END:
            return None
        if self._workers:
            self._workers.unpack(batch, index)
        if self.sampler is not None and self.sampler.handed_out:
            return self.sampler.handed_out.popleft()
        return batch[0] if self._counts_samples else self.own_state.unpack(batch) if self.own_state else batch

    def position(self, of_last_consumed: Any) -> dict[str, Any]:
        """What this rank needs, beside the number of rounds, to go on from here."""
        if self.own_state:
            return self.own_state.position(of_last_consumed or self.own_state.mark())
        mark: dict[str, Any] = {} if of_last_consumed is None else {"checksum": checksum_of(of_last_consumed)}
        if not self.is_read_ahead:  # Else their state is already that of a later batch.
            mark |= {"generators": self.parts.generator_states(only_for_loading=True)}
            mark |= {"objects": self.parts.declared_state()}
        return mark

    def worker_states(self, rounds: int) -> dict[str, Any]:
        """The part of the position after so many rounds that lets a loader with workers skip them, if it can."""
        saved = self._workers and self._workers.checkpointed(rounds)
        return {"worker_states": saved} if saved else {}

    def carry_over(self, state: Any) -> None:
        """Load a state from between two epochs. If it marks the end of the data, the empty pass is passed over."""
        if self.own_state and state is not None:
            self.own_state.carry_over(state)
            self._may_start_at_its_end = True

    @property
    def workers_are_running(self) -> bool:
        return getattr(self.source, "persistent_workers", False) and persistent_iterator(self.source) is not None

    def close(self) -> None:
        self.batch_infos.clear()
        if self.source is not self.loader:
            loaders.stop_workers(self.source)


def _report_skipped(seek: Seek, latest: Any) -> Any:
    for index in range(seek.rounds):
        seek.on_progress(index, False)
    return latest
