"""Forking a process that is known to have started.

A fork copies every lock as it is, but not the thread that would release it. Threads that we cannot pause, such as
gloo's or a logger's, may hold the interpreter's own lock (python/cpython#112275) or a random generator's. The child
would wait for that for ever, its rank for the child, and all other ranks for that one.
"""

import multiprocessing
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any, ClassVar

import numpy
import torch

from torchere.internals.data_loading import LaunchedProcess

_PATIENCE = (1, 2, 4, 8, 16, 32)  # Seconds for each attempt. A child that was only slow is replaced without harm.


class CheckedProcess(LaunchedProcess):
    """A process of one of multiprocessing's start methods.

    A forked one greets its parent before it touches anything that they share. If not, it is killed and forked again.

    A fork server must outlast the signals that a scheduler sends to a whole job, or its children would count as dead.
    The program's own server cannot block them, since its children could then not be terminated. So a second is used.
    """

    keeps_signals_blocked: ClassVar[bool] = False
    """Whether a subclass unblocks them itself, once it has handlers."""
    _pipe: tuple[Connection, Connection]

    def launch(self) -> Any:
        if self.start_method == "forkserver":
            from torchere.internals.fork_server import FromSecondServer

            start_resource_tracker()
            with signals_held_back():
                return FromSecondServer(self)
        if self.start_method != "fork":
            return super().launch()
        for seconds in _PATIENCE:
            self._pipe = to_child, to_parent = multiprocessing.Pipe()
            with to_child, to_parent:
                child = super().launch()
                if to_child.poll(seconds):
                    to_child.send(to_child.recv())
                    return child
            child.kill()
            child.wait()
        raise RuntimeError(
            f"A process was forked {len(_PATIENCE)} times and never started: another thread holds a lock that it "
            'needs. Give the DataLoader multiprocessing_context="spawn"; for ranks, use strategy="ddp".'
        )

    def run(self) -> None:
        if self.start_method == "fork":
            to_child, to_parent = self._pipe
            to_child.close()
            torch.get_rng_state()  # These two take the generators' locks.
            numpy.random.random(0)
            with to_parent:
                to_parent.send("started")
                to_parent.recv()
        elif self.start_method == "forkserver" and not self.keeps_signals_blocked:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _held_signals())
        super().run()


def _held_signals() -> list[int]:
    """Those of a scheduler, and the one with which a rank ends its workers on Linux."""
    return [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGRTMIN") if hasattr(signal, name)]


@contextmanager
def signals_held_back() -> Iterator[None]:
    """A process that this thread starts meanwhile begins with these signals blocked."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _held_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def start_resource_tracker() -> None:
    """Left to multiprocessing, this helper process would die of SIGUSR1, and starting it would unblock SIGTERM."""
    from multiprocessing import resource_tracker

    with signals_held_back():
        resource_tracker.ensure_running()
