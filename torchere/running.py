"""Which Trainers are running in this thread."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchere.trainer import Trainer

_running: ContextVar[tuple[Trainer, ...]] = ContextVar("running", default=())


def running_trainers() -> tuple[Trainer, ...]:
    """From the outermost. There are several if a hook has called another Trainer."""
    return _running.get()


@contextmanager
def among_running(trainer: Trainer) -> Iterator[None]:
    token = _running.set((*_running.get(), trainer))
    try:
        yield
    finally:
        _running.reset(token)
