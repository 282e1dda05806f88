"""What is wrong with the job, kept under one key of the store, so that a rank learns all of it with one request."""

from enum import IntEnum
from typing import NamedTuple

import torch.distributed as dist

_KEY = "status"


class Level(IntEnum):
    """A higher level replaces a lower one. Only an alarm ends the job; the others explain a collective's failure."""

    OK = 0
    LATE = 1
    """A rank is alive, but the others have waited for it for most of the timeout."""
    SILENT = 2
    """A rank has shown no sign of life for a while."""
    ALARM = 3


class Status(NamedTuple):
    level: Level = Level.OK
    cause: str = ""
    """For every rank to show as it stops. Empty if one rank has shown the cause for all."""


def read(store: dist.Store) -> Status:
    return _decode(store.compare_set(_KEY, "", _encode(Status())))  # Unlike `get`, it does not wait for the key.


def replace(store: dist.Store, old: Status, new: Status) -> Status:
    """Write ``new`` unless another rank has replaced ``old`` first. Returns the status that then holds."""
    return _decode(store.compare_set(_KEY, _encode(old), _encode(new)))


def raise_alarm(store: dist.Store, cause: str = "") -> None:
    store.set(_KEY, _encode(Status(Level.ALARM, cause)))


def _encode(status: Status) -> str:
    return f"{status.level.value}{status.cause}"


def _decode(value: bytes) -> Status:
    return Status(Level(int(value[:1])), value[1:].decode())
