"""Copying a batch to a device while that still computes on the batch before.

The host queues a step's kernels and goes on without waiting for them. So a copy on a stream of its own overlaps the
previous step even though its batch is loaded only when a plain loop would load it. Loading it a step early adds
overlap only where steps make the host wait, and is done only where it cannot change a result.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torchere.batches.nesting import map_movables, move_to_device
from torchere.data.loader_traits import LoaderTraits
from torchere.data.pinning import is_ordinary, pin, pinned_copy
from torchere.data.transfer import Transfer

_STEPS_AHEAD = 2
"""How far the host may run ahead of the device. Each step ahead holds one more batch in device and pinned memory."""

_PRIORITY = -2
"""torch hands out 32 streams for each priority, over and over, and FSDP and NCCL ask for 0, -1 and -3. If one of theirs
were also ours, a batch could be copied into a gradient's memory while the optimizer still reads that."""

_copies_from_loaders: dict[torch.device, torch.Event] = {}
"""For each device, the end of the latest copy that reads memory which a loader may fill again."""


def wait_before_loading(device: torch.device) -> None:
    """Call before any loader runs, since several may share a buffer. A step is queued by now, so the device is busy."""
    if copy := _copies_from_loaders.pop(device, None):
        copy.synchronize()


@cache
def _side_stream_id(device: torch.device) -> tuple[int, int, int]:
    """One stream for good, since the allocator keeps a pool of memory for each."""
    stream = torch.Stream(device, priority=_PRIORITY)
    return stream.stream_id, stream.device_index, stream.device_type


@dataclass
class _Copy:
    """A batch whose tensors are on their way, on the side stream."""

    batch: Any = None
    tensors: list[Tensor] = field(default_factory=list)
    done: torch.Event | None = None
    is_whole: bool = True
    """False if some of the batch was left for the compute stream to move."""


class BatchCopier:
    """Moves the batches of one pass over a loader. With ``overlaps=False`` it neither pins nor uses the side stream."""

    def __init__(self, device: torch.device, transfer: Transfer, traits: LoaderTraits, overlaps: bool) -> None:
        self._device = device
        self._transfer = transfer
        self._traits = LoaderTraits() if transfer.before else traits  # The user's code may return any tensor.
        # A stream object remembers what its ``with`` must restore, so threads cannot share one.
        self._side = torch.Stream(*_side_stream_id(device)) if overlaps else None
        self._steps: deque[torch.Event] = deque()

    def in_turn(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Load each batch when it is asked for."""
        for copy in map(self._start, batches):
            yield self._finish(copy)
            del copy
            wait_before_loading(self._device)

    def one_ahead(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield each batch once the copy of the next has been started."""
        started: deque[_Copy] = deque()
        while True:
            try:
                started.append(self._start(next(batches)))
            except Exception as error:
                if started:  # The batch before a failure is as good as in a plain loop.
                    yield self._finish(started.popleft())
                if isinstance(error, StopIteration):
                    return
                raise
            if len(started) > 1:
                yield self._finish(started.popleft())

    def _start(self, batch: Any) -> _Copy:
        batch = self._transfer.prepare(batch)
        if self._transfer.move or self._side is None:
            return _Copy(batch, is_whole=False)
        copy, reads_users_memory = _Copy(), False

        def start(part: Any) -> Any:
            nonlocal reads_users_memory
            is_on_host = is_ordinary(part) and part.is_cpu
            is_pinned = is_on_host and part.is_pinned()
            if not is_on_host or (is_pinned and not self._traits.pinned_tensors_are_ready):
                copy.is_whole = False
                return part
            reads_users_memory |= is_pinned and not self._traits.makes_new_tensors
            copy.tensors.append((part if is_pinned else pinned_copy(part)).to(self._device, non_blocking=True))
            return copy.tensors[-1]

        with self._side:
            copy.batch = map_movables(batch, start)
        copy.done = self._side.record_event()
        if reads_users_memory:  # The step may write to it. This waits for the copy alone, not for earlier steps.
            copy.done.synchronize()
        return copy

    def _finish(self, copy: _Copy) -> Any:
        """Hand the batch to the compute stream, on which the user's code runs in its turn."""
        batch, compute = copy.batch, torch.accelerator.current_stream(self._device)
        if copy.done:
            compute.wait_event(copy.done)
        for tensor in copy.tensors:
            tensor.record_stream(compute)  # Or the allocator could reuse it for a copy while the step still reads it.
        if not copy.is_whole:
            batch = batch if self._side is None else pin(batch)
            batch = self._transfer.move(batch) if self._transfer.move else move_to_device(batch, self._device)
        self._steps.append(moved := compute.record_event())
        if not copy.is_whole and not self._traits.makes_new_tensors:
            _copies_from_loaders[self._device] = moved
        if len(self._steps) > _STEPS_AHEAD:
            self._steps.popleft().synchronize()  # The device still has work queued, so it does not go idle.
        return self._transfer.after(batch) if self._transfer.after else batch
