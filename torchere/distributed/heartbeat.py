"""Finding the rank that has fallen silent.

A frozen rank, or one behind a broken link, closes no connection, and a collective that times out cannot tell who was
missing. So each rank counts up a number in the store, and watches that of the next rank.
"""

import socket
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from torchere.distributed import collective_log
from torchere.distributed.job_status import Level, Status


@dataclass(frozen=True)
class Pace:
    """How often a rank uses the store, and how long it bears silence. All are in seconds."""

    poll: float
    """Between two readings of the job's status."""
    beat: float
    suspect_after: float
    give_up_after: float

    @staticmethod
    def of_job(world_size: int, timeout: timedelta) -> "Pace":
        """Larger jobs ask less often, since one thread serves the store. 10,000 ranks make 10,000 requests a second."""
        seconds = timeout.total_seconds()
        poll = min(max(world_size / 4000, 0.2), 2.0)
        beat = min(max(seconds / 20, poll), 4.0)
        # A busy host may stall a thread for a second or two, however short the timeout is.
        return Pace(poll, beat, suspect_after=min(seconds / 2, 30.0), give_up_after=max(seconds, 5.0))

    def level_after(self, silence: float) -> Level:
        if silence >= self.give_up_after:
            return Level.ALARM
        return Level.SILENT if silence >= self.suspect_after else Level.OK


class Heartbeat:
    """This rank's signs of life, and its watch on the next rank's."""

    def __init__(self, rank: int, world_size: int, pace: Pace) -> None:
        self._rank, self._neighbour, self._pace = rank, (rank + 1) % world_size, pace
        self._beaten_at: float | None = None
        self._beats_heard = 0
        self._heard_at = 0.0

    def exchange(self, store: dist.Store, now: float) -> Status:
        """Beat and listen, if that is due. ``now`` is the seconds since the run began."""
        if self._beaten_at is None:
            store.set(f"host_{self._rank}", socket.gethostname())
        if is_due := self._beaten_at is None or now - self._beaten_at >= self._pace.beat:
            store.add(f"heartbeat_{self._rank}", 1)
            self._beaten_at = now
        if collective_log.is_patient():  # One long call that holds the GIL stops the heartbeat of a healthy rank.
            self._heard_at = now
        if is_due or self._level(now):
            beats = store.add(f"heartbeat_{self._neighbour}", 0)
            if beats != self._beats_heard:
                self._beats_heard, self._heard_at = beats, now
        level = self._level(now)
        return Status(level, self._describe(store)) if level else Status()

    def _level(self, now: float) -> Level:
        return self._pace.level_after(now - self._heard_at)

    def _describe(self, store: dist.Store) -> str:
        if not self._beats_heard:
            return f"Rank {self._neighbour} fell silent before this run: it is frozen, or has not called the Trainer."
        host = store.get(f"host_{self._neighbour}").decode()
        return f"Rank {self._neighbour} fell silent: it is frozen or dead, or its host {host!r} cannot be reached."
