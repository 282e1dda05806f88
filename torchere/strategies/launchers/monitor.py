"""The threads that watch over the job while a rank runs, and end the rank when the job cannot go on."""

import sys
import threading
import time

import torch.distributed as dist

from torchere.distributed import collective_log, job_status
from torchere.distributed.heartbeat import Heartbeat, Pace
from torchere.distributed.job_status import Level, Status
from torchere.strategies.launchers.exiting import GRACE, POLL, exit_now

_LONGEST_TICK = 1.0
_SPARE_AFTER = 1.0


class Monitor:
    """One thread polls the store. A call to a frozen store never returns, so another keeps the time and ends the rank.

    Polling shares the rank's one connection to the store. While the main thread occupies that by waiting for a key,
    as it does in making a group, a spare connection takes over.
    """

    store: dist.Store
    """The part of the store that belongs to this run."""

    def __init__(self, rank: int, world_size: int, pace: Pace, has_parent: bool) -> None:
        self.pace = pace
        self.failure_in_hooks: str | None = None
        """The report of this rank's exception, on its way to the store while the user's hooks are told of it."""
        self._rank, self._has_parent = rank, has_parent
        self._heartbeat = Heartbeat(rank, world_size, pace)
        self._watchdog = collective_log.Watchdog(rank, world_size, late_after=0.75 * pace.give_up_after)
        self._status = self._reported = Status()
        self._clock = self._answered_at = 0.0
        self._polls = 0
        self._is_settling = False
        self._shown = threading.Lock()
        self._run_ended, self._closed = threading.Event(), threading.Event()
        self._timer = threading.Thread(target=self._keep_time, name="torchere-timer", daemon=True)
        self._poller = threading.Thread(target=self._poll_during_run, name="torchere-alarm", daemon=True)
        self._spare: threading.Thread | None = None

    def start(self, shared: dist.Store) -> None:
        self._timer.start()
        run = shared.add(f"torchere/runs_of_rank_{self._rank}", 1)
        self.store = dist.PrefixStore(f"torchere/run_{run}", shared)
        self._poller.start()

    def begin_settling(self) -> None:
        """The run has failed on this rank, whose main thread now tells the others itself."""
        self._is_settling = True

    def close(self) -> None:
        """A thread that is inside the store when Python shuts down aborts the process, so none may be left."""
        self._run_ended.set()
        try:
            if self._poller.is_alive():
                self._poller.join()  # If the store is silent, the timer ends the process.
            if self._spare:
                self._spare.join(GRACE)  # It would try for the whole timeout to connect to a store that is gone.
        finally:
            self._closed.set()
            self._timer.join()

    @property
    def status(self) -> Status:
        """The job's status as last read, or the silence of the store itself."""
        level = self.pace.level_after(self._unanswered_for())
        if level <= self._status.level:
            return self._status
        if self._rank == 0:
            return Status(level, "The job's store fell silent: the launcher that serves it is frozen or cut off.")
        return Status(level, "Rank 0 fell silent: the store on its host is frozen, or cannot be reached from here.")

    def show(self, cause: str) -> None:
        """On every rank, once: the rank that found the cause may be on a host whose output nobody can reach."""
        if cause and self._shown.acquire(blocking=False):
            sys.stderr.write(f"{cause} Rank {self._rank} is stopping.\n")

    def _unanswered_for(self) -> float:
        return self._clock - self._answered_at - self.pace.poll

    def _keep_time(self) -> None:
        ticked_at = time.monotonic()
        while (status := self.status).level < Level.ALARM:
            if self._closed.wait(POLL):
                return
            # Time in which this process was itself suspended is not held against the others.
            now = time.monotonic()
            self._clock, ticked_at = self._clock + min(now - ticked_at, _LONGEST_TICK), now
            if self._unanswered_for() > _SPARE_AFTER:
                self._start_spare()
        self.show(status.cause)
        if self._closed.wait(GRACE):  # A collective usually fails by itself, and then hooks and loggers get to finish.
            return
        if status.cause or not (self._is_settling and self._closed.wait(GRACE + 2 * self.pace.poll)):
            exit_now()

    def _start_spare(self) -> None:
        if self._poller.is_alive() and not self._run_ended.is_set() and not (self._spare and self._spare.is_alive()):
            spare = threading.Thread(target=self._poll_on_spare, args=[self._polls], name="torchere-spare", daemon=True)
            spare.start()
            self._spare = spare

    def _poll_during_run(self) -> None:
        try:
            while self._status.level < Level.ALARM and not self._run_ended.wait(self.pace.poll):
                self._poll(self.store)
                self._polls += 1
        except RuntimeError:  # The store went with rank 0, which under a parent may just have finished first.
            if (status := self.status).level >= Level.SILENT:
                self._status = Status(Level.ALARM, status.cause)
            elif self._has_parent:
                self._closed.set()
            else:
                self._status = Status(Level.ALARM)

    def _poll_on_spare(self, polls: int) -> None:
        """Until the first connection has got through a poll again."""
        try:
            store = self.store.clone()  # type: ignore[attr-defined]
            while self._polls == polls and self._status.level < Level.ALARM and not self._run_ended.is_set():
                self._poll(store)
                self._run_ended.wait(self.pace.poll)
        except RuntimeError:  # If the store is gone, the first connection learns that too.
            self._run_ended.wait(self.pace.suspect_after)

    def _poll(self, store: dist.Store) -> None:
        status = job_status.read(store)
        if status.level < Level.ALARM:
            found = self._heartbeat.exchange(store, self._clock)
            if not self._is_settling:
                found = max(found, self._compare_logs(store))
            is_withdrawn = status == self._reported != found
            if found.level > status.level or is_withdrawn:
                status, self._reported = job_status.replace(store, status, found), found
        self._answered_at = self._clock
        if self._status.level < Level.ALARM:
            self._status = status

    def _compare_logs(self, store: dist.Store) -> Status:
        if report := self.failure_in_hooks:
            store.set("cause", report)
            self.failure_in_hooks = None
        if (mismatch := self._watchdog.find_mismatch(store)) and store.add("failed", 1) == 1:
            # After a failure, the mismatch is only the consequence.
            print(store.get("cause").decode() if store.check(["cause"]) else mismatch, file=sys.stderr)
            job_status.raise_alarm(store)
        late = self._watchdog.find_late_rank(store)
        return Status(Level.LATE, late) if late else Status()
