"""Getting batches onto the device before they are needed."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial
from time import perf_counter
from types import GeneratorType
from typing import Any, Protocol

import torch

from torchere.data.loaders import stop_workers
from torchere.data.loading_thread import load_in_thread
from torchere.data.nesting import move_to_device
from torchere.data.side_stream import copy_ahead, pin
from torchere.errors import ConfigurationError

_END: Any = object()


class Profiler(Protocol):
    def profile(self, action_name: str) -> AbstractContextManager[Any]: ...


class DataFetcher:
    """Yields the batches of ``loader`` on ``device``, and prepares the next ones while this one is in use.

    By default, on CUDA, the next batch is pinned and copied on a side stream; on other devices nothing is
    read ahead. ``prefetch_batches=N`` also loads up to N batches ahead in a thread, and 0 turns all of it off.

    ``batch_to_device(batch)`` replaces the move. ``profiler.profile("wait for batch")`` is entered around each wait.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        device: torch.device | str | int | None = None,
        prefetch_batches: int | None = None,
        batch_to_device: Callable[[Any], Any] | None = None,
        profiler: Profiler | None = None,
    ) -> None:
        check_depth(prefetch_batches)
        self.loader = loader
        self.device = _present(torch.device("cpu" if device is None else device))
        self.prefetch_batches = prefetch_batches
        self.batch_to_device = batch_to_device or partial(move_to_device, device=self.device)
        self.profiler = profiler
        self.seconds_waited = 0.0
        """How long the caller has waited for batches, not counting each pass's first."""

    @property
    def copies_ahead(self) -> bool:
        return self.device.type == "cuda" and self.prefetch_batches != 0

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __iter__(self) -> Generator[Any, None, None]:
        """One pass. Leaving it early, by ``break`` or by an exception, ends its thread and the loader's workers."""
        source = batches = iter(self.loader)
        with ExitStack() as cleanup:
            cleanup.callback(self._release, source)
            if self.copies_ahead:
                batches = map(pin, batches)
            if self.prefetch_batches:
                batches = cleanup.enter_context(closing(load_in_thread(batches, self.prefetch_batches, self.device)))
            batches = self._timed(batches)
            if self.copies_ahead:
                yield from copy_ahead(batches, self.batch_to_device, self.device)
            else:
                yield from map(self.batch_to_device, batches)

    def _timed(self, batches: Iterator[Any]) -> Iterator[Any]:
        take = partial(next, batches, _END) if self.profiler is None else partial(_profiled, batches, self.profiler)
        on_gpu = self.device.type == "cuda"
        batch = take()
        while batch is not _END:
            yield batch
            del batch
            asked = perf_counter()
            batch = take()
            if not on_gpu or torch.cuda.current_stream(self.device).query():  # A GPU that is still busy lost nothing.
                self.seconds_waited += perf_counter() - asked

    def _release(self, source: Iterator[Any]) -> None:
        if not getattr(self.loader, "persistent_workers", False):
            stop_workers(source)
        if isinstance(source, GeneratorType) and source is not self.loader and not source.gi_running:
            source.close()


def _profiled(batches: Iterator[Any], profiler: Profiler) -> Any:
    with profiler.profile("wait for batch"):
        return next(batches, _END)


def check_depth(prefetch_batches: int | None) -> None:
    if prefetch_batches is not None and (type(prefetch_batches) is not int or prefetch_batches < 0):
        raise ConfigurationError(
            f"prefetch_batches={prefetch_batches!r}: give the number of batches to load ahead, or 0 for none."
        )


def _present(device: torch.device) -> torch.device:
    if device.type in ("cuda", "mps", "xpu"):
        runtime = torch.get_device_module(device)
        if (device.index or 0) >= runtime.device_count():
            raise ConfigurationError(
                f'device="{device}" is absent: this process sees {runtime.device_count()} {device.type} devices. '
                'Choose one that is there, or "cpu".'
            )
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device
