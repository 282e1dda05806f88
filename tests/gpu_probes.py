"""Watching a GPU from a test, so that the same test runs on the simulated one and on a real one."""

import gc
import warnings
from contextlib import contextmanager

import torch

import simulated_gpu


@contextmanager
def no_races():
    """Only the simulated GPU can report one. On a real one, a race shows as a wrong value, if at all."""
    if not simulated_gpu.is_active():
        yield
        return
    simulated_gpu.reset()
    yield
    assert not simulated_gpu.races(), simulated_gpu.races()


class HostWaits:
    """Counts how often the host waits for all that is queued, between ``start`` and ``stop``."""

    def start(self):
        if simulated_gpu.is_active():
            self._before = len(simulated_gpu.host_waits())
            return
        self._catcher = warnings.catch_warnings(record=True)
        self._caught = self._catcher.__enter__()
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")

    def stop(self):
        """Returns where each wait was."""
        if simulated_gpu.is_active():
            return [f"{wait.cause} at {wait.place}" for wait in simulated_gpu.host_waits()[self._before :]]
        torch.cuda.set_sync_debug_mode("default")
        self._catcher.__exit__(None, None, None)
        return [f"{w.filename}:{w.lineno}" for w in self._caught if "called a synchronizing" in str(w.message)]


def keep_busy(milliseconds=2):
    """Queue a kernel that takes about so long, so that the GPU lags behind the host and a race has its chance."""
    torch.cuda._sleep(int(milliseconds * 1e6))


def memory_held():
    """The bytes in tensors, and in torch's cache, on all GPUs."""
    devices = range(torch.cuda.device_count())
    return sum(map(torch.cuda.memory_allocated, devices)), sum(map(torch.cuda.memory_reserved, devices))


def memory_held_at_rest():
    gc.collect()
    torch.cuda.empty_cache()
    return memory_held()


def two_gpus():
    """Their indices. One card is named twice."""
    return [0, min(1, torch.cuda.device_count() - 1)]
