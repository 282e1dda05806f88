"""When one rank fails, all end within seconds, and the cause is shown once."""

import multiprocessing
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

import torch.distributed as dist

from torchere.distributed import collective_log, process_group
from torchere.errors import Preempted, hide_if_uncaught
from torchere.internals.distributed import default_store
from torchere.plugins.environments.local import PARENT_PID

POLL = 0.2
GRACE = 2.0
"""Seconds that a rank gets to end by itself."""

_being_handled: list[str] = []
"""The report of this rank's exception, on its way to the store while the user's hooks are told of it."""


def exit_now(code: int = 1) -> NoReturn:
    """End this process from any thread, even while its main thread is stuck in a collective."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code)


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
    has_parent = PARENT_PID in os.environ and multiprocessing.parent_process() is not None
    rank = dist.get_rank()
    process_group.record_outcome(failed=True)  # The store's next call raises if rank 0 is gone.
    shared = default_store()
    run = shared.add(f"torchere/runs_of_rank_{rank}", 1)
    store: Any = dist.PrefixStore(f"torchere/run_{run}", shared)
    try:
        with _watched(store, has_parent):
            yield
            process_group.meet("the end of the run")  # So a run that succeeds here has succeeded on all ranks.
        process_group.record_outcome(failed=False)
    except Preempted:
        process_group.record_outcome(failed=False)
        raise
    except BaseException as error:
        process_group.record_outcome(failed=True)  # Again, since a hook may have made a run of its own.
        if not has_parent:  # Else that waits for its ranks, and does this for them.
            _settle(store, rank, error)
        raise


def note_failure(error: BaseException) -> None:
    """The hooks that come next may wait for ranks that know nothing of it."""
    if dist.is_initialized() and not process_group.is_lost_contact(error):
        _being_handled.append(
            f"Rank {dist.get_rank()} failed, so all ranks are stopping.\n{''.join(traceback.format_exception(error))}"
            "Its on_exception hooks then waited for the other ranks, as trainer.save_checkpoint() does, and were ended."
        )


@contextmanager
def _watched(store: Any, has_parent: bool) -> Iterator[None]:
    collective_log.restart()
    finished = threading.Event()
    # On a connection of its own, which is never busy waiting for a key.
    watch = partial(_watch, store.clone(), dist.get_rank(), dist.get_world_size(), finished, has_parent)
    watcher = threading.Thread(target=watch, name="torchere-alarm", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        finished.set()
        watcher.join()
        _being_handled.clear()


def _watch(store: Any, rank: int, world_size: int, finished: threading.Event, has_parent: bool) -> None:
    watchdog = collective_log.Watchdog(store, rank, world_size)
    try:
        while not store.check(["alarm"]):
            if finished.wait(POLL):
                return
            while _being_handled:
                store.set("cause", _being_handled.pop())
            if mismatch := watchdog.find_mismatch():  # After a failure, that is only the consequence.
                _raise_alarm(store, store.get("cause").decode() if store.check(["cause"]) else mismatch)
    except RuntimeError:  # The store went with rank 0, which under a parent may just have finished first.
        if has_parent:
            return
    if not finished.wait(GRACE):  # A collective usually fails by itself, and then hooks and loggers get to finish.
        exit_now()


def _raise_alarm(store: Any, reason: str) -> None:
    if store.add("failed", 1) == 1:
        print(reason, file=sys.stderr)
        store.set("alarm", "")


def _settle(store: Any, rank: int, error: BaseException) -> None:
    if process_group.is_lost_contact(error):
        process_group.abandon()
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
        all_failed = all_failed and (is_first or not store.check(["alarm"]))  # The first may have given up waiting.
    except dist.DistError:  # Rank 0 has failed and gone, with its store.
        is_first = all_failed = False
    if not all_failed:
        process_group.abandon()
    if not (is_first and all_failed):
        hide_if_uncaught(error)
