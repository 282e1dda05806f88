"""Ending training on all ranks together, when any of them asks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from torchere.callbacks import EarlyStopping
from torchere.trainer.checkpointing.preemption import Preemption

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer


class StopRequests(NamedTuple):
    """What one rank asks of all; or, summed, how many ranks ask for each."""

    stop: float
    """``trainer.should_stop`` is set."""
    exit: float
    """A signal asks to save and exit."""
    requeue: float
    """A signal asks to save, and to put the job back into Slurm's queue."""


class Stopping:
    def __init__(self, trainer: Trainer, preemption: Preemption) -> None:
        self._trainer = trainer
        self.preemption = preemption
        self.is_agreed = False
        """Whether all ranks know that training stops now."""
        self.is_deferred = False
        """Whether an EarlyStopping waits for ``min_epochs`` or ``min_steps``. It is the same on all ranks."""

    def requests(self) -> StopRequests:
        return StopRequests(bool(self._trainer.should_stop), self.preemption.must_exit, self.preemption.must_requeue)

    # All ranks call these together

    def act_on(self, sums: Sequence[float], may_exit: bool = True) -> None:
        """Stop, or save and exit, if any rank asked to. A stop waits for ``min_epochs`` and ``min_steps``."""
        trainer, requests = self._trainer, StopRequests(*sums)
        if may_exit and (requests.exit or requests.requeue):
            self.preemption.save_and_exit(requeue=bool(requests.requeue))
        may_stop = trainer.progress.has_reached(trainer.min_epochs, trainer.min_steps)
        if requests.stop or (self.is_deferred and may_stop):
            trainer.should_stop = True
            self.is_agreed = may_stop

    def agree(self, may_exit: bool = True) -> None:
        trainer = self._trainer
        is_deferred = any(isinstance(each, EarlyStopping) and each._is_deferred for each in trainer.callbacks)
        *sums, deferring_ranks = trainer.strategy.agree((*self.requests(), is_deferred))
        self.is_deferred = bool(deferring_ranks)
        self.act_on(sums, may_exit)

    def is_signalled(self) -> bool:
        requests = StopRequests(*self._trainer.strategy.agree(self.requests()))
        return bool(requests.exit or requests.requeue)

    def exit_if_signalled(self) -> None:
        self.act_on(self._trainer.strategy.agree(self.requests()._replace(stop=0)))
