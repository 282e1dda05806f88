"""Running a loader ahead of the loop that takes its batches, in a thread."""

import os
import threading
from collections.abc import Generator, Iterator
from itertools import islice
from queue import SimpleQueue
from typing import Any
from weakref import WeakSet

import torch

from torchere.devices import has_streams

_PATIENCE = 5.0  # Seconds. A loader stuck in a read cannot be interrupted, and must not hang the run.

_reading: WeakSet[Any] = WeakSet()
"""For each loading thread, a lock that it holds while it is in the user's loader."""
_forking = threading.local()


def _pause() -> None:
    """A dataset takes locks, such as a generator's or a file's. A worker forked in that moment would find them held."""
    _forking.held = [lock for lock in list(_reading) if lock.acquire(timeout=_PATIENCE)]


def _go_on() -> None:
    while _forking.held:
        _forking.held.pop().release()


if hasattr(os, "fork"):
    os.register_at_fork(before=_pause, after_in_parent=_go_on, after_in_child=_reading.clear)


def load_in_thread(batches: Iterator[Any], depth: int, device: torch.device) -> Generator[Any, None, None]:
    """Yield ``batches``, with at most ``depth`` of them loaded or loading that have not been yielded.

    The first is loaded by the caller, so that a sampler draws its order from the random stream just as
    it does in a plain loop.
    """
    first = list(islice(batches, 1))
    if not first:
        return
    ready: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
    room = threading.Semaphore(depth)
    closed = threading.Event()
    _reading.add(reading := threading.RLock())
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    stream = torch.accelerator.current_stream(device) if has_streams(device.type) else None

    def load() -> None:
        try:
            if stream is not None:
                torch.accelerator.set_device_index(device)  # Pinning memory would otherwise open the first GPU.
                torch.accelerator.set_stream(stream)  # So the loader's kernels never run beside the step's.
            with torch.inference_mode(inference), torch.set_grad_enabled(grad):
                while room.acquire() and not closed.is_set():
                    with reading:
                        ready.put((next(batches), None))
        except BaseException as error:
            ready.put((None, error))

    thread = threading.Thread(target=load, name="torchere-loader", daemon=True)
    thread.start()
    try:
        yield first.pop()
        while True:
            batch, error = ready.get()
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            room.release()
            yield batch
            del batch
    finally:
        closed.set()
        room.release()
        thread.join(_PATIENCE)
