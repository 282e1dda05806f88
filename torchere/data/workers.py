"""A loader's worker process: how it starts, and what ends it."""

import copy
import multiprocessing.context
import os
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from torchere.data.forking import CheckedProcess, signals_held_back, start_resource_tracker
from torchere.seed import reseed_for


class _Worker(CheckedProcess):
    """A scheduler signals every process of a job. A worker that died of it would fail its rank before the save.

    So a worker lets those signals pass, and its rank ends it with another. It also ends with its rank.
    """

    keeps_signals_blocked = True

    def start(self) -> None:
        with signals_held_back():  # Until the worker has its handlers.
            super().start()

    def terminate(self) -> None:
        if self.pid and self.exitcode is None:
            os.kill(self.pid, signal.SIGRTMIN)

    def run(self) -> None:
        threading.Thread(target=_exit_with_rank, args=(os.getppid(),), name="torchere-rank", daemon=True).start()
        super().run()


def _exit_with_rank(parent: int) -> None:
    """The parent may be a fork server, which lives as long as its workers. So the rank is watched as well."""
    rank = multiprocessing.parent_process()
    assert rank is not None
    while os.getppid() == parent and rank.is_alive() and not signal.sigtimedwait([signal.SIGRTMIN], 0.5):
        pass
    os._exit(0)


def worker_context(given: Any) -> Any:
    """The multiprocessing context to use in place of a loader's. One that is not multiprocessing's own is kept."""
    if not hasattr(signal, "sigtimedwait"):  # Linux has it.
        return given
    stock, own = given or multiprocessing.get_context(), multiprocessing.context
    if type(stock) not in (own.DefaultContext, own.ForkContext, own.ForkServerContext, own.SpawnContext):
        return given
    if stock.get_start_method() != "fork":
        start_resource_tracker()  # Before the loader's queues do.
    context: Any = copy.copy(stock)
    context.Process = partial(_Worker, stock.get_start_method())
    return context


def start_worker(rank: int, users_init: Callable[[int], None] | None, worker_id: int) -> None:
    """The ``worker_init_fn``. torch has just set its own handler for SIGTERM."""
    if isinstance(multiprocessing.current_process(), _Worker):
        for number in (signal.SIGTERM, signal.SIGUSR1):
            # Neither blocked nor ignored, which a program that the dataset starts would inherit.
            signal.signal(number, partial(_ignore_in_worker, os.getpid()))
            signal.siginterrupt(number, False)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    sys.excepthook = _print_unless_rank_has_left
    if rank:
        reseed_for(rank)
    if users_init:
        users_init(worker_id)


def _ignore_in_worker(worker: int, number: int, frame: Any) -> None:
    if os.getpid() != worker:  # A fork of it.
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _print_unless_rank_has_left(kind: type[BaseException], error: BaseException, frames: Any) -> None:
    """A rank that ends while it takes a batch breaks a connection here. That traceback would bury the cause."""
    if not isinstance(error, (ConnectionError, EOFError)):
        sys.__excepthook__(kind, error, frames)
