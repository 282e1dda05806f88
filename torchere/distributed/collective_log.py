"""A log of this rank's recent collectives, to tell ranks that are out of step from slow ones.

Ranks that meet in one process group for different purposes notice at once. If they wait in different groups, say one
to save a checkpoint and one to average gradients, neither hears of the other. So a rank that stands still shows its
log to its neighbours, which must have started the same collectives in the same order.
"""

import json
import time
from collections import deque

import torch.distributed as dist

PATIENCE = 2.0
"""Seconds in one collective after which logs are compared. That is done once, and is no verdict by itself."""

_meetings = 0
_is_patient = False
_points: deque[tuple[int, str]] = deque([(0, "")], maxlen=256)
"""The collectives since the latest ``process_group.meet``, each with its number."""


def note(point: str) -> None:
    """Call before waiting for the other ranks."""
    _points.append((_points[-1][0] + 1, point))


def since_meeting() -> list[str]:
    return [point for _, point in _points]


def end_meeting() -> None:
    """All ranks have come through the same ``process_group.meet``, so their logs begin anew."""
    restart(_meetings + 1)


def restart(meetings: int = 0) -> None:
    global _meetings, _points, _is_patient
    _meetings, _points, _is_patient = meetings, deque([(0, "")], maxlen=_points.maxlen), False


def be_patient() -> None:
    """Until the next meeting, other ranks may take any time."""
    global _is_patient
    _is_patient = True


def is_patient() -> bool:
    return _is_patient


class Watchdog:
    """Compares the logs, for a thread that polls it. However long a rank stands still, it shows its log once."""

    def __init__(self, rank: int, world_size: int, late_after: float) -> None:
        self._rank, self._late_after = rank, late_after
        self._previous, self._next = (rank - 1) % world_size, (rank + 1) % world_size
        self._place = self._compared = self._checked_for_lateness = (-1, -1)
        self._since = time.monotonic()
        self._late: str | None = None

    def find_mismatch(self, store: dist.Store) -> str | None:
        """A message, if this rank and a neighbour have started different collectives.

        Each rank looks both ways, so of two neighbours, the later to stand still sees the log of the earlier.
        """
        meetings, points = _meetings, _points.copy()
        now, place = time.monotonic(), (meetings, points[-1][0])
        if place != self._place or meetings != _meetings:
            self._place, self._since, self._late = place, now, None
        if now - self._since < PATIENCE or place == self._compared or meetings != _meetings:
            return None
        store.set(f"collective_log_{self._rank}", json.dumps([meetings, list(points)]))
        logs = {neighbour: _log_of(neighbour, store) for neighbour in (self._next, self._previous)}
        self._compared, mine = place, dict(points)
        for neighbour, (their_meetings, theirs) in logs.items():
            for number, point in theirs if their_meetings == meetings else ():
                if mine.get(number, point) != point:
                    return describe({self._rank: mine[number], neighbour: point})
        return None

    def find_late_rank(self, store: dist.Store) -> str | None:
        """A message, if this rank has waited long where the next has not arrived. Call ``find_mismatch`` first."""
        place, (_, point) = self._place, _points[-1]
        if time.monotonic() - self._since >= self._late_after and place != self._checked_for_lateness:
            meetings, points = _log_of(self._next, store)
            self._checked_for_lateness = place
            if points and (meetings, points[-1][0]) < place:
                self._late = (
                    f"Rank {self._next} did not come to {point!r} within the strategy's timeout. It is stuck, or "
                    "needs a longer timeout."
                )
        return self._late


def _log_of(rank: int, store: dist.Store) -> tuple[int, list[tuple[int, str]]]:
    """The number of meetings and the points that this rank showed when it last stood still."""
    key = f"collective_log_{rank}"
    meetings, points = json.loads(store.get(key)) if store.check([key]) else (-1, [])
    return meetings, points


def describe(points: dict[int, str]) -> str:
    places = "; ".join(f"rank {rank} is at {point!r}" for rank, point in sorted(points.items()))
    if any(point.startswith("gathering the shards") for point in points.values()):
        return (
            f"The ranks are out of step: {places}. Sharded layers must run on all ranks, in one order. Decide alike "
            'on all which to skip, or use strategy="ddp_sharded".'
        )
    return (
        f"The ranks are out of step: {places}. Collectives, trainer.save_checkpoint() and a metric's compute() must "
        "be called by all ranks, so take them out of any code that depends on the rank or on its batch."
    )
