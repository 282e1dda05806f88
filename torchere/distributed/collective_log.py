"""A log of this rank's recent collectives, to tell ranks that are out of step from slow ones.

Ranks that meet in one process group for different purposes notice at once. If they wait in different groups, say one
to save a checkpoint and one to average gradients, neither hears of the other. So a rank that stands still shows its
log to its neighbour, which must have started the same collectives in the same order.
"""

import json
import time
from collections import deque
from typing import Any

PATIENCE = 2.0
"""Seconds in one collective after which logs are compared. That costs two messages, and is no verdict by itself."""

_meetings = 0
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
    global _meetings, _points
    _meetings, _points = meetings, deque([(0, "")], maxlen=_points.maxlen)


class Watchdog:
    """Compares the logs, for a thread that polls it. ``store`` is a connection of that thread's own."""

    def __init__(self, store: Any, rank: int, world_size: int) -> None:
        self._store = store
        self._rank, self._neighbour = rank, (rank + 1) % world_size
        self._place: Any = None
        self._since = self._compared_at = time.monotonic()

    def find_mismatch(self) -> str | None:
        """A message, if this rank and its neighbour have started different collectives."""
        meetings, points = _meetings, _points.copy()
        now, place = time.monotonic(), (meetings, points[-1])
        if place != self._place or meetings != _meetings:
            self._place, self._since = place, now
        if now - max(self._since, self._compared_at) < PATIENCE:
            return None
        self._compared_at = now
        self._store.set(f"collective_log_{self._rank}", json.dumps([meetings, list(points)]))
        if not self._store.check([key := f"collective_log_{self._neighbour}"]):
            return None
        their_meetings, theirs = json.loads(self._store.get(key))
        mine = dict(points)
        for number, point in theirs if their_meetings == meetings else ():
            if mine.get(number, point) != point:
                return describe({self._rank: mine[number], self._neighbour: point})
        return None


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
