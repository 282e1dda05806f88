"""When one rank fails, all end within seconds, and the cause is shown once."""

import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import torch.distributed as dist

from torchere.errors import Preempted, hide_if_uncaught
from torchere.plugins.environments.local import PARENT_PID
from torchere.strategies import process_group

POLL = 0.2
GRACE = 2.0
"""Seconds that a rank gets to end by itself."""

_LOST_CONTACT = (
    "Connection closed by peer",
    "Connection reset by peer",
    "Broken pipe",
    "remote process exited",
)


def exit_now(code: int = 1) -> NoReturn:
    """End this process from any thread, even while its main thread is stuck in a collective."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code)


def is_lost_contact(error: BaseException) -> bool:
    """Whether this is only what a collective raises once another rank is gone."""
    is_gloo = isinstance(error, RuntimeError) and "gloo" in str(error)
    return isinstance(error, dist.DistNetworkError) or (is_gloo and any(text in str(error) for text in _LOST_CONTACT))


def follow_parent() -> None:
    """In a rank that torchere started, exit when the process that started it is gone."""
    if PARENT_PID not in os.environ or any(thread.name == "torchere-orphan" for thread in threading.enumerate()):
        return
    parent = os.getppid()

    def watch() -> None:
        with suppress(ProcessLookupError):
            while os.getppid() == parent:
                os.kill(int(os.environ[PARENT_PID]), 0)  # It may have died before this process came this far.
                time.sleep(POLL)
        exit_now()

    threading.Thread(target=watch, name="torchere-orphan", daemon=True).start()


@contextmanager
def ending_together() -> Iterator[None]:
    """Wraps one run on one rank.

    If all ranks raise, the exception reaches each one's caller, and the group can be used again. If only
    some do, the first shows its traceback and raises an alarm in the store, on which the others exit.
    """
    if PARENT_PID in os.environ and multiprocessing.parent_process():
        yield  # The parent waits for its ranks, and does all this for them.
        return
    rank = dist.get_rank()
    shared = dist.distributed_c10d._get_default_store()
    run = shared.add(f"torchere/runs_of_rank_{rank}", 1)
    store: Any = dist.PrefixStore(f"torchere/run_{run}", shared)
    finished = threading.Event()
    # On a connection of its own, which is never busy waiting for a key.
    watcher = threading.Thread(target=_watch, args=(store.clone(), finished), name="torchere-alarm", daemon=True)
    watcher.start()
    try:
        try:
            yield
        finally:
            finished.set()
            watcher.join()
        process_group.meet("the end of the run")
    except Preempted:
        raise
    except BaseException as error:
        _settle(store, rank, error)
        raise


def _watch(store: Any, finished: threading.Event) -> None:
    with suppress(RuntimeError):  # The store went with rank 0.
        while not store.check(["alarm"]):
            if finished.wait(POLL):
                return
    if not finished.wait(GRACE):  # A collective usually fails by itself, and then hooks and loggers get to finish.
        exit_now()


def _settle(store: Any, rank: int, error: BaseException) -> None:
    if is_lost_contact(error):
        if rank == 0:
            print("Rank 0 is stopping because another rank has ended.", file=sys.stderr)
        raise SystemExit(1) from None
    try:
        is_first = store.add("failed", 1) == 1
        deadline = time.monotonic() + GRACE
        while not (all_failed := store.add("failed", 0) == dist.get_world_size()) and time.monotonic() < deadline:
            time.sleep(POLL / 10)
        if is_first and not all_failed:
            if not isinstance(error, KeyboardInterrupt):
                print(f"Rank {rank} failed, so all ranks are stopping.", file=sys.stderr)
                sys.excepthook(type(error), error, error.__traceback__)
            store.set("alarm", "")
            time.sleep(2 * POLL)  # If this rank serves the store, let the others read it.
    except dist.DistError:  # Rank 0 has failed and gone, with its store.
        is_first = all_failed = False
    if not (is_first and all_failed):
        hide_if_uncaught(error)
