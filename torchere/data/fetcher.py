"""Getting batches onto the device before they are needed."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial
from inspect import isgeneratorfunction
from time import perf_counter
from types import GeneratorType
from typing import Any, Protocol

import torch

from torchere.argument_checks import check_prefetch_batches
from torchere.batches.nesting import move_to_device
from torchere.data.loader_traits import LoaderTraits, traits_of
from torchere.data.loaders import allows_variants, stop_workers
from torchere.data.loading_thread import load_in_thread
from torchere.data.pinning import snapshot
from torchere.data.side_stream import BatchCopier, wait_before_loading
from torchere.data.transfer import Transfer
from torchere.devices import has_streams
from torchere.errors import ConfigurationError

_END: Any = object()


class Profiler(Protocol):
    def profile(self, action_name: str) -> AbstractContextManager[Any]: ...


class Fetcher:
    """Yields the batches of ``loader`` on ``device``. ``traits`` say which shortcuts are safe on the way."""

    def __init__(
        self,
        loader: Iterable[Any],
        device: torch.device,
        prefetch_batches: int | None,
        transfer: Transfer,
        traits: LoaderTraits,
        profiler: Profiler | None,
    ) -> None:
        check_prefetch_batches(prefetch_batches)
        self.loader = loader
        self.device = _present(device)
        self.prefetch_batches = prefetch_batches
        self.batch_to_device = transfer.move or partial(move_to_device, device=self.device)
        self.transfer = transfer
        self.traits = traits
        self.profiler = profiler
        self.seconds_waited = 0.0
        """How long the caller has waited for batches, not counting each pass's first."""

    @property
    def copies_ahead(self) -> bool:
        """Whether the next batch is taken from the loader, and its copy started, before this one is yielded."""
        runs_users_code = self.transfer.before or self.transfer.move
        is_allowed = self.traits.can_read_ahead if self.prefetch_batches is None else self.prefetch_batches > 0
        return has_streams(self.device.type) and is_allowed and not runs_users_code

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __iter__(self) -> Generator[Any, None, None]:
        """One pass. Leaving it early, by ``break`` or by an exception, ends its thread and the loader's workers."""
        wait_before_loading(self.device)
        source = batches = iter(self.loader)
        traits, is_on_gpu = self.traits, has_streams(self.device.type)
        with ExitStack() as cleanup:
            cleanup.callback(self._release, source)
            if self.prefetch_batches and is_on_gpu:
                batches = map(partial(snapshot, traits=traits), batches)
                traits = LoaderTraits(makes_new_tensors=True, pinned_tensors_are_ready=True)
            if self.prefetch_batches:
                batches = cleanup.enter_context(closing(load_in_thread(batches, self.prefetch_batches, self.device)))
            batches = self._timed(batches)
            if is_on_gpu:
                copier = BatchCopier(self.device, self.transfer, traits, overlaps=self.prefetch_batches != 0)
                yield from copier.one_ahead(batches) if self.copies_ahead else copier.in_turn(batches)
            else:
                batches = map(self.transfer.prepare, batches) if self.transfer.before else batches
                yield from map(self.batch_to_device, batches)

    def _timed(self, batches: Iterator[Any]) -> Iterator[Any]:
        take = partial(next, batches, _END) if self.profiler is None else partial(_profiled, batches, self.profiler)
        is_on_gpu = has_streams(self.device.type)
        batch = take()
        while batch is not _END:
            yield batch
            del batch
            asked = perf_counter()
            batch = take()
            if not is_on_gpu or torch.accelerator.current_stream(self.device).query():  # A busy GPU lost nothing.
                self.seconds_waited += perf_counter() - asked

    def _release(self, source: Iterator[Any]) -> None:
        if isinstance(source, GeneratorType) and not source.gi_running:
            source.close()


class DataFetcher(Fetcher):
    """Yields the batches of ``loader`` on ``device``.

    On a GPU each batch is pinned and copied on a side stream, while the step before still computes. By default that
    changes no result. ``prefetch_batches=N`` also loads up to N batches ahead in a thread, and 0 turns all of it off.

    ``batch_to_device(batch)`` replaces the move, and runs on the caller's stream when its batch is asked for.
    ``profiler.profile("wait for batch")`` is entered around each wait.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        device: torch.device | str | int | None = None,
        prefetch_batches: int | None = None,
        batch_to_device: Callable[[Any], Any] | None = None,
        profiler: Profiler | None = None,
    ) -> None:
        device = torch.device("cpu" if device is None else device)
        super().__init__(loader, device, prefetch_batches, Transfer(move=batch_to_device), traits_of(loader), profiler)

    def _release(self, source: Iterator[Any]) -> None:
        """Only an iterator that is known to be new is ended. Any other may be one that the user's loader keeps."""
        loader: Any = self.loader
        if allows_variants(loader) and not loader.persistent_workers:
            stop_workers(source)
        if isgeneratorfunction(getattr(loader, "__iter__", None)):
            super()._release(source)


def _profiled(batches: Iterator[Any], profiler: Profiler) -> Any:
    with profiler.profile("wait for batch"):
        return next(batches, _END)


def _present(device: torch.device) -> torch.device:
    if device.type in ("cuda", "mps", "xpu") or has_streams(device.type):
        runtime = torch.get_device_module(device)
        if (device.index or 0) >= runtime.device_count():
            raise ConfigurationError(
                f'device="{device}" is absent: this process sees {runtime.device_count()} {device.type} devices. '
                'Choose one that is there, or "cpu".'
            )
    if has_streams(device.type) and device.index is None:
        return torch.device(device.type, torch.accelerator.current_device_index())
    return device
