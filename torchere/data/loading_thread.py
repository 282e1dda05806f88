"""Running a loader ahead of its reader, in a thread."""

import threading
from collections.abc import Generator, Iterator
from itertools import islice
from queue import SimpleQueue
from typing import Any

import torch

_PATIENCE = 5.0  # Seconds. A loader stuck in a read cannot be interrupted, and must not hang its reader.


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
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def load() -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)  # Pinning memory would otherwise open the first GPU.
            with torch.inference_mode(inference), torch.set_grad_enabled(grad):
                while room.acquire() and not closed.is_set():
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
