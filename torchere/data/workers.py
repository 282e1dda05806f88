"""What a loader's worker process does before its first batch."""

import os
import signal
import threading
from collections.abc import Callable

from torchere.seed import reseed_for


def start_worker(rank: int, users_init: Callable[[int], None] | None, worker_id: int) -> None:
    _outlast_preemption()
    if rank:
        reseed_for(rank)
    if users_init:
        users_init(worker_id)


def _outlast_preemption() -> None:
    """A scheduler signals every process of a job. A worker that died of it would fail its rank before the save.

    So a worker heeds SIGTERM only from its own rank, which is how a DataLoader ends it.
    """
    if not hasattr(signal, "sigwaitinfo"):  # Only Linux tells who sent a signal.
        return
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def wait_for_parent() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=wait_for_parent, name="torchere-sigterm", daemon=True).start()
