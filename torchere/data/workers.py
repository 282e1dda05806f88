"""What a loader's worker process does before its first batch."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

from torchere.seed import reseed_for


def start_worker(rank: int, users_init: Callable[[int], None] | None, worker_id: int) -> None:
    _outlast_preemption()
    sys.excepthook = _unless_rank_has_left
    if rank:
        reseed_for(rank)
    if users_init:
        users_init(worker_id)


def _unless_rank_has_left(kind: type[BaseException], error: BaseException, frames: Any) -> None:
    """A rank that ends while it takes a batch breaks a connection here. That traceback would bury the cause."""
    if not isinstance(error, (ConnectionError, EOFError)):
        sys.__excepthook__(kind, error, frames)


def _outlast_preemption() -> None:
    """A scheduler signals every process of a job. A worker that died of it would fail its rank before the save.

    So a worker heeds SIGTERM only from its own rank, which is how a DataLoader ends it. It also ends with its rank.
    """
    rank_process, parent = multiprocessing.parent_process(), os.getppid()
    if rank_process is None or not hasattr(signal, "sigtimedwait"):  # Only Linux tells who sent a signal.
        return
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def wait_for_rank() -> None:
        while os.getppid() == parent:
            if (sent := signal.sigtimedwait([signal.SIGTERM], 0.5)) and sent.si_pid == rank_process.pid:
                break
        os._exit(0)

    threading.Thread(target=wait_for_rank, name="torchere-sigterm", daemon=True).start()
