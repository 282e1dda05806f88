"""Noticing that training mostly waits for its data."""

import time

from torchere.data.distributed_loader import DistributedLoader
from torchere.errors import warn


class DataWaitWarning:
    """Warns once at most. The clock starts when this is made."""

    def __init__(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self._began = time.perf_counter()

    def check(self, loader: DistributedLoader, has_loading_thread: bool) -> None:
        waited, elapsed = loader.fetcher.seconds_waited, time.perf_counter() - self._began
        if self._is_enabled and waited > max(1.0, elapsed / 5):
            self._is_enabled = False
            has_workers = getattr(loader.loader, "num_workers", 0)
            remedy = "Give the DataLoader " + ("more workers" if has_workers else "workers with num_workers")
            remedy += "." if has_loading_thread else ", or load in a thread with Trainer(prefetch_batches=2)."
            warn(f"Training has spent {waited / elapsed:.0%} of its time waiting for data. {remedy}")
