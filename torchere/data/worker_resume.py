"""Resuming a DataLoader with workers in mid-epoch, without loading all the batches that are done.

Workers take batches in turn, and each draws from generators of its own. So a checkpoint holds each worker's generator
states from a few batches back, and the checksums of those batches. A resume skips to the first of them by index,
starts workers in those states, and loads the few again.

That is a test. A worker may keep state that nothing here can find, such as a generator inside a C library. If a batch
comes out differently, or loading it changes anything but generators, the epoch is loaded again from its start.
"""

import copy
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch.utils.data import DataLoader

from torchere.data import loaders
from torchere.data.loader_parts import LoaderParts
from torchere.data.sampler_sharding import RecordingSampler
from torchere.data.variants import variant_of
from torchere.data.worker_reports import Report, Reporter, WorkerStart
from torchere.internals.data_loading import iterates_as_a_dataloader, persistent_iterator

_FEWEST_CHECKED = 4  # Batches. With few workers, one from each could match by chance.
_SPARE_REPORTS = 64  # A checkpoint from partway through an update goes back to that update's first batch.

Checkpointed = dict[str, Any]
"""``first``, the index of the first batch to load again; ``checksums`` from there on; each worker's ``states``."""


def can_report(loader: Any) -> bool:
    """Whether it is known that this indexed loader gives its batches to its workers in turn, through ``collate_fn``."""
    return iterates_as_a_dataloader(loader) and loader.num_workers > 0


class WorkerResume:
    """``source`` is a variant of ``loader`` whose items are for ``unpack``. ``sampler`` is the loader's own."""

    def __init__(self, loader: DataLoader[Any], sampler: RecordingSampler, parts: LoaderParts, read_ahead: int) -> None:
        self._loader, self._sampler, self._parts = loader, sampler, parts
        self._worker_count = loader.num_workers
        self._fewest_checked = max(self._worker_count, _FEWEST_CHECKED)
        kept = self._fewest_checked + self._worker_count + read_ahead + _SPARE_REPORTS
        self._reports: deque[tuple[int, Report | None]] = deque(maxlen=kept)
        """Of the latest batches that were read, each with its index in the epoch."""
        self.source = self._reporting({})

    def _reporting(self, starts: dict[int, WorkerStart], **changes: Any) -> DataLoader[Any]:
        loader = self._loader
        assert loader.worker_init_fn is not None
        reporter = Reporter(loader.worker_init_fn, loader.collate_fn, (self._parts.trainer,), starts)
        return variant_of(loader, worker_init_fn=reporter.start, collate_fn=reporter.collate, **changes)

    # Saving

    def begin_pass(self) -> None:
        self._reports.clear()

    def unpack(self, item: Any, index: int) -> Any:
        """The batch in what the loader yielded."""
        batch, report = item
        self._reports.append((index, report))
        return batch

    def checkpointed(self, rounds: int) -> Checkpointed | None:
        """For resuming after so many rounds. None if that needs a replay."""
        reports = dict(self._reports.copy())  # A loading thread may be adding one.
        end = min(rounds, max(reports, default=-1) + 1)  # This rank may have had fewer batches than others.
        # A new loader gives its first batch to worker 0, so the resume must begin with one of that worker's.
        first = max(0, end - self._fewest_checked) // self._worker_count * self._worker_count
        checked = [report for index in range(first, end) if (report := reports.get(index))]
        if not checked or len(checked) < end - first:
            return None
        states = [report.states_before for report in checked[: self._worker_count]]
        return {
            "num_workers": self._worker_count,
            "first": first,
            "checksums": [report.checksum for report in checked],
            "states": [{path: pickle.loads(state) for path, state in own.items()} for own in states],
        }

    # Resuming

    def can_skip_to(self, saved: Checkpointed | None) -> bool:
        has_the_same_workers = saved is not None and saved["num_workers"] == self._worker_count
        return has_the_same_workers and not self._parts.sampler_shares_a_generator

    def skip(
        self, saved: Checkpointed, rounds: int, on_round: Callable[[int], Any], all_agree: Callable[[bool], bool]
    ) -> tuple[Iterator[Any], Any, bool]:
        """Begin a pass. Returns its iterator, the indices of the last batch that is done, and whether it is past that.

        If the test fails on any rank, the iterator is at the start of the epoch, as if nothing had been tried.
        Either way, ``on_round`` has been called for each of the ``rounds``.
        """
        were_running = persistent_iterator(self.source) is not None
        # Persistent workers drew their seed in an earlier epoch, so starting these must draw nothing.
        seeding = {"generator": torch.Generator().manual_seed(torch.initial_seed())} if were_running else {}
        trial = self._reporting(self._starts(saved), **seeding)
        order = _RepeatableOrder(saved["first"], on_round, self._parts, is_drawn_once=were_running)
        with self._sampler.drawing_through(order.without_first_batches):
            batches = iter(trial)
        is_the_same = False
        try:
            is_the_same, latest = self._load_again(batches, saved, rounds, on_round)
            is_the_same = all_agree(is_the_same)
        finally:
            if not is_the_same:
                loaders.stop_workers(batches)
        if is_the_same:
            order.forget()
            if self.source.persistent_workers:
                loaders.stop_workers(self.source)
                self.source = trial
            return batches, latest, True
        self.begin_pass()
        with self._sampler.drawing_through(order.from_the_start), order.seeding_as_at_first():
            return iter(self.source), None, False

    def _starts(self, saved: Checkpointed) -> dict[int, WorkerStart]:
        return {
            worker: WorkerStart(
                {path: pickle.dumps(state) for path, state in states.items()},
                batches_to_check=len(saved["checksums"][worker :: self._worker_count]),
            )
            for worker, states in enumerate(saved["states"])
        }

    def _load_again(
        self, batches: Iterator[Any], saved: Checkpointed, rounds: int, on_round: Callable[[int], Any]
    ) -> tuple[bool, Any]:
        """Whether the last batches that are done come out as they did, and the indices of the last one."""
        expected, is_the_same, latest = deque(saved["checksums"]), True, None
        for index in range(saved["first"], rounds):
            if expected and is_the_same:
                try:
                    _, report = next(batches)
                    latest = self._sampler.handed_out.popleft()
                except Exception:  # A worker in the wrong state may fail. If the fault is real, the replay meets it.
                    report = None
                self._reports.append((index, report))
                is_the_same = report is not None and report.checksum == expected.popleft()
            on_round(index)  # Also after a mismatch, because other ranks wait for this one in it.
        return is_the_same, latest


