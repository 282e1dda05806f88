"""What a loader's worker sends along with each batch, so that a resumed run can start a worker in the same state."""

import pickle
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch.utils.data import get_worker_info

from torchere.data import generators
from torchere.data.batch_checksum import sampled_checksum
from torchere.data.change_watch import ChangeWatch, watch_everything, watch_nearby

PackedStates = dict[str, bytes]
"""Generators' states by path. They are pickled, because as tensors each would take a block of shared memory."""

_CPU = torch.device("cpu")
_MOST_GENERATORS = 128  # Reading more than these after every batch would slow the worker down.


@dataclass(frozen=True)
class Report:
    """It tells how to load the batch again, and how to know that it came out the same."""

    states_before: PackedStates
    """Of the generators that had been drawn from before this batch. The others are as a new worker has them."""
    checksum: int
    """Of the batch, and of the generators' states after it."""


@dataclass(frozen=True)
class WorkerStart:
    """Where a worker of a resumed run begins."""

    states: PackedStates
    batches_to_check: int
    """For so many batches it looks for changes in all that its dataset can reach, and not only nearby."""


class Reporter:
    """Its ``start`` and ``collate`` wrap a loader's ``worker_init_fn`` and ``collate_fn``. Each worker has a copy.

    A worker that has changed anything but its generators, such as a counter or a cache, sends None from then on.
    """

    def __init__(
        self,
        worker_init_fn: Callable[[int], None],
        collate_fn: Callable[[Any], Any],
        stop_at: tuple[Any, ...],
        starts: dict[int, WorkerStart],
    ) -> None:
        self._worker_init_fn, self._collate_fn = worker_init_fn, collate_fn
        self.stop_at, self._starts = stop_at, starts
        self._watches: list[ChangeWatch] = []
        """The watch of what is nearby, then that of everything while it is needed. Empty if there are no reports."""
        self._generators: dict[str, Any] = {}
        self._first_states: PackedStates = {}
        self._latest_states: PackedStates = {}
        self._batches_to_check = 0

    def __getstate__(self) -> dict[str, Any]:
        """``stop_at`` holds the Trainer, which must not be sent to a spawned worker."""
        return vars(self) | {"stop_at": ()}

    def start(self, worker_id: int) -> None:
        self._worker_init_fn(worker_id)  # First, because it may seed generators or make new ones.
        try:
            self._watches = self._begin_watching(self._starts.get(worker_id))
        except Exception:  # An object that cannot be looked into costs the shortcut, and must not cost the run.
            self._watches = []

    def collate(self, samples: Any) -> tuple[Any, Report | None]:
        batch = self._collate_fn(samples)
        try:
            report = self._report(batch) if self._watches else None
        except Exception:  # As in start.
            report = None
        self._batches_to_check -= 1
        if report is None or self._batches_to_check == 0:
            self._watches = self._watches[:1] if report else []
        return batch, report

    def _begin_watching(self, start: WorkerStart | None) -> list[ChangeWatch]:
        worker = get_worker_info()
        assert worker is not None
        roots = {"dataset": worker.dataset, "collate_fn": self._collate_fn, "worker_init_fn": self._worker_init_fn}
        nearby = watch_nearby(roots, self.stop_at)
        own = {path: g for path, g in nearby.generators.items() if not generators.is_global(g)}
        if len(own) > _MOST_GENERATORS or any(getattr(g, "device", _CPU) != _CPU for g in own.values()):
            return []
        self._generators = generators.global_generators() | own
        self._first_states = {path: _pack(generator) for path, generator in self._generators.items()}
        if start is None:
            return [nearby]
        everything, known = watch_everything(roots, self.stop_at), set(map(id, self._generators.values()))
        if everything is None or not known.issuperset(map(id, everything.generators.values())):
            return []
        for path, state in start.states.items():
            _unpack_into(self._generators[path], state)
        self._latest_states, self._batches_to_check = self._changed_states(), start.batches_to_check
        return [nearby, everything]

    def _report(self, batch: Any) -> Report | None:
        if any(watch.has_changed() for watch in self._watches) or (checksum := sampled_checksum(batch)) is None:
            return None
        before, self._latest_states = self._latest_states, self._changed_states()
        for state in self._latest_states.values():
            checksum = zlib.crc32(state, checksum)
        return Report(before, checksum)

    def _changed_states(self) -> PackedStates:
        states = ((path, _pack(generator)) for path, generator in self._generators.items())
        return {path: state for path, state in states if state != self._first_states[path]}


def _pack(generator: Any) -> bytes:
    return pickle.dumps(_without_arrays(generators.raw_state_of(generator)))


def _unpack_into(generator: Any, packed: bytes) -> None:
    generators.set_raw_state(generator, _like(generators.raw_state_of(generator), pickle.loads(packed)))


def _without_arrays(state: Any) -> Any:
    """Tensors and arrays become bytes, which are far quicker to pickle, and which a checkpoint can hold."""
    if isinstance(state, dict):
        return {name: _without_arrays(part) for name, part in state.items()}
    state = state.numpy() if isinstance(state, torch.Tensor) else state
    return state.tobytes() if isinstance(state, numpy.ndarray) else state


def _like(example: Any, state: Any) -> Any:
    """Undo ``_without_arrays``, given another state of the same generator."""
    if isinstance(example, dict):
        return {name: _like(part, state[name]) for name, part in example.items()}
    if isinstance(example, torch.Tensor):
        return torch.frombuffer(bytearray(state), dtype=example.dtype)
    return numpy.frombuffer(bytearray(state), example.dtype) if isinstance(example, numpy.ndarray) else state
