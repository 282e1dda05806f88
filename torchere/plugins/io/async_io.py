"""Writing checkpoints while training goes on."""

import copy
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from torchere import argument_checks as check
from torchere.batches.nesting import tensors_in
from torchere.plugins.io.base import CheckpointIO, Location, load_through
from torchere.plugins.io.torch_io import TorchCheckpointIO


class AsyncCheckpointIO(CheckpointIO):
    """Takes a snapshot on the CPU, then lets ``checkpoint_io`` write it in a thread.

    One write is under way at a time. If it fails, the next call raises, and no file is removed meanwhile.
    """

    def __init__(self, checkpoint_io: CheckpointIO | None = None) -> None:
        can_save = hasattr(checkpoint_io, "save_checkpoint") and not isinstance(checkpoint_io, type)
        if not can_save:
            check.instance(self, "checkpoint_io", checkpoint_io, CheckpointIO, "a CheckpointIO", optional=True)
        self.checkpoint_io = checkpoint_io or TorchCheckpointIO()
        self._thread: ThreadPoolExecutor | None = None
        self._pending: list[Future[None]] = []
        """The write under way, and then the removals that wait for it."""
        self._listeners: list[Callable[[], None]] = []

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Location, storage_options: Any = None) -> None:
        self.teardown()
        self._thread = ThreadPoolExecutor(1, "torchere-checkpoint")
        write = self.checkpoint_io.save_checkpoint
        self._pending.append(self._thread.submit(write, _snapshot(checkpoint), path, storage_options))

    def load_checkpoint(self, path: Location, weights_only: bool | None = None) -> dict[str, Any]:
        self.teardown()
        return load_through(self.checkpoint_io, path, weights_only)

    def remove_checkpoint(self, path: Location) -> None:
        if self._thread is None:
            self.checkpoint_io.remove_checkpoint(path)
            return
        write = self._pending[0]

        def remove_if_replaced() -> None:
            if write.exception() is None:
                self.checkpoint_io.remove_checkpoint(path)

        self._pending.append(self._thread.submit(remove_if_replaced))

    def _report_failure_to(self, listener: Callable[[], None]) -> bool:
        if self._pending:
            self._listeners.append(listener)
        return True

    def teardown(self) -> None:
        thread, pending, self._thread, self._pending = self._thread, self._pending, None, []
        listeners, self._listeners = self._listeners, []
        if thread:
            thread.shutdown()
        if pending and pending[0].exception() is not None:
            for listener in reversed(listeners):
                listener()
        for future in pending:
            future.result()
        self.checkpoint_io.teardown()


def _snapshot(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A deep copy whose tensors are on the CPU. Tied weights stay one tensor."""
    by_place: dict[Any, torch.Tensor] = {}
    copies: dict[int, Any] = {}
    for tensor in tensors_in(checkpoint):
        is_dense = tensor.layout is torch.strided
        place = (
            (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()) if is_dense else id(tensor)
        )
        if place not in by_place:
            by_place[place] = tensor.detach().to("cpu", copy=True)
        copies[id(tensor)] = by_place[place]
    return copy.deepcopy(checkpoint, copies)
