"""When one rank fails, all end within seconds, and the cause is shown once."""

import atexit
import multiprocessing
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch.distributed as dist

from torchere.distributed import collective_log, job_status, process_group
from torchere.distributed.heartbeat import Pace
from torchere.distributed.job_status import Level
from torchere.errors import LostContact, Preempted, hide_if_uncaught
from torchere.internals.distributed import default_store
from torchere.plugins.environments.local import PARENT_PID
from torchere.strategies.launchers.exiting import GRACE, POLL, exit_now
from torchere.strategies.launchers.monitor import Monitor

_monitors: list[Monitor] = []
"""One for each run under way. A hook may start a run within a run."""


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
    process_group.record_outcome(failed=True)  # The store's next call raises if rank 0 is gone.
    with _monitored(has_parent) as monitor:
        try:
            yield
            process_group.meet("the end of the run")  # So a run that succeeds here has succeeded on all ranks.
            process_group.record_outcome(failed=False)
        except Preempted:
            process_group.record_outcome(failed=False)
            raise
        except BaseException as error:
            process_group.record_outcome(failed=True)  # Again, since a hook may have made a run of its own.
            monitor.begin_settling()
            if cause := _missing_rank(monitor, error):
                _stop_for_missing_rank(monitor, cause, error, has_parent)
            elif not has_parent:  # Else that waits for its ranks, and does this for them.
                _settle(monitor, error)
            raise


def watch_until_exit() -> None:
    """In place of ``ending_together``, for a program whose own code is the run. All ranks call this."""
    if _monitors:
        return
    watching = ExitStack()
    monitor, group = watching.enter_context(_monitored(has_parent=False)), process_group.patient_group()
    process_group.meet("launching")

    def end() -> None:
        with watching, suppress(RuntimeError):  # If another rank has failed, that has been shown.
            if hasattr(sys, "last_value") or process_group.is_abandoned():
                monitor.begin_settling()
                job_status.raise_alarm(monitor.store)
            elif dist.is_initialized():  # The others would take a rank that has left for one that is frozen.
                collective_log.be_patient()
                collective_log.note("the end of the program")
                dist.barrier(group)

    atexit.register(end)


def note_failure(error: BaseException) -> None:
    """The hooks that come next may wait for ranks that know nothing of it."""
    if _monitors and not process_group.is_lost_contact(error):
        _monitors[-1].failure_in_hooks = (
            f"Rank {dist.get_rank()} failed, so all ranks are stopping.\n{''.join(traceback.format_exception(error))}"
            "Its on_exception hooks then waited for the other ranks, as trainer.save_checkpoint() does, and were ended."
        )


@contextmanager
def _monitored(has_parent: bool) -> Iterator[Monitor]:
    collective_log.restart()
    world_size = dist.get_world_size()
    monitor = Monitor(dist.get_rank(), world_size, Pace.of_job(world_size, process_group.group_timeout()), has_parent)
    _monitors.append(monitor)
    try:
        monitor.start(default_store())
        yield monitor
    finally:
        _monitors.remove(monitor)
        monitor.close()


def _missing_rank(monitor: Monitor, error: BaseException) -> str | None:
    """If the error is a collective's, and the monitor knows which rank it waited for, a message that names it."""
    level, cause = monitor.status
    if process_group.is_timeout(error):
        return cause
    is_from_a_collective = process_group.is_lost_contact(error) or isinstance(error, dist.DistError)
    return cause if is_from_a_collective and level >= Level.SILENT else None


def _stop_for_missing_rank(monitor: Monitor, cause: str, error: BaseException, has_parent: bool) -> None:
    process_group.abandon()
    monitor.show(cause)
    with suppress(dist.DistError):  # Rank 0 has stopped already, with its store.
        job_status.raise_alarm(monitor.store, cause)
    time.sleep(2 * monitor.pace.poll)  # Let the others read it, before a launcher ends them or the store goes.
    if has_parent:
        raise LostContact(cause) from error
    if process_group.is_lost_contact(error):
        raise SystemExit(1) from None
    hide_if_uncaught(error)


def _settle(monitor: Monitor, error: BaseException) -> None:
    store, rank = monitor.store, dist.get_rank()
    if process_group.is_lost_contact(error):
        process_group.abandon()
        if rank == 0:
            print("Rank 0 is stopping because another rank has ended.", file=sys.stderr)
        raise SystemExit(1) from None
    try:
        is_first = store.add("failed", 1) == 1
        deadline = time.monotonic() + GRACE
        while not (all_failed := store.add("failed", 0) == dist.get_world_size()) and time.monotonic() < deadline:
            time.sleep(monitor.pace.poll / 10)
        if is_first and not all_failed:
            if not isinstance(error, KeyboardInterrupt):
                print(f"Rank {rank} failed, so all ranks are stopping.", file=sys.stderr)
                sys.excepthook(type(error), error, error.__traceback__)
            job_status.raise_alarm(store)
            time.sleep(2 * monitor.pace.poll)  # If this rank serves the store, let the others read it.
        # The first may have given up waiting.
        all_failed = all_failed and (is_first or job_status.read(store).level < Level.ALARM)
    except dist.DistError:  # Rank 0 has failed and gone, with its store.
        is_first = all_failed = False
    if not all_failed:
        process_group.abandon()
    if not (is_first and all_failed):
        hide_if_uncaught(error)