class _RepeatableOrder:
    """One pass over a sampler that can be begun twice. The sampler itself cannot: it might draw another order."""

    def __init__(self, skipped: int, on_skipped: Callable[[int], Any], parts: LoaderParts, is_drawn_once: bool) -> None:
        self._skipped, self._on_skipped, self._parts = skipped, on_skipped, parts
        self._is_drawn_once = is_drawn_once
        """A loader that starts its workers begins its sampler twice. One whose workers are running does so once."""
        self._drawn: list[Any] | None = []
        self._rest: Iterator[Any] = iter(())
        self._before_seeding: tuple[torch.Tensor, dict[str, Any]] | None = None

    def without_first_batches(self, draw: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        if self._before_seeding is None or not self._is_drawn_once:
            self._rest = draw()
        # The loader draws its workers' seed straight after it has first begun its sampler.
        self._before_seeding = self._before_seeding or self._random_state()
        return self._skip()

    def _skip(self) -> Iterator[Any]:
        batches = map(self._remember, self._rest)
        for index in range(self._skipped):
            next(batches, None)
            self._on_skipped(index)
        yield from batches

    def _remember(self, indices: Any) -> Any:
        if self._drawn is not None:
            self._drawn.append(copy.copy(indices))  # A sampler may fill the same list again for each batch.
        return indices

    def forget(self) -> None:
        self._drawn = None

    def from_the_start(self, draw: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        return chain(self._drawn or (), self._rest)

    @contextmanager
    def seeding_as_at_first(self) -> Iterator[None]:
        """Workers that start within this get the seed, and the dataset's generators, that the first ones got."""
        now = self._random_state()
        self._set_random_state(self._before_seeding or now)
        try:
            yield
        finally:
            self._set_random_state(now)

    def _random_state(self) -> tuple[torch.Tensor, dict[str, Any]]:
        return torch.get_rng_state(), self._parts.generator_states()

    def _set_random_state(self, state: tuple[torch.Tensor, dict[str, Any]]) -> None:
        torch.set_rng_state(state[0])
        self._parts.set_generator_states(state[1])
